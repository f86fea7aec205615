"""A drop in words. Each figure says which runs it covers."""

from collections import Counter, defaultdict
from statistics import fmean

from dejarun.drift.detector import DriftVerdict
from dejarun.drift.watch import CALL, TEXT, Signal, split_key
from dejarun.evals.history.causes import PastRun
from dejarun.evals.notes import Origin
from dejarun.results import CaseRate
from dejarun.text import plural


def case_name(key: str) -> str:
    """The case's name in a history key.

    A case's history is kept under "name#digest", and that of an action under a longer key.
    """
    return (split_key(key)[0] if "\n" in key else key).rpartition("#")[0]


def recovery(signal: Signal, verdict: DriftVerdict) -> str:
    if verdict.overall is None:
        return "the cases that had changed have left the suite, so it is not known if they are back"
    if signal == "pass_rate":
        return "the drop in the pass rate has ended"
    if signal == "left_recording":
        return "the rise in trials with no verdict has ended"
    return "the model's first action is as it was before"


def verdict_drop(
    signal: Signal, verdict: DriftVerdict, origin: Origin
) -> tuple[str, list[str], tuple[CaseRate, ...]]:
    """The headline, a line for each case, and the cases' rates."""

    def shown(rate: float) -> float:
        return rate if signal == "pass_rate" else 1 - rate

    fell = "slid" if verdict.is_slide else "fell"
    is_rate = signal == "pass_rate"
    message = f"the pass rate {fell}" if is_rate else "the share of trials with no verdict rose"
    if verdict.overall:
        message += " from {:.0%} to {:.0%}".format(*map(shown, verdict.overall))
    names = [*map(case_name, verdict.cases)]
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    message += " across the suite" if verdict.whole_suite else f" in {listed}"
    latest = None if verdict.latest is None else shown(verdict.latest)
    rates = tuple(CaseRate(case_name(key), *map(shown, two)) for key, two in verdict.rates.items())
    lines = _first([f"{each.case}: from {each.before:.0%} to {each.after:.0%}" for each in rates])
    if verdict.fresh[1]:
        rate = shown(verdict.fresh[0] / verdict.fresh[1])
        lines.insert(0, f"{plural(verdict.fresh[1], 'fresh trial')} confirmed it, at {rate:.0%}.")
    return f"{message},{_span(verdict, origin, latest)}", lines, rates


def action_drop(verdict: DriftVerdict, origin: Origin, newest: PastRun) -> tuple[str, list[str]]:
    """A headline on the action that lost the most, and a line for each case."""
    by_action, lines = defaultdict[str, dict[str, tuple[float, float]]](dict), []
    now = {name: Counter(case.actions) for name, case in newest.cases.items()}
    for key, rates in verdict.rates.items():
        name, action = case_name(key), split_key(key)[1]
        by_action[action][name] = rates
        others = (each for each, _ in now.get(name, Counter()).most_common() if each != action)
        instead = f"; it {_deed(other)} instead" if (other := next(others, None)) else ""
        lines.append(f"{name}: {_move(action, [rates])}{instead}")
    if not by_action:
        return f"the model's first action changed,{_span(verdict, origin, None)}", []
    action = max(by_action, key=lambda a: sum(was - now for was, now in by_action[a].values()))
    names, moved = {name for cases in by_action.values() for name in cases}, by_action[action]
    where = plural(len(names), "case") if len(names) > 1 else min(names)
    share = f"in {len(moved)} of them " * (len(moved) < len(names))
    shares = [now[name][action] / now[name].total() for name in moved if now.get(name)]
    span = _span(verdict, origin, fmean(shares) if shares else None)
    move = _move(action, [*moved.values()])
    return f"the model's first action changed in {where}: {share}it {move}{span}", _first(lines)


def _span(verdict: DriftVerdict, origin: Origin, latest: float | None) -> str:
    if verdict.runs == 1:
        span = f" in the run of {origin.since}"
    elif verdict.is_whole:
        span = f" over the {verdict.runs} runs since {origin.since}"
    else:
        span = f" over the last {verdict.runs} runs (it began about {origin.since})"
    if verdict.runs > 1 and latest is not None:
        span += f", {latest:.0%} in the last run"
    span += f"; confirmed {origin.confirmed}" if origin.confirmed else ""
    return span + (" (p < 1e-12)" if verdict.p < 1e-12 else f" (p = {verdict.p:.1g})")


def _move(action: str, rates: list[tuple[float, float]]) -> str:
    before, after = map(fmean, zip(*rates, strict=True))
    return f"{_deed(action)} in {before:.0%} of trials, then in {after:.0%}"


def _deed(action: str) -> str:
    if action.startswith(CALL):
        return f"asked for {action.removeprefix(CALL)}"
    return "answered in text" if action == TEXT else "gave an empty answer"


def _first(lines: list[str]) -> list[str]:
    return lines[:10] + [f"and {len(lines) - 10} more"] * (len(lines) > 10)

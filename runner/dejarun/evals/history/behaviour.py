"""Findings on what the model does first in each case, whether or not that passes."""

from collections import Counter, defaultdict
from statistics import fmean

from dejarun.drift import DriftVerdict
from dejarun.drift.actions import CALL, TEXT, Group, RunActions, assess_actions, split_key
from dejarun.evals.history import changes, past
from dejarun.evals.history.past import PastRun
from dejarun.evals.notes import EvalNotes
from dejarun.results import CaseResult, Finding
from dejarun.text import plural

_DOUBT = 2  # runs by which a small change may be misdated


def opening_key(case: CaseResult) -> str:
    return f"{case.name}#{case.opening}"


def watch(
    runs: list[PastRun], runs_per_year: float, notes: EvalNotes, recorded: dict[str, str]
) -> tuple[list[Finding], bool]:
    """The findings, and whether the history is too short for any. Updates `notes`."""
    counted = [
        RunActions(run.id, {opening_key(case): case.actions for case in run.cases})
        for run in runs
        if run.id >= notes.baseline_from
    ]
    verdicts = assess_actions(counted, runs_per_year, notes.actions, recorded)
    findings = []
    for group, verdict in verdicts.items():
        path = f"first_action.{group}"
        drops = verdict.parts or (verdict,)
        notes.forget_causes(path, drops)
        if verdict.status == "recovered":
            message = "the model's first action is as it was before"
            findings.append(Finding("behaviour_recovered", "notice", message, path))
        elif verdict.status != "steady":
            findings += [_change(group, each, runs, notes, each is not drops[0]) for each in drops]
    return findings, all(verdict.too_short for verdict in verdicts.values())


def _change(
    group: Group, verdict: DriftVerdict, runs: list[PastRun], notes: EvalNotes, is_later: bool
) -> Finding:
    path, onset = f"first_action.{group}", past.onset(runs, verdict)
    # A change of yours silences the alert, so it must be one of that very time.
    if past.is_sharp(verdict):
        cause, account = past.explain(runs, onset, runs[onset].id)
    else:
        cause, account = past.explain(runs, onset - _DOUBT, verdict.confirmed_in or runs[-1].id)
    what, lines = _in_words(verdict, runs[-1])
    message = f"{what}, {past.since(runs, verdict)}"
    is_new = verdict.confirmed_in == runs[-1].id
    if verdict.status == "confirmed":
        cause, account = notes.fix_cause(path, verdict, cause, account)
    detail = "\n".join([account, *past.first_lines(lines)])
    if verdict.status == "suspect":
        remedy = "The next run confirms or dismisses it."
        return Finding("behaviour_suspect", "notice", message, path, cause, detail, remedy)
    if is_new and cause in changes.YOURS:
        notes.actions.restart(group, verdict)
        remedy = "That came with a change of yours, so the baseline starts again."
        return Finding("behaviour_changed", "notice", message, path, cause, detail, remedy)
    # An open alert is sent again only for a finding with another path.
    names = (past.case_name(split_key(key)[0]) for key in verdict.cases)
    scope = "the suite" if verdict.whole_suite else min(names, default="")
    path = f"{path} of {scope}" if is_later else path
    return Finding("behaviour_changed", "breaking", message, path, cause, detail)


def _in_words(verdict: DriftVerdict, newest: PastRun) -> tuple[str, list[str]]:
    """A headline on the action that lost the most, and a line for each case."""
    now = {opening_key(case): Counter(case.actions) for case in newest.cases}
    by_action, lines, names = defaultdict[str, list[tuple[float, float]]](list), [], {}
    for key, rates in verdict.rates.items():
        case, action = split_key(key)
        by_action[action].append(rates)
        names[case] = past.case_name(case)
        others = (each for each, _ in now.get(case, Counter()).most_common() if each != action)
        instead = f"; it {_deed(other)} instead" if (other := next(others, None)) else ""
        lines.append(f"{names[case]}: {_move(action, [rates])}{instead}")
    if not by_action:
        return "the model's first action changed", []
    action = max(by_action, key=lambda each: sum(was - now for was, now in by_action[each]))
    where = plural(len(names), "case") if len(names) > 1 else next(iter(names.values()))
    share = f"in {len(by_action[action])} of them " * (len(by_action[action]) < len(names))
    move = _move(action, by_action[action])
    return f"the model's first action changed in {where}: {share}it {move}", lines


def _move(action: str, rates: list[tuple[float, float]]) -> str:
    before, after = map(fmean, zip(*rates, strict=True))
    return f"{_deed(action)} in {before:.0%} of trials, now in {after:.0%}"


def _deed(action: str) -> str:
    if action.startswith(CALL):
        return f"asked for {action.removeprefix(CALL)}"
    return "answered in text" if action == TEXT else "gave an empty answer"

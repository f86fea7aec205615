"""Compare a run with the job's earlier ones, to find drift, changed behaviour and recurrences."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import date, datetime
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from dejarun import drift
from dejarun.common.codes import Code
from dejarun.common.results import CaseRate, CaseResult, Finding, TrialCounts
from dejarun.common.text import plural
from dejarun.config import Job
from dejarun.config.schedules import runs_per_year
from dejarun.config.specs.suites import EvalSuite
from dejarun.drift.detector import Detector, DriftVerdict
from dejarun.drift.watch import (
    ACTIONS,
    CALL,
    TEXT,
    CaseTrials,
    Run,
    Signal,
    split_key,
    watch,
)
from dejarun.evals import causes, notes, sent
from dejarun.evals.cases import PreparedCase
from dejarun.evals.causes import Baseline, PastRun
from dejarun.evals.notes import Origin
from dejarun.evals.trials import FinishedTrial
from dejarun.runtime.context import JobContext
from dejarun.store import Store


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
    """Describe a drop in verdicts: its headline, a line for each case, and the cases' rates."""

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
    """Describe a change of action: a headline on the largest fall, and a line for each case."""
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
    runs = len(verdict.runs)
    if not runs:
        span = f" from about {origin.since}, with no trial to go by lately"
    elif not verdict.is_whole:
        span = f" over the last {plural(runs, 'run')} (it began about {origin.since})"
    elif runs == 1:
        span = f" in the run of {origin.since}"
    else:
        span = f" over the {runs} runs since {origin.since}"
    if runs > 1 and latest is not None:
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


_LATELY = 4  # runs
_ERRING = 2  # runs; errors that last longer than this are not a brief outage

Retry = Callable[[set[str]], list[CaseResult]]  # runs fresh trials of the named cases


def accept(job: str, store: Store, through: int) -> None:
    """Accept the findings of the run `through`. The caller holds the job's lock.

    A later change stays open. If only single cases fell, the others keep their history.
    """
    kept = notes.load(store, job)
    drops, names = kept.drift.drops(), _fallen_alone(kept, through)
    if names:
        kept.restarts |= dict.fromkeys(names, through)
    else:
        # With no drop yet, the latest run may predate the change, so the baseline starts after it.
        latest = store.history(job, limit=1, finished=True, light=True)[0].id
        kept.baseline_from, kept.restarts = through if drops else latest + 1, {}
    kept.drift.accept(through, partial(_is_accepted, names))
    for key, case in kept.memory.cases.items():
        if _is_accepted(names, key):
            case.first_requests = []
    notes.save(store, job, kept)


def undo(job: str, store: Store, through: int, before: notes.EvalNotes) -> None:
    """Take back an `accept`, given the notes from before it. What later runs found stays."""
    kept, names = notes.load(store, job), _fallen_alone(before, through)
    kept.baseline_from, kept.restarts = before.baseline_from, before.restarts
    kept.drift.restore(before.drift, through, partial(_is_accepted, names))
    kept.causes = before.causes | kept.causes
    for key, case in before.memory.cases.items():
        if _is_accepted(names, key) and key in kept.memory.cases:
            kept.memory.cases[key].first_requests = case.first_requests
    notes.save(store, job, kept)


def _fallen_alone(kept: notes.EvalNotes, through: int) -> set[str]:
    """The cases of the drops that a run knew of, or none if the whole suite fell."""
    shown = [drop for drop in kept.drift.drops() if drop.is_known_by(through)]
    names = {case_name(key) for drop in shown for key in drop.baseline}
    return names if all(drop.case for drop in shown) else set()


def _is_accepted(fallen_alone: set[str], key: str) -> bool:
    return not fallen_alone or case_name(key) in fallen_alone


class EvalHistory:
    """An eval's earlier runs. It updates the notes that it is given; the caller saves them."""

    def __init__(self, job: Job[EvalSuite], context: JobContext, kept: notes.EvalNotes) -> None:
        self._job, self._context, self._notes = job, context, kept
        self._past = [
            PastRun(
                run.id,
                self._date(run.started),
                {case.name: case for case in run.result.cases},
                run.result.summary.versions if run.result.summary else {},
            )
            for run in context.store.history(job.name, limit=drift.HISTORY, finished=True)[::-1]
            if run.result and run.result.cases
        ]

    def add(
        self,
        prepared: list[PreparedCase],
        cases: list[CaseResult],
        trials: dict[str, list[FinishedTrial]],
        retry: Retry = lambda names: [],
    ) -> tuple[list[Finding], dict[str, str]]:
        """Add a run, and return the job's findings and versions. `cases` gain any recurrences."""
        context, recorded = self._context, {}
        for plan, case in zip(prepared, cases, strict=True):
            if case.definition is None and (earlier := self._results(case.name)):
                # A trace that cannot be read today is still the same case, with any open drop.
                case.definition, case.opening = earlier[-1][1].definition, earlier[-1][1].opening
            began_failed = plan.trace is not None and plan.trace.status == "failed"
            case.findings[:0] = self._recurrence(case, began_failed)
            recorded[_counted(case).opening] = plan.recorded_action or ""
        before = self._notes.memory
        now = causes.remember(before, {_key(case): trials[case.name] for case in cases})
        if context.selection is not None:
            return [], now.versions
        if context.stopping.is_set():
            cases = []  # an interrupted run is no part of the history; open drops are repeated
        by_name = {case.name: case for case in cases}
        newest = PastRun(context.run_id, self._date(context.clock()), by_name, now.versions)
        runs = [*self._since_accepted(), newest]
        detectors = watch(
            [Run(run.id, _by_name(run.cases.values())) for run in runs],
            runs_per_year(self._job.spec.schedule),
            self._notes.drift,
            lambda names: _by_name(retry(names)),
            recorded,
        )
        findings = self._drift(detectors, runs)
        for key in detectors["pass_rate"].risen:  # a slide is now measured from here
            now.cases[key].first_requests = []
        self._keep_changed_references(prepared)
        if cases:
            findings += self._lost_history(runs)
        if cases and not findings:
            findings += _blind_spots(prepared, runs, detectors)
        judged = {name for name, ran in trials.items() if any(each.is_judged for each in ran)}
        findings += causes.notices(before, now, {_key(c) for c in cases if c.name in judged})
        self._notes.memory = now
        return findings, now.versions

    def has_been_erring(self, name: str) -> bool:
        """Whether every trial of a case was an error in each of the last runs."""
        counts = [case.trials for _, case in self._results(name)[-_ERRING:] if case.trials]
        erred = [each for each in counts if each.error and each == TrialCounts(error=each.error)]
        return len(erred) == _ERRING

    def _since_accepted(self) -> list[PastRun]:
        """The earlier runs, without what came before an accepted change."""
        kept, runs = self._notes, []
        for run in self._past:
            cases = {n: c for n, c in run.cases.items() if run.id >= kept.restarts.get(n, 0)}
            if cases and run.id >= kept.baseline_from:
                runs.append(replace(run, cases=cases))
        return runs

    def _drift(self, detectors: dict[Signal, Detector], runs: list[PastRun]) -> list[Finding]:
        findings, origins = [], dict[str, Origin]()
        for signal, detector in detectors.items():
            for verdict in detector.verdicts():
                if verdict.status == "recovered":
                    code: Code = "behaviour_recovered" if signal in ACTIONS else "drift_recovered"
                    findings.append(Finding(code, "notice", recovery(signal, verdict), signal))
                    continue
                origin = self._origin(signal, verdict, runs)
                origins |= {f"{signal} {verdict.change}": origin} if verdict.change else {}
                findings.append(self._finding(signal, verdict, origin, runs[-1]))
        self._notes.causes = origins
        return findings

    def _finding(
        self, signal: Signal, verdict: DriftVerdict, origin: Origin, newest: PastRun
    ) -> Finding:
        rates: tuple[CaseRate, ...] = ()
        if is_action := signal in ACTIONS:
            message, lines = action_drop(verdict, origin, newest)
        else:
            message, lines, rates = verdict_drop(signal, verdict, origin)
        cause, detail = origin.cause, "\n".join([origin.account, *lines])
        if verdict.status == "suspect":
            code: Code = "behaviour_suspect" if is_action else "drift_suspect"
            remedy = "The next run confirms or dismisses it."
            return Finding(code, "notice", message, signal, cause, detail, remedy, rates=rates)
        change = str(newest.id)
        command = shlex.join(["dejarun", "alerts", "accept", self._job.name, "--change", change])
        remedy = f"If this is the new normal: {command}"
        if not is_action:
            worst = ["--case", rates[0].case] if rates else []
            trial = shlex.join(["dejarun", "run", self._job.name, *worst, "--repeat", "10"])
            remedy = f"To try a fix: {trial}\n{remedy}"
        code = "behaviour_changed" if is_action else "drift_confirmed"
        return Finding(
            code,
            "breaking",
            message,
            origin.path,
            cause,
            detail,
            remedy,
            command,
            rates=rates,
            change=change,
        )

    def _origin(self, signal: Signal, verdict: DriftVerdict, runs: list[PastRun]) -> Origin:
        """A drop's cause, path and dates.

        An open alert is sent again for a finding with another cause or path. So a confirmed change
        keeps both, whichever of its drops come and go, and a later change gets a path of its own.
        """
        known, change = self._notes.causes, verdict.change
        kin = (f"{each} {change}" for each in (signal, *ACTIONS * (signal in ACTIONS)))
        origin = next((known[key] for key in kin if key in known), None)
        origin = origin or Origin(*self._cause(verdict, runs))
        others = (int(word) for key in known for word in key.split() if word.isdigit())
        is_later = any(other < (change or 0) for other in others)
        # An undo can bring an accepted change back beside this one.
        has_accepted = bool(self._notes.baseline_from or self._notes.restarts)
        is_later |= has_accepted and verdict.confirmed_in == runs[-1].id
        days: dict[int | None, str] = {run.id: _day(run.date) for run in runs}
        first = verdict.runs[0] if verdict.is_whole and verdict.runs else verdict.since
        return replace(
            origin,
            since=days.get(first) or origin.since or _day(runs[0].date),
            confirmed=days.get(verdict.confirmed_in, origin.confirmed),
            path=origin.path or (f"{signal} from run {change}" if is_later else signal),
        )

    def _cause(self, verdict: DriftVerdict, runs: list[PastRun]) -> tuple[str | None, str]:
        # What changed after the drop was found, such as an attempt to fix it, did not cause it.
        runs = [run for run in runs if run.id <= verdict.found_in] or runs
        onset = sum(run.id < verdict.since for run in runs)
        earlier = runs[: max(onset - verdict.margin, 1)]
        names = [name for name in map(case_name, verdict.cases) if name in runs[-1].cases]
        baselines = {
            name: self._baseline(runs[-1].cases[name], earlier, runs[:onset], verdict.is_slide)
            for name in names
        }
        around = runs if verdict.is_slide else runs[len(earlier) - 1 :]
        return causes.explain(around, baselines, self._context.store.trials)

    def _baseline(
        self, case: CaseResult, earlier: list[PastRun], before: list[PastRun], is_slide: bool
    ) -> Baseline:
        """A case's requests before a drop: the last in `earlier`, else the first in `before`."""
        if is_slide and (kept := self._notes.memory.cases.get(_key(case))):
            return Baseline({sent.FIRST: kept.first_requests} if kept.first_requests else {})
        for run in (*reversed(earlier), *before):
            was = run.cases.get(case.name)
            if was and was.requests and was.opening == case.opening:
                # A status says nothing once the expectations have changed.
                is_same = was.definition == case.definition
                return Baseline(
                    was.requests if is_same else sent.without_statuses(was.requests), run.id
                )
        return Baseline({})

    def _keep_changed_references(self, cases: list[PreparedCase]) -> None:
        """Put the reference runs of an open drop first, so that new failures displace them last."""
        fallen = {case_name(key) for drop in self._notes.drift.drops() for key in drop.baseline}
        ids = {case.trace.header.id for case in cases if case.trace and case.name in fallen}
        self._notes.references.sort(key=lambda id: id not in ids)

    def _lost_history(self, runs: list[PastRun]) -> list[Finding]:
        """A notice that reference runs were replaced.

        New reference runs cannot show a change that came before them.
        """
        seed = self._job.spec.seed
        if len(runs) < 2 or not (seed and seed.reference):
            return []
        watched = [name for name, case in runs[-2].cases.items() if case.reference]
        lost = [name for name in watched if name not in runs[-1].cases]
        if 2 * len(lost) < len(watched) or not lost:
            return []
        message = f"the watch has lost its history: {len(lost)} of "
        message += f"{plural(len(watched), 'reference run')} went since the last run"
        remedy = "Their traces were removed or became stale, or failures took their room."
        return [Finding("history_too_short", "notice", message, detail=remedy)]

    def _results(self, name: str) -> list[tuple[date, CaseResult]]:
        return [(run.date, run.cases[name]) for run in self._past if name in run.cases]

    def _recurrence(self, case: CaseResult, began_failed: bool) -> list[Finding]:
        """A notice that a fixed case fails again.

        A case counts as fixed by a run in which none of its trials failed.
        """
        broken, fixed = began_failed, None
        for day, earlier in self._results(case.name) if case.status == "fail" else ():
            if earlier.definition == case.definition:
                trials = earlier.trials or TrialCounts()
                if broken and earlier.status == "pass" and not trials.failed:
                    fixed = day
                broken |= earlier.status == "fail"
        message = f"this failure was fixed and is back; the case last passed in full on {fixed}"
        return [Finding("recurrence", "notice", message)] if fixed else []

    def _date(self, moment: datetime) -> date:
        return moment.astimezone(self._context.deployment.zone).date()


def _blind_spots(
    cases: list[PreparedCase], runs: list[PastRun], detectors: dict[Signal, Detector]
) -> list[Finding]:
    """Notices of why this suite could miss a change, for a run that found none."""
    few_verdicts = detectors["pass_rate"].too_short
    few_actions = all(detectors[signal].too_short for signal in ACTIONS)
    lately = [case for run in runs[-_LATELY:] for case in run.cases.values()]
    passing = {case.name for case in lately if case.trials and case.trials.passed}
    by_verdict = any(case.name in passing and case.would_fail_a_dead_model for case in cases)
    by_action = any(_mostly_calls(case.name, lately) for case in cases)
    if by_verdict and by_action:
        too_short = few_verdicts and few_actions
    else:
        too_short = few_actions if by_action else few_verdicts
    found = []
    if too_short and (by_verdict or by_action or not all(case.watch_only for case in cases)):
        count = sum(any(case.requests for case in run.cases.values()) for run in runs)
        message = f"the history ({plural(count, 'run')}) is too short to judge drift"
        found.append(Finding("history_too_short", "notice", message))
    if not (by_verdict or by_action) and any(case.actions for case in runs[-1].cases.values()):
        message = "the suite could not notice a model that does nothing"
        detail = "No case that passes would then fail, and none usually begins with a tool call."
        remedy = 'Give a case "calls" or "says" for what the agent should do.'
        code: Code = "cannot_notice_dead_model"
        found.append(Finding(code, "notice", message, detail=detail, remedy=remedy))
    return found


def _mostly_calls(name: str, results: list[CaseResult]) -> bool:
    counts = [each for case in results if case.name == name for each in case.actions.items()]
    return sum(count if action.startswith(CALL) else -count for action, count in counts) > 0


def _by_name(cases: Iterable[CaseResult]) -> dict[str, CaseTrials]:
    return {case.name: _counted(case) for case in cases}


def _counted(case: CaseResult) -> CaseTrials:
    trials = case.trials or TrialCounts()
    judged = trials.passed + trials.failed
    # A model that wanders off the recording fails nothing, and its drift would hide there.
    tried = judged + trials.inconclusive + case.strayed
    opening = f"{case.name}#{case.opening}"
    return CaseTrials(_key(case), opening, trials.passed, judged, tried, case.actions)


def _key(case: CaseResult) -> str:
    return f"{case.name}#{case.definition}"


def _day(day: date) -> str:
    return f"{day.day} {day:%b}"

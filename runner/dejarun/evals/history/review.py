"""Set a run beside the job's earlier ones: drift, recurrences and notices."""

import shlex
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from dejarun import drift
from dejarun.codes import Code
from dejarun.config import Job
from dejarun.config.schedules import runs_per_year
from dejarun.config.specs.evals import EvalSuite
from dejarun.context import JobContext
from dejarun.drift.actions import CALL, ActionState
from dejarun.drift.state import covered, load_state
from dejarun.evals import notes
from dejarun.evals.cases.prepare import PreparedCase
from dejarun.evals.dispatch import FinishedTrial
from dejarun.evals.history import behaviour, changes, past
from dejarun.evals.history.past import PastRun
from dejarun.results import CaseRate, CaseResult, Finding, TrialCounts
from dejarun.store import Store
from dejarun.text import plural

_ONSET_DOUBT = 8  # runs by which a small drop may be older than it looks
_SHARP_DOUBT = 2
_LATELY = 4  # runs


class _Signal(Struct):
    path: str
    count: Callable[[TrialCounts, int], tuple[int, int]]
    rising: bool
    moved: str
    back: str


_SIGNALS = (
    _Signal(
        "pass_rate",
        lambda trials, strayed: (trials.passed, trials.passed + trials.failed),
        rising=False,
        moved="the pass rate fell",
        back="the drop in the pass rate has ended",
    ),
    # A model that wanders off the recording fails nothing, and its drift would hide there.
    _Signal(
        "left_recording",
        lambda trials, strayed: (
            trials.inconclusive + strayed,
            trials.passed + trials.failed + trials.inconclusive + strayed,
        ),
        rising=True,
        moved="the share of trials with no verdict rose",
        back="the rise in trials with no verdict has ended",
    ),
)


def accept(job: str, store: Store) -> str:
    """Start the eval's baseline again, and say so. The caller holds the job's lock."""
    kept, latest = notes.load(store, job), store.history(job, limit=1, finished=True, light=True)
    if not latest:
        return f"{job} has not run yet, so it has no baseline to start again."
    states = map(load_state, [*kept.states.values(), *kept.actions.groups.values()])
    # With no drop in sight, the change may be still to come, and the latest run from before it.
    has_shown = any(state.drops for state in states)
    kept.baseline_from = latest[0].id + (not has_shown)
    kept.states, kept.causes, kept.actions = {}, {}, ActionState()
    notes.save(store, job, kept)
    return f"The baseline of {job} starts again from its {'latest' if has_shown else 'next'} run."


class EvalHistory:
    """An eval's earlier runs. It updates the notes that it is given; the caller saves them."""

    def __init__(self, job: Job[EvalSuite], context: JobContext, kept: notes.EvalNotes) -> None:
        self._job, self._context, self._notes = job, context, kept
        self._past = past.past_runs(job.name, context)
        self._per_year = runs_per_year(job.spec.schedule)

    def add(
        self,
        prepared: list[PreparedCase],
        cases: list[CaseResult],
        trials: dict[str, list[FinishedTrial]],
    ) -> tuple[list[Finding], dict[str, str]]:
        """The job's findings and its versions. Recurrences are added to `cases`."""
        recorded = {}
        for plan, case in zip(prepared, cases, strict=True):
            if case.definition is None and (earlier := self._last_result(case.name)):
                # A trace that cannot be read today is still the same case, with any open drop.
                case.definition, case.opening = earlier.definition, earlier.opening
            began_failed = plan.trace is not None and plan.trace.status == "failed"
            case.findings[:0] = self._recurrence(case, began_failed)
            recorded[behaviour.opening_key(case)] = plan.recorded_action or ""
        before = self._notes.memory
        now = changes.remember(before, {_key(case): trials[case.name] for case in cases})
        if self._context.selection is not None:
            return [], now.versions
        if self._context.stopping.is_set():
            cases = []  # an interrupted run is no part of the history; open drops are repeated
        today = f"{self._context.clock().astimezone(self._context.deployment.zone):%Y-%m-%d}"
        runs = [*self._past, PastRun(self._context.run_id, today, cases, now.versions)]
        findings, actions_too_few = behaviour.watch(runs, self._per_year, self._notes, recorded)
        verdicts = [self._assess(signal, runs) for signal in _SIGNALS]
        findings[:0] = [
            finding
            for signal, verdict in zip(_SIGNALS, verdicts, strict=True)
            for finding in self._drift(signal, verdict, runs)
        ]
        if cases and not findings:
            findings += self._blindness(prepared, runs, verdicts[0].too_short, actions_too_few)
        judged = {name for name, ran in trials.items() if any(each.is_judged for each in ran)}
        findings += changes.notices(before, now, {_key(c) for c in cases if c.name in judged})
        self._notes.memory = now
        return [self._with_accept(finding) for finding in findings], now.versions

    def _assess(self, signal: _Signal, runs: list[PastRun]) -> drift.DriftVerdict:
        # A model that did nothing for two nights may have passed everything, and is no baseline.
        odd = self._notes.actions.passing_disturbances([run.id for run in runs])
        counted = []
        for run in runs:
            if run.id >= self._notes.baseline_from:
                keys = {behaviour.opening_key(case): _key(case) for case in run.cases}
                counts = {
                    _key(case): signal.count(case.trials or TrialCounts(), case.strayed)
                    for case in run.cases
                }
                unusual = {keys[each] for each in covered(odd, run.id, keys)}
                counted.append(drift.RunCounts(run.id, counts, unusual))
        state = self._notes.states.get(signal.path)
        verdict = drift.assess(counted, self._per_year, state, rising=signal.rising)
        self._notes.states[signal.path] = verdict.state
        return verdict

    def _drift(
        self, signal: _Signal, verdict: drift.DriftVerdict, runs: list[PastRun]
    ) -> list[Finding]:
        drops = verdict.parts or (verdict,)
        self._notes.forget_causes(signal.path, drops)
        if verdict.status == "recovered":
            return [Finding("drift_recovered", "notice", signal.back, path=signal.path)]
        if verdict.status == "steady":
            return []
        return [self._drop(signal, drop, runs, drop is not drops[0]) for drop in drops]

    def _drop(
        self, signal: _Signal, verdict: drift.DriftVerdict, runs: list[PastRun], is_later: bool
    ) -> Finding:
        onset = past.onset(runs, verdict)
        doubt = _SHARP_DOUBT if past.is_sharp(verdict) else _ONSET_DOUBT
        until = verdict.confirmed_in or runs[-1].id  # what changed after that is no cause
        cause, account = past.explain(runs, onset - doubt, until)
        names = list(map(past.case_name, verdict.cases))
        message = signal.moved
        if verdict.before is not None and verdict.after is not None:
            message += f" from {verdict.before:.0%} to {verdict.after:.0%}"
        message += " across the suite" if verdict.whole_suite else f" in {past.listed(names)}"
        message += f", {past.since(runs, verdict)}"
        if verdict.status == "confirmed":
            cause, account = self._notes.fix_cause(signal.path, verdict, cause, account)
        rates = tuple(CaseRate(past.case_name(key), *both) for key, both in verdict.rates.items())
        lines = [f"{each.case}: from {each.before:.0%} to {each.after:.0%}" for each in rates]
        detail = "\n".join([account, *past.first_lines(lines)])
        finding = Finding(
            "drift_suspect", "notice", message, signal.path, cause, detail, rates=rates
        )
        if verdict.status == "suspect":
            return replace(finding, remedy="The next run confirms or dismisses it.")
        worst = ["--case", rates[0].case] if rates else []
        command = shlex.join(["dejarun", "run", self._job.name, *worst, "--repeat", "10"])
        remedy = f"To try a fix: {command}"
        # An open alert is sent again only for a finding with another path.
        scope = "the suite" if verdict.whole_suite else min(names, default="")
        path = f"{signal.path} of {scope}" if is_later else signal.path
        return replace(
            finding, code="drift_confirmed", severity="breaking", path=path, remedy=remedy
        )

    def _with_accept(self, finding: Finding) -> Finding:
        if finding.severity != "breaking":
            return finding
        command = shlex.join(["dejarun", "alerts", "accept", self._job.name])
        lines = [finding.remedy, f"If this is the new normal: {command}"]
        return replace(finding, accept=command, remedy="\n".join(filter(None, lines)))

    def _blindness(
        self, cases: list[PreparedCase], runs: list[PastRun], few_verdicts: bool, few_actions: bool
    ) -> list[Finding]:
        """What keeps a quiet run from meaning that nothing has changed."""
        runs = [run for run in runs if run.id >= self._notes.baseline_from]
        lately = [case for run in runs[-_LATELY:] for case in run.cases]
        passing = {case.name for case in lately if case.trials and case.trials.passed}
        by_verdict = any(case.name in passing and case.would_fail_a_dead_model for case in cases)
        by_action = any(_mostly_calls(case.name, lately) for case in cases)
        if by_verdict and by_action:
            too_short = few_verdicts and few_actions
        else:
            too_short = few_actions if by_action else few_verdicts
        found = []
        if too_short and (by_verdict or by_action or not all(c.watch_only for c in cases)):
            message = f"the history ({plural(len(runs), 'run')}) is too short to judge drift"
            found.append(Finding("history_too_short", "notice", message))
        if not (by_verdict or by_action) and any(case.actions for case in runs[-1].cases):
            message = "the suite could not notice a model that does nothing"
            detail = (
                "No case that passes would then fail, and none usually begins with a tool call."
            )
            remedy = 'Give a case "calls" or "says" for what the agent should do.'
            code: Code = "cannot_notice_dead_model"
            found.append(Finding(code, "notice", message, detail=detail, remedy=remedy))
        return found

    def _last_result(self, name: str) -> CaseResult | None:
        return next((c for run in reversed(self._past) for c in run.cases if c.name == name), None)

    def _recurrence(self, case: CaseResult, began_failed: bool) -> list[Finding]:
        """A case counts as fixed by a run in which none of its trials failed."""
        if case.status != "fail":
            return []
        broken, fixed = began_failed, None
        for run in self._past:
            for earlier in run.cases:
                if earlier.name == case.name and earlier.definition == case.definition:
                    trials = earlier.trials or TrialCounts()
                    if broken and earlier.status == "pass" and not trials.failed:
                        fixed = run.date
                    broken |= earlier.status == "fail"
        message = f"this failure was fixed and is back; the case last passed in full on {fixed}"
        return [Finding("recurrence", "notice", message)] if fixed else []


def _mostly_calls(name: str, results: list[CaseResult]) -> bool:
    counts = [each for case in results if case.name == name for each in case.actions.items()]
    return sum(count if action.startswith(CALL) else -count for action, count in counts) > 0


def _key(case: CaseResult) -> str:
    return f"{case.name}#{case.definition}"

"""Set a run beside the job's earlier ones: drift, recurrences and notices."""

from collections.abc import Callable

from msgspec import Struct

from dejarun import drift
from dejarun.config import Job
from dejarun.config.schedules import runs_per_year
from dejarun.config.specs.evals import EvalSuite
from dejarun.context import JobContext
from dejarun.evals import changes
from dejarun.evals.dispatch import FinishedTrial
from dejarun.evals.notes import EvalNotes
from dejarun.results import CaseResult, Finding, TrialCounts
from dejarun.text import plural

_ONSET_DOUBT = 8  # runs by which a small drop may be older than it looks
_SHARP_DOUBT = 2
_SHARP_DROP = 0.3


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
        moved="the share of trials that left the recording rose",
        back="the rise in trials that left the recording has ended",
    ),
)


class _Past(Struct):
    id: int
    date: str
    cases: list[CaseResult]
    versions: dict[str, str]


class EvalHistory:
    """An eval's earlier runs. It updates the notes that it is given; the caller saves them."""

    def __init__(self, job: Job[EvalSuite], context: JobContext, notes: EvalNotes) -> None:
        self._job, self._context, self._notes = job, context, notes
        self._past = [
            _Past(
                run.id,
                f"{run.started.astimezone(context.deployment.zone):%Y-%m-%d}",
                run.result.cases,
                run.result.summary.versions if run.result.summary else {},
            )
            for run in reversed(context.store.history(job.name, limit=drift.HISTORY, finished=True))
            if run.result and run.result.cases
        ]

    def add(
        self,
        cases: list[CaseResult],
        trials: dict[str, list[FinishedTrial]],
        began_failed: set[str],
    ) -> tuple[list[Finding], dict[str, str]]:
        """The job's findings and its versions. Recurrences are added to `cases`."""
        for case in cases:
            # A trace that cannot be read today is still the same case, and keeps its open drop.
            case.definition = case.definition or self._last_definition(case.name)
            case.findings[:0] = self._recurrence(case, case.name in began_failed)
        before = self._notes.memory
        now = changes.remember(before, {_key(case): trials[case.name] for case in cases})
        if self._context.selection is not None:
            return [], now.versions
        if self._context.stopping.is_set():
            cases = []  # an interrupted run is no part of the history; open drops are repeated
        today = f"{self._context.clock().astimezone(self._context.deployment.zone):%Y-%m-%d}"
        runs = [*self._past, _Past(self._context.run_id, today, cases, now.versions)]
        findings = [finding for signal in _SIGNALS for finding in self._drift(signal, runs)]
        ran = {_key(c) for c in cases if c.trials and c.trials.passed + c.trials.failed}
        findings += changes.notices(before, now, ran)
        self._notes.memory = now
        return findings, now.versions

    def _drift(self, signal: _Signal, runs: list[_Past]) -> list[Finding]:
        counted = [
            drift.RunCounts(
                run.id,
                {_key(c): signal.count(c.trials or TrialCounts(), c.strayed) for c in run.cases},
            )
            for run in runs
        ]
        per_year = runs_per_year(self._job.spec.schedule)
        state = self._notes.states.get(signal.path)
        verdict = drift.assess(counted, per_year, state, rising=signal.rising)
        self._notes.states[signal.path] = verdict.state
        drops = verdict.parts or (verdict,)
        still_open = {_cause_key(signal, drop) for drop in drops if drop.status == "confirmed"}
        for key in self._notes.causes.keys() - still_open:
            if key.startswith(signal.path):
                del self._notes.causes[key]
        if verdict.status == "recovered":
            return [Finding("drift_recovered", "notice", signal.back, path=signal.path)]
        if verdict.status != "steady":
            return [self._drop(signal, drop, runs, drop is not drops[0]) for drop in drops]
        if verdict.too_short and not signal.rising and runs[-1].cases:
            message = f"the history ({plural(len(runs), 'run')}) is too short to judge drift"
            return [Finding("history_too_short", "notice", message)]
        return []

    def _drop(
        self, signal: _Signal, verdict: drift.DriftVerdict, runs: list[_Past], is_later: bool
    ) -> Finding:
        onset = next(index for index, run in enumerate(runs) if run.id >= (verdict.since or 0))
        # A sharp drop is dated closely, and older changes would only mislead.
        sharp = abs((verdict.before or 0) - (verdict.after or 0)) >= _SHARP_DROP
        around = runs[max(onset - 1 - (_SHARP_DOUBT if sharp else _ONSET_DOUBT), 0) :]
        until = verdict.confirmed_in or runs[-1].id  # what changed after that is no cause
        cause, account = changes.explain([(r.date, r.versions) for r in around if r.id <= until])
        names = [key.rpartition("#")[0] for key in verdict.cases]
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        message = signal.moved
        if verdict.before is not None and verdict.after is not None:
            message += f" from {verdict.before:.0%} to {verdict.after:.0%}"
        message += " across the suite" if verdict.whole_suite else f" in {listed}"
        message += f", since about {runs[onset].date} (p = {verdict.p:.1g})"
        if verdict.status == "confirmed":
            key = _cause_key(signal, verdict)
            cause, account = self._notes.causes.setdefault(key, (cause, account))
        detail = f"{account}\nMost affected: {listed}" if verdict.whole_suite and names else account
        if verdict.status == "suspect":
            remedy = "The next run confirms or dismisses it."
            return Finding("drift_suspect", "notice", message, signal.path, cause, detail, remedy)
        remedy = f"To try a fix: dejarun run {self._job.name} --case NAME --repeat 10"
        # An open alert is sent again only for a finding with another path.
        scope = "the suite" if verdict.whole_suite else min(names, default="")
        path = f"{signal.path} of {scope}" if is_later else signal.path
        return Finding("drift_confirmed", "breaking", message, path, cause, detail, remedy)

    def _last_definition(self, name: str) -> str | None:
        earlier = (case for run in reversed(self._past) for case in run.cases if case.name == name)
        return next((case.definition for case in earlier), None)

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


def _cause_key(signal: _Signal, verdict: drift.DriftVerdict) -> str:
    return f"{signal.path} {verdict.confirmed_in}"


def _key(case: CaseResult) -> str:
    return f"{case.name}#{case.definition}"

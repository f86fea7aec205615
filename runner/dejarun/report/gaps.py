"""Where the evidence is missing: runs that did not happen, and runs without a verdict."""

from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from dejarun.alerts.schedules import ScheduleHistory
from dejarun.common.results import KINDS, CaseResult, Finding, JobResult
from dejarun.common.text import plural
from dejarun.config import Job
from dejarun.report.model import Gap, GapReason
from dejarun.report.period import Window
from dejarun.report.wording import moment
from dejarun.store import StoredRun

_GRACE = timedelta(minutes=10)
_MOST_FINDINGS = 3


def gaps_of(
    job: Job[Any],
    before: StoredRun | None,
    runs: list[StoredRun],
    running: StoredRun | None,
    window: Window,
    schedules: ScheduleHistory,
) -> list[Gap]:
    """The stretches for which a job has no verdict.

    `runs` ended in the period, oldest first, and `before` is the one ahead of them.
    """

    def gap(reason: GapReason, message: str, findings: list[Finding] | None = None) -> Gap:
        return Gap(job.name, job.kind, reason, message, findings or [])

    def when(at: datetime) -> str:
        return moment(at, window.zone)

    found = []
    last = runs[-1] if runs else before
    ran = f"last ran {when(last.started)}" if last else "has never run"
    since = window.period.since
    since = _ended(last) if last else max(since, schedules.first_seen(job.name) or since)
    if running:
        ran, since = f"has been running since {when(running.started)}", running.started
    due = schedules.due(job.name, since, window.now)
    if due and due + _GRACE < window.now:
        found.append(gap("overdue", f"{ran}, and was due {'again ' * bool(running)}{when(due)}"))
    elif running and not runs:
        found.append(gap("no_verdict" if due else "idle", ran))
    elif not runs and last and _reason(last) == "no_verdict" and (lapse := _lapse(last)):
        found.append(gap("no_verdict", f"{lapse[0]} when it {ran}", lapse[1]))
    elif not runs:
        found.append(gap("idle", f"{'was not due' if due else 'runs only on request'}; it {ran}"))
    if missed := _missed([run for run in (before, *runs, running) if run], schedules):
        start, end = max(missed, key=lambda span: span[1] - span[0])
        times = f" (the longest of {len(missed)} pauses)" if len(missed) > 1 else ""
        found.append(gap("missed", f"was due {when(start)}, and ran only {when(end)}{times}"))
    lapses = [(run, lapse) for run in runs if (lapse := _lapse(run))]
    if lapses:
        run, (message, findings) = lapses[-1]
        if run is not runs[-1]:
            count = f"{len(lapses):,} of {plural(len(runs), 'run')}"
            message = f"had no full verdict in {count}, last {when(run.started)}; it has one now"
            found.append(gap("recovered", message, findings))
        else:
            found.append(gap(_reason(run), f"{message} ({when(run.started)})", findings))
    return found


def _reason(run: StoredRun) -> GapReason:
    if run.result is None or run.state == "interrupted":
        return "interrupted"
    # An agent with no failures leaves a seeded eval with nothing to try.
    return "idle" if run.result.is_idle else "no_verdict"


def _ended(run: StoredRun) -> datetime:
    return run.finished or run.started


def _missed(runs: list[StoredRun], schedules: ScheduleHistory) -> list[tuple[datetime, datetime]]:
    return [
        (due, later.started)
        for earlier, later in pairwise(runs)
        if (due := schedules.due(later.job, _ended(earlier), later.started))
        and due + _GRACE < later.started
    ]


def _lapse(run: StoredRun) -> tuple[str, list[Finding]] | None:
    result = run.result
    if result is None or run.state == "interrupted":
        return "was interrupted", []
    unjudged = [case for case in result.cases if not has_verdict(case, result)]
    reasons = _reasons(result, unjudged)
    if not result.cases:
        return ("has no cases" if result.status == "inconclusive" else "could not run"), reasons
    if KINDS[result.kind].has_trials:
        # Some trials leave the recording on every night.
        if len(unjudged) * 2 <= len(result.cases) and "no_verdict" not in codes(result):
            return None
    elif not unjudged:
        return ("could not finish", reasons) if result.status == "error" else None
    if len(unjudged) in (0, len(result.cases)):
        return "reached no verdict", reasons
    count = f"{len(unjudged):,} of {plural(len(result.cases), 'case')}"
    return f"reached no verdict on {count}", reasons


def has_verdict(case: CaseResult, result: JobResult) -> bool:
    """Whether a case's status answers its job's question.

    A stale trace shows that our code changed, and shows nothing about the model.
    """
    stale = case.status == "stale" and KINDS[result.kind].question == "code"
    return stale or case.status in ("pass", "fail")


def codes(result: JobResult | None) -> set[str]:
    return {finding.code for finding in result.findings} if result else set()


def _reasons(result: JobResult, unjudged: list[CaseResult]) -> list[Finding]:
    own = [
        f
        for f in result.findings
        if not f.code.startswith(("drift_", "behaviour_", "history_", "no_verd"))
    ]
    found = [*own, *(finding for case in unjudged for finding in case.findings[:1])]
    return list({finding.message: finding for finding in found}.values())[:_MOST_FINDINGS]

"""Builds a report from the stored history."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, get_args

from dejarun.alerts.overview import views
from dejarun.alerts.schedules import ScheduleHistory
from dejarun.common.results import KINDS, Impact, JobResult, Kind, Status
from dejarun.common.text import plural
from dejarun.config import Deployment, Job
from dejarun.config.schedules import next_run
from dejarun.report.answers import Evidence, answer, deadlines, headline
from dejarun.report.gaps import codes, gaps_of, has_verdict
from dejarun.report.model import FORMAT, DriftReport, JobView, ProblemState
from dejarun.report.period import Grid, PassRates, Period, Window, runs_of, spent
from dejarun.report.problems import NoticeLog, ProblemLog, known_failures
from dejarun.store import Acceptance, Incident, Store, StoredRun

NIGHTS = 30
_TIME_TO_SEND = timedelta(minutes=10)
_STATES = get_args(ProblemState)
_KINDS = list(KINDS)
_IMPACTS: dict[Impact | None, int] = {"breaks": 0, "changes": 1, "none": 3}


class ReportBuilder:
    """Reads the history into a DriftReport.

    `report` is what the history says; `reported` is the last run of each job that it read.
    """

    def __init__(
        self,
        deployment: Deployment,
        store: Store,
        now: datetime,
        period: Period,
        *,
        nights: int = NIGHTS,
        only: str | None = None,
        troubles: Sequence[str] = (),
    ) -> None:
        today = now.astimezone(deployment.zone).date()
        dates = [today - timedelta(days=back) for back in reversed(range(nights))]
        self._window = Window(store, period, now, deployment.zone, dates)
        self._found = Evidence([], [], [], [], [])
        self._incidents: dict[str, list[Incident]] = defaultdict(list)
        firing = store.open_incidents(only)
        for incident in firing:
            self._incidents[incident.job].append(incident)
        self._acceptances: dict[str, list[Acceptance]] = defaultdict(list)
        for acceptance in store.acceptances(only):
            self._acceptances[acceptance.job].append(acceptance)
        self._schedules = ScheduleHistory(store, deployment, now)
        self._found.alerts = views(firing, store.silences(now), deployment)
        self.reported = dict(period.reported or {})
        jobs = sorted(deployment.jobs.values(), key=lambda job: (_KINDS.index(job.kind), job.name))
        for job in jobs:
            if only in (None, job.name):
                self._read(job)
        for name in store.jobs():
            if name not in deployment.jobs and only in (None, name):
                self._read_removed(name)
        self.report = self._report(deployment, troubles)

    def _read(self, job: Job[Any]) -> None:
        window, found = self._window, self._found
        acceptances = self._acceptances[job.name]
        problems, notices = ProblemLog(acceptances, window.period.since), NoticeLog()
        grid, rates = Grid(window.nights), PassRates()
        before, runs, running, judged = None, [], None, None
        for run in runs_of(job.name, job.kind, window):
            if run.state == "running":
                running = run
                continue
            covered = window.period.covers(run)
            problems.add(run, covered)
            notices.add(run, covered)
            grid.add(run, window.night_of(run))
            rates.add(run)
            self._note(run)
            if job.has_trials and run.result and _has_judged(run.result):
                judged = run
            if covered:
                runs.append(run)
            else:
                before = run
        found.problems += problems.problems(self._incidents[job.name])
        found.notices += notices.notices(acceptances)
        found.known += known_failures(judged) if judged else ()
        found.gaps += gaps_of(job, before, runs, running, window, self._schedules)
        view = _view(job, runs[-1] if runs else before, len(runs), bool(running), grid, window)
        if job.has_trials:
            view.points = rates.points(window)
            view.spend, view.spend_in_all = spent(job.name, window)
            if runs and "history_too_short" in codes(runs[-1].result):
                found.too_young.append(job.name)
        found.jobs.append(view)

    def _read_removed(self, name: str) -> None:
        """Read the runs of a job that has been deleted, since what it found still counts."""
        window = self._window
        problems = ProblemLog(self._acceptances[name], window.period.since)
        kinds: list[Kind] = [run.kind for run in window.store.history(name, limit=1, light=True)]
        for run in runs_of(name, kinds[0], window) if kinds else ():
            if run.state != "running":
                problems.add(run, window.period.covers(run))
                self._note(run)
        problems.abandon(window.now)
        self._found.problems += problems.problems([])

    def _note(self, run: StoredRun) -> None:
        self.reported[run.job] = max(run.id, self.reported.get(run.job, 0))

    def _report(self, deployment: Deployment, troubles: Sequence[str]) -> DriftReport:
        window, found = self._window, self._found
        found.problems.sort(
            key=lambda one: (not one.is_open, _IMPACTS.get(one.impact, 2), _STATES.index(one.state))
        )
        found.notices.sort(key=lambda notice: not notice.new)
        found.gaps.sort(key=lambda gap: (not gap.blinds, gap.reason == "idle"))
        found.known.sort(key=lambda one: one.since or window.now)
        answers = [answer(kind, found) for kind in _KINDS]
        undelivered = list(_undelivered(window))
        alarms = ["alerts are not getting through"] * bool(undelivered)
        alarms += deadlines(found, window.now)
        alarms += [f"the daemon has {plural(len(troubles), 'problem')}"] * bool(troubles)
        line, quiet = headline(answers, found, alarms)
        return DriftReport(
            format=FORMAT,
            written=window.now,
            since=max(window.period.since, window.start),
            first=window.period.reported is None,
            timezone=deployment.settings.timezone,
            label=None,
            headline=line,
            quiet=quiet,
            answers=answers,
            warnings=[*undelivered, *troubles],
            problems=found.problems,
            gaps=found.gaps,
            notices=found.notices,
            nights=window.nights,
            jobs=found.jobs,
            alerts=found.alerts,
            known_failures=found.known,
        )


def _view(
    job: Job[Any], last: StoredRun | None, runs: int, running: bool, grid: Grid, window: Window
) -> JobView:
    schedule = job.spec.schedule
    result = last.result if last and runs else None
    cases = result.cases if result else []
    judged = [case for case in cases if result and has_verdict(case, result)]
    return JobView(
        name=job.name,
        kind=job.kind,
        schedule=schedule,
        next_run=next_run(schedule, window.now, window.zone) if schedule else None,
        running=running,
        last_run=last.id if last else None,
        last_started=last.started if last else None,
        last_status=outcome(last) if last else None,
        runs=runs,
        checked=len(judged),
        failing=[case.name for case in judged if case.status != "pass"],
        unusable=[case.name for case in cases if case.status in ("stale", "error")],
        nights=grid.overall.nights,
        night_runs=grid.overall.runs,
        cases=grid.rows(),
    )


def _has_judged(result: JobResult) -> bool:
    """Whether a run reached a verdict, or was idle.

    A run that could try nothing does not cancel the failures that the one before it found.
    """
    return result.is_idle or any(case.status in ("pass", "fail") for case in result.cases)


def outcome(run: StoredRun) -> Status | Literal["interrupted"] | None:
    return "interrupted" if run.state == "interrupted" else run.status


def _undelivered(window: Window) -> Iterable[str]:
    store, since = window.store, window.period.since
    queued = store.waiting_messages()
    # No attempt is made for a receiver whose variable is unset.
    stuck = {m.receiver for m in queued if m.attempts or window.now - m.created > _TIME_TO_SEND}
    waiting = Counter(m.receiver_type for m in queued if m.receiver in stuck)
    lost = Counter(m.receiver_type for m in store.undeliverable_messages() if m.created > since)
    for counts, state in ((waiting, "still undelivered"), (lost, "given up on")):
        for receiver, count in counts.items():
            yield f"{plural(count, 'message')} to {receiver} {state}. See: dejarun alerts list"

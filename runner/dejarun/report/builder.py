"""Builds a report from the stored history, loading as few whole results as it can."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import groupby, pairwise
from typing import Any, Literal, Self, get_args

from msgspec import Struct
from msgspec.structs import replace

from dejarun.alerts.oncall import views
from dejarun.alerts.schedules import ScheduleHistory
from dejarun.common.results import (
    KINDS,
    SUSPECTED,
    WORST_FIRST,
    CaseResult,
    Finding,
    Impact,
    JobResult,
    Kind,
    Status,
)
from dejarun.common.text import plural
from dejarun.config import Deployment, Job
from dejarun.config.schedules import next_run
from dejarun.report.answers import answer, deadlines, headline
from dejarun.report.model import (
    FORMAT,
    DriftReport,
    Gap,
    GapReason,
    JobView,
    Point,
    ProblemState,
    Row,
    Spend,
)
from dejarun.report.problems import NoticeLog, ProblemLog, known_failures
from dejarun.report.wording import moment
from dejarun.store import Store, StoredRun

_GRACE = timedelta(minutes=10)
_INSTANT = timedelta(microseconds=1)
_MOST_POINTS, _MOST_FINDINGS = 90, 3
_TOO_SHORT = "history_too_short"
_RANK = {status: rank for rank, status in enumerate(WORST_FIRST)}
_TIME_TO_SEND = timedelta(minutes=10)
_STATES = get_args(ProblemState)
_KINDS = list(KINDS)
_IMPACTS: dict[Impact | None, int] = {"breaks": 0, "changes": 1, "none": 3}


class Period(Struct, frozen=True):
    """The runs that one report covers."""

    since: datetime
    # The id of each job's last run in the previous report. Ids are used, not times, so that a run
    # that was unfinished when that report was written falls into this one.
    reported: dict[str, int] | None = None

    @classmethod
    def last_day(cls, now: datetime) -> Self:
        return cls(now - timedelta(days=1))

    def covers(self, run: StoredRun) -> bool:
        if self.reported is None or run.ad_hoc:
            return (run.finished or run.started) > self.since
        return run.id > self.reported.get(run.job, 0)


@dataclass(frozen=True)
class Window:
    """What one report looks at."""

    store: Store
    period: Period
    now: datetime
    zone: tzinfo
    nights: list[date]
    schedules: ScheduleHistory

    @property
    def start(self) -> datetime:
        return datetime.combine(self.nights[0], time(), self.zone)

    @property
    def end(self) -> datetime:
        return self.now + _INSTANT

    def night_of(self, run: StoredRun) -> date:
        return run.started.astimezone(self.zone).date()


class _Grid:
    """The worst status on each night, for a whole job and for each of its cases.

    A run that saw nothing, since the agent was idle, shows only on a night with no other.
    """

    def __init__(self, window: Window) -> None:
        self._window, self._cases = window, dict[str, Row]()
        self._columns = {night: index for index, night in enumerate(window.nights)}
        self._ranks: dict[tuple[str, int], int] = {}  # the rank of each cell's status
        self.overall = self._row("")

    def add(self, run: StoredRun) -> None:
        if (column := self._columns.get(self._window.night_of(run))) is None:
            return
        cases = run.result.cases if run.result else []
        unsettled = [case.saw_nothing for case in cases if case.status != "pass"]
        is_idle = run.state == "finished" and bool(unsettled) and all(unsettled)
        statuses: list[tuple[Row, Status, bool]] = [
            (self.overall, run.status or "inconclusive", is_idle and run.status == "inconclusive")
        ]
        for case in cases:
            if case.name not in self._cases:
                self._cases[case.name] = self._row(case.name)
            statuses.append((self._cases[case.name], case.status, case.saw_nothing))
        for row, status, saw_nothing in statuses:
            rank = len(_RANK) if saw_nothing else _RANK[status]
            if rank <= self._ranks.get((row.case, column), rank):
                self._ranks[row.case, column] = rank
                row.nights[column], row.runs[column] = status, run.id

    def rows(self) -> list[Row]:
        """Sort the rows by latest failure, showing each pattern once before any repeats."""
        seen: Counter[tuple[int, ...]] = Counter()

        def place(row: Row) -> tuple[bool, int, tuple[int, ...]]:
            pattern = tuple(_RANK[status or "pass"] for status in reversed(row.nights))
            seen[pattern] += 1
            return min(pattern) == _RANK["pass"], seen[pattern], pattern

        return sorted(self._cases.values(), key=place)

    def _row(self, case: str) -> Row:
        return Row(case, [None] * len(self._columns), [None] * len(self._columns))


def build(
    deployment: Deployment,
    store: Store,
    now: datetime,
    period: Period,
    *,
    nights: int = 30,
    only: str | None = None,
    troubles: Sequence[str] = (),
) -> tuple[DriftReport, dict[str, int]]:
    """Build a report on every job, or `only` on one. Also returns each job's last run in it."""
    today = now.astimezone(deployment.zone).date()
    dates = [today - timedelta(days=back) for back in reversed(range(nights))]
    schedules = ScheduleHistory(store, deployment, now)
    window = Window(store, period, now, deployment.zone, dates, schedules)
    firing, acceptances = store.open_incidents(only), store.acceptances(only)
    undelivered = list(_undelivered(window))
    report = DriftReport(
        format=FORMAT,
        written=now,
        since=max(period.since, window.start),
        first=period.reported is None,
        timezone=deployment.settings.timezone,
        label=None,
        headline="",
        quiet=False,
        answers=[],
        warnings=[*undelivered, *troubles],
        problems=[],
        gaps=[],
        notices=[],
        nights=dates,
        jobs=[],
        alerts=views(firing, store.silences(now), deployment),
    )
    reported, too_young = dict(period.reported or {}), set()
    jobs = sorted(deployment.jobs.values(), key=lambda job: (_KINDS.index(job.kind), job.name))
    # What a deleted job found still counts.
    for name in dict.fromkeys([*(job.name for job in jobs), *store.jobs()]):
        if only not in (None, name):
            continue
        job, accepted = deployment.jobs.get(name), [x for x in acceptances if x.job == name]
        problems, notices, grid = ProblemLog(accepted, period.since), NoticeLog(), _Grid(window)
        ended, running = list[StoredRun](), None
        for run in _runs_of(name, job.kind if job else None, window):
            if run.state == "running":
                running = run
                continue
            problems.add(run, is_covered := period.covers(run))
            notices.add(run, is_covered)
            grid.add(run)
            reported[name] = max(run.id, reported.get(name, 0))
            if not (is_covered or KINDS[run.kind].has_trials):  # a month of them may fill memory
                ended = [*filter(period.covers, ended)]
            ended.append(run)
        if job is None:
            problems.abandon(now)
        report.problems += problems.problems([x for x in firing if job and x.job == name])
        if job:
            report.notices += notices.notices(accepted)
            _add_job(report, job, ended, running, grid, window)
            if ended and period.covers(ended[-1]) and _TOO_SHORT in _codes(ended[-1].result):
                too_young.add(name)
    report.problems.sort(
        key=lambda one: (not one.is_open, _IMPACTS.get(one.impact, 2), _STATES.index(one.state))
    )
    report.notices.sort(key=lambda notice: not notice.new)
    report.gaps.sort(key=lambda gap: (not gap.blinds, gap.reason == "idle"))
    report.known_failures.sort(key=lambda one: one.since or now)
    report.answers = [answer(kind, report, too_young) for kind in _KINDS]
    alarms = ["alerts are not getting through"] * bool(undelivered) + deadlines(report)
    alarms += [f"the daemon has {plural(len(troubles), 'problem')}"] * bool(troubles)
    report.headline, report.quiet = headline(report, alarms)
    return report, reported


def _add_job(
    report: DriftReport,
    job: Job[Any],
    ended: list[StoredRun],
    running: StoredRun | None,
    grid: _Grid,
    window: Window,
) -> None:
    """Add a job's view, its gaps and its known failures to the report."""
    covered = _across_idle_hours([run for run in ended if window.period.covers(run)])
    before = next((run for run in reversed(ended) if not window.period.covers(run)), None)
    report.gaps += _gaps(job, before, covered, running, window)
    last, schedule = covered[-1] if covered else before, job.spec.schedule
    result = covered[-1].result if covered else None
    cases = result.cases if result else []
    judged = [case for case in cases if result and _has_verdict(case, result)]
    view = JobView(
        name=job.name,
        kind=job.kind,
        schedule=schedule,
        next_run=next_run(schedule, window.now, window.zone) if schedule else None,
        running=bool(running),
        last_run=last.id if last else None,
        last_started=last.started if last else None,
        last_status=outcome(last) if last else None,
        runs=len(covered),
        checked=len(judged),
        failing=[case.name for case in judged if case.status != "pass"],
        unusable=[case.name for case in cases if case.status in ("stale", "error")],
        nights=grid.overall.nights,
        night_runs=grid.overall.runs,
        cases=grid.rows(),
    )
    report.jobs.append(view)
    if job.has_trials:
        view.points = _points(ended, window)
        view.spend, view.spend_in_all = _spent(job.name, window)
        for run in [run for run in ended if run.result and _has_judged(run.result)][-1:]:
            report.known_failures += known_failures(run)


def _across_idle_hours(runs: list[StoredRun]) -> list[StoredRun]:
    """Give each case that saw nothing its newest verdict from these runs instead.

    An agent that nobody uses at night has still been watched all day.
    """
    results = [run.result for run in runs if run.result]
    newest = {one.name: one for each in results for one in each.cases if not one.saw_nothing}
    verdicts = {name: case for name, case in newest.items() if case.status in ("pass", "fail")}

    def filled(result: JobResult) -> JobResult:
        cases = [verdicts.get(one.name, one) if one.saw_nothing else one for one in result.cases]
        return replace(result, cases=cases)

    return [replace(run, result=run.result and filled(run.result)) for run in runs]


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


def _runs_of(job: str, kind: Kind | None, window: Window) -> Iterator[StoredRun]:
    """A job's runs, oldest first, starting with the last one before the first night.

    A run that passed before the period may come without its result: all its cases passed.
    """
    store = window.store
    if kind is None:  # the job has been deleted
        kind = next((run.kind for run in store.history(job, limit=1, light=True)), "canary")
    earlier = store.history(job, limit=1, before=window.start, finished=True)
    yield from (run for run in earlier if run.kind == kind)
    has_trials = KINDS[kind].has_trials
    listed = store.history(job, since=window.start, before=window.end, light=not has_trials)
    runs = [run for run in reversed(listed) if run.kind == kind]
    if has_trials:  # trials fail in runs that pass
        yield from runs
        return
    old = [run for run in runs if run.state == "finished" and not window.period.covers(run)]
    last_old = old[-1] if old else None
    for _, of_night in groupby(runs, window.night_of):
        night = list(of_night)
        last_pass = next((run for run in reversed(night) if run.status == "pass"), None)
        wanted = [
            run
            for run in night
            if run.status != "pass"
            or run is last_pass
            or run is last_old
            or window.period.covers(run)
        ]
        whole = _with_results(wanted, store)
        yield from (whole.get(run.id, run) for run in night)


def _with_results(runs: list[StoredRun], store: Store) -> dict[int, StoredRun]:
    """Load the finished runs with their results, in one query if there are many of them."""
    if len(runs) > 4:
        before = runs[-1].started + _INSTANT
        found = store.history(runs[0].job, since=runs[0].started, before=before)
    else:
        found = [whole for run in runs if (whole := store.run(run.id))]
    # One that ended between the two reads belongs to the next report.
    ended = {run.id for run in runs if run.state != "running"}
    return {run.id: run for run in found if run.id in ended}


def _points(runs: list[StoredRun], window: Window) -> list[Point]:
    """An eval's runs, as the points of its chart."""
    points, versions = [], dict[str, str]()
    for run in runs:
        if not (run.result and (summary := run.result.summary)) or run.state != "finished":
            continue
        changes = {
            name: (versions[name], version)
            for name, version in summary.versions.items()
            if versions.get(name, version) != version
        }
        versions |= summary.versions
        point = Point(
            run.id, run.started, summary.trials, summary.pass_rate, summary.interval, None, changes
        )
        point.watched, point.idle_passes = summary.watched, summary.idle_passes
        point.pass_threshold, point.direct = summary.pass_threshold, summary.direct
        if any(each.is_drift for each in run.result.findings):
            point.drift = "confirmed"
        elif _codes(run.result) & set(SUSPECTED):
            point.drift = "suspect"
        points.append(point)
    return [point for point in points if point.at >= window.start][-_MOST_POINTS:]


def _spent(job: str, window: Window) -> tuple[Spend, Spend]:
    """What an eval spent in the period and in all. Runs by hand and killed runs count too."""
    runs = window.store.history(job, since=window.start, before=window.end, ad_hoc=True)
    costs = [(run, _spent_by(run, window)) for run in runs if run.state != "running"]
    in_period = (cost for run, cost in costs if window.period.covers(run))
    return sum(in_period, Spend()), sum((cost for _, cost in costs), Spend())


def _spent_by(run: StoredRun, window: Window) -> Spend:
    if run.result and (summary := run.result.summary):
        counts = summary.trials
        trials = counts.passed + counts.failed + counts.inconclusive + counts.error
        # The trials of a reference run have no verdict, so the summary does not count them.
        trials += sum(sum(case.actions.values()) for case in run.result.cases if case.reference)
        return Spend(trials, summary.input_tokens, summary.output_tokens, summary.cost)
    finished = window.store.trials(run.id)
    return sum((Spend(1, each.input_tokens, each.output_tokens) for each in finished), Spend())


def _gaps(
    job: Job[Any],
    before: StoredRun | None,
    runs: list[StoredRun],
    running: StoredRun | None,
    window: Window,
) -> list[Gap]:
    """Find the stretches of time for which a job has no verdict.

    `runs` ended in the period, oldest first, and `before` is the one ahead of them.
    """

    def gap(reason: GapReason, message: str, findings: list[Finding] | None = None) -> Gap:
        return Gap(job.name, job.kind, reason, message, findings or [])

    def when(at: datetime) -> str:
        return moment(at, window.zone)

    found, schedules = [], window.schedules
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
    unjudged = [case for case in result.cases if not _has_verdict(case, result)]
    reasons = _reasons(result, unjudged)
    if not result.cases:
        return ("has no cases" if result.status == "inconclusive" else "could not run"), reasons
    if KINDS[result.kind].has_trials:
        # A few cases without a verdict are normal, since some trials always leave the recording.
        if len(unjudged) * 2 <= len(result.cases) and "no_verdict" not in _codes(result):
            return None
    elif not unjudged:
        return ("could not finish", reasons) if result.status == "error" else None
    if len(unjudged) in (0, len(result.cases)):
        return "reached no verdict", reasons
    count = f"{len(unjudged):,} of {plural(len(result.cases), 'case')}"
    return f"reached no verdict on {count}", reasons


def _has_verdict(case: CaseResult, result: JobResult) -> bool:
    """Whether a case's status answers its job's question.

    A stale trace shows that our code changed, and shows nothing about the model.
    """
    stale = case.status == "stale" and KINDS[result.kind].question == "code"
    return stale or case.status in ("pass", "fail")


def _codes(result: JobResult | None) -> set[str]:
    return {finding.code for finding in result.findings} if result else set()


def _reasons(result: JobResult, unjudged: list[CaseResult]) -> list[Finding]:
    own = [
        f
        for f in result.findings
        if not f.code.startswith(("drift_", "behaviour_", "history_", "no_verd"))
    ]
    found = [*own, *(finding for case in unjudged for finding in case.findings[:1])]
    return list({finding.message: finding for finding in found}.values())[:_MOST_FINDINGS]

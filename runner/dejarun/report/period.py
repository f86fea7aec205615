"""Which runs a report covers, and how they are read with as few whole results as will do."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import groupby
from typing import Self

import msgspec
from msgspec import Struct

from dejarun.common.results import KINDS, SUSPECTED, WORST_FIRST, Kind, Status
from dejarun.errors import ConfigError
from dejarun.report.model import Point, Row, Spend
from dejarun.store import Store, StoredRun

_NOTE = ("", "report")  # no job has an empty name
_FORMAT = 1
_FIRST_PERIOD = timedelta(days=1)
_SAME_SITTING = timedelta(hours=1)
_INSTANT = timedelta(microseconds=1)


class Period(Struct, frozen=True):
    """The runs that one report covers."""

    since: datetime
    # Each job's last run in the report before. Ids and not times: a run that was still under
    # way, or still being stored, when that report was written must fall into this one.
    reported: dict[str, int] | None = None

    @classmethod
    def last_day(cls, now: datetime) -> Self:
        return cls(now - _FIRST_PERIOD)

    def covers(self, run: StoredRun) -> bool:
        if self.reported is None or run.ad_hoc:
            return (run.finished or run.started) > self.since
        return run.id > self.reported.get(run.job, 0)


class _Memory(Struct):
    format: int
    covered: Period
    following: Period


def next_period(store: Store, now: datetime) -> Period:
    memory = _recall(store)
    if memory is None or memory.following.since > now:
        return Period.last_day(now)
    # Asking twice, as for the page and then the JSON, should not turn every answer to unknown.
    again = now - memory.following.since < _SAME_SITTING and not any(
        memory.following.covers(run)
        for run in store.latest(light=True).values()
        if run.state != "running"
    )
    return memory.covered if again else memory.following


def remember(store: Store, covered: Period, now: datetime, reported: dict[str, int]) -> None:
    memory = _recall(store)
    if memory is None or (memory.covered, memory.following.reported) != (covered, reported):
        memory = _Memory(_FORMAT, covered, Period(now, reported))
        store.set_note(*_NOTE, msgspec.to_builtins(memory))


def _recall(store: Store) -> _Memory | None:
    if (note := store.note(*_NOTE)) is None:
        return None
    if note["format"] > _FORMAT:
        raise ConfigError(
            f"The record of the last report has format {note['format']}, and this dejarun reads "
            f"format {_FORMAT}. Upgrade dejarun."
        )
    return msgspec.convert(note, _Memory)


@dataclass(frozen=True)
class Window:
    """What one report looks at."""

    store: Store
    period: Period
    now: datetime
    zone: tzinfo
    nights: list[date]

    @property
    def start(self) -> datetime:
        return datetime.combine(self.nights[0], time(), self.zone)

    @property
    def end(self) -> datetime:
        return self.now + _INSTANT

    def night_of(self, run: StoredRun) -> date:
        return run.started.astimezone(self.zone).date()


def runs_of(job: str, kind: Kind, window: Window) -> Iterator[StoredRun]:
    """A job's runs, oldest first, starting with the last one before the first night.

    A run that passed before the period may come without its result: all its cases passed.
    """
    store = window.store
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
        wanted = [
            run
            for run in night
            if run.status != "pass"
            or run is night[-1]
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


MOST_POINTS = 90
_RANK = {status: rank for rank, status in enumerate(WORST_FIRST)}


class Grid:
    """Each case's worst status on each night."""

    def __init__(self, nights: list[date]) -> None:
        self._columns = {night: index for index, night in enumerate(nights)}
        self.overall = Row("", [None] * len(nights), [None] * len(nights))
        self._cases: dict[str, Row] = {}

    def add(self, run: StoredRun, night: date) -> None:
        if (column := self._columns.get(night)) is None:
            return
        _lower(self.overall, column, run.status or "inconclusive", run.id)
        for case in run.result.cases if run.result else ():
            if case.name not in self._cases:
                size = len(self._columns)
                self._cases[case.name] = Row(case.name, [None] * size, [None] * size)
            _lower(self._cases[case.name], column, case.status, run.id)

    def rows(self) -> list[Row]:
        """The latest trouble first, and one of each pattern ahead of the cases that repeat it."""
        seen: Counter[tuple[int, ...]] = Counter()
        order = {}
        for case, row in self._cases.items():
            pattern = tuple(_RANK[status or "pass"] for status in reversed(row.nights))
            order[case] = (min(pattern) == _RANK["pass"], seen[pattern], pattern)
            seen[pattern] += 1
        return [self._cases[case] for case in sorted(order, key=order.__getitem__)]


def _lower(row: Row, column: int, status: Status, run: int) -> None:
    known = row.nights[column]
    if known is None or _RANK[status] <= _RANK[known]:
        row.nights[column], row.runs[column] = status, run


class PassRates:
    """An eval's runs, as the points of its chart."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._versions: dict[str, str] = {}

    def add(self, run: StoredRun) -> None:
        if not (run.result and (summary := run.result.summary)) or run.state != "finished":
            return
        changes = {
            name: (self._versions[name], version)
            for name, version in summary.versions.items()
            if self._versions.get(name, version) != version
        }
        self._versions |= summary.versions
        codes = {finding.code for finding in run.result.findings}
        point = Point(
            run.id, run.started, summary.trials, summary.pass_rate, summary.interval, None, changes
        )
        point.watched, point.idle_passes = summary.watched, summary.idle_passes
        point.pass_threshold, point.direct = summary.pass_threshold, summary.direct
        if any(each.is_drift for each in run.result.findings):
            point.drift = "confirmed"
        elif codes & set(SUSPECTED):
            point.drift = "suspect"
        self._points.append(point)

    def points(self, window: Window) -> list[Point]:
        return [point for point in self._points if point.at >= window.start][-MOST_POINTS:]


def spent(job: str, window: Window) -> tuple[Spend, Spend]:
    """What an eval spent in the period and in all. Runs by hand and killed runs count too."""
    runs = window.store.history(job, since=window.start, before=window.end, ad_hoc=True)
    costs = [(run, _spent_by(run, window)) for run in runs if run.state != "running"]
    return (
        total(cost for run, cost in costs if window.period.covers(run)),
        total(cost for _, cost in costs),
    )


def _spent_by(run: StoredRun, window: Window) -> Spend:
    if run.result and (summary := run.result.summary):
        counts = summary.trials
        trials = counts.passed + counts.failed + counts.inconclusive + counts.error
        return Spend(trials, summary.input_tokens, summary.output_tokens, summary.cost)
    return total(Spend(1, t.input_tokens, t.output_tokens) for t in window.store.trials(run.id))


def total(spends: Iterable[Spend]) -> Spend:
    whole = Spend()
    for spend in spends:
        whole.trials += spend.trials
        whole.input_tokens += spend.input_tokens
        whole.output_tokens += spend.output_tokens
        if spend.cost is not None:
            whole.cost = (whole.cost or 0) + spend.cost
    return whole

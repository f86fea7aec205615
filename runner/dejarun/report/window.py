"""One job's recent runs, with only the results that tell more than their status does."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import groupby

from dejarun.kinds import KINDS
from dejarun.report.period import Period
from dejarun.results import Kind
from dejarun.store import Store, StoredRun

_INSTANT = timedelta(microseconds=1)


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
    """Oldest first, starting with the last one before the first night.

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
    """One query for many runs of a night, and a query each for a few."""
    if len(runs) > 4:
        before = runs[-1].started + _INSTANT
        found = store.history(runs[0].job, since=runs[0].started, before=before)
    else:
        found = [whole for run in runs if (whole := store.run(run.id))]
    # One that ended between the two reads belongs to the next report.
    ended = {run.id for run in runs if run.state != "running"}
    return {run.id: run for run in found if run.id in ended}

"""Which runs a report covers."""

from datetime import datetime, timedelta
from typing import Self

import msgspec
from msgspec import Struct

from dejarun.errors import ConfigError
from dejarun.store import Store, StoredRun

_NOTE = ("", "report")  # no job has an empty name
_FORMAT = 1
_FIRST_PERIOD = timedelta(days=1)
_SAME_SITTING = timedelta(hours=1)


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

"""The history of each job's schedule, kept so that an edit does not make past runs look late."""

from datetime import datetime, timedelta

import msgspec

from dejarun.config import Deployment
from dejarun.config.schedules import next_run
from dejarun.config.specs.settings import time_zone
from dejarun.store import Store

_NOTE = ("", "schedules.1")  # the number is the note's format
_MOST_KEPT = 20
_INSTANT = timedelta(seconds=1)


class _Entry(msgspec.Struct, array_like=True):
    seen: datetime  # when dejarun first ran with this schedule; the edit may have been earlier
    schedule: str | None
    zone: str

    def due_after(self, moment: datetime) -> datetime | None:
        return next_run(self.schedule, moment, time_zone(self.zone)) if self.schedule else None


class ScheduleHistory:
    """The stored schedules of a deployment's jobs, followed by today's."""

    def __init__(self, store: Store, deployment: Deployment, now: datetime) -> None:
        self._store = store
        self._stored = msgspec.convert(store.note(*_NOTE, {}), dict[str, list[_Entry]])
        self._entries = {}
        for name, job in deployment.jobs.items():
            entries = self._stored.get(name, [])[-_MOST_KEPT:]
            today = job.spec.schedule, deployment.settings.timezone
            is_new = not entries or (entries[-1].schedule, entries[-1].zone) != today
            self._entries[name] = [*entries, _Entry(now, *today)] if is_new else entries

    def save(self) -> None:
        if self._entries != self._stored:
            self._store.set_note(*_NOTE, msgspec.to_builtins(self._entries))

    def first_seen(self, job: str) -> datetime | None:
        return self._stored[job][0].seen if job in self._stored else None

    def due(self, job: str, after: datetime, until: datetime) -> datetime | None:
        """Return when the next run after `after` was due, given the edits made until `until`."""
        first, *edits = self._entries[job]
        due = first.due_after(after)
        for edit in edits:
            if edit.seen <= after:
                due = edit.due_after(after)
            elif edit.seen <= until:
                # The edit may have come just in time to call off the run that was due.
                due = edit.due_after(min(edit.seen, due - _INSTANT) if due else edit.seen)
        return due

"""Look-ups that the pages and the API share."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import TypeVar, get_args

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from dejarun.alerts.oncall import AlertView, id_starts, views
from dejarun.common.durations import parse_duration
from dejarun.common.text import composed
from dejarun.config import Deployment
from dejarun.errors import TraceError
from dejarun.operations.mark import Evals, Uptake
from dejarun.operations.traces import TraceLookup
from dejarun.report import Archive, ReportEntry
from dejarun.runtime.context import Clock
from dejarun.store import Store, StoredRun
from dejarun.trace.events import RunStatus, Trace
from dejarun.trace.storage.folder import Page

T = TypeVar("T")

STATUSES: dict[str, RunStatus] = {status: status for status in get_args(RunStatus)}


@dataclass(frozen=True)
class Reads:
    """Finds the runs, alerts, traces and reports that a request names.

    `deployment` is asked at each request, so that a reload applies at once.
    """

    deployment: Callable[[], Deployment]
    store: Store
    clock: Clock

    def run(self, text: str) -> StoredRun:
        is_id = text.isascii() and text.isdigit() and len(text) < 20
        run = self.store.run(int(text)) if is_id else None
        return found(run, "There is no such run. Retention may have removed it.")

    def lookup(self) -> TraceLookup:
        return TraceLookup(self.deployment())

    def trace(self, trace_id: str) -> Trace:
        """The trace with an id. No part of a request ever becomes part of a path."""
        traces = self.lookup()
        with suppress(TraceError):
            return traces.read(traces.with_id(trace_id)[0])
        raise HTTPException(404, "No single trace has that id. Retention may have removed it.")

    def report(self, name: str, suffix: str = "json") -> Path:
        return found(Archive(self.deployment()).file(name, suffix), "There is no such report.")

    def reports(self, before: str | None, size: int) -> tuple[list[ReportEntry], str | None]:
        archive = Archive(self.deployment())
        names, following = paged(archive.ids(), str, before, size)
        return [*map(archive.entry, names)], following

    def alert(self, prefix: str, *, resolved: bool = False) -> AlertView:
        """Find an open alert by the start of its id, or with `resolved` a closed one too."""
        store = self.store
        alerts = [one for one in store.open_incidents() if id_starts(one.id, prefix)]
        if is_over := resolved and not alerts:
            alerts = [one for one in store.resolved_incidents() if id_starts(one.id, prefix)]
        if len(alerts) != 1:
            raise HTTPException(404, "No single open alert has that id. It may be resolved.")
        accepted = store.acceptances(alerts[0].job) if is_over else []
        return views(alerts, store.silences(self.clock()), self.deployment(), accepted)[0]

    def uptake(self, trace: Trace, *, rehearse: bool = False) -> list[Uptake]:
        """List how each eval uses a failed production run. Any other trace gets an empty list."""
        if trace.status != "failed" or trace.header.origin:
            return []
        return Evals(self.deployment(), self.store, self.clock(), rehearse=rehearse).uptake(trace)

    def traces(self, query: QueryParams, size: int) -> tuple[Page, list[str]]:
        """A page of production traces, and what could not be read."""
        given = {key: value.strip() for key, value in query.items() if value.strip()}
        if "status" in given and given["status"] not in STATUSES:
            raise HTTPException(400, f"status: use one of {', '.join(STATUSES)}.")
        folder = self.lookup().folder
        page = folder.page(
            STATUSES.get(given.get("status", "")),
            given.get("before"),
            size,
            agent=given.get("agent"),
            tags=tuple(composed(tag.strip()) for tag in query.getlist("tag") if tag.strip()),
            since=self.moment(given, "since"),
            until=self.moment(given, "until"),
            search=given.get("q"),
            inputs=True,
        )
        return page, folder.unreadable

    def moment(self, query: Mapping[str, str], key: str) -> datetime | None:
        """Read a parameter as a day, a time or an age. `until` includes its whole day."""
        if not (text := query.get(key, "").strip()):
            return None
        zone = self.deployment().zone
        with suppress(ValueError, OverflowError):
            day = date.fromisoformat(text) + timedelta(days=key == "until")
            return datetime.combine(day, time(), zone).astimezone(UTC)
        with suppress(ValueError, OverflowError):
            at = datetime.fromisoformat(text)
            return at.replace(tzinfo=at.tzinfo or zone).astimezone(UTC)
        with suppress(ValueError, OverflowError):
            return self.clock() - parse_duration(text)
        raise HTTPException(
            400, f"{key}: write a day as 2027-01-31, a time in ISO 8601, or an age as 2h."
        )


def paged(
    items: list[T], key: Callable[[T], str], before: str | None, size: int
) -> tuple[list[T], str | None]:
    """The page of items after the one whose key is `before`, and the next page's `before`."""
    keys = [*map(key, items)]
    start = keys.index(before) + 1 if before is not None and before in keys else 0
    return items[start : start + size], keys[start + size - 1] if keys[start + size :] else None


def found(value: T | None, otherwise: str) -> T:
    if value is None:
        raise HTTPException(404, otherwise)
    return value

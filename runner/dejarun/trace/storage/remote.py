"""A TraceFolder whose traces are in an object store."""

import builtins
import os
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import dropwhile, islice

import msgspec

from dejarun.errors import TraceError
from dejarun.trace.events import Header, Mark, why_missing
from dejarun.trace.reader import as_text, header_in, parse_trace
from dejarun.trace.sinks import FileSink
from dejarun.trace.storage import index as layout
from dejarun.trace.storage.bucket import Bucket
from dejarun.trace.storage.folder import Page, TraceFolder, checked_url
from dejarun.trace.storage.index import Details, Entry, Index, safe_id, stamp_of, trace_key
from dejarun.trace.storage.spool import Spool, ship
from dejarun.trace.storage.summary import Ends, Query

_LOCATION = re.compile(rf"(?P<url>.+)/{layout.TRACES}/{layout.TRACE.pattern}")
_WHOLE_ID = re.compile(r"[0-9a-f]{16}")
_MOST_ARRIVALS = 5000
_UPLOAD_WAITS = (0.5, 1.0, 1.5)


class RemoteFolder(TraceFolder):
    """The traces under a URL.

    Writing goes to the spool. Reading a trace looks there too; a listing does not.
    """

    is_remote = True
    _policy = layout.POLICY

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = checked_url(os.fspath(location))
        self.unreadable = []
        self._spool = Spool.of(self.location)

    @property
    def _bucket(self) -> Bucket:
        return Bucket(self.location)

    def create(
        self,
        header: Header,
        at: datetime | None = None,
        retention: timedelta | None = None,
        max_disk: int | None = None,
    ) -> FileSink:
        sink = self._spool.create(stamp_of(at or header.started), safe_id(header.id))
        ship(self.location, self._spool, retention, max_disk)
        return sink

    def upload(self, data: bytes) -> str:
        """Stores a whole trace at once, for a caller that can wait: a full spool drops traces."""
        header = header_in(data, "a new trace")
        ends = Ends.of(parse_trace(data, location := self._location_of(header.id)))
        entry = Entry.of(ends.summary, ends.summary.status, stamp_of(_arrived(header)))
        self._bucket.put(trace_key(entry.id), data)
        self._bucket.put(entry.key, msgspec.json.encode(Details.of(ends)))
        return location

    def _saved_at(self, sink: FileSink, header: Header) -> str:
        return self._location_of(header.id)

    def _location_of(self, run_id: str) -> str:
        return f"{self.location}/{trace_key(run_id)}"

    def check(self) -> None:
        """Raise BucketError unless the store can be listed."""
        self._bucket.folders(layout.RUNS)

    def text_of(self, run_id: str) -> str:
        """The text of a trace, with its marks appended as they are in a local trace."""
        source, index = self._location_of(run_id), Index(self._bucket)
        data = self._spool.read(run_id) or self._bucket.get(trace_key(run_id))
        if not data:
            raise TraceError(f"{source}: there is no such trace. Retention may have removed it.")
        text = as_text(data, source)
        started = _arrived(header_in(text, source))
        try:
            marks = self._bucket.each(index.details, index.marks(run_id, started))
        except msgspec.MsgspecError as error:
            raise TraceError(f"{source}: a mark cannot be read ({error}). Remove it.") from None
        for mark in filter(None, marks):
            text = _with_line(text, mark.mark_line)
        return text

    def _select(self, query: Query, before: str | None, size: int | None, *, paged: bool) -> Page:
        index = Index(self._bucket)
        self.unreadable = index.unreadable
        runs = index.runs(query)
        if before:
            runs = islice(dropwhile(lambda entry: entry.id != before, runs), 1, None)
        # An entry's name settles its time and status. Other filters take a look at one more run.
        is_filtered = bool(query.agent or query.tags or query.search)
        found = index.summaries(runs, query, size and size + (paged and is_filtered))
        more = len(found) > len(found[:size]) or (
            paged and next(runs, None) is not None and not is_filtered
        )
        return Page(found[:size], more, total=None)

    def agents(self) -> builtins.list[str]:
        """The names of the agents in the newest runs."""
        return sorted({row.agent for row in self.list(limit=200) if row.agent})

    def arrivals(self, agent: str, since: datetime | None) -> builtins.list[tuple[datetime, str]]:
        """The arrival time and location of the newest traces only, since each costs a request."""
        rows = self.list(agent, since=since, limit=_MOST_ARRIVALS)
        return sorted(((row.arrived, row.location) for row in rows), reverse=True)

    def pack(self, now: datetime) -> None:
        Index(self._bucket).pack(now)

    def ids(self, prefix: str) -> dict[str, str]:
        if prefix != safe_id(prefix):
            return {}
        # The spool first: a trace leaves it only once it is in the store.
        ids = {each for each in self._spool.ids() if each.startswith(prefix)}
        names = map(layout.TRACE.fullmatch, self._bucket.names(layout.TRACES, prefix))
        ids |= {name["id"] for name in names if name}
        return {self._location_of(each): each for each in ids}

    def find_to_mark(self, prefix: str) -> str:
        """Find the trace to mark, waiting briefly for its upload.

        Feedback can reach one host before the trace has left another.
        """
        if why_missing(prefix):  # most likely it never will, so it is not waited for
            return self.find(prefix)
        for seconds in (0, *_UPLOAD_WAITS) if _WHOLE_ID.fullmatch(prefix) else (0,):
            time.sleep(seconds)
            if len(found := self.ids(prefix)) == 1:
                return min(found)
            if found:
                return self.find(prefix)  # which names them
        raise TraceError(
            f'{self.location}: no trace has an id that starts with "{prefix}". If its host '
            "has yet to upload it, mark it again later. See: dejarun traces list"
        )

    def append_mark(self, run_id: str, line: bytes) -> None:
        """Store a mark as an object of its own, so that none can overwrite another."""
        mark = msgspec.json.decode(line, type=Mark)
        text = _with_line(self.text_of(run_id), line.decode())
        ends = Ends.of(parse_trace(text, self._location_of(run_id)))
        run, at = ends.summary, mark.at or datetime.now(UTC)
        entry = Entry.of(run, layout.mark_kind(at, run.status), stamp_of(run.arrived))
        details = Details.of(ends)
        details.call, details.at, details.mark = mark.call, at, line.decode()
        self._bucket.put(entry.key, msgspec.json.encode(details))

    def rewrite(self, run_id: str, data: bytes) -> None:
        """Replace a trace with a more redacted one.

        The index holds some of a run's words too, so its entries are made again.
        """
        bucket, location = self._bucket, self._location_of(run_id)
        if self._spool.read(run_id):
            raise TraceError(f"{location}: it is still being uploaded. Redact it in a moment.")
        index, started = Index(bucket), _arrived(parse_trace(data, location).header)
        marks, lines = index.marks(run_id, started), data.splitlines(keepends=True)
        own = len(lines) - len(marks)
        bucket.put(trace_key(run_id), b"".join(lines[:own]))
        entries = [(entry, own) for entry in index.entries(run_id, started)]
        for old, count in [*entries, *((mark, own + at) for at, mark in enumerate(marks, 1))]:
            ends = Ends.of(parse_trace(b"".join(lines[:count]), location))
            kind = old.kind if old.is_mark else ends.summary.status
            details, entry = Details.of(ends), Entry.of(ends.summary, kind, old.stamp)
            if old.is_mark:
                mark = msgspec.json.decode(lines[count - 1], type=Mark)
                details.call, details.at = mark.call, mark.at
                details.mark = lines[count - 1].decode()
            bucket.put(entry.key, msgspec.json.encode(details))
            bucket.remove([old.key] if old.key != entry.key else [])
        bucket.remove([layout.pack_key(layout.hour_of(stamp_of(started)))])

    def sizes(self) -> dict[str, int]:
        return {}  # a bucket has no max_disk

    def _get(self, name: str) -> bytes | None:
        return self._bucket.get(name) or None

    def _put(self, name: str, data: bytes) -> None:
        self._bucket.put(name, data)

    def prune_as_declared(self, retention: timedelta | None, now: datetime) -> None:
        """Remove old traces in whole days, and a day late.

        Where a daemon prunes as well, the recorders then find nothing left to list.
        """
        cutoff = (now - (retention or self.declared()[0])).astimezone(UTC)
        midnight = cutoff.replace(hour=0, minute=0, second=0, microsecond=0)
        self.prune(timedelta(days=1), midnight)

    def prune(
        self,
        retention: timedelta,
        now: datetime,
        keep: Iterable[str | os.PathLike[str]] = (),
        *,
        dry_run: bool = False,
    ) -> builtins.list[str]:
        kept = {found["id"] for each in keep if (found := _LOCATION.fullmatch(os.fspath(each)))}
        kept.update(self.policy().watched)
        removed = Index(self._bucket).prune(now - retention, kept, dry_run=dry_run)
        return [self._location_of(run_id) for run_id in removed]


def _arrived(header: Header) -> datetime:
    return header.imported.at if header.imported else header.started


def _with_line(text: str, line: str) -> str:
    return text + line if text.endswith("\n") else f"{text}\n{line}"


def holder(location: str) -> tuple[RemoteFolder, str]:
    """The folder that a trace's URL lies in, and the trace's id."""
    if not (found := _LOCATION.fullmatch(checked_url(location))):
        raise TraceError(
            f"{location}: this is not the URL of a trace. Give an id from: dejarun traces list"
        )
    return RemoteFolder(found["url"]), found["id"]

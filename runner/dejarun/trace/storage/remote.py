"""A TraceFolder whose traces are in an object store."""

import builtins
import os
import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import dropwhile, islice
from typing import Self

import msgspec

from dejarun.errors import TraceError
from dejarun.trace.events import Header, why_missing
from dejarun.trace.reader import as_text, header_in, parse_trace
from dejarun.trace.sinks import FileSink
from dejarun.trace.storage.bucket import Bucket
from dejarun.trace.storage.folder import MOST_ARRIVALS, Page, Paths, TraceFolder, checked_url
from dejarun.trace.storage.index import (
    POLICY,
    RUNS,
    TRACES,
    Entry,
    Index,
    safe_id,
    stamp_of,
    trace_key,
)
from dejarun.trace.storage.spool import Spool, ship
from dejarun.trace.storage.summary import Ends, Query

_TRACE = re.compile(r"(?P<id>[\w-]+)\.jsonl")
_LOCATION = re.compile(rf"(?P<url>.+)/{TRACES}/{_TRACE.pattern}")
_WHOLE_ID = re.compile(r"[0-9a-f]{16}")
_UPLOAD_WAITS = (0.5, 1.0, 1.5)


class RemoteFolder(TraceFolder):
    """The traces under a URL.

    Writing goes to the spool. Reading a trace looks there too; a listing does not.
    """

    is_remote = True
    most_read: int = 5000
    _policy = POLICY

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = checked_url(os.fspath(location))
        self.unreadable = []
        self._spool = Spool.of(self.location)
        self._unnamed: dict[str, Entry] = {}  # the arrivals whose tags are too long for a name

    @classmethod
    def holding(cls, location: str) -> Self:
        """The folder that holds the trace at a URL."""
        return cls(_parts(location)["url"])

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
        """Upload a whole trace now. This skips the spool, which drops traces when it is full."""
        location = self._location_of(header_in(data, "a new trace").id)
        ends = Ends.of(parse_trace(data, location))
        Index(self.location).upload(data, ends, stamp_of(ends.summary.arrived))
        return location

    def _saved_at(self, sink: FileSink, header: Header) -> str:
        return self._location_of(header.id)

    def _location_of(self, run_id: str) -> str:
        return f"{self.location}/{trace_key(run_id)}"

    def check(self) -> None:
        """Raise BucketError unless the store can be listed."""
        self._bucket.folders(RUNS)

    def text(self, location: str) -> str:
        """The text of a trace, with its marks appended as they are in a local trace."""
        run_id, index = _parts(location)["id"], Index(self.location)
        data = self._spool.read(run_id) or index.bucket.get(trace_key(run_id))
        if not data:
            raise TraceError(f"{location}: there is no such trace. Retention may have removed it.")
        text = as_text(data, location)
        header = header_in(text, location)
        arrived = header.imported.at if header.imported else header.started
        try:
            marks = index.bucket.each(index.details, index.entries(run_id, arrived, marks=True))
        except msgspec.MsgspecError as error:
            raise TraceError(f"{location}: a mark cannot be read ({error}). Remove it.") from None
        for mark in filter(None, marks):
            text = _with_line(text, mark.mark_line)
        return text

    def _select(self, query: Query, before: str | None, size: int | None, *, paged: bool) -> Page:
        index = Index(self.location)
        self.unreadable = index.unreadable
        runs = index.runs(query)
        if before:
            runs = islice(dropwhile(lambda entry: entry.id != before, runs), 1, None)
        # Names give time and status. With other filters, read one more run to see if more follow.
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
        """List an agent's traces among the newest runs, from the names in the index alone.

        In a large bucket the listing ends once it reaches `since`, or has enough traces.
        """
        found: builtins.list[tuple[datetime, str]] = []
        for count, entry in enumerate(Index(self.location).runs(Query())):
            if count >= MOST_ARRIVALS and (
                len(found) >= self.most_read or (since and entry.started < since)
            ):
                break
            with suppress(ValueError, msgspec.MsgspecError):  # a listing reports a damaged entry
                if not (named := entry.named_details()) or named.agent == agent:
                    found.append((entry.started, location := self._location_of(entry.id)))
                    if not named:
                        self._unnamed[location] = entry
        return found

    def without_others(
        self, agent: str, arrivals: builtins.list[tuple[datetime, str]]
    ) -> builtins.list[tuple[datetime, str]]:
        """Read the entries whose names give no agent, newest first, until enough are its own."""
        unnamed = (self._unnamed[at] for _, at in arrivals if at in self._unnamed)
        rows = Index(self.location).summaries(unnamed, Query(agent), self.most_read)
        kept = {row.location for row in rows} | {self._location_of(each.id) for each in unnamed}
        return [each for each in arrivals if each[1] in kept or each[1] not in self._unnamed]

    def pack(self, now: datetime) -> None:
        Index(self.location).pack(now)

    def ids(self, prefix: str) -> dict[str, str]:
        if prefix != safe_id(prefix):
            return {}
        # The spool first: a trace leaves it only once it is in the store.
        ids = {each for each in self._spool.ids() if each.startswith(prefix)}
        names = map(_TRACE.fullmatch, self._bucket.names(TRACES, prefix))
        ids |= {name["id"] for name in names if name}
        return {self._location_of(each): each for each in ids}

    def find_to_mark(self, prefix: str) -> str:
        """Find the trace to mark, waiting briefly for its upload.

        Feedback can reach one host before the trace has left another.
        """
        if why_missing(prefix):  # it will probably never arrive, so do not wait
            return self.find(prefix)
        for seconds in (0, *_UPLOAD_WAITS) if _WHOLE_ID.fullmatch(prefix) else (0,):
            time.sleep(seconds)
            if len(found := self.ids(prefix)) == 1:
                return min(found)
            if found:
                return self.find(prefix)  # raises an error that lists the matches
        raise TraceError(
            f'{self.location}: no trace has an id that starts with "{prefix}". If its host '
            "has yet to upload it, mark it again later. See: dejarun traces list"
        )

    def append_mark(self, location: str, line: bytes) -> None:
        marked = parse_trace(_with_line(self.text(location), line.decode()), location)
        Index(self.location).add_mark(Ends.of(marked), line)

    def rewrite(self, location: str, data: bytes) -> None:
        """Replace a trace, and its entries too, since they hold some of its words."""

        def ends(count: int) -> Ends:
            return Ends.of(parse_trace(b"".join(lines[:count]), location))

        run_id, index = _parts(location)["id"], Index(self.location)
        if self._spool.read(run_id):
            raise TraceError(f"{location}: it is still being uploaded. Redact it in a moment.")
        lines = data.splitlines(keepends=True)
        arrived = ends(len(lines)).summary.arrived
        marks = index.entries(run_id, arrived, marks=True)
        own = len(lines) - len(marks)
        if not all(line.startswith(b'{"type":"mark"') for line in lines[own:]):
            raise TraceError(f"{location}: it was marked meanwhile. Try again.")
        run = ends(own)
        index.bucket.put(trace_key(run_id), b"".join(lines[:own]))
        runs = index.entries(run_id, arrived, marks=False)
        new = [index.put(run, old.stamp, run.summary.status) for old in runs]
        for count, old in enumerate(marks, own + 1):
            new.append(index.put(ends(count), old.stamp, old.kind, lines[count - 1]))
        index.bucket.remove([old.key for old in runs + marks if old not in new])
        index.unpack(arrived)

    def _get(self, name: str) -> bytes | None:
        return self._bucket.get(name) or None

    def _put(self, name: str, data: bytes) -> None:
        self._bucket.put(name, data)

    def prune_as_declared(self, retention: timedelta | None, now: datetime) -> None:
        """Remove old traces in whole days, and a day late.

        Where a daemon also prunes, it gets there first, so recorders have nothing to list.
        """
        cutoff = (now - (retention or self.policy().retention)).astimezone(UTC)
        midnight = cutoff.replace(hour=0, minute=0, second=0, microsecond=0)
        self.prune(timedelta(days=1), midnight)

    def prune(
        self, retention: timedelta, now: datetime, keep: Paths = (), *, dry_run: bool = False
    ) -> builtins.list[str]:
        kept = {found["id"] for each in keep if (found := _LOCATION.fullmatch(os.fspath(each)))}
        kept.update(self.policy().watched)
        removed = Index(self.location).prune(now - retention, kept, dry_run=dry_run)
        return [self._location_of(run_id) for run_id in removed]


def _with_line(text: str, line: str) -> str:
    return text + line if text.endswith("\n") else f"{text}\n{line}"


def _parts(location: str) -> re.Match[str]:
    """Split a trace's URL into its folder's URL and its id."""
    if not (found := _LOCATION.fullmatch(checked_url(location))):
        raise TraceError(
            f"{location}: this is not the URL of a trace. Give an id from: dejarun traces list"
        )
    return found

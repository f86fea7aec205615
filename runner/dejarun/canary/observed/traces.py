"""The production runs that an observed case reads.

The case's note lists each tool's newest runs. So a run of the job reads those and the traces that
came since, newest first, and stops once every tool has enough. It also reads an even sample of all
that came since, to see a change that has already passed. A trace's time does not say when it
reached the folder, so the note also says which traces were there.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from heapq import heappush, heappushpop
from itertools import islice, pairwise
from zlib import crc32

import msgspec

from dejarun.canary.baseline import RunStamp, Watched
from dejarun.canary.endpoints import split_source
from dejarun.canary.findings import interrupted, no_verdict
from dejarun.canary.observed.judging import JUDGED, STREAK, SourceRun, sources_in
from dejarun.config import Deployment
from dejarun.errors import TraceError
from dejarun.trace import storage
from dejarun.trace.reader import parse_header
from dejarun.trace.storage.folder import MOST_ARRIVALS

_LEARNED_FROM = 200  # how many of a tool's newest runs it is learned from
_SAMPLED = 500  # how many of the new traces are sampled
_MOST_BETWEEN = 20  # known traces to read between two late ones
_LEAST_READ = 1000  # new traces that are always read, to find tools not yet known
_TRIED = 20  # new traces to try before reporting that none is readable
_LONG_RUN = timedelta(hours=6)  # traces this recent are read again, as they may have grown
_TOOL_NAME = re.compile(rb'"kind": ?"(?:tool|mcp)", ?"name": ?("[^"\\]*(?:\\.[^"\\]*)*")')


class Note(msgspec.Struct):
    """What a case remembers between runs. It holds no value from a trace."""

    agent: str
    globs: list[str]
    read_until: datetime | None = None
    newest: dict[str, list[tuple[datetime, str]]] = {}  # by tool: each run's start and location
    learned: dict[str, Watched] = {}  # the sources that the baseline file lacks
    onsets: dict[str, tuple[RunStamp, RunStamp]] = {}  # by finding: the runs before and after
    listed: bytes | None = None  # the checksum of each trace's name, from the last check


class ProductionTraces:
    """The agent's runs in production, each read only when it is needed."""

    def __init__(self, deployment: Deployment, note: Note) -> None:
        self._folder = storage.open(deployment.settings.traces.dir)
        self.note = note
        self._agent = note.agent
        self._arrived: list[tuple[datetime, str]] = []  # the traces since the last check
        self._listed: list[tuple[datetime, str]] = []  # all of them, newest first
        self._checked_until = note.read_until
        self._parsed: dict[str, dict[str, SourceRun]] = {}
        self._started: dict[str, datetime] = {}
        self.fresh: set[str] = set()  # the ids of the runs that no earlier run of the job saw
        self._known = {location for runs in note.newest.values() for _, location in runs}

    def catch_up(self, now: datetime, watched: Collection[str], stop: Callable[[], bool]) -> None:
        """Add the traces since the last check to the note, newest first. Raises CaseAborted."""
        note = self.note
        heaps = {tool: sorted(runs) for tool, runs in note.newest.items()}
        heaps |= {tool: [] for tool in watched if tool not in heaps}
        try:
            if ":" in note.agent and not self._folder.list(note.agent, limit=1):
                self._agent = note.agent.rpartition(":")[2]  # a suite names it as module:name
            recent = note.read_until and note.read_until - _LONG_RUN
            arrivals = self._folder.arrivals(self._agent, recent)[:MOST_ARRIVALS]
        except TraceError as error:
            raise no_verdict("error", "bad_case", str(error)) from None
        self._listed, new = arrivals, self._take_new(arrivals)
        unread = [x for x in arrivals if x[1] in new or (recent and x[0] >= recent)]
        unread = self._folder.without_others(self._agent, unread)
        self._arrived = [x for x in unread if x[1] in new]
        for count, (arrived, location) in enumerate(unread[: self._folder.most_read]):
            if count % _LEAST_READ == 0 and count:
                if stop():
                    raise interrupted()
                # A run began no later than it arrived.
                if all(
                    sum(started > arrived for started, _ in heap) >= runs_needed(tool, watched)
                    for tool, heap in heaps.items()
                ):
                    break
            for tool in self._tools_in(location):
                heap, entry = heaps.setdefault(tool, []), (self._started[location], location)
                if location not in self._known or entry not in heap:
                    (heappushpop if len(heap) == _LEARNED_FROM else heappush)(heap, entry)
        note.newest = {tool: sorted(heap, reverse=True) for tool, heap in heaps.items() if heap}
        note.read_until = min(arrivals[0][0], now) if arrivals else note.read_until

    def _take_new(self, arrivals: list[tuple[datetime, str]]) -> set[str]:
        """Note the traces that are there, and return those that were not at the last check."""
        note = self.note
        names = (at.rpartition("/")[2].encode(errors="surrogateescape") for _, at in arrivals)
        sums = [crc32(name).to_bytes(4) for name in names]
        # A note from an earlier release has only its time to go by.
        before = b"".join(sums) if note.listed is None else note.listed
        known = {before[n : n + 4] for n in range(0, len(before), 4)}
        note.listed = b"".join(sums) or note.listed  # an unmounted folder may come back
        return {
            location
            for (time, location), checksum in zip(arrivals, sums, strict=True)
            if checksum not in known or not note.read_until or time > note.read_until
        }

    def _tools_in(self, location: str) -> set[str]:
        """Find the tools that a trace calls, without parsing it, which is twenty times slower."""
        try:
            if self._folder.is_remote:
                data = storage.text(location).encode()
            else:
                with open(location, "rb", buffering=0) as file:
                    data = file.read()
            if not data.startswith(b'{"'):  # saved by an editor
                data = storage.text(location).lstrip().encode()
            header = parse_header(data[: data.find(b"\n")], location)
            self._started[location] = header.started
            if header.agent != self._agent or header.origin:
                return set()
            return set(filter(self.is_chosen, map(json.loads, set(_TOOL_NAME.findall(data)))))
        except (TraceError, OSError, ValueError):  # pruned meanwhile, or damaged
            return set()

    def is_chosen(self, tool: str) -> bool:
        globs = self.note.globs
        return not globs or any(glob == tool or fnmatchcase(tool, glob) for glob in globs)

    def _read(self, location: str) -> dict[str, SourceRun]:
        if location not in self._parsed:
            self._parsed[location] = {}
            with suppress(TraceError):
                self._parsed[location] = sources_in(trace := storage.read(location))
                self.fresh |= set() if location in self._known else {trace.header.id}
        return self._parsed[location]

    def check_readable(self) -> None:
        """Raise CaseAborted if there are new traces, and none of them can be read."""
        errors = []
        for _, location in self._arrived[:_TRIED]:
            try:
                storage.read(location)
                return
            except TraceError as error:
                errors.append(error)
        if errors:
            raise no_verdict("error", "trace_unreadable", f"no new trace can be read: {errors[0]}")

    def sample(self, since: datetime) -> dict[str, list[tuple[datetime, str]]]:
        """Runs spread evenly over those that are new and came after `since`, by tool."""
        new = [location for arrived, location in self._arrived if arrived > since]
        chosen, found = new[:: 1 + len(new) // _SAMPLED], defaultdict(list)
        self._known.update(between := self._between_late(set(chosen)))
        for location in (*chosen, *between):
            for tool in self._tools_in(location):
                found[tool].append((self._started[location], location))
        return found

    def _between_late(self, chosen: set[str]) -> list[str]:
        """Some traces that were seen before, from each gap between the late ones of a sample.

        Runs that fail are often slow, so the late ones alone could look like a streak.
        """
        until, listed = self._checked_until, self._listed
        late = [
            n for n, (time, at) in enumerate(listed) if at in chosen and until and time <= until
        ]
        if len(late) < STREAK:
            return []
        new, most = {at for _, at in self._arrived}, min(_MOST_BETWEEN, 1 + _SAMPLED // len(late))
        gaps = ((at for _, at in listed[a + 1 : b] if at not in new) for a, b in pairwise(late))
        return [location for gap in gaps for location in islice(gap, most)]

    def newest(
        self, tool: str, most: int, sample: Collection[tuple[datetime, str]] = ()
    ) -> dict[str, list[SourceRun]]:
        """The runs that called a tool, newest first, for it and each endpoint in it.

        They are the noted ones that are new, `most` more, and the sample.
        """
        noted = self.note.newest.get(tool, [])
        most += sum(location not in self._known for _, location in noted)
        found: dict[str, list[SourceRun]] = defaultdict(list)
        for _, location in sorted({*noted[:most], *sample}, reverse=True):
            for source, run in self._read(location).items():
                if split_source(source)[0] == tool:
                    found[source].append(run)
        return dict(sorted(found.items()))

    @cached_property
    def _timeline(self) -> list[tuple[datetime, str]]:
        listed = self._folder.without_others(self._agent, self._listed)[: self._folder.most_read]
        return sorted((self._started.get(at, time), at) for time, at in listed)

    def onset(
        self, source: str, good: RunStamp, bad: RunStamp, shows: Callable[[SourceRun], bool | None]
    ) -> tuple[RunStamp, RunStamp]:
        """The last run without a change and the first with it, found by bisection."""
        tool = split_source(source)[0]
        between = [at for time, at in self._timeline if good.started < time <= _end_of(bad)]
        low, high = 0, len(between)
        while low < high:
            middle = (low + high) // 2
            for index in range(middle, high):
                at = between[index]
                run = self._read(at).get(source) if tool in self._tools_in(at) else None
                if not (run and good.started < run.stamp.started < bad.started):
                    continue
                if (verdict := shows(run)) is not None:
                    if verdict:
                        bad, high = run.stamp, middle
                    else:
                        good, low = run.stamp, index + 1
                    break
            else:
                high = middle
        return good, bad


def runs_needed(tool: str, watched: Collection[str]) -> int:
    """How many of a tool's newest runs are read."""
    return JUDGED if tool in watched else _LEARNED_FROM


def _end_of(stamp: RunStamp) -> datetime:
    """The end of the second in which a run started, as file names give times to the second."""
    return stamp.started + timedelta(seconds=1)

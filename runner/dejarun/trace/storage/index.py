"""The index of a bucket: one object for each run and mark, whose names make up a listing.

The names are stored data: see docs/object-storage.md. A name depends only on its trace, so a
repeated upload counts once, and writers need no lock. A search needs the body of every entry, so
each past hour's bodies are also packed into one object.
"""

import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain, islice
from typing import NamedTuple, cast

import msgspec

from dejarun.errors import TraceError
from dejarun.trace.events import Mark, RunStatus
from dejarun.trace.reader import parse_trace
from dejarun.trace.storage.bucket import PAGE, Bucket
from dejarun.trace.storage.folder import safe_name
from dejarun.trace.storage.summary import Ends, Query, Summary

ROOT = "dejarun-1"
TRACES, RUNS, FAILED = (f"{ROOT}/{folder}" for folder in ("traces", "runs", "failed"))
PACKS = f"{ROOT}/packs"
POLICY = f"{ROOT}/retention.json"
_HOUR = re.compile(r"\d{8}T\d\d")

_ENTRY = re.compile(
    r"(?P<stamp>\d{8}T\d{9}Z)\.(?P<id>[\w-]+)"
    r"\.(?P<kind>ok|failed|cancelled|incomplete"
    r"|mark-\d{8}T\d{12}Z-[0-9a-f]+(?:-ok|-cancelled|-incomplete)?)"
    r"\.(?P<calls>\d+)\.(?P<tenths>\d+)\.(?P<labels>[\w-]*)\.json"
)
_MOST_WORDS = 32_768  # characters
_LONGEST_NAME = 255  # stores that keep objects as files allow no more
_MOST_HOURS_AT_ONCE = 16
_MOST_PACKED = 20_000  # entries in one pass, and so in one pack


class Details(msgspec.Struct):
    """The body of an entry. A reason is free text, so it is never put in a name."""

    agent: str | None
    tags: dict[str, str]
    reason: str | None = None
    call: int | None = None
    at: datetime | None = None
    # These were added in format 2. If `words` is missing, a search downloads the trace.
    mark: str | None = None  # the mark's line in the trace
    input: str | None = None
    words: str | None = None
    format: int = 1

    @property
    def mark_line(self) -> str:
        mark = Mark(self.reason or "", self.call, self.at)
        return self.mark or msgspec.json.encode(mark).decode() + "\n"


class Entry(NamedTuple):
    """What the name of an index entry says of a run, or of a mark on it."""

    stamp: str
    id: str
    kind: str
    calls: int
    tenths: int  # the run's duration, in tenths of a millisecond
    labels: str  # agent and tags; empty if they are too long for a name

    @classmethod
    def parse(cls, name: str) -> "Entry | None":
        if not (found := _ENTRY.fullmatch(name)):
            return None
        stamp, run_id, kind, calls, tenths, labels = found.groups()
        return cls(stamp, run_id, kind, int(calls), int(tenths), labels)

    @property
    def name(self) -> str:
        return ".".join(map(str, self)) + ".json"

    @property
    def key(self) -> str:
        folder = FAILED if self.is_mark or self.status == "failed" else RUNS
        return f"{folder}/{hour_of(self.stamp)}/{self.name}"

    @property
    def is_mark(self) -> bool:
        return self.kind.startswith("mark")

    @property
    def status(self) -> RunStatus:
        """The run's status. A mark's is "failed", unless its `kind` ends with another status."""
        return cast(RunStatus, [*self.kind.split("-"), "failed"][3] if self.is_mark else self.kind)

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(f"{self.stamp[:15]}.{self.stamp[15:]}")

    def named_details(self) -> Details | None:
        if not self.labels:
            return None
        data = urlsafe_b64decode(self.labels + "==")
        return Details(*msgspec.json.decode(data, type=tuple[str | None, dict[str, str]]))


def stamp_of(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y%m%dT%H%M%S%f}"[:-3] + "Z"


def hour_of(stamp: str) -> str:
    """The hour of a stamp. Each has a folder, as a listing cannot start at the newest name."""
    return stamp[:11]


def safe_id(run_id: str) -> str:
    return safe_name(run_id) or "_"


def _pack_key(hour: str) -> str:
    return f"{PACKS}/{hour}.json"


def trace_key(run_id: str) -> str:
    return f"{TRACES}/{safe_id(run_id)}.jsonl"


class Index:
    """The entries that list a bucket's runs and marks."""

    def __init__(self, url: str) -> None:
        self.bucket = Bucket(url)
        self.unreadable: list[str] = []

    def upload(self, data: bytes, ends: Ends, stamp: str) -> None:
        """Store a trace, and then the entry that lists it."""
        self.bucket.put(trace_key(ends.summary.id), data)
        self.put(ends, stamp, ends.summary.status)

    def add_mark(self, ends: Ends, line: bytes) -> None:
        """Store a mark as an entry of its own, so that none can overwrite another."""
        at, status = msgspec.json.decode(line, type=Mark).at, ends.summary.status
        kind = f"mark-{(at or datetime.now(UTC)).astimezone(UTC):%Y%m%dT%H%M%S%f}Z"
        kind += f"-{os.urandom(4).hex()}" + ("" if status == "failed" else f"-{status}")
        self.put(ends, stamp_of(ends.summary.arrived), kind, line)

    def put(self, ends: Ends, stamp: str, kind: str, mark_line: bytes = b"") -> Entry:
        """Store the entry of a run, or of a mark on it."""
        run = ends.with_input()
        labels = urlsafe_b64encode(msgspec.json.encode([run.agent, run.tags]))
        numbers = max(0, run.calls), max(0, round(run.ms * 10))
        entry = Entry(stamp, safe_id(run.id), kind, *numbers, labels.decode().rstrip("="))
        if len(entry.name) > _LONGEST_NAME:
            entry = entry._replace(labels="")
        details = Details(run.agent, run.tags, run.reason, input=run.input, format=2)
        words = " ".join(dict.fromkeys(f"{ends.words()} {ends.call_words()}".split()))
        details.words = words if len(words) <= _MOST_WORDS else None
        if mark_line:
            mark = msgspec.json.decode(mark_line, type=Mark)
            details.call, details.at, details.mark = mark.call, mark.at, mark_line.decode()
        self.bucket.put(entry.key, msgspec.json.encode(details))
        return entry

    def runs(self, query: Query) -> Iterator[Entry]:
        """Yield the runs that fit the query's status and time, newest first.

        A marked run is represented by its latest mark.
        """
        earliest = stamp_of(query.since) if query.since else ""
        latest = stamp_of(query.until) if query.until else "~"
        hours = self._hours([FAILED] if query.status == "failed" else [RUNS, FAILED])
        wanted = [hour for hour in hours if hour_of(earliest) <= hour <= hour_of(latest)]
        for entries in self._listings(sorted(wanted, reverse=True), hours):
            entries.sort(key=lambda entry: (entry.is_mark, entry.kind))
            for entry in sorted({entry.id: entry for entry in entries}.values(), reverse=True):
                if earliest <= entry.stamp < latest and query.status in (None, entry.status):
                    yield entry

    def summaries(self, runs: Iterator[Entry], query: Query, limit: int | None) -> list[Summary]:
        """The rows of the runs that fit a query, up to `limit`. A search may give more."""
        found: list[Summary] = []
        packs: dict[str, dict[str, Details]] = {}
        size = limit or PAGE
        while (limit is None or len(found) < limit) and (batch := list(islice(runs, size))):
            if query.search or (query.inputs and limit is None):
                hours = sorted({hour_of(entry.stamp) for entry in batch} - packs.keys())
                packs = dict(sorted(packs.items())[:1])  # keep the hour still being read
                packs |= zip(hours, self.bucket.each(self._packed, hours), strict=True)
            known = [(e, packs.get(hour_of(e.stamp), {}).get(e.name)) for e in batch]
            found += filter(None, self.bucket.each(lambda e: self._summary(*e, query), known))
            size = min(4 * size, PAGE) if query.search or not limit else limit - len(found)
        return found

    def _summary(self, entry: Entry, packed: Details | None, query: Query) -> Summary | None:
        location = f"{self.bucket.url}/{trace_key(entry.id)}"
        try:
            details, started = entry.named_details(), entry.started
            if details and not query.fits_labels(details.agent, details.tags):
                return None
            if not details or entry.status == "failed" or query.inputs or query.search:
                details = packed or self.details(entry)
            if details is None or not query.fits_labels(details.agent, details.tags):
                return None
            words, shown = details.words, details.input
            if (query.search and words is None) or (query.inputs and shown is None):
                if not (data := self.bucket.get(trace_key(entry.id))):
                    return None  # pruned meanwhile
                ends = Ends.of(parse_trace(data, location))
                ends.summary.reason = details.reason
                words, shown = f"{ends.words()} {ends.call_words()}", ends.with_input().input
        except (ValueError, msgspec.MsgspecError) as error:
            self.unreadable.append(f"{self.bucket.url}/{entry.key}: {error}. Remove this object.")
            return None
        except TraceError as error:
            self.unreadable.append(str(error))
            return None
        if query.missing(entry.id, details.tags, words or ""):
            return None
        known = entry.status, details.reason, details.tags, location, entry.calls, entry.tenths / 10
        shown = shown if query.inputs else None
        return Summary(entry.id, details.agent, started, *known, shown or "")

    def _packed(self, hour: str) -> dict[str, Details]:
        with suppress(msgspec.MsgspecError):  # the entries themselves are still there
            data = self.bucket.get(_pack_key(hour)) or b"{}"
            return msgspec.json.decode(data, type=dict[str, Details])
        return {}

    def pack(self, now: datetime) -> None:
        """Pack the index entries of the newest hours that are over and have no pack.

        An entry that arrives after its hour was packed is not added.
        """

        def body(entry: Entry) -> Details | None:
            with suppress(msgspec.MsgspecError):  # a listing reports the damaged entry
                return self.details(entry)
            return None

        hours, done = self._hours([RUNS, FAILED]), set(self.bucket.names(PACKS, "2"))
        over = (h for h in hours if h < hour_of(stamp_of(now)) and f"{h}.json" not in done)
        count = 0
        for hour in sorted(over, reverse=True):
            entries = next(self._listings([hour], hours))[:_MOST_PACKED]
            bodies = zip(entries, self.bucket.each(body, entries), strict=True)
            pack = {entry.name: details for entry, details in bodies if details}
            self.bucket.put(_pack_key(hour), msgspec.json.encode(pack))
            if (count := count + len(entries)) >= _MOST_PACKED:
                return

    def details(self, entry: Entry) -> Details | None:
        data = self.bucket.get(entry.key)
        return None if data is None else msgspec.json.decode(data, type=Details)

    def entries(self, run_id: str, arrived: datetime, *, marks: bool) -> list[Entry]:
        """A run's own entries, or those of its marks, oldest first."""
        stamp = stamp_of(arrived)
        folders = (f"{each}/{hour_of(stamp)}" for each in ([FAILED] if marks else [RUNS, FAILED]))
        names = (name for each in folders for name in self.bucket.names(each, f"{stamp}.{run_id}."))
        return sorted(e for e in map(Entry.parse, names) if e and e.is_mark == marks)

    def unpack(self, arrived: datetime) -> None:
        """Remove the pack of an hour in which an entry has changed."""
        self.bucket.remove([_pack_key(hour_of(stamp_of(arrived)))])

    def prune(self, cutoff: datetime, keep: Collection[str], *, dry_run: bool) -> list[str]:
        """Remove old runs, and return their ids.

        A trace is removed before its entries, so that an interrupted prune can find it again.
        """
        stamp, hours, removed = stamp_of(cutoff), self._hours([RUNS, FAILED]), []
        wanted = sorted(hour for hour in hours if stamp > f"{hour}0000000Z")
        packs = [name for name in self.bucket.names(PACKS, "2") if name[:11] <= hour_of(stamp)]
        if not dry_run:
            self.bucket.remove([f"{PACKS}/{name}" for name in packs])
        for entries in self._listings(wanted, hours):
            old = [entry for entry in entries if entry.stamp < stamp and entry.id not in keep]
            # An old mark alone removes no trace: a trial's marks carry its original's time.
            ids = sorted({entry.id for entry in old if not entry.is_mark})
            removed += ids
            if not dry_run:
                self.bucket.remove([trace_key(each) for each in ids])
                self.bucket.remove([entry.key for entry in old])
        return removed

    def _hours(self, folders: list[str]) -> dict[str, list[str]]:
        hours = defaultdict(list)
        for folder in folders:
            for hour in filter(_HOUR.fullmatch, self.bucket.folders(folder)):
                hours[hour].append(folder)
        return hours

    def _listings(self, wanted: list[str], folders: dict[str, list[str]]) -> Iterator[list[Entry]]:
        """The entries of one hour at a time, or of several while the hours are quiet."""

        def names(hour: str) -> list[str]:
            listings = (self.bucket.names(f"{folder}/{hour}", hour) for folder in folders[hour])
            return list(chain.from_iterable(listings))

        hours, count = iter(wanted), 1
        while batch := list(islice(hours, count)):
            found = list(chain.from_iterable(self.bucket.each(names, batch)))
            yield list(filter(None, map(Entry.parse, found)))
            count = min(2 * count, _MOST_HOURS_AT_ONCE) if len(found) < PAGE else 1

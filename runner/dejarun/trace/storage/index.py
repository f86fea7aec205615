"""The names of the objects. They are stored data: see docs/object-storage.md.

Only `traces redact` changes an object, and a name follows from its trace alone. So an upload that
is repeated counts once, and writers need no lock.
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
from dejarun.trace.storage.bucket import Bucket
from dejarun.trace.storage.summary import Ends, Query, Summary

ROOT = "dejarun-1"
TRACES, RUNS, FAILED = (f"{ROOT}/{folder}" for folder in ("traces", "runs", "failed"))
PACKS = f"{ROOT}/packs"
POLICY = f"{ROOT}/retention.json"
HOUR = re.compile(r"\d{8}T\d\d")
TRACE = re.compile(r"(?P<id>[\w-]+)\.jsonl")

_ENTRY = re.compile(
    r"(?P<stamp>\d{8}T\d{9}Z)\.(?P<id>[\w-]+)"
    r"\.(?P<kind>ok|failed|cancelled|incomplete"
    r"|mark-\d{8}T\d{12}Z-[0-9a-f]+(?:-ok|-cancelled|-incomplete)?)"
    r"\.(?P<calls>\d+)\.(?P<tenths>\d+)\.(?P<labels>[\w-]*)\.json"
)
_MOST_WORDS = 32_768  # characters
_LONGEST_NAME = 255  # stores that keep objects as files allow no more


class Details(msgspec.Struct):
    """The body of an entry. A reason is free text, so it is never put in a name."""

    agent: str | None
    tags: dict[str, str]
    reason: str | None = None
    call: int | None = None
    at: datetime | None = None
    # From format 2. A search downloads the trace of an entry that has no words.
    mark: str | None = None  # its line
    input: str | None = None
    words: str | None = None
    format: int = 1

    @classmethod
    def of(cls, ends: Ends) -> "Details":
        run = ends.with_input()
        words = " ".join(dict.fromkeys(f"{ends.words()} {ends.call_words()}".split()))
        kept = words if len(words) <= _MOST_WORDS else None
        return cls(run.agent, run.tags, run.reason, input=run.input, words=kept, format=2)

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
    def of(cls, summary: Summary, kind: str, stamp: str) -> "Entry":
        labels = urlsafe_b64encode(msgspec.json.encode([summary.agent, summary.tags]))
        numbers = max(0, summary.calls), max(0, round(summary.ms * 10))
        entry = cls(stamp, safe_id(summary.id), kind, *numbers, labels.decode().rstrip("="))
        return entry if len(entry.name) <= _LONGEST_NAME else entry._replace(labels="")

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
        """The run's status.

        A mark that does not leave the run failed has the status that it does leave at the end of
        its name.
        """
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
    """The hour of a time stamp.

    The index has a folder for each hour, as a listing cannot start at the newest name.
    """
    return stamp[:11]


def mark_kind(at: datetime, status: RunStatus) -> str:
    kind = f"mark-{at.astimezone(UTC):%Y%m%dT%H%M%S%f}Z-{os.urandom(4).hex()}"
    return kind if status == "failed" else f"{kind}-{status}"


def safe_id(run_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", run_id)[:48] or "_"


def pack_key(hour: str) -> str:
    return f"{PACKS}/{hour}.json"


def trace_key(run_id: str) -> str:
    return f"{TRACES}/{safe_id(run_id)}.jsonl"


_BATCH = 1000  # the most that S3 deletes at once, or lists
_MOST_HOURS_AT_ONCE = 16
_MOST_PACKED = 20_000  # entries in one pass, and so in one pack


class Index:
    """The entries that list a bucket's runs and marks."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.unreadable: list[str] = []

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
        size = limit or _BATCH
        while (limit is None or len(found) < limit) and (batch := list(islice(runs, size))):
            if query.search or (query.inputs and limit is None):
                hours = sorted({hour_of(entry.stamp) for entry in batch} - packs.keys())
                packs = dict(sorted(packs.items())[:1])  # the hour that this batch goes on with
                packs |= zip(hours, self._bucket.each(self._packed, hours), strict=True)
            known = [(e, packs.get(hour_of(e.stamp), {}).get(e.name)) for e in batch]
            found += filter(None, self._bucket.each(lambda e: self._summary(*e, query), known))
            size = min(4 * size, _BATCH) if query.search or not limit else limit - len(found)
        return found

    def _summary(self, entry: Entry, packed: Details | None, query: Query) -> Summary | None:
        location = f"{self._bucket.url}/{trace_key(entry.id)}"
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
                if not (data := self._bucket.get(trace_key(entry.id))):
                    return None  # pruned meanwhile
                ends = Ends.of(parse_trace(data, location))
                ends.summary.reason = details.reason
                words, shown = f"{ends.words()} {ends.call_words()}", ends.with_input().input
        except (ValueError, msgspec.MsgspecError) as error:
            self.unreadable.append(f"{self._bucket.url}/{entry.key}: {error}. Remove this object.")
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
            data = self._bucket.get(pack_key(hour)) or b"{}"
            return msgspec.json.decode(data, type=dict[str, Details])
        return {}

    def pack(self, now: datetime) -> None:
        """Pack the index entries of the newest hours that are over and have no pack.

        An entry that comes later stays out.
        """

        def body(entry: Entry) -> Details | None:
            with suppress(msgspec.MsgspecError):  # a listing names it
                return self.details(entry)
            return None

        hours, done = self._hours([RUNS, FAILED]), set(self._bucket.names(PACKS, "2"))
        over = (h for h in hours if h < hour_of(stamp_of(now)) and f"{h}.json" not in done)
        count = 0
        for hour in sorted(over, reverse=True):
            entries = next(self._listings([hour], hours))[:_MOST_PACKED]
            bodies = zip(entries, self._bucket.each(body, entries), strict=True)
            pack = {entry.name: details for entry, details in bodies if details}
            self._bucket.put(pack_key(hour), msgspec.json.encode(pack))
            if (count := count + len(entries)) >= _MOST_PACKED:
                return

    def details(self, entry: Entry) -> Details | None:
        data = self._bucket.get(entry.key)
        return None if data is None else msgspec.json.decode(data, type=Details)

    def entries(self, run_id: str, started: datetime) -> list[Entry]:
        """A run's own entries, without those of its marks."""
        stamp = stamp_of(started)
        names = (
            name
            for folder in (RUNS, FAILED)
            for name in self._bucket.names(f"{folder}/{hour_of(stamp)}", f"{stamp}.{run_id}.")
        )
        return [entry for entry in map(Entry.parse, names) if entry and not entry.is_mark]

    def marks(self, run_id: str, started: datetime) -> list[Entry]:
        """The entries of a run's marks, oldest first."""
        stamp = stamp_of(started)
        names = self._bucket.names(f"{FAILED}/{hour_of(stamp)}", f"{stamp}.{run_id}.mark-")
        return sorted(filter(None, map(Entry.parse, names)))

    def prune(self, cutoff: datetime, keep: Collection[str], *, dry_run: bool) -> list[str]:
        """Remove old runs, and return their ids.

        The ids removed. A trace goes before its entries, by which a later prune finds it.
        """
        stamp, hours, removed = stamp_of(cutoff), self._hours([RUNS, FAILED]), []
        wanted = sorted(hour for hour in hours if stamp > f"{hour}0000000Z")
        packs = [name for name in self._bucket.names(PACKS, "2") if name[:11] <= hour_of(stamp)]
        if packs and not dry_run:
            self._bucket.remove([f"{PACKS}/{name}" for name in packs])
        for entries in self._listings(wanted, hours):
            old = [entry for entry in entries if entry.stamp < stamp and entry.id not in keep]
            # A trial is filed under the time it ran, and a mark on it under its original's.
            ids = sorted({entry.id for entry in old if not entry.is_mark})
            removed += ids
            for keys in () if dry_run else (list(map(trace_key, ids)), [e.key for e in old]):
                for start in range(0, len(keys), _BATCH):
                    self._bucket.remove(keys[start : start + _BATCH])
        return removed

    def _hours(self, folders: list[str]) -> dict[str, list[str]]:
        hours = defaultdict(list)
        for folder in folders:
            for hour in filter(HOUR.fullmatch, self._bucket.folders(folder)):
                hours[hour].append(folder)
        return hours

    def _listings(self, wanted: list[str], folders: dict[str, list[str]]) -> Iterator[list[Entry]]:
        """The entries of one hour at a time, or of several while the hours are quiet."""

        def names(hour: str) -> list[str]:
            listings = (self._bucket.names(f"{folder}/{hour}", hour) for folder in folders[hour])
            return list(chain.from_iterable(listings))

        hours, count = iter(wanted), 1
        while batch := list(islice(hours, count)):
            found = list(chain.from_iterable(self._bucket.each(names, batch)))
            yield list(filter(None, map(Entry.parse, found)))
            count = min(2 * count, _MOST_HOURS_AT_ONCE) if len(found) < _BATCH else 1

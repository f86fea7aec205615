"""Listing and retention, from the names of the index entries. No trace is downloaded.

A search needs the body of every entry, so those of each past hour are also packed in one object.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, islice

import msgspec

from dejarun.errors import TraceError
from dejarun.trace.reader import parse_trace
from dejarun.trace.storage.remote.bucket import Bucket
from dejarun.trace.storage.remote.layout import (
    FAILED,
    HOUR,
    PACKS,
    RUNS,
    Details,
    Entry,
    hour_of,
    pack_key,
    stamp_of,
    trace_key,
)
from dejarun.trace.storage.summary import Ends, Query, Summary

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

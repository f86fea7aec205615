"""Listing and retention, from the names of the index entries. No trace is downloaded."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import chain, islice

import msgspec

from dejarun.trace.events import RunStatus
from dejarun.trace.storage.remote.bucket import Bucket
from dejarun.trace.storage.remote.layout import (
    FAILED,
    HOUR,
    RUNS,
    Details,
    Entry,
    hour_of,
    stamp_of,
    trace_key,
)
from dejarun.trace.storage.summary import Summary

_BATCH = 1000  # the most that S3 deletes at once, or lists
_MOST_HOURS_AT_ONCE = 16


class Index:
    """The entries that list a bucket's runs and marks."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.unreadable: list[str] = []

    def runs(self, status: RunStatus | None, since: datetime | None) -> Iterator[Entry]:
        """Newest first. A marked run is stood for by its latest mark."""
        earliest = stamp_of(since) if since else ""
        hours = self._hours([FAILED] if status == "failed" else [RUNS, FAILED])
        wanted = sorted((hour for hour in hours if hour >= hour_of(earliest)), reverse=True)
        for entries in self._listings(wanted, hours):
            entries.sort(key=lambda entry: (entry.is_mark, entry.kind))
            for entry in sorted({entry.id: entry for entry in entries}.values(), reverse=True):
                if entry.stamp >= earliest and status in (None, entry.status):
                    yield entry

    def summaries(
        self, runs: Iterator[Entry], agent: str | None, limit: int | None
    ) -> list[Summary]:
        found: list[Summary] = []
        while batch := list(islice(runs, _BATCH if limit is None else limit - len(found))):
            found += filter(None, self._bucket.each(lambda e: self._summary(e, agent), batch))
        return found

    def _summary(self, entry: Entry, agent: str | None) -> Summary | None:
        try:
            details, started = entry.named_details(), entry.started
            if details is None or (entry.status == "failed" and agent in (None, details.agent)):
                details = self.details(entry)
        except (ValueError, msgspec.MsgspecError) as error:
            self.unreadable.append(f"{self._bucket.url}/{entry.key}: {error}. Remove this object.")
            return None
        if details is None or agent not in (None, details.agent):
            return None
        location = f"{self._bucket.url}/{trace_key(entry.id)}"
        known = entry.status, details.reason, details.tags, location, entry.calls, entry.tenths / 10
        return Summary(entry.id, details.agent, started, *known)

    def details(self, entry: Entry) -> Details | None:
        data = self._bucket.get(entry.key)
        return None if data is None else msgspec.json.decode(data, type=Details)

    def marks(self, run_id: str, started: datetime) -> list[Entry]:
        """Oldest first."""
        stamp = stamp_of(started)
        names = self._bucket.names(f"{FAILED}/{hour_of(stamp)}", f"{stamp}.{run_id}.mark-")
        return sorted(filter(None, map(Entry.parse, names)))

    def prune(self, cutoff: datetime, keep: Collection[str], *, dry_run: bool) -> list[str]:
        """The ids removed. A trace goes before its entries, by which a later prune finds it."""
        stamp, hours, removed = stamp_of(cutoff), self._hours([RUNS, FAILED]), []
        wanted = sorted(hour for hour in hours if stamp > f"{hour}0000000Z")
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

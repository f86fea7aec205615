"""Reads that a suite's cases may borrow from the agent's other traces."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import datetime
from threading import Lock
from typing import Any

import msgspec
from msgspec.structs import replace

from dejarun.boundary.modes.fallbacks import Fallbacks, names_tool, read_key
from dejarun.config import Deployment, Job
from dejarun.config.deployment import DeploymentRedactor
from dejarun.errors import StoreError, TraceError
from dejarun.redaction.redactor import Redactor, holds_stand_in
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Call, Trace
from dejarun.trace.reader import parse_trace
from dejarun.trace.rewrite import redact_line
from dejarun.trace.storage.summary import Summary

FORMAT = 1
_NOTE = "borrowed"
_MOST_TRACES = 1000  # how many of the newest traces one case may borrow from
_MOST_BYTES = 8 * 2**20


class Lender:
    """Finds answers that a suite's cases may borrow, during one run of the suite.

    With a store, a borrowed answer is pinned, so that the case gets the same one next time.
    """

    def __init__(
        self, deployment: Deployment, job: Job[Any], now: datetime, store: Store | None = None
    ) -> None:
        self._job, self._borrow, self._store, self._now = job, job.spec.borrow, store, now
        self._location = deployment.settings.traces.dir
        self._lock = Lock()
        self._listings: dict[str | None, list[Summary]] = {}
        self._reads: dict[str, list[Call]] = {}  # by the trace that holds them
        self._offers: dict[str, list[Call]] = {}  # this and the next are keyed by a case's trace id
        self._fallbacks: dict[str, Fallbacks] = {}
        self._pins = self._stored_pins()

    def fallbacks(self, case: Trace) -> Fallbacks:
        if self._borrow is None:
            return Fallbacks(fakes=self._job.spec.fakes)
        with self._lock:
            if (id := case.header.id) not in self._fallbacks:
                self._offers[id] = list(self._offer(case))
                borrowable = msgspec.json.encode(self._offers[id]).decode()
                self._fallbacks[id] = Fallbacks(borrowable, self._job.spec.fakes)
            return self._fallbacks[id]

    def pin(self, case: Trace, trial: str | None) -> None:
        """Pin the answers that a trial borrowed. `trial` is the text of its trace."""
        if not trial or '"borrowed"' not in trial:
            return
        calls = parse_trace(trial, "a trial's trace").calls
        taken = {(read_key(call), call.borrowed) for call in calls if call.borrowed}
        with self._lock:
            pins = self._pins.setdefault(case.header.id, [])
            offered = self._offers.get(case.header.id, ())
            pins += [c for c in offered if (read_key(c), c.borrowed) in taken and c not in pins]

    def save(self) -> None:
        """Store the pinned answers, without those of cases that this run did not have."""
        if self._store and self._borrow:
            cases = {id: pins for id, pins in self._pins.items() if id in self._fallbacks}
            note = {"format": FORMAT, "tag": self._borrow.tag, "cases": msgspec.to_builtins(cases)}
            self._store.set_note(self._job.name, _NOTE, note)

    def _stored_pins(self) -> dict[str, list[Call]]:
        note = self._store.note(self._job.name, _NOTE) if self._store and self._borrow else None
        return _pins_in(note, self._job.name) if note and note["tag"] == self._borrow.tag else {}

    def _offer(self, case: Trace) -> Iterator[Call]:
        """Yield an answer for each call that the case may borrow: the pinned one, or the newest."""
        pinned = self._pins.get(case.header.id, [])
        seen, size = set(), 0
        for call in [*pinned, *(c for each in self._sources(case) for c in self._reads_in(each))]:
            key = read_key(call), call.schema
            if key not in seen and names_tool(self._borrow.tools, call.name):
                seen.add(key)
                if (size := size + len(msgspec.json.encode(call))) > _MOST_BYTES:
                    return
                yield call

    def _sources(self, case: Trace) -> list[Summary]:
        agent, tag = case.header.agent, self._borrow.tag
        # Stand-ins are numbered per trace, so equal ones may stand for different people.
        if tag and (tag not in case.tags or holds_stand_in(case.tags[tag])):
            return []
        if agent not in self._listings:
            since = self._now - self._borrow.within
            self._listings[agent] = storage.open(self._location).list(agent, since=since)
        return [
            each
            for each in self._listings[agent]
            if each.agent == agent
            and each.id != case.header.id
            and (tag is None or each.tags.get(tag) == case.tags[tag])
        ][:_MOST_TRACES]

    def _reads_in(self, source: Summary) -> list[Call]:
        if source.id not in self._reads:
            self._reads[source.id] = []
            with suppress(TraceError):
                self._reads[source.id] = self._lendable(storage.read(source.location))
        return self._reads[source.id]

    def _lendable(self, trace: Trace) -> list[Call]:
        """List the trace's live reads that ended before its first write began."""
        first_write = min(
            [*(trace.writes() - {0}), *(each.n for each in trace.unfinished)], default=2**62
        )
        return [
            replace(call, n=-1, until=0, schema=trace.schema_of(call), borrowed=trace.header.id)
            for call in trace.calls
            if call.effect == "read"
            and call.kind in ("tool", "mcp", "http")
            and call.source == "live"
            and max(call.n, call.until) < first_write
            and not (call.parent or call.error or call.failure or call.stream == "closed")
            and not (call.kind == "http" and call.result["status"] >= 400)
            and names_tool(self._borrow.tools, call.name)
            and not holds_stand_in([call.name, call.args])
        ]


def _pins_in(note: dict[str, Any], job: str) -> dict[str, list[Call]]:
    if note["format"] > FORMAT:
        raise StoreError(f"A newer dejarun stored what {job} borrowed. Upgrade.")
    return msgspec.convert(note["cases"], dict[str, list[Call]])


def keep_only(store: Store, sources: Collection[str]) -> None:
    """Forget the answers that were borrowed from any other trace than these."""
    _revise(store, lambda call: call if call.borrowed in sources else None)


def redact(deployment: Deployment, store: Store, *, dry_run: bool = False) -> int:
    """Apply today's rules to the borrowed answers, and count those that change."""
    folder, redactors = storage.open(deployment.settings.traces.dir), dict[str, Redactor]()

    def redacted(call: Call) -> Call | None:
        source, line = call.borrowed or "", msgspec.json.encode(call)
        if source not in redactors:
            redactors[source] = DeploymentRedactor(deployment)
            # Within one source trace, a stand-in must keep standing for one value.
            for location in folder.ids(source):
                redactors[source].reserve(storage.text(location).encode())
        redactors[source].reserve(line)
        for _ in range(2):  # the arguments may hold a name that only the result shows to be one
            line = redact_line(line, redactors[source])
        call = msgspec.json.decode(line, type=Call)
        return None if holds_stand_in([call.name, call.args]) else call

    return _revise(store, redacted, dry_run=dry_run)


def _revise(store: Store, revised: Callable[[Call], Call | None], *, dry_run: bool = False) -> int:
    count = 0
    for job, note in store.notes(_NOTE).items():
        old = _pins_in(note, job)
        new = {case: [*filter(None, map(revised, pins))] for case, pins in old.items()}
        count += sum(call not in new[case] for case, pins in old.items() for call in pins)
        if new != old and not dry_run:
            store.set_note(job, _NOTE, note | {"cases": msgspec.to_builtins(new)})
    return count

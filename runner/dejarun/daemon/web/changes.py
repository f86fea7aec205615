"""What the admin token may change, from a form or through the API. Each change is logged."""

import json
from contextlib import suppress
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from datetime import timedelta
from threading import Lock
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct, field
from starlette.exceptions import HTTPException
from starlette.requests import Request

from dejarun.alerts import oncall
from dejarun.alerts.overview import AlertView
from dejarun.alerts.wording import subject
from dejarun.common.durations import parse_duration
from dejarun.daemon.logs import log
from dejarun.daemon.tasks import Busy, RequestedRuns, StartedRun
from dejarun.daemon.web.reads import Reads
from dejarun.errors import ConfigError, TraceError
from dejarun.operations import mark
from dejarun.operations.accept import Acceptor, Proposal
from dejarun.receivers.base import one_line
from dejarun.store import Acceptance, Silence
from dejarun.trace.events import Trace

MOST_BYTES = 64 * 1024
_DOUBLE_CLICK = timedelta(seconds=10)


class Change(Struct, forbid_unknown_fields=True):
    """The body of any change."""

    by: str = ""  # by default, the user name that came with the token


class RunChange(Change):
    """A run, asked for on a page whose newest run was `after`."""

    after: int | None = None


class AlertChange(Change):
    """A change to an alert, and to those whose ids are in `also`, with spaces between them."""

    also: str = ""


class SilenceChange(AlertChange):
    """A silence of the given length, or with `end`, its end."""

    length: str = field(default="", name="for")
    reason: str | None = None
    end: bool = False


class AcceptChange(AlertChange):
    """`change` is from the preview. An id in `also` may be followed by ":" and its own."""

    change: str = ""


class MarkChange(Change):
    """A mark, with the keys of a row of `traces mark --from`."""

    reason: str = ""
    call: int | None = None
    match: str | list[str] | None = None
    expect: str | dict[str, Any] | list[dict[str, Any]] | None = None


C = TypeVar("C", bound=Change)


async def read_change(request: Request, kind: type[C]) -> C:
    """Read the body as JSON or as a form. A form's empty fields count as left out."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MOST_BYTES:
            raise HTTPException(413, f"A body may hold {MOST_BYTES // 1024} KiB at most.")
    try:
        # curl -d calls JSON a form.
        is_json = "json" in request.headers.get("content-type", "")
        is_json |= body.lstrip().startswith((b"{", b"["))
        given = json.loads(body) if is_json and body.strip() else dict(parse_qsl(body.decode()))
        change = msgspec.convert(given, kind, strict=False)
    except (ValueError, RecursionError) as error:
        keys = ", ".join(kind.__struct_encode_fields__)
        raise HTTPException(400, f"The body cannot be used: {error}. It takes {keys}.") from None
    tokens = request.app.state.tokens
    # Redaction knows the configuration's tokens, but not the one that the daemon made.
    if isinstance(change, SilenceChange | MarkChange) and change.reason and tokens.linked:
        change.reason = change.reason.replace(tokens.linked, "(the token)")
    name = tokens.harmless(change.by) or request.state.visitor.name
    change.by = one_line(name, 100) or "admin"
    return change


@dataclass(frozen=True)
class Changes:
    """The changes that the pages and the API can make.

    Each raises HTTPException, or ConfigError for what the command of its name would refuse.

    They are made one at a time, so the second of a double click finds the first one done.
    """

    reads: Reads
    runs: RequestedRuns | None
    _turn: Lock = dataclass_field(default_factory=Lock)

    def run(self, name: str, change: Change) -> StartedRun:
        try:
            self.reads.deployment().job(name)
            if self.runs is None:
                raise Busy("No daemon runs behind these pages.")
            started = self.runs.start(name)
        except (ConfigError, Busy) as error:
            raise HTTPException(409 if isinstance(error, Busy) else 404, str(error)) from None
        _log("run", name, change, run=started.id)
        return started

    def run_once(self, name: str, change: RunChange) -> int:
        """The id of the job's run that is under way or was just asked for, or else of a new one."""
        with self._turn:
            for run in self.reads.store.history(name, limit=1, light=True):
                is_unseen = change.after is not None and run.id > change.after
                is_fresh = self.reads.clock() - run.started < _DOUBLE_CLICK
                if run.state == "running" or (is_unseen and is_fresh):
                    return run.id
            return self.run(name, change).id

    def ack(self, alert_id: str, change: AlertChange) -> AlertView:
        reads = self.reads
        for alert in self._alerts(alert_id, change):
            oncall.acknowledge(reads.store, reads.deployment(), alert.id, reads.clock(), change.by)
            _log("ack", subject(alert), change, alert=alert.id)
        return reads.alert(alert_id, resolved=True)

    def silence(self, alert_id: str, change: SilenceChange) -> AlertView:
        reads = self.reads
        if change.end == bool(change.length):
            raise ConfigError('Say how long, as in {"for": "2h"}, or end it with {"end": true}.')
        if change.end:
            for each in (alert_id, *change.also.split()):
                self.end_silence(reads.alert(each, resolved=True).id, change)
            return reads.alert(alert_id, resolved=True)
        try:
            length = parse_duration(change.length)
        except ValueError as error:
            raise ConfigError(f"for: {error}") from None
        reason, now = change.reason and one_line(change.reason, 500), reads.clock()
        for alert in self._alerts(alert_id, change):
            oncall.silence(
                reads.store, reads.deployment(), alert.id, now, length, reason, change.by
            )
            _log("silence", subject(alert), change, alert=alert.id)
        return reads.alert(alert_id, resolved=True)

    def end_silence(self, target: str, change: Change) -> list[Silence]:
        reads = self.reads
        ended = oncall.end_silence(
            reads.store, reads.deployment(), target, reads.clock(), change.by
        )
        for one in ended:
            _log("unsilence", subject(one), change, alert=one.incident)
        return ended

    def proposals(self, alert_id: str, change: AcceptChange) -> list[tuple[str, Proposal]]:
        """Each alert's id, and what accepting it would do."""
        named = [f"{alert_id}:{change.change}", *change.also.split()]
        found = []
        for prefix, _, changes in (each.partition(":") for each in named):
            alert, ids = self.reads.alert(prefix, resolved=True), changes.replace(",", " ").split()
            found += [(alert.id, each) for each in self._acceptor(change).propose(alert.id, ids)]
        return found

    def accept(self, alert_id: str, change: AcceptChange) -> list[Acceptance]:
        done = []
        with self._turn:
            for whole_id, proposal in self.proposals(alert_id, change):
                made = self._acceptor(change).accept(proposal)
                done.append(made.acceptance)
                if not made.is_done:
                    _log("accept", subject(made.acceptance), change, alert=whole_id)
        return done

    def undo(self, acceptance_id: str, change: Change) -> Acceptance:
        store = self.reads.store
        if not (chosen := oncall.by_id(store, acceptance_id, store.acceptances())):
            raise HTTPException(404, "No accepted change has that id.")
        with self._turn:
            undone = self._acceptor(change).undo(chosen.id)
        _log("undo", subject(undone), change, acceptance=undone.id)
        return undone

    def mark(self, trace_id: str, change: MarkChange) -> Trace:
        traces = self.reads.lookup()
        whole_id = traces.by_id(trace_id).header.id
        try:
            label = mark.label_of(msgspec.structs.asdict(change) | {"id": whole_id})
            with self._turn:
                mark.mark(traces, traces.with_id(whole_id), label, known_tools=True)
        except TraceError as error:
            raise ConfigError(str(error)) from None
        _log("mark", whole_id, change, call=change.call)
        return traces.by_id(whole_id)

    def unmark(self, trace_id: str, mark_id: str, change: Change) -> Trace:
        traces = self.reads.lookup()
        whole_id = traces.by_id(trace_id).header.id
        with self._turn:
            mark.undo(traces.with_id(whole_id), mark_id, change.by)
        _log("unmark", whole_id, change, mark=mark_id)
        return traces.by_id(whole_id)

    def _acceptor(self, change: Change) -> Acceptor:
        return Acceptor(self.reads.store, self.reads.deployment(), self.reads.clock(), change.by)

    def _alerts(self, alert_id: str, change: AlertChange) -> list[AlertView]:
        """The named alerts that are still open. One of a group may have been resolved meanwhile."""
        alerts = []
        for each in change.also.split():
            with suppress(HTTPException):
                alerts.append(self.reads.alert(each))
        try:
            return [self.reads.alert(alert_id), *alerts]
        except HTTPException:
            if not alerts:
                raise
            return alerts


def _log(action: str, target: str, change: Change, **fields: Any) -> None:
    by = change.by
    log("changed", f"{by}: {action} {target}.", action=action, target=target, by=by, **fields)

"""What the admin token may change, from a form or through the API. Each change is logged."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct, field
from starlette.exceptions import HTTPException
from starlette.requests import Request

from dejarun.alerts import oncall
from dejarun.alerts.overview import AlertView
from dejarun.alerts.wording import subject
from dejarun.daemon.logs import log
from dejarun.daemon.requested_runs import Busy, RequestedRuns, StartedRun
from dejarun.daemon.web.lookup import RunTraces
from dejarun.daemon.web.reads import Reads
from dejarun.durations import parse_duration
from dejarun.errors import ConfigError, TraceError
from dejarun.operations import mark
from dejarun.operations.accept import accept
from dejarun.receivers.base import one_line
from dejarun.trace.events import Trace

MOST_BYTES = 64 * 1024


class Change(Struct, forbid_unknown_fields=True):
    """The body of any change."""

    by: str = ""  # by default, the user name that came with the token


class SilenceChange(Change):
    """A silence of the given length, or with `end`, its end."""

    length: str = field(default="", name="for")
    reason: str | None = None
    end: bool = False


class MarkChange(Change):
    """A mark, with the keys of a row of `traces mark --from`."""

    reason: str = ""
    call: int | None = None
    match: str | list[str] | None = None
    expect: str | dict[str, Any] | list[dict[str, Any]] | None = None


C = TypeVar("C", bound=Change)


async def read_change(request: Request, kind: type[C]) -> C:
    """From JSON or a form, whose empty fields count as left out."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MOST_BYTES:
            raise HTTPException(413, f"A body may hold {MOST_BYTES // 1024} KiB at most.")
    try:
        # curl -d calls JSON a form.
        is_json = "json" in request.headers.get("content-type", "") or body.lstrip()[:1] in (
            b"{",
            b"[",
        )
        given = json.loads(body) if is_json and body.strip() else dict(parse_qsl(body.decode()))
        change = msgspec.convert(given, kind, strict=False)
    except (ValueError, RecursionError) as error:
        keys = ", ".join(kind.__struct_encode_fields__)
        raise HTTPException(400, f"The body cannot be used: {error}. It takes {keys}.") from None
    change.by = one_line(change.by or request.state.visitor.name, 100) or "admin"
    return change


@dataclass(frozen=True)
class Changes:
    """Each raises HTTPException, or ConfigError for what the command of its name would refuse."""

    reads: Reads
    runs: RequestedRuns | None

    def run(self, name: str, change: Change) -> StartedRun:
        try:
            self.reads.deployment().job(name)
            if self.runs is None:
                raise Busy("No daemon runs behind these pages.")
            started = self.runs.start(name)
        except (ConfigError, Busy) as error:
            raise HTTPException(409 if isinstance(error, Busy) else 404, str(error)) from None
        _log("run", name, self._who(change), run=started.id)
        return started

    def ack(self, alert_id: str, change: Change) -> AlertView:
        reads, alert, by = self.reads, self.reads.alert(alert_id), self._who(change)
        oncall.acknowledge(reads.store, reads.deployment(), alert.id, reads.clock(), by)
        _log("ack", subject(alert), by, alert=alert.id)
        return reads.alert(alert.id)

    def silence(self, alert_id: str, change: SilenceChange) -> AlertView:
        reads, alert, by = self.reads, self.reads.alert(alert_id), self._who(change)
        place = reads.store, reads.deployment(), alert.id, reads.clock()
        if change.end == bool(change.length):
            raise ConfigError('Say how long, as in {"for": "2h"}, or end it with {"end": true}.')
        if change.end:
            oncall.end_silence(*place, by)
        else:
            try:
                length = parse_duration(change.length)
            except ValueError as error:
                raise ConfigError(f"for: {error}") from None
            oncall.silence(*place, length, change.reason and one_line(change.reason, 500), by)
        _log("unsilence" if change.end else "silence", subject(alert), by, alert=alert.id)
        return reads.alert(alert.id)

    def accept(self, alert_id: str, change: Change) -> list[str]:
        reads, alert = self.reads, self.reads.alert(alert_id)
        if not (alert.accept or alert.kind == "replay"):
            raise ConfigError("This alert is not about a change that can be accepted.")
        done = accept(reads.store, reads.deployment(), alert.id, reads.clock())
        _log("accept", subject(alert), self._who(change), alert=alert.id)
        return done

    def mark(self, trace_id: str, change: MarkChange) -> Trace:
        traces = RunTraces(self.reads.deployment())
        whole_id = traces.by_id(trace_id).header.id
        row = msgspec.structs.asdict(change) | {"id": whole_id, "by": None}
        try:
            mark.mark(traces, traces.with_id(whole_id), mark.label_in(json.dumps(row)))
        except TraceError as error:
            raise ConfigError(str(error)) from None
        _log("mark", whole_id, self._who(change), call=change.call)
        return traces.by_id(whole_id)

    def _who(self, change: Change) -> str:
        """A token may have been typed as the name. An address is a fair name, and stays."""
        deployment, name = self.reads.deployment(), change.by
        web = deployment.settings.web
        secrets = filter(None, (web.token, web.admin_token, *deployment.secrets))
        return "admin" if any(each in name for each in secrets) else name


def _log(action: str, target: str, by: str, **fields: Any) -> None:
    log("changed", f"{by}: {action} {target}.", action=action, target=target, by=by, **fields)

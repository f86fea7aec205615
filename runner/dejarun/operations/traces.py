"""Traces as the commands and the API show them, and their redaction."""

import os
import time
from datetime import datetime

from msgspec import Struct, field
from msgspec.structs import asdict

from dejarun.config import Deployment
from dejarun.errors import TraceError
from dejarun.trace import storage
from dejarun.trace.events import Mark, RunStatus, Trace
from dejarun.trace.reader import parse_trace
from dejarun.trace.rewrite import redact_trace
from dejarun.trace.turns import unanswered_tools
from dejarun.trace.view.timeline import Step, timeline

_QUIET_SECONDS = 3600


class MarkView(Mark, tag="mark"):
    """A mark, with the id by which it is taken back."""

    mark_id: str = field(default="", name="id")


class TraceDetail(Struct):
    """One run, with its steps."""

    id: str
    agent: str | None
    started: datetime
    status: RunStatus
    reason: str | None
    tags: dict[str, str]
    location: str
    release: str | None
    origin: str | None
    incomplete: str | None
    marks: list[MarkView]
    unrecorded_tools: list[str]
    steps: list[Step]


def trace_json(trace: Trace) -> TraceDetail:
    header = trace.header
    return TraceDetail(
        id=header.id,
        agent=header.agent,
        started=header.started,
        status=trace.status,
        reason=trace.reason,
        tags=trace.tags,
        location=trace.source,
        release=header.release,
        origin=header.origin,
        incomplete=trace.problem,
        marks=[MarkView(**asdict(mark), mark_id=mark.id) for mark in trace.marks],
        unrecorded_tools=unanswered_tools(trace),
        steps=timeline(trace),
    )


def unrecorded_warning(trace: Trace) -> str | None:
    if not (names := unanswered_tools(trace)):
        return None
    return (
        f"The model asked for {', '.join(names)}, and no recorded call answered. Such a tool runs "
        "for real in a replay. Use @dejarun.tool or @dejarun.agent(tools=...), and record again."
    )


def redact_stored(location: str, deployment: Deployment, *, dry_run: bool = False) -> bool:
    """Whether today's rules hide more of the trace. Raises TraceError."""
    trace = storage.read(location)
    own = deployment.settings.redact
    personal = dict.fromkeys(("personal", "people"), own.personal is not False)
    data = redact_trace(trace, own.model_dump(), personal, secrets=deployment.secrets)
    if data == trace.data or dry_run:
        return data != trace.data
    # Its recorder would go on writing to the file that was replaced.
    is_fresh = (
        os.path.isfile(location) and os.path.getmtime(location) > time.time() - _QUIET_SECONDS
    )
    if trace.end is None and is_fresh:
        raise TraceError(f"{location}: the run may still be going on. Redact it once it has ended.")
    parse_trace(data, f"{location}, once redacted")
    storage.rewrite(location, data)
    return True

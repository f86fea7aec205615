"""Traces as the commands and the API list and show them."""

from typing import Any

from dejarun.trace.events import Trace
from dejarun.trace.turns import unanswered_tools
from dejarun.trace.view.timeline import timeline


def trace_json(trace: Trace) -> dict[str, Any]:
    header = trace.header
    return {
        "id": header.id,
        "agent": header.agent,
        "started": header.started,
        "status": trace.status,
        "reason": trace.reason,
        "tags": trace.tags,
        "location": trace.source,
        "release": header.release,
        "origin": header.origin,
        "incomplete": trace.problem,
        "marks": trace.marks,
        "unrecorded_tools": unanswered_tools(trace),
        "steps": timeline(trace),
    }


def unrecorded_warning(trace: Trace) -> str | None:
    if not (names := unanswered_tools(trace)):
        return None
    return (
        f"The model asked for {', '.join(names)}, and no recorded call answered. Such a tool runs "
        "for real in a replay. Use @dejarun.tool or @dejarun.agent(tools=...), and record again."
    )

"""Marks: the lines that say, after a run has ended, that it failed."""

from datetime import UTC, datetime

import msgspec

from dejarun.errors import TraceError
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.trace import storage
from dejarun.trace.events import Mark
from dejarun.trace.reader import parse_trace


def mark_file(
    location: str, reason: str, call: int | None = None, redactor: Redactor | None = None
) -> None:
    """At any path or URL. The trace's own rules redact the reason, after `redactor` if given."""
    text = storage.text(location)
    trace = parse_trace(text, location)
    if call is not None and call not in {known.n for known in trace.calls}:
        raise TraceError(
            f"{location}: there is no call {call}. "
            f"For the numbers, run: dejarun traces show {trace.header.id}"
        )
    reason = reason.encode(errors="backslashreplace").decode()
    for each in filter(None, [redactor, Redactor(rules_from(trace.header.redaction))]):
        each.reserve((text + reason).encode())
        reason = each.text(reason)
    storage.append_mark(
        location, msgspec.json.encode(Mark(reason, call, datetime.now(UTC))) + b"\n"
    )

"""Marks: the lines that say, after a run has ended, that it failed."""

import json
from datetime import UTC, datetime

import msgspec

from dejarun.errors import TraceError
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.trace.events import Mark
from dejarun.trace.reader import parse_trace, read_text
from dejarun.trace.storage.location import is_url


def mark_line(text: str, source: str, reason: str, call: int | None) -> bytes:
    """The line that marks this trace as failed, with its reason redacted."""
    trace = parse_trace(text, source)
    if call is not None and call not in {known.n for known in trace.calls}:
        raise TraceError(
            f"{source}: there is no call {call}. "
            f"For the numbers, run: dejarun traces show {trace.header.id}"
        )
    redactor = Redactor(rules_from(trace.header.redaction))
    redactor.reserve(text.encode())
    reason = redactor.text(reason.encode(errors="backslashreplace").decode())
    return msgspec.json.encode(Mark(reason, call, datetime.now(UTC))) + b"\n"


def mark_file(path: str, reason: str, call: int | None = None) -> None:
    """At any path or URL."""
    if is_url(path):
        from dejarun.trace.storage.remote.folder import mark_at

        mark_at(path, reason, call)
        return
    text = read_text(path)
    line = (b"" if text.endswith("\n") else b"\n") + mark_line(text, path, reason, call)
    try:
        with open(path, "a+b", buffering=0) as file:
            file.seek(0)
            encoding = json.detect_encoding(file.read(4))
            if encoding.startswith("utf-8"):
                file.write(line)
            else:
                file.truncate(0)
                file.write(text.encode() + line)
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}. Marking needs write access.") from None

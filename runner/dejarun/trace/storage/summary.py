"""What a listing shows of a trace, read from the two ends of its file."""

import os
from datetime import datetime

import msgspec

from dejarun.trace.events import End, Header, Mark, RunStatus, Trace, failure_reason, run_status
from dejarun.trace.reader import UNREADABLE, parse_header, read_trace

_BLOCK = 16 * 2**10
_decode_closing = msgspec.json.Decoder(End | Mark).decode


class Summary(msgspec.Struct, gc=False):
    """One row of a listing."""

    id: str
    agent: str | None
    started: datetime
    status: RunStatus
    reason: str | None
    tags: dict[str, str]
    location: str
    calls: int = 0
    ms: float = 0.0


def summarise(path: str) -> Summary:
    """Raises TraceError, or OSError if the file is gone."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        head = tail = os.read(descriptor, _BLOCK)
        if len(head) == _BLOCK:
            os.lseek(descriptor, -_BLOCK, os.SEEK_END)
            tail = os.read(descriptor, _BLOCK)
    finally:
        os.close(descriptor)
    first, newline, _ = head.partition(b"\n")
    end, marks = _closing_lines(tail)
    if end and newline and first.startswith(b"{"):
        return _summary(parse_header(first, f"{path}:1"), end, marks, end.tags, path, end.calls)
    return summary_of(read_trace(path))


def summary_of(trace: Trace) -> Summary:
    calls = len(trace.calls)
    return _summary(trace.header, trace.end, trace.marks, trace.tags, trace.source, calls)


def _closing_lines(tail: bytes) -> tuple[End | None, list[Mark]]:
    start = tail.rfind(b'\n{"type":"end"')
    try:
        end, *marks = map(_decode_closing, filter(None, tail[start:].splitlines()))
    except (*UNREADABLE, ValueError):
        return None, []
    if not isinstance(end, End) or b'\n{"type":"mark"' in tail[:start]:
        return None, []
    return end, [mark for mark in marks if isinstance(mark, Mark)]


def _summary(
    header: Header, end: End | None, marks: list[Mark], tags: dict[str, str], path: str, calls: int
) -> Summary:
    status, reason = run_status(end, marks), failure_reason(end, marks)
    ms = end.ms if end else 0.0
    return Summary(header.id, header.agent, header.started, status, reason, tags, path, calls, ms)

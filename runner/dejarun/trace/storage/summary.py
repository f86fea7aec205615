"""What a listing shows of a trace, read from the two ends of its file."""

import os
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from dejarun.trace.events import (
    End,
    Header,
    Input,
    Mark,
    RunStatus,
    Trace,
    failure_reason,
    run_status,
)
from dejarun.trace.reader import UNREADABLE, parse_header, parse_trace, read_trace
from dejarun.trace.storage.search import preview, words_of

_BLOCK = 16 * 2**10
_INPUT = b'{"type":"input"'
_decode_input = msgspec.json.Decoder(Input).decode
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
    input: str = ""  # one short line, if the listing was asked for inputs


class Ends(msgspec.Struct, gc=False):
    """What the two ends of a trace say."""

    summary: Summary
    arguments: dict[str, Any]
    end: End | None

    @classmethod
    def of(cls, trace: Trace) -> "Ends":
        facts = trace.tags, trace.source, len(trace.calls)
        summary = _summary(trace.header, trace.end, trace.marks, *facts)
        return cls(summary, trace.input.arguments if trace.input else {}, trace.end)

    def words(self) -> str:
        return words_of(self.arguments, self.end, self.summary.reason)

    def with_input(self) -> Summary:
        return msgspec.structs.replace(self.summary, input=preview(self.arguments))


def summarise(path: str) -> Summary:
    return read_ends(path, with_input=False).summary


def read_ends(path: str, *, with_input: bool = True) -> Ends:
    """Raises TraceError, or OSError if the file is gone."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        head = tail = os.read(descriptor, _BLOCK)
        if len(head) == _BLOCK:
            os.lseek(descriptor, -_BLOCK, os.SEEK_END)
            tail = os.read(descriptor, _BLOCK)
    finally:
        os.close(descriptor)
    first, newline, rest = head.partition(b"\n")
    end, marks = _closing_lines(tail)
    if not (end and newline and first.startswith(b"{")):
        return Ends.of(read_trace(path))
    summary = _summary(parse_header(first, f"{path}:1"), end, marks, end.tags, path, end.calls)
    return Ends(summary, _arguments(path, rest.partition(b"\n")[0]) if with_input else {}, end)


def _arguments(path: str, second_line: bytes) -> dict[str, Any]:
    if second_line.startswith(_INPUT):
        with suppress(*UNREADABLE):  # it goes on past the block
            return _decode_input(second_line).arguments
    lines = []
    with open(path, "rb") as file:  # its long texts are on the lines before it
        for line in file:
            lines.append(line)
            if line.startswith(_INPUT):
                break
    given = parse_trace(b"".join(lines), path).input
    return given.arguments if given else {}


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

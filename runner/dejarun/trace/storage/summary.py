"""The rows and filters of a listing. A row is read from the two ends of a trace's file."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from dejarun.common.text import composed, shorten
from dejarun.redaction import streams
from dejarun.trace.events import (
    Call,
    End,
    Header,
    Input,
    Mark,
    RunStatus,
    Trace,
    failure_reason,
    response_text,
    run_status,
)
from dejarun.trace.reader import UNREADABLE, parse_header, parse_trace, read_trace

_BLOCK = 16 * 2**10
_PREVIEW = 160
_AS_IN_JSON = re.compile(r"[\w@.#-]+", re.ASCII)  # a word that JSON writes with no escape
_INPUT, _END, _MARK = b'{"type":"input"', b'\n{"type":"end"', b'\n{"type":"mark"'
_decode_input = msgspec.json.Decoder(Input).decode
_decode_call = msgspec.json.Decoder(Call).decode
_decode_end = msgspec.json.Decoder(End).decode
_decode_mark = msgspec.json.Decoder(Mark).decode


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
    imported: datetime | None = None

    @property
    def arrived(self) -> datetime:
        """When the trace was recorded or imported. Retention and seeding count from then."""
        return self.imported or self.started


class Query(msgspec.Struct, frozen=True):
    """The filters of a listing. A run has to fit all of them."""

    agent: str | None = None
    status: RunStatus | None = None
    since: datetime | None = None
    until: datetime | None = None
    tags: Sequence[str] = ()  # each KEY or KEY=VALUE
    search: str | None = None
    inputs: bool = False  # whether rows show the input, which costs a bucket a request for each

    def fits_labels(self, agent: str | None, tags: dict[str, str]) -> bool:
        for wanted in self.tags:
            name, equals, value = wanted.partition("=")
            if name not in tags or (equals and tags[name] != value):
                return False
        return self.agent in (None, agent)

    def missing(self, run_id: str, tags: dict[str, str], words: str) -> list[str]:
        """The words of the search that are not in the id's start, the tags or `words`."""
        known = f"{words} {_folded(' '.join(map('='.join, tags.items())))}"
        return [
            word
            for word in _words(self.search)
            if word not in known and not (word[3:] and run_id.casefold().startswith(word))
        ]


class Ends(msgspec.Struct, gc=False):
    """The summary, input and outcome of a trace, read from the start and end of its file."""

    summary: Summary
    arguments: dict[str, Any]
    end: End | None
    data: bytes = b""  # the whole file, if that has been read

    @classmethod
    def of(cls, trace: Trace) -> "Ends":
        facts = trace.tags, trace.source, len(trace.calls)
        summary = _summary(trace.header, trace.end, trace.marks, *facts)
        return cls(summary, trace.input.arguments if trace.input else {}, trace.end, trace.data)

    def words(self) -> str:
        """The text of the run's input, outcome and reason, as a search compares it."""
        end = self.end
        outcome = end and end.result
        if end and end.stream and isinstance(outcome, list):
            outcome = streams.joined(outcome)
        ending = end and [end.returned, end.failure, end.error and end.error.summary]
        return _folded(" ".join(_texts([self.arguments, outcome, ending, self.summary.reason])))

    def call_words(self) -> str:
        """The text that the run's tools were sent and gave back. This reads the whole file."""
        values: list[Any] = []
        for line in self._whole().splitlines():
            if b'"call"' in line[:20] and b'"effect":"model"' not in line[:200]:
                with suppress(*UNREADABLE):
                    call = _decode_call(line)
                    result = response_text(call) if call.kind == "http" else call.result
                    if call.effect != "model" and call.kind in ("tool", "mcp", "http"):
                        values += [call.name, call.args, result, call.error and call.error.summary]
        return _folded(" ".join(_texts(values)))

    def fits_search(self, query: Query) -> bool:
        if not (missing := query.missing(self.summary.id, self.summary.tags, self.words())):
            return True
        called = "" if _lacks(self._whole(), missing) else self.call_words()
        return all(word in called for word in missing)

    def _whole(self) -> bytes:
        if not self.data:
            with open(self.summary.location, "rb", buffering=0) as file:
                self.data = file.read()
        return self.data

    def with_input(self) -> Summary:
        self.summary.input = _preview(self.arguments)
        return self.summary


def summarise(path: str, query: Query) -> Summary | None:
    """A trace's row, if it fits the query. Raises TraceError, or OSError if the file is gone."""
    head, tail = _blocks(path)
    # A search rules out most files by their bytes, which costs far less than parsing them.
    # That works only on a whole, finished file with no stream, as chunks may split a word.
    is_plain = query.search and head is tail and _END in head and b'"stream":"' not in head
    if is_plain and _lacks(head, _words(query.search)):
        return None
    ends = _ends(path, head, tail, with_input=query.inputs or bool(query.search))
    row = ends.summary
    if (
        query.status in (None, row.status)
        and (not query.since or row.started >= query.since)
        and (not query.until or row.started < query.until)
        and query.fits_labels(row.agent, row.tags)
        and (not query.search or ends.fits_search(query))
    ):
        return ends.with_input() if query.inputs else row
    return None


def read_ends(path: str, *, with_input: bool = True) -> Ends:
    """Read the start and the end of a trace. Raises TraceError, or OSError if it is gone."""
    return _ends(path, *_blocks(path), with_input=with_input)


def _blocks(path: str) -> tuple[bytes, bytes]:
    """The first and the last block of a file. For a small file they are the same object."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if len(head := os.read(descriptor, _BLOCK)) < _BLOCK:
            return head, head
        os.lseek(descriptor, -_BLOCK, os.SEEK_END)
        return head, os.read(descriptor, _BLOCK)
    finally:
        os.close(descriptor)


def _ends(path: str, head: bytes, tail: bytes, *, with_input: bool) -> Ends:
    first, newline, rest = head.partition(b"\n")
    start = tail.rfind(_END)
    if start > 0 and newline and first.startswith(b"{") and tail.find(_MARK, 0, start) < 0:
        line, *later = tail[start + 1 :].splitlines()
        try:
            end, marks = _decode_end(line), [*map(_decode_mark, later)]
        except UNREADABLE:
            return Ends.of(read_trace(path))
        summary = _summary(parse_header(first, f"{path}:1"), end, marks, end.tags, path, end.calls)
        arguments = _arguments(path, rest.partition(b"\n")[0]) if with_input else {}
        return Ends(summary, arguments, end, head if head is tail else b"")
    return Ends.of(read_trace(path))  # the run has not ended, or its file was edited


def _lacks(data: bytes, words: Sequence[str]) -> bool:
    """Whether one of the words is surely nowhere in a file."""
    text = data.decode(errors="replace").casefold()
    return any(word not in text and _AS_IN_JSON.fullmatch(word) for word in words)


def _arguments(path: str, second_line: bytes) -> dict[str, Any]:
    if second_line.startswith(_INPUT):
        with suppress(*UNREADABLE):  # it goes on past the block
            return _decode_input(second_line).arguments
    lines = []
    with open(path, "rb") as file:  # the input's long texts are on earlier lines
        for line in file:
            lines.append(line)
            if line.startswith(_INPUT):
                break
    given = parse_trace(b"".join(lines), path).input
    return given.arguments if given else {}


def _summary(
    header: Header, end: End | None, marks: list[Mark], tags: dict[str, str], path: str, calls: int
) -> Summary:
    status = run_status(end, marks)
    reason = failure_reason(end, marks) if status == "failed" else None
    ms, imported = end.ms if end else 0.0, header.imported.at if header.imported else None
    return Summary(
        header.id, header.agent, header.started, status, reason, tags, path, calls, ms, "", imported
    )


def _preview(arguments: dict[str, Any]) -> str:
    """The input on one short line, with a share of it for each argument."""
    if len(arguments) == 1:
        return _gist(next(iter(arguments.values())), _PREVIEW)
    room = max(24, _PREVIEW // (len(arguments) or 1))
    gists = ((name, _gist(value, room)) for name, value in arguments.items())
    return shorten(" ".join(f"{name}={gist}" for name, gist in gists if gist), _PREVIEW)


def _gist(value: Any, room: int) -> str:
    """A value in a few words. A conversation is given by its last message."""
    last = value[-1] if isinstance(value, list) and value else None
    if isinstance(last, dict) and "role" in last:
        value = last.get("content", last)
    return shorten(" ".join(" ".join(_texts(value))[: 4 * room].split()), room)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("$object", "$base64", "unset")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


@lru_cache(maxsize=8)
def _words(search: str | None) -> tuple[str, ...]:
    return tuple(_folded(search or "").split())


def _folded(text: str) -> str:
    return composed(text).casefold()

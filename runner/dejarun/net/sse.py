"""The parser of event streams: server-sent events, and JSON lines."""

import json
import re
from collections.abc import Iterable

from msgspec import Struct

# Not str.splitlines, which would also split inside JSON strings.
_LINE = re.compile(r"(?:\A\ufeff)?(data:|event:|(?=\{))?(?(1) ?)([^\r\n]*)(?:\r\n?|\n|\Z)")
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)|(?<=\r\r)")


class Event(Struct, gc=False):
    """One server-sent event, or one JSON line."""

    name: str
    data: str  # its lines, joined with "\n"
    spans: list[tuple[int, int]]  # where each of those lines stands in the body


def is_stream(text: str) -> bool:
    if text.startswith(("data:", "\ufeffdata:")):
        return True
    return any(sign in text for sign in ("\ndata:", "\rdata:", "}\n{", "}\r\n{"))


def events(body: str) -> list[Event]:
    """The events in a body. The last one counts even if the body was cut before its end."""
    found: list[Event] = []
    name = ""
    spans: list[tuple[int, int]] = []
    for line in _LINE.finditer(body):  # which ends with an empty one
        field = line[1]
        if field == "data:":
            spans.append(line.span(2))
        elif field == "event:":
            name = line[2].strip()
        elif field == "" or not line[2]:
            found += _events_in(body, name, spans)
            if line[2]:
                found.append(Event("", line[2], [line.span(2)]))
            name, spans = "", []
    return found


def _events_in(body: str, name: str, spans: list[tuple[int, int]]) -> list[Event]:
    lines = [body[start:end] for start, end in spans]
    data = "\n".join(lines)
    if len(lines) > 1 and name != "error" and any(line.startswith("{") for line in lines):
        try:
            json.loads(data)
        except (ValueError, RecursionError):  # some servers leave out the blank line between events
            return [Event(name, line, [span]) for line, span in zip(lines, spans, strict=True)]
    return [Event(name, data, spans)] if spans else []


def with_data(body: str, changes: Iterable[tuple[Event, str]]) -> str:
    """The body with new data in these events, given in order. It keeps every line end."""
    parts, position = [], 0
    for event, data in changes:
        lines = data.split("\n") + [""] * len(event.spans)
        for (start, end), line in zip(event.spans, lines, strict=False):
            parts += [body[position:start], line]
            position = end
    return "".join([*parts, body[position:]])


def chunks(body: bytes) -> list[bytes]:
    """The body as a server sends it: server-sent events one by one, and anything else whole."""
    pieces = _EVENT_END.split(body) if body.startswith((b"data:", b"event:")) else [body]
    return [piece for piece in pieces if piece]

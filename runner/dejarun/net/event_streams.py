"""Parsers of event streams: server-sent events, JSON lines, and AWS's binary framing.

AWS's frames are kept as text, to be redacted and read like any other stream. A frame becomes one
event, and comment lines hold what else is needed to make the frame again.
"""

import base64
import json
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from zlib import crc32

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
    for line in _LINE.finditer(body):  # the last match is always an empty line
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
    """Replace the data of these events, which must be in order, keeping every line end."""
    parts, position = [], 0
    for event, data in changes:
        lines = data.split("\n") + [""] * len(event.spans)
        for (start, end), line in zip(event.spans, lines, strict=False):
            parts += [body[position:start], line]
            position = end
    return "".join([*parts, body[position:]])


def chunks(body: bytes) -> list[bytes]:
    """Split a body as a server sends it: one chunk for each event, or else one in all."""
    pieces = _EVENT_END.split(body) if body.startswith((b"data:", b"event:")) else [body]
    return [piece for piece in pieces if piece]


MEDIA_TYPE = "application/vnd.amazon.eventstream"

FrameHeaders = dict[str, Any]  # each value is text, or [type, hex] for other types

_STRING = 7
_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # the other types state their size
_ONE_LINE_OBJECT = re.compile(r"\{[^\r\n]*")


def to_text(data: bytes) -> str:
    """Turn AWS's frames into events, dropping a last frame that was cut. Raises ValueError."""
    try:
        return "".join(_event(headers, payload) for headers, payload in _frames(data))
    except (IndexError, struct.error):
        raise ValueError("a frame's headers are damaged") from None


def to_frames(text: str) -> list[bytes]:
    frames = []
    for event in filter(None, text.split("\n\n")):
        fields = {name: rest for name, _, rest in (x.partition(" ") for x in event.split("\n"))}
        data = fields["data:"]
        payload = json.loads(data).encode("latin-1") if ":quoted" in fields else data.encode()
        if ":base64" in fields:
            wrapper = {"bytes": base64.b64encode(payload).decode()} | json.loads(fields[":base64"])
            payload = _json(wrapper).encode()
        headers = json.loads(fields[":headers"]) if ":headers" in fields else None
        frames.append(_frame(_usual(fields["event:"]) if headers is None else headers, payload))
    return frames


def _usual(name: str) -> FrameHeaders:
    return {":event-type": name, ":content-type": "application/json", ":message-type": "event"}


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _event(headers: FrameHeaders, payload: bytes) -> str:
    is_error = headers.get(":message-type") in ("exception", "error")
    name = "error" if is_error else re.sub(r"\s", "_", str(headers.get(":event-type", "")))
    lines = [f"event: {name}"]
    if list(headers.items()) != list(_usual(name).items()):
        lines.append(f":headers {_json(headers)}")
    if b'"bytes"' in payload:  # base64 would hide a secret from redaction
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            wrapper = json.loads(payload)
            payload = base64.b64decode(wrapper.pop("bytes"), validate=True)
            lines.append(f":base64 {_json(wrapper)}")
    data = payload.decode(errors="replace")
    if data.encode() != payload or not _ONE_LINE_OBJECT.fullmatch(data):
        lines.append(":quoted")
        data = json.dumps(payload.decode("latin-1"))
    return "\n".join([*lines, f"data: {data}\n\n"])


def _frames(data: bytes) -> Iterator[tuple[FrameHeaders, bytes]]:
    at = 0
    while at + 12 <= len(data):
        size, header_size, check = struct.unpack_from(">III", data, at)
        if check != crc32(data[at : at + 8]) or size < 16 + header_size:
            raise ValueError("a frame's length is damaged")
        frame, at = data[at : at + size], at + size
        if len(frame) < size:
            return
        if int.from_bytes(frame[-4:]) != crc32(frame[:-4]):
            raise ValueError("a frame's checksum is wrong")
        yield _headers(frame[12 : 12 + header_size]), frame[12 + header_size : -4]


def _headers(block: bytes) -> FrameHeaders:
    headers: FrameHeaders = {}
    at = 0
    while at < len(block):
        name_end = at + 1 + block[at]
        name, kind, start = block[at + 1 : name_end].decode(), block[name_end], name_end + 1
        at = start + (_SIZES[kind] if kind in _SIZES else 2 + int.from_bytes(block[start:][:2]))
        value = block[start:at]
        headers[name] = value[2:].decode() if kind == _STRING else [kind, value.hex()]
    return headers


def _frame(headers: FrameHeaders, payload: bytes) -> bytes:
    block = b""
    for name, value in headers.items():
        block += bytes([len(name.encode())]) + name.encode()
        if isinstance(value, str):
            block += struct.pack(">BH", _STRING, len(value.encode())) + value.encode()
        else:
            block += bytes([value[0]]) + bytes.fromhex(value[1])
    lengths = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    frame = lengths + crc32(lengths).to_bytes(4) + block + payload
    return frame + crc32(frame).to_bytes(4)

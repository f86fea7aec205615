"""AWS's binary event stream, which Bedrock answers in, as server-sent events and back.

As text it can be redacted and read like any other stream. A frame becomes one event, and comment
lines hold what else is needed to make the frame again.
"""

import base64
import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from zlib import crc32

MEDIA_TYPE = "application/vnd.amazon.eventstream"

FrameHeaders = dict[str, Any]  # text, or [type, hex] for the other types

_STRING = 7
_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # the other types state their size
_ONE_LINE_OBJECT = re.compile(r"\{[^\r\n]*")


def to_text(data: bytes) -> str:
    """A last frame that was cut is dropped. Raises ValueError if one is damaged."""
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

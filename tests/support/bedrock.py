"""Frames of AWS's event stream, written apart from the product's."""

import base64
import json
import struct
import zlib

HEADERS = {"content-type": "application/vnd.amazon.eventstream"}


def raw_frame(block, payload):
    lengths = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    start = lengths + struct.pack(">I", zlib.crc32(lengths)) + block + payload
    return start + struct.pack(">I", zlib.crc32(start))


def frame(name, payload, kind="event"):
    headers = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    block = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in headers.items()
    )
    return raw_frame(block, json.dumps(payload, separators=(",", ":")).encode())


def chunk(event):
    return frame(
        "chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode(), "p": "a"}
    )

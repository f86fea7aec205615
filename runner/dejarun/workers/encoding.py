"""What crosses a worker's pipes: one line of JSON each way for a task."""

import json
from typing import Any

import msgspec


def encode(message: object) -> bytes:
    try:
        return msgspec.json.encode(message) + b"\n"
    except UnicodeEncodeError:  # a lone surrogate, which only the standard library will write
        return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        return json.loads(line)

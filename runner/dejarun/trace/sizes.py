"""Checks how large JSON text would be once parsed, without parsing it."""

from typing import Any

MAX_TRACE_ITEMS = 10_000_000
MAX_EVENTS = 1_000_000  # the most events in one stream
MAX_PUT_BACK = 256 * 2**20  # characters of the input, in all the messages that hold them
_MAX_MESSAGES = 20_000_000
_MAX_REQUEST_BYTES = 128 * 2**20
_MAX_REQUESTS_BYTES = 16 * 2**30
_WINDOW = 2**20


class OverLimit(ValueError):
    """A value, stream or trace is larger than the reader would take."""


def holds_over(data: bytes, items: int) -> bool:
    """Whether the lists and objects in JSON text hold more than `items` items in all."""
    if len(data) <= 2 * items or _openings(data) <= items:
        return False
    in_string, carried = False, b""
    for at in range(0, len(data), _WINDOW):
        window = (carried + data[at : at + _WINDOW]).replace(b"\\\\", b"").replace(b'\\"', b"")
        if carried := window[-1:] if window.endswith((b"\\", b"[", b"{")) else b"":
            window = window[:-1]  # what it means depends on the next byte
        parts = window.split(b'"')
        bare = b'"'.join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        items -= _openings(bare) - bare.count(b"[]") - bare.count(b"{}")
        if items < 0:
            return True
    return False


def _openings(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def check_stream(data: bytes, line_end: bytes = b"\n") -> None:
    """Raise OverLimit for a stream that is too long.

    Each event is parsed to be redacted, which costs far more than its bytes.
    """
    events = data.count(line_end + b"data:") + data.count(line_end + b"{")
    if events > MAX_EVENTS:
        raise OverLimit(f"a stream holds over {MAX_EVENTS:,} events")
    if holds_over(data, MAX_TRACE_ITEMS):
        raise OverLimit(f"a stream or a model's answer holds over {MAX_TRACE_ITEMS:,} items")


class Requests:
    """The total size of a trace's model requests, counting each repeat of a message."""

    def __init__(self, slack: int = 1) -> None:
        self._one, self._all = slack * _MAX_REQUEST_BYTES, slack * _MAX_REQUESTS_BYTES
        self._messages = self._size = 0

    def add(self, shared: dict[str, Any], size: int) -> None:
        self._size += size
        for ranges in shared.values():
            for start, stop in () if isinstance(ranges, int) else ranges:
                self._messages += max(0, stop - start)
        if self._messages > _MAX_MESSAGES:
            raise OverLimit(f"requests repeat over {_MAX_MESSAGES:,} messages")
        if size > self._one:
            raise OverLimit(f"a model request comes to over {self._one // 2**20} MiB")
        if self._size > self._all:
            raise OverLimit(f"model requests come to over {self._all // 2**30} GiB")

"""What the clients built on http.client share: its response, rebuilt or captured."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from http.client import HTTPResponse, responses
from typing import Any

from dejarun.boundary.hooks.http.capture import Capture
from dejarun.boundary.hooks.http.exchange import Head

_LINE_BREAKS = re.compile(r"[\r\n]+")


def rebuilt(method: str, head: Head, chunks: Iterable[bytes]) -> HTTPResponse:
    """A real response object, so that every way to read it works as it does live."""
    status, headers, reason = head
    has_body = method != "HEAD" and status not in (204, 304)
    if has_body and all(name != "content-length" for name, _ in headers):
        headers, chunks = [*headers, ("transfer-encoding", "chunked")], _chunked(chunks)
    phrase = responses.get(status, "") if reason is None else reason
    lines = [f"HTTP/1.1 {status} {phrase}", *(f"{name}: {value}" for name, value in headers)]
    text = "".join(_LINE_BREAKS.sub(" ", line) + "\r\n" for line in [*lines, ""])
    socket: Any = _Socket(text.encode("latin-1", "replace"), iter(chunks))
    response = HTTPResponse(socket, method=method)
    response.begin()
    return response


def _chunked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in filter(None, chunks):
        yield b"%x\r\n%s\r\n" % (len(chunk), chunk)
    yield b"0\r\n\r\n"


class _Socket(io.RawIOBase):
    """Takes a chunk only when it is needed, since asking for one too many is a divergence."""

    def __init__(self, head: bytes, chunks: Iterator[bytes]) -> None:
        self._waiting, self._chunks = memoryview(head), chunks

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        waiting = self._waiting or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(waiting))
        buffer[:size], self._waiting = waiting[:size], waiting[size:]
        return size


class Tee:
    """A mixin that hands what a response's read methods return to its capture."""

    _dejarun_capture: Capture
    _dejarun_is_reading = False  # the read methods call each other

    @classmethod
    def attach(cls, response: Any, capture: Capture) -> None:
        """As its class, since methods set on it would keep it from closing when dropped."""
        bases: Any = cls, type(response)
        response.__class__, response._dejarun_capture = _mixed(*bases), capture

    def _teed(self, read: Callable[[], bytes], is_over: Callable[[bytes], bool]) -> bytes:
        if self._dejarun_is_reading:
            return read()
        self._dejarun_is_reading = True
        try:
            with self._dejarun_capture.reading():
                data = read()
        finally:
            self._dejarun_is_reading = False
        self._dejarun_capture.add(data or b"")
        if is_over(data):
            self._dejarun_capture.whole()
        return data

    def close(self) -> None:
        try:
            if not self._dejarun_is_reading:  # a read that meets the end, or an error, closes too
                self._dejarun_capture.closed()
        finally:
            self._inner.close()

    @property
    def _inner(self) -> Any:
        """The response without the mixin."""
        return super()


@cache
def _mixed(tee: type, kind: type) -> type:
    return type(kind.__name__, (tee, kind), {})

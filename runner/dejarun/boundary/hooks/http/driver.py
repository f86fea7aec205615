"""What the clients built on http.client share: sending, and a recorded response as bytes."""

import io
import re
import time
from collections.abc import Callable, Iterable, Iterator
from http.client import HTTPResponse, responses
from typing import Any, Generic, TypeVar

from dejarun.boundary.core.run import SCOPE, OpenCall
from dejarun.boundary.hooks.http.exchange import (
    Capture,
    Headers,
    Replayed,
    final_headers,
    is_reviewed,
    retry_delay,
)
from dejarun.boundary.tape.serve import wait_as_recorded

R = TypeVar("R")

_LINE_BREAKS = re.compile(r"[\r\n]+")


class Client(Generic[R]):
    """One request of one library. A subclass gives the steps that differ between libraries."""

    method: str

    def send(self) -> R:
        raise NotImplementedError

    def head(self, response: R) -> tuple[int, Headers, str]:
        """Its status, headers and reason phrase."""
        raise NotImplementedError

    def read(self, response: R) -> bytes:
        raise NotImplementedError

    def tee(self, response: R, capture: Capture) -> None:
        raise NotImplementedError

    def adopt(self, response: HTTPResponse) -> R:
        raise NotImplementedError

    def answer(self, call: OpenCall) -> R:
        if not call.is_live:
            wait_as_recorded(call)
            known = Replayed(call)
            return self._rebuilt(known.status, known.headers, known.reason, known.chunks())
        token = SCOPE.set(call.scope)
        try:
            response = self._send_live(call)
            self.tee(response, Capture(call, *self.head(response)))
            return response
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            SCOPE.reset(token)

    def _send_live(self, call: OpenCall) -> R:
        while True:
            response = self.send()
            status, headers, reason = self.head(response)
            if not is_reviewed(call, status):
                return response
            body = self.read(response)
            if (delay := retry_delay(call, status, headers, body)) is None:
                return self._rebuilt(status, final_headers(headers), reason, [body])
            time.sleep(delay)

    def _rebuilt(
        self, status: int, headers: Headers, reason: str | None, chunks: Iterable[bytes]
    ) -> R:
        """A real response object, so that every way to read it works as it does live."""
        has_body = self.method != "HEAD" and status not in (204, 304)
        if has_body and all(name != "content-length" for name, _ in headers):
            headers, chunks = [*headers, ("transfer-encoding", "chunked")], _chunked(chunks)
        phrase = responses.get(status, "") if reason is None else reason
        lines = [f"HTTP/1.1 {status} {phrase}", *(f"{name}: {value}" for name, value in headers)]
        head = "".join(_LINE_BREAKS.sub(" ", line) + "\r\n" for line in [*lines, ""])
        socket: Any = _Socket(head.encode("latin-1", "replace"), iter(chunks))
        response = HTTPResponse(socket, method=self.method)
        response.begin()
        return self.adopt(response)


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
    """Hands what a response's read methods return to its capture. They may call each other."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.is_reading = False

    def read(self, read: Callable[[], bytes], is_over: Callable[[bytes], bool]) -> bytes:
        if self.is_reading:
            return read()
        self.is_reading = True
        try:
            data = read()
        except BaseException as error:
            self.capture.failed(error)
            raise
        finally:
            self.is_reading = False
        self.capture.add(data or b"")
        if is_over(data):
            self.capture.whole()
        return data

    def close(self) -> None:
        if not self.is_reading:  # a read that meets the end, or an error, closes too
            self.capture.closed()

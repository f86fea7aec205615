"""The hook into urllib.request, and what all clients built on http.client share: its response.

The hook is at the HTTP handlers, below redirects, auth and HTTPError.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import cache, partial
from http.client import HTTPResponse, responses
from typing import Any
from urllib.parse import urlsplit

from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.http.driver import Client
from dejarun.boundary.hooks.http.exchange import Asked, Head, as_text, body_of
from dejarun.boundary.hooks.http.responses import Capture
from dejarun.boundary.hooks.policy import Method, intercept, needs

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
    """A socket that serves a recorded response.

    It takes a chunk only when that is needed, since asking for one too many is a divergence.
    """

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
        """Capture a response's body by changing its class.

        Methods set on the response itself would keep it from closing when it is dropped.
        """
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


@needs("AbstractHTTPHandler.do_open")
def patch(module: Any) -> None:
    def hook(
        _: Scope, send: Method, handler: Any, http_class: Any, req: Any, **options: Any
    ) -> Any:
        return req.host and _Urllib(req, partial(send, handler, http_class, **options)).answer

    intercept(module.AbstractHTTPHandler, "do_open", hook)


class _Urllib(Client):
    LIBRARY = "urllib"

    def __init__(self, request: Any, send: Callable[[Any], Any]) -> None:
        self._request, self._send = request, send

    def asked(self) -> Asked:
        request = self._request
        return Asked(request.get_method(), request.full_url, as_text(request.header_items()))

    def body(self, limit: int) -> bytes | None:
        # Not through `data`, whose setter drops the Content-Length.
        body, self._request._data = body_of(self._request.data, limit, "latin-1")
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        request = self._request = copy(self._request)
        path = urlsplit(asked.url)._replace(scheme="", netloc="").geturl()
        request.selector = asked.url if request.has_proxy() else path
        request._data, request.headers, request.unredirected_hdrs = body, dict(asked.headers), {}

    def send(self) -> Any:
        return self._send(self._request)

    def head(self, response: Any) -> Head:
        return Head(response.status, response.getheaders(), response.reason)

    def read(self, response: Any) -> Any:
        return response.read()

    def tee(self, response: Any, capture: Capture) -> None:
        capture.reader_decompresses = True
        _UrllibTee.attach(response, capture)
        if response.length == 0:
            capture.whole()

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        response: Any = rebuilt(self._request.get_method(), head, chunks)
        response.url, response.msg = self._request.full_url, response.reason
        return response


class _UrllibTee(Tee):
    length: int | None

    def read(self, amt: int | None = None) -> bytes:
        return self._through(partial(self._inner.read, amt))

    def read1(self, n: int = -1) -> bytes:
        return self._through(partial(self._inner.read1, n))

    def readline(self, limit: int = -1) -> bytes:
        return self._through(partial(self._inner.readline, limit))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        return len(self._through(lambda: bytes(view[: self._inner.readinto(view)])))

    def _through(self, read: Callable[[], bytes]) -> bytes:
        return self._teed(read, lambda _: self._inner.isclosed() or self.length == 0)

"""The hooks into the clients that are built on http.client: urllib, urllib3 and requests.

urllib and requests are hooked below redirects and auth. urllib3 is hooked above its retries.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import cache, partial
from http.client import HTTPResponse, responses
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.http.exchange import Asked, Client, Upload, as_text
from dejarun.boundary.hooks.http.responses import Capture, Head, without
from dejarun.boundary.hooks.policy import Method, intercept, needs

_LINE_BREAKS = re.compile(r"[\r\n]+")
_URLOPEN = ("method", "url", "body", "headers")  # the first parameters of urllib3's method
_DEFAULT_PORTS = {"http": 80, "https": 443}


@needs("AbstractHTTPHandler.do_open")
def patch_urllib(module: Any) -> None:
    intercept(module.AbstractHTTPHandler, "do_open", _Urllib.prepare)


@needs("HTTPConnectionPool.urlopen")
def patch_urllib3(module: Any) -> None:
    intercept(module.HTTPConnectionPool, "urlopen", _Urllib3.prepare)


@needs("HTTPAdapter.send", "HTTPAdapter.build_response")
def patch_requests(module: Any) -> None:
    intercept(module.HTTPAdapter, "send", _Requests.prepare)


class _Urllib(Client):
    LIBRARY = "urllib"

    def __init__(self, send: Method, handler: Any, http_class: Any, req: Any, **more: Any) -> None:
        self._request, self._send = req, partial(send, handler, http_class, **more)
        self.asked = Asked(req.get_method(), req.full_url, as_text(req.header_items()))

    def body(self, limit: int) -> bytes | None:
        request, length = self._request, self._request.get_header("Content-length")
        body, request.data = _body_of(request.data, limit, "latin-1")
        if length and not request.has_header("Content-length"):  # setting new data drops it
            request.add_unredirected_header("Content-length", length)
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        request = self._request = copy(self._request)
        request.selector = asked.url if request.has_proxy() else _path(asked.url)
        request.headers, request.unredirected_hdrs, request.data = {}, {}, body
        request.headers = dict(asked.headers)

    def head(self, response: Any) -> Head:
        return Head(response.status, response.getheaders(), response.reason)

    def tee(self, response: Any, capture: Capture) -> None:
        capture.reader_decompresses = True
        _UrllibTee.attach(response, capture, response.length)

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        response: Any = _rebuilt(self.asked.method, head, chunks)
        response.url, response.msg = self.asked.url, response.reason
        return response


class _Urllib3(Client):
    LIBRARY = "urllib3"

    def __init__(self, urlopen: Method, pool: Any, /, *args: Any, **options: Any) -> None:
        self._urlopen, self._more = partial(urlopen, pool), args[len(_URLOPEN) :]
        self._given = given = dict(zip(_URLOPEN, args, strict=False), **options)
        self._is_preloaded = given.get("preload_content", True)
        if (url := given["url"]).startswith("/"):  # a proxied request has the full URL already
            host = f"[{pool.host}]" if ":" in pool.host.partition("[")[0] else pool.host
            port = "" if pool.port in (None, _DEFAULT_PORTS.get(pool.scheme)) else f":{pool.port}"
            url = f"{pool.scheme}://{host}{port}{url}"
        headers = pool.headers if given.get("headers") is None else given["headers"]
        self.asked = Asked(given["method"].upper(), url, as_text(headers.items()))

    def body(self, limit: int) -> bytes | None:
        body, self._given["body"] = _body_of(self._given.get("body"), limit, "utf-8")
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        url = _path(asked.url) if self._given["url"].startswith("/") else asked.url
        self._given.update(url=url, body=body, headers=dict(asked.headers), chunked=False)

    def send(self) -> Any:
        options = dict(self._given)
        return self._urlopen(*(options.pop(it, None) for it in _URLOPEN), *self._more, **options)

    def head(self, response: Any) -> Head:
        headers = list(response.headers.items())
        if self._is_preloaded and response.decode_content:
            headers = without(headers, "content-encoding")
        return Head(response.status, headers, response.reason)

    def read(self, response: Any) -> bytes:
        return (response.data if self._is_preloaded else response.read(decode_content=False)) or b""

    def tee(self, response: Any, capture: Capture) -> None:
        if self._is_preloaded:
            capture.reader_decompresses = True
            capture.add(self.read(response))
            capture.whole()
        else:
            _Urllib3Tee.attach(response, capture, response.length_remaining)

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        passed_on = ("preload_content", "decode_content", "enforce_content_length")
        options = {name: self._given[name] for name in passed_on if name in self._given}
        return _rebuilt3(self.asked.method, head, chunks, request_url=self._given["url"], **options)


class _Requests(Client):
    LIBRARY = "requests"

    def __init__(self, send: Method, adapter: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        self._adapter, self._request, self._sent = adapter, request, request
        self._send = lambda sent: send(adapter, sent, *args, **kwargs)
        self.asked = Asked(request.method, request.url, as_text(request.headers.items()))

    def answer(self, scope: Scope) -> Any:
        try:
            return super().answer(scope)
        except OSError as error:
            if type(error).__module__.startswith("requests."):
                vars(error).setdefault("request", self._request)  # a recorded error has lost it
            raise

    def body(self, limit: int) -> bytes | None:
        body, to_send = _body_of(self._request.body, limit, "utf-8")
        if to_send is not self._request.body:  # a redirect rewinds the agent's own
            self._sent = self._request.copy()
            self._sent.body = to_send
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        self._sent = self._request.copy()
        self._sent.url, self._sent.body = asked.url, body
        self._sent.prepare_headers(dict(asked.headers))

    def send(self) -> Any:
        response = self._send(self._sent)
        if self._sent is not self._request:
            response.request = self._request
        return response

    def head(self, response: Any) -> Head:
        return Head(response.status_code, list(response.raw.headers.items()), response.reason)

    def read(self, response: Any) -> bytes:
        return response.raw.read(decode_content=False) or b""

    def tee(self, response: Any, capture: Capture) -> None:
        _Urllib3Tee.attach(response.raw, capture, response.raw.length_remaining)

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        raw = _rebuilt3(
            self.asked.method, head, chunks, preload_content=False, decode_content=False
        )
        return self._adapter.build_response(self._request, raw)


def _path(url: str) -> str:
    return urlsplit(url)._replace(scheme="", netloc="").geturl()


def _body_of(given: Any, limit: int, encoding: str) -> tuple[bytes | None, Any]:
    """Read a body. Return its bytes (None if over the limit) and the body to send in its place.

    A file object is read once, to its end, since it may count or hash what it gives.
    """
    if given is None:
        return b"", None
    if not hasattr(given, "read"):
        with suppress(TypeError):
            size = len(given) if isinstance(given, str) else memoryview(given).nbytes
            return None if size > limit else _as_bytes(given, encoding), given
    start = given.tell() if getattr(given, "seekable", bool)() else None
    upload = Upload(_Pieces(given, encoding))
    if (body := upload.read_ahead(limit)) is not None:
        return body, body
    if start is None:
        return None, upload
    given.seek(start)  # so that its client can rewind it for a retry
    return None, given


class _Pieces:
    """An iterable of bytes over a request body that is a file object or another iterable."""

    def __init__(self, given: Any, encoding: str) -> None:
        self.given, self.encoding = given, encoding

    def __iter__(self) -> Iterator[bytes]:
        given = self.given
        pieces = iter(lambda: given.read(2**16) or None, None) if hasattr(given, "read") else given
        return (_as_bytes(piece, self.encoding) for piece in pieces)


def _as_bytes(piece: Any, encoding: str) -> bytes:
    if isinstance(piece, str):
        return piece.encode(encoding)
    return piece if type(piece) is bytes else bytes(memoryview(piece))


def _rebuilt3(method: str, head: Head, chunks: Iterable[bytes], **options: Any) -> Any:
    """Build a real urllib3 response from a recorded one."""
    response = _rebuilt(method, head, chunks)
    return import_module("urllib3").HTTPResponse(
        response,
        headers=response.getheaders(),
        status=response.status,
        version=response.version,
        reason=response.reason,
        original_response=response,
        request_method=method,
        **options,
    )


def _rebuilt(method: str, head: Head, chunks: Iterable[bytes]) -> HTTPResponse:
    """Build a real `HTTPResponse`, so that every way to read it works as it does live."""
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


class _Tee:
    """A mixin that hands what a response's read methods return to its capture."""

    _dejarun_capture: Capture
    _dejarun_is_reading = False  # the read methods call each other

    @classmethod
    def attach(cls, response: Any, capture: Capture, length: int | None) -> None:
        """Capture a response's body by changing its class.

        Methods set on the response itself would keep it from closing when it is dropped.
        """
        bases: Any = cls, type(response)
        response.__class__, response._dejarun_capture = _mixed(*bases), capture
        if length == 0:
            capture.whole()

    def _teed(self, read: Callable[[], bytes], is_over: Callable[[bytes], bool]) -> bytes:
        if self._dejarun_is_reading:
            return read()
        self._dejarun_is_reading = True
        try:
            with self._dejarun_capture:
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


class _UrllibTee(_Tee):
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


class _Urllib3Tee(_Tee):
    """The mixin for urllib3's response, whose other ways to read go through these methods."""

    decode_content: bool

    def read(self, amt: int | None = None, decode_content: bool | None = None, **more: Any) -> Any:
        return self._read(partial(self._inner.read, **more), amt, decode_content)

    @property
    def read1(self) -> Callable[..., bytes]:
        """The response's `read1`, if it has one. urllib3 1.x has none, and io looks for it."""
        return partial(self._read, self._inner.read1)

    def drain_conn(self) -> None:
        with suppress(Exception):  # as urllib3 does
            self.read()
        self._inner.drain_conn()

    def read_chunked(
        self, amt: int | None = None, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        self._note(decode_content)
        chunks = filter(None, self._inner.read_chunked(amt, decode_content))
        while chunk := self._teed(lambda: next(chunks, b""), lambda data: not data):
            yield chunk

    def _read(
        self, read: Callable[..., bytes], amt: int | None = None, decode_content: bool | None = None
    ) -> bytes:
        self._note(self.decode_content if decode_content is None else decode_content)
        return self._teed(partial(read, amt, decode_content), lambda _: _is_drained(self))

    def _note(self, decodes: bool | None) -> None:
        if decodes:
            self._dejarun_capture.arrives_decompressed = True
        else:
            self._dejarun_capture.reader_decompresses = True


def _is_drained(raw: Any) -> bool:
    """Whether the whole body has been read, from the socket and from the decompressor."""
    held, decoder = len(getattr(raw, "_decoded_buffer", ())), getattr(raw, "_decoder", None)
    return raw.isclosed() and not held and not getattr(decoder, "has_unconsumed_tail", False)

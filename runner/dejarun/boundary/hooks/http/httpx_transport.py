"""The hook into httpx and httpx2, at the transport: below retries, redirects, auth and parsing."""

from collections.abc import AsyncIterator, Iterable, Iterator
from functools import cache, partial
from typing import Any
from weakref import ref

from dejarun.boundary.hooks.http.exchange import Asked, Client, Upload
from dejarun.boundary.hooks.http.responses import Capture, Head, Headers
from dejarun.boundary.hooks.policy import Method, intercept, needs


@needs("HTTPTransport.handle_request", "AsyncHTTPTransport.handle_async_request", "ByteStream")
def patch(httpx: Any) -> None:
    intercept(httpx.HTTPTransport, "handle_request", partial(_Httpx.prepare, httpx=httpx))
    prepare = partial(_AsyncHttpx.prepare, httpx=httpx)
    intercept(httpx.AsyncHTTPTransport, "handle_async_request", prepare)


class _Httpx(Client):
    LIBRARY = "httpx"

    def __init__(self, send: Method, transport: Any, request: Any, httpx: Any) -> None:
        self._httpx, self._request, self._send = httpx, request, partial(send, transport)
        self.asked = Asked(request.method, str(request.url), _text(request.headers.raw))

    def body(self, limit: int) -> Any:
        if isinstance(self._request.stream, self._httpx.ByteStream):
            return self._request.read()
        upload = self._request.stream = _stream(self._httpx, Upload)(self._request.stream)
        return self._read_ahead(upload, limit)

    def _read_ahead(self, upload: Upload, limit: int) -> Any:
        return self._keep(upload.read_ahead(limit))

    def _keep(self, body: bytes | None) -> bytes | None:
        if body is not None:
            self._request.stream = self._httpx.ByteStream(body)
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        given = {"headers": _raw(asked.headers), "extensions": self._request.extensions}
        self._request = self._httpx.Request(asked.method, asked.url, content=body, **given)

    def head(self, response: Any) -> Head:
        return Head(response.status_code, _text(response.headers.raw), response.reason_phrase)

    def read(self, response: Any) -> Any:
        return b"".join(response.iter_raw())

    def tee(self, response: Any, capture: Capture) -> None:
        response.stream = _stream(self._httpx, _Recording)(response, capture)

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        status, headers, reason = head
        extensions = {} if reason is None else {"reason_phrase": reason.encode("ascii", "ignore")}
        stream = _stream(self._httpx, _Replaying)(chunks)
        return self._httpx.Response(
            status, headers=_raw(headers), stream=stream, extensions=extensions
        )


class _AsyncHttpx(_Httpx):
    IS_ASYNC = True

    async def _read_ahead(self, upload: Upload, limit: int) -> bytes | None:
        return self._keep(await upload.read_ahead_async(limit))

    async def read(self, response: Any) -> bytes:
        return b"".join([chunk async for chunk in response.aiter_raw()])


def _text(headers: list[tuple[bytes, bytes]]) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def _raw(headers: Headers) -> list[tuple[str, bytes]]:
    return [(name, value.encode("latin-1", "replace")) for name, value in headers]


@cache
def _stream(httpx: Any, kind: type) -> type:
    """A subclass of httpx's stream types, since httpx checks a stream's class."""
    return type(kind.__name__, (kind, httpx.SyncByteStream, httpx.AsyncByteStream), {})


class _Recording:
    def __init__(self, response: Any, capture: Capture) -> None:
        self._stream, self._response, self._capture = response.stream, ref(response), capture

    def _reading(self) -> Capture:
        # If httpx renames `_decoder`, every read counts as raw, which is slower but still right.
        self._capture.reader_decompresses = not hasattr(self._response(), "_decoder")
        return self._capture

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            for chunk in self._stream:
                self._capture.add(chunk)
                yield chunk
        self._capture.whole()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for chunk in self._stream:
                self._capture.add(chunk)
                yield chunk
        self._capture.whole()

    def close(self) -> None:
        try:
            self._capture.closed()
        finally:
            self._stream.close()

    async def aclose(self) -> None:
        try:
            self._capture.closed()
        finally:
            await self._stream.aclose()


class _Replaying:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk

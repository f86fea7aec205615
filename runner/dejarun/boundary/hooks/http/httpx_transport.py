"""The hook into httpx and httpx2, at the transport: below retries, redirects, auth and parsing."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import cache, partial, wraps
from typing import Any

from dejarun.boundary.hooks.http.driver import Client
from dejarun.boundary.hooks.http.exchange import Capture, Head, Headers
from dejarun.boundary.hooks.http.uploads import Upload
from dejarun.boundary.hooks.policy import needs


@needs("HTTPTransport.handle_request", "AsyncHTTPTransport.handle_async_request", "ByteStream")
def patch(httpx: Any) -> None:
    send, send_async = (
        httpx.HTTPTransport.handle_request,
        httpx.AsyncHTTPTransport.handle_async_request,
    )

    @wraps(send)
    def handle_request(transport: Any, request: Any) -> Any:
        return _Httpx(httpx, request, partial(send, transport)).answer()

    @wraps(send_async)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        return await _AsyncHttpx(httpx, request, partial(send_async, transport)).answer_async()

    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request


class _Httpx(Client):
    def __init__(self, httpx: Any, request: Any, send: Callable[[Any], Any]) -> None:
        self._httpx, self._request, self._send = httpx, request, send

    def asked(self) -> tuple[str, str, Headers]:
        return self._request.method, str(self._request.url), _pairs(self._request.headers)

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

    def send(self) -> Any:
        return self._send(self._request)

    def head(self, response: Any) -> Head:
        return Head(response.status_code, _pairs(response.headers), response.reason_phrase)

    def read(self, response: Any) -> Any:
        return b"".join(response.iter_raw())

    def tee(self, response: Any, capture: Capture) -> None:
        response.stream = _stream(self._httpx, _Recording)(response.stream, capture)

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        status, headers, reason = head
        raw = [(name, value.encode("latin-1", "replace")) for name, value in headers]
        extensions = {} if reason is None else {"reason_phrase": reason.encode("ascii", "ignore")}
        stream = _stream(self._httpx, _Replaying)(chunks)
        return self._httpx.Response(status, headers=raw, stream=stream, extensions=extensions)


class _AsyncHttpx(_Httpx):
    async def _read_ahead(self, upload: Upload, limit: int) -> bytes | None:
        return self._keep(await upload.read_ahead_async(limit))

    async def read(self, response: Any) -> bytes:
        return b"".join([chunk async for chunk in response.aiter_raw()])


def _pairs(headers: Any) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers.raw]


@cache
def _stream(httpx: Any, kind: type) -> type:
    """httpx checks a stream's class."""
    return type(kind.__name__, (kind, httpx.SyncByteStream, httpx.AsyncByteStream), {})


class _Recording:
    def __init__(self, stream: Any, capture: Capture) -> None:
        self._stream, self._capture = stream, capture

    def __iter__(self) -> Iterator[bytes]:
        with self._capture.reading():
            for chunk in self._stream:
                self._capture.add(chunk)
                yield chunk
        self._capture.whole()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._capture.reading():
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

"""httpx and httpx2, at the transport: below retries, redirects, auth and parsing."""

import time
from collections.abc import AsyncIterator, Iterator
from functools import wraps
from typing import Any

from dejarun.boundary.core.run import SCOPE, OpenCall, Scope
from dejarun.boundary.hooks.http.exchange import (
    Capture,
    Headers,
    Replayed,
    begin_exchange,
    exchange_scope,
    final_headers,
    is_reviewed,
    retry_delay,
)
from dejarun.boundary.hooks.http.uploads import Upload
from dejarun.boundary.tape.serve import let_tasks_run, wait_as_recorded, wait_as_recorded_async


def patch(httpx: Any) -> None:
    _patch_sync(httpx)
    _patch_async(httpx)


def _patch_sync(httpx: Any) -> None:
    send = httpx.HTTPTransport.handle_request
    recording = type("RecordingStream", (_Recording, httpx.SyncByteStream), {})
    replaying = type("ReplayingStream", (_Replaying, httpx.SyncByteStream), {})
    uploading = type("UploadStream", (Upload, httpx.SyncByteStream), {})

    def send_live(call: OpenCall, transport: Any, request: Any) -> Any:
        while is_reviewed(call, (response := send(transport, request)).status_code):
            body = b"".join(response.iter_raw())
            delay = retry_delay(call, response.status_code, _pairs(response.headers), body)
            if delay is None:
                return _final(httpx, response, body)
            time.sleep(delay)
        return response

    @wraps(send)
    def handle_request(transport: Any, request: Any) -> Any:
        scope = exchange_scope()
        if scope is None:
            return send(transport, request)
        if not isinstance(request.stream, httpx.ByteStream):
            request.stream = uploading(request.stream)
            if (body := request.stream.read_ahead(scope.run.max_bytes)) is not None:
                request.stream = httpx.ByteStream(body)
        call = _begin(httpx, scope, request)
        if not call.is_live:
            wait_as_recorded(call)
            return _replayed(httpx, call, replaying)
        token = SCOPE.set(call.scope)
        try:
            return _captured(call, send_live(call, transport, request), recording)
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            SCOPE.reset(token)

    httpx.HTTPTransport.handle_request = handle_request


def _patch_async(httpx: Any) -> None:
    send = httpx.AsyncHTTPTransport.handle_async_request
    recording = type("RecordingStream", (_Recording, httpx.AsyncByteStream), {})
    replaying = type("ReplayingStream", (_Replaying, httpx.AsyncByteStream), {})
    uploading = type("UploadStream", (Upload, httpx.AsyncByteStream), {})

    async def send_live(call: OpenCall, transport: Any, request: Any) -> Any:
        while is_reviewed(call, (response := await send(transport, request)).status_code):
            import anyio

            body = b"".join([chunk async for chunk in response.aiter_raw()])
            delay = retry_delay(call, response.status_code, _pairs(response.headers), body)
            if delay is None:
                return _final(httpx, response, body)
            await anyio.sleep(delay)
        return response

    @wraps(send)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        scope = exchange_scope()
        if scope is None:
            return await send(transport, request)
        if not isinstance(request.stream, httpx.ByteStream):
            request.stream = uploading(request.stream)
            if (body := await request.stream.read_ahead_async(scope.run.max_bytes)) is not None:
                request.stream = httpx.ByteStream(body)
        call = _begin(httpx, scope, request)
        if not call.is_live:
            await let_tasks_run()
            await wait_as_recorded_async(call)
            return _replayed(httpx, call, replaying)
        token = SCOPE.set(call.scope)
        try:
            return _captured(call, await send_live(call, transport, request), recording)
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            SCOPE.reset(token)

    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request


def _pairs(headers: Any) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers.raw]


def _begin(httpx: Any, scope: Scope, request: Any) -> OpenCall:
    body = request.read() if isinstance(request.stream, httpx.ByteStream) else None
    return begin_exchange(scope, request.method, str(request.url), _pairs(request.headers), body)


def _final(httpx: Any, read: Any, body: bytes) -> Any:
    headers = final_headers(_pairs(read.headers))
    return _response(httpx, read.status_code, headers, read.reason_phrase, httpx.ByteStream(body))


def _captured(call: OpenCall, response: Any, recording: type) -> Any:
    capture = Capture(call, response.status_code, _pairs(response.headers), response.reason_phrase)
    response.stream = recording(response.stream, capture)
    return response


def _replayed(httpx: Any, call: OpenCall, replaying: type) -> Any:
    replayed = Replayed(call)
    return _response(httpx, replayed.status, replayed.headers, replayed.reason, replaying(replayed))


def _response(httpx: Any, status: int, headers: Headers, reason: str | None, stream: Any) -> Any:
    raw = [(name, value.encode("latin-1", "replace")) for name, value in headers]
    extensions = {} if reason is None else {"reason_phrase": reason.encode("ascii", "ignore")}
    return httpx.Response(status, headers=raw, stream=stream, extensions=extensions)


class _Recording:
    def __init__(self, stream: Any, capture: Capture) -> None:
        self._stream, self._capture = stream, capture

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                self._capture.add(chunk)
                yield chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            self._capture.failed(error)
            raise
        self._capture.whole()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                self._capture.add(chunk)
                yield chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            self._capture.failed(error)
            raise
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
    def __init__(self, replayed: Replayed) -> None:
        self._replayed = replayed

    def __iter__(self) -> Iterator[bytes]:
        return self._replayed.chunks()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._replayed.chunks():
            yield chunk

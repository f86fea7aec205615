"""httpx and httpx2, at the transport: below retries, redirects, auth and parsing."""

import time
from collections.abc import AsyncIterator, Iterator
from functools import wraps
from typing import Any

from dejarun.boundary.calls import OpenCall
from dejarun.boundary.exchange import Capture, Headers, Replayed, begin_exchange
from dejarun.boundary.playback import wait_if_cut_short, wait_if_cut_short_async
from dejarun.boundary.scope import SCOPE, Scope, current_scope
from dejarun.trace.http_objects import WIRE_HEADERS


def patch(httpx: Any) -> None:
    _patch_sync(httpx)
    _patch_async(httpx)


def _patch_sync(httpx: Any) -> None:
    send = httpx.HTTPTransport.handle_request
    recording = type("RecordingStream", (_Recording, httpx.SyncByteStream), {})
    replaying = type("ReplayingStream", (_Replaying, httpx.SyncByteStream), {})

    def send_live(call: OpenCall, transport: Any, request: Any) -> Any:
        while _is_reviewed(call, response := send(transport, request)):
            response.read()
            if (delay := _retry_delay(call, response)) is None:
                return _final(httpx, response)
            time.sleep(delay)
        return response

    @wraps(send)
    def handle_request(transport: Any, request: Any) -> Any:
        scope = current_scope()
        if scope is None:
            return send(transport, request)
        call = _begin(scope, request, request.read())
        if not call.is_live:
            wait_if_cut_short(call)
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

    async def send_live(call: OpenCall, transport: Any, request: Any) -> Any:
        while _is_reviewed(call, response := await send(transport, request)):
            import anyio

            await response.aread()
            if (delay := _retry_delay(call, response)) is None:
                return _final(httpx, response)
            await anyio.sleep(delay)
        return response

    @wraps(send)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        scope = current_scope()
        if scope is None:
            return await send(transport, request)
        call = _begin(scope, request, await request.aread())
        if not call.is_live:
            await wait_if_cut_short_async(call)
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


def _begin(scope: Scope, request: Any, body: bytes) -> OpenCall:
    return begin_exchange(scope, request.method, str(request.url), _pairs(request.headers), body)


def _is_reviewed(call: OpenCall, response: Any) -> bool:
    return call.run.sealed and call.request.effect == "model" and response.status_code >= 400


def _retry_delay(call: OpenCall, response: Any) -> float | None:
    with call.run.lock:
        status, headers = response.status_code, dict(response.headers)
        return call.run.retry_delay(call, status, headers, response.text)


def _final(httpx: Any, read: Any) -> Any:
    """The run has done the retrying, so the SDK is told not to."""
    headers = {name: value for name, value in read.headers.items() if name not in WIRE_HEADERS}
    response = httpx.Response(read.status_code, stream=httpx.SyncByteStream())
    response.headers.update(headers | {"x-should-retry": "false"})
    response.stream = httpx.ByteStream(read.content)
    return response


def _captured(call: OpenCall, response: Any, recording: type) -> Any:
    capture = Capture(call, response.status_code, _pairs(response.headers))
    response.stream = recording(response.stream, capture)
    return response


def _replayed(httpx: Any, call: OpenCall, replaying: type) -> Any:
    replayed = Replayed(call)
    headers = [(name, value.encode("latin-1", "replace")) for name, value in replayed.headers]
    return httpx.Response(replayed.status, headers=headers, stream=replaying(replayed))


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

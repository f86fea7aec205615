"""The hook into aiohttp (used by litellm and google-genai): a session's innermost middleware."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from copy import copy
from functools import cache, partial
from http.client import responses
from importlib import import_module
from inspect import signature
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.http.exchange import Asked, Client, Upload, as_text
from dejarun.boundary.hooks.http.responses import Capture, Head, without
from dejarun.boundary.hooks.policy import Method, intercept, intercepted, needs


@needs(
    "ClientSession._request",
    "ClientMiddlewareType",
    "ClientRequest.update_body",
    "ClientRequest._body",
    "ClientResponse.start",
    used_through="aiohttp.client:ClientSession._request",
)
def patch(module: Any) -> None:
    attrgetter("StreamReader._wait")(import_module("aiohttp.streams"))
    intercept(module.ClientSession, "_request", _with_middleware)


def _with_middleware(_: Scope, request: Method, session: Any, /, *args: Any, **options: Any) -> Any:
    own, decodes = options.get("middlewares"), options.get("auto_decompress")
    last = partial(_middleware, session.auto_decompress if decodes is None else decodes)
    options["middlewares"] = (*((session._middlewares if own is None else own) or ()), last)
    return partial(request, session, *args, **options)


async def _middleware(decodes: bool, request: Any, send: Method) -> Any:
    if "upgrade" not in request.headers:  # a WebSocket is left to the guard
        send = intercepted(send, partial(_Aiohttp.prepare, decodes=decodes), "aiohttp")
    return await send(request)


class _Aiohttp(Client):
    LIBRARY, IS_ASYNC = "aiohttp", True

    def __init__(self, send: Method, request: Any, decodes: bool) -> None:
        self._request, self._send, self._decodes = request, send, decodes
        headers = as_text(request.headers.items())
        if request.compress:  # aiohttp compresses only while sending, so the body here is plain
            headers = without(headers, "content-encoding")
        self.asked = Asked(request.method, str(request.url), headers)

    async def body(self, limit: int) -> bytes | None:
        import aiohttp

        request, payload = self._request, self._request.body
        if not isinstance(payload, aiohttp.Payload):
            return b""
        if (payload.size or 0) > limit:
            return None
        if isinstance(payload, aiohttp.BytesPayload):
            return bytes(await payload.as_bytes())
        upload = Upload(_pieces(payload))
        if (body := await upload.read_ahead_async(limit)) is None:
            # Set it directly, since update_body would close the source.
            request._body = aiohttp.AsyncIterablePayload(upload, content_type=payload.content_type)
        else:
            await request.update_body(aiohttp.BytesPayload(body, content_type=payload.content_type))
        return body

    async def rewrite(self, asked: Asked, body: bytes) -> None:
        request = self._request = copy(self._request)
        request.url = type(request.url)(asked.url, encoded=True)
        request.headers = type(request.headers)(asked.headers)
        request.compress = request.chunked = None
        await request.update_body(body)

    def head(self, response: Any) -> Head:
        headers = as_text(response.raw_headers)
        if self._decodes:
            headers = without(headers, "content-encoding")
        return Head(response.status, headers, response.reason)

    def tee(self, response: Any, capture: Capture) -> None:
        capture.reader_decompresses = True
        if response.content.at_eof():
            capture.whole()
        else:
            response.content = _teed_kind()(response.content, capture)

    async def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        import aiohttp
        from multidict import CIMultiDict, CIMultiDictProxy

        request, (status, headers, reason) = self._request, head
        known = {
            "request_info": request.request_info,
            "loop": request.loop,
            "session": request.session,
            "traces": request._traces,
            "stream_writer": SimpleNamespace(output_size=0),
        }
        wanted = list(signature(aiohttp.ClientResponse).parameters)[2:]  # they vary by version
        options = {name: known.get(name) for name in wanted}
        response = request.response_class(request.method, request.original_url, **options)
        raw = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers]
        texts = CIMultiDict((n.decode(), v.decode(errors="surrogateescape")) for n, v in raw)
        message = SimpleNamespace(
            version=aiohttp.HttpVersion11,
            code=status,
            reason=responses.get(status, "") if reason is None else reason,
            headers=CIMultiDictProxy(texts),
            raw_headers=tuple(raw),
        )
        has_body = request.method != "HEAD" and status not in (204, 304)
        size = int(texts.get("content-length", -1)) if has_body else 0
        return await response.start(_Connection(message, iter(chunks), size))


async def _pieces(payload: Any) -> AsyncIterator[bytes]:
    """Yield a payload's bytes. It can only write itself, so a task has it write to a queue."""
    queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(1)

    async def write() -> None:
        try:
            await payload.write(SimpleNamespace(write=lambda piece, **_: queue.put(bytes(piece))))
            await payload.close()
        except Exception as error:
            await queue.put(error)
        await queue.put(None)

    task = asyncio.create_task(write())
    try:
        while (piece := await queue.get()) is not None:
            if isinstance(piece, Exception):
                raise piece
            yield piece
    finally:
        task.cancel()


class _Connection:
    """A stand-in for the connection and the protocol under a replayed response."""

    upgraded = _reading_paused = False

    def __init__(self, message: Any, chunks: Iterator[bytes], size: int) -> None:
        self.protocol, self._message, self._chunks, self._left = self, message, chunks, size

    async def read(self) -> tuple[Any, Any]:
        content = _replaying_kind()(self, 2**30)
        content.connection = self
        if not self._left:
            content.feed_eof()
        return self._message, content

    def feed(self, content: Any) -> None:
        chunk = next(self._chunks, b"")
        content.feed_data(chunk)
        self._left -= len(chunk)
        if not (chunk and self._left):
            content.feed_eof()

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    release = close = add_callback = pause_reading = resume_reading = _nothing


@cache
def _replaying_kind() -> Any:
    """Make a stream class that takes chunks on demand, since reading past the trace diverges."""
    import aiohttp

    async def wait(content: Any, reader: str) -> None:
        content.connection.feed(content)

    return type("StreamReader", (aiohttp.StreamReader,), {"_wait": wait})


@cache
def _teed_kind() -> Any:
    """A stream class with aiohttp's own iterators, which read through the methods of `_Teed`."""
    import aiohttp

    names = "__aiter__", "iter_chunked", "iter_any", "iter_chunks"
    return type("StreamReader", (_Teed,), {n: getattr(aiohttp.StreamReader, n) for n in names})


class _Teed:
    """A live response's stream, which hands what is read to the capture."""

    def __init__(self, content: Any, capture: Capture) -> None:
        self._content, self._capture = content, capture

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The real stream's class, which aiohttp checks when a response is sent on as a body."""
        return type(self._content)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._content, name)
        return partial(self._read, found) if name.startswith("read") else found

    async def _read(self, read: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        with self._capture:
            try:
                result = await read(*args, **kwargs)
            except asyncio.IncompleteReadError as error:
                self._took(error.partial)
                raise
        self._took(result[0] if isinstance(result, tuple) else result)
        return result

    def read_nowait(self, n: int = -1) -> bytes:
        return self._took(self._content.read_nowait(n))

    def _took(self, data: bytes) -> bytes:
        self._capture.add(data)
        if self._content.at_eof():
            self._capture.whole()
        return data

    def set_exception(self, *args: Any) -> None:
        """End the capture, since aiohttp calls this when a response is released or closed."""
        self._took(b"")
        self._capture.closed()
        self._content.set_exception(*args)

"""An HTTP request as a call, and the driver that sends it live or answers it from the trace."""

import re
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from inspect import isawaitable
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit
from weakref import WeakKeyDictionary

import msgspec

from dejarun import providers
from dejarun.boundary.core.call import OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.lanes import running_asyncio
from dejarun.boundary.core.run import SCOPE, Run
from dejarun.boundary.core.settings import settings
from dejarun.boundary.hooks.frameworks.tools import check_offered
from dejarun.boundary.hooks.http import IS_CARRIER
from dejarun.boundary.hooks.http.responses import Capture, Head, Headers, Replayed, by_name, without
from dejarun.boundary.hooks.http.sdks import made_up_token
from dejarun.boundary.hooks.policy import MISFITS, Method, refuse, report_misfit
from dejarun.boundary.tape import serve
from dejarun.boundary.tape.http import origin_of
from dejarun.common.diff import brief
from dejarun.errors import raise_if_interrupted
from dejarun.net import left_out
from dejarun.net.compression import decompress
from dejarun.providers.wire import obj, parse
from dejarun.trace import sizes
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

_BOUNDARY = re.compile(r'^multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_CHANGING = ("PUT", "PATCH", "DELETE")
# Each entry is a live POST by a sealed run's tool: the tool call's number, URL and response.
_posts: WeakKeyDictionary[Run, list[tuple[int, str, Head, bytearray]]] = WeakKeyDictionary()


class Asked(NamedTuple):
    """An HTTP request's method, URL and headers."""

    method: str
    url: str
    headers: Headers

    @property
    def name(self) -> str:
        """The request's name in a trace: method, host and path. A model call's omits the host."""
        parts = urlsplit(self.url)
        return f"{self.method} {parts.netloc.rpartition('@')[2]}{parts.path}"


def as_text(headers: Any) -> Headers:
    """Headers as text, from pairs that may hold bytes or numbers."""
    return [(_text(name), _text(value)) for name, value in headers]


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


class Upload:
    """A streamed request body. Iterating yields all of it, including what was read ahead."""

    def __init__(self, source: Any) -> None:
        self._source = self._rest = source
        self._read: list[bytes] = []
        self._size = 0

    def read_ahead(self, limit: int) -> bytes | None:
        """Read the whole body before it is sent, or return None if it is over the limit."""
        self._rest = iter(self._source)
        return None if any(self._keep(it) > limit for it in self._rest) else b"".join(self._read)

    async def read_ahead_async(self, limit: int) -> bytes | None:
        self._rest = aiter(self._source)
        async for piece in self._rest:
            if self._keep(piece) > limit:
                return None
        return b"".join(self._read)

    def _keep(self, piece: bytes) -> int:
        self._read.append(bytes(piece))  # its source may use the buffer again
        self._size += len(piece)
        return self._size

    def _take(self) -> tuple[list[bytes], Any]:
        # If the body is sent again, as after a redirect, it is read from its source again.
        taken, self._read, self._rest = (self._read, self._rest), [], self._source
        return taken

    def __iter__(self) -> Iterator[bytes]:
        return chain(*self._take())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        read, rest = self._take()
        for piece in read:
            yield piece
        async for piece in rest:
            yield piece


class Client:
    """The handler of one HTTP request. Each library's subclass supplies the steps that differ.

    It is made with the hooked method and its arguments. In an async client, `body`, `rewrite`,
    `send`, `read` and `build` may return awaitables.
    """

    LIBRARY: str
    IS_ASYNC = False
    asked: Asked
    _request: Any
    _send: Method

    @classmethod
    def prepare(cls: Any, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        """Take over a request, unless an outer HTTP client or an MCP connection records it."""
        if IS_CARRIER.get() or (scope.parent and scope.parent.kind == "http"):
            return None
        return partial(cls(*args, **kwargs).answer, scope)

    def body(self, limit: int) -> Any:
        """Read the request's body, leaving it sendable. Return None if it is over the limit."""
        raise NotImplementedError

    def rewrite(self, asked: Asked, body: bytes) -> Any:
        """Replace the request that `send` will send, without changing the agent's own object."""
        raise NotImplementedError

    def send(self) -> Any:
        return self._send(self._request)

    def head(self, response: Any) -> Head:
        raise NotImplementedError

    def read(self, response: Any) -> Any:
        """A live response's bytes, as they came over the wire."""
        return response.read()

    def tee(self, response: Any, capture: Capture) -> None:
        """Copy to the capture whatever the agent reads of a live response."""
        raise NotImplementedError

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        """Build this library's response object, which takes each chunk only when it is read."""
        raise NotImplementedError

    def answer(self, scope: Scope) -> Any:
        """The response, or in an async client an awaitable of it."""
        if self.IS_ASYNC:
            return self._drive(scope)
        try:
            self._drive(scope).send(None)
        except StopIteration as done:  # a sync client never suspends it
            return done.value

    async def _done(self, step: Any) -> Any:
        return await step if self.IS_ASYNC and isawaitable(step) else step

    async def _drive(self, scope: Scope) -> Any:
        run, asked = scope.run, self.asked
        named = by_name(asked.headers)
        if left_out.is_fetching_credentials():
            return await self._leave_out(scope, "token", named)
        if reason := left_out.why_left_out(asked.method, asked.url, named, settings.ignore_http):
            return await self._leave_out(scope, reason, named)
        body = await self._done(self.body(run.max_bytes))
        call = _begin(scope, asked, named, body)
        if not call.is_live:
            if self.IS_ASYNC:
                await serve.let_tasks_run()
                await serve.wait_as_recorded_async(call)
            else:
                serve.wait_as_recorded(call)
            replayed = Replayed(call)
            return await self._built(run, replayed.head, replayed.chunks())
        token = SCOPE.set(call.scope)
        try:
            if body is not None and (rewritten := _rewritten(call, asked, body)):
                await self._done(self.rewrite(*rewritten))
            if run.may.go_live or call.effect != "model":
                response = await self._done(self.send())
            else:
                response = await self._send_with_retries(call)
            try:
                self.tee(response, capture := Capture(call, self.head(response)))
                if call.parent and asked.method == "POST" and not run.may.go_live:
                    # The capture itself refers to the run, which would then never be freed.
                    posted = call.parent.n, asked.url, capture.head, capture.body
                    _posts.setdefault(run, []).append(posted)
            except Exception as error:
                report_misfit(scope, self.LIBRARY, error)
            return response
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            SCOPE.reset(token)

    async def _built(self, run: Run, head: Head, chunks: Iterable[bytes]) -> Any:
        try:
            return await self._done(self.build(head, chunks))
        except MISFITS as error:
            report_misfit(Scope(run), self.LIBRARY, error)
            raise

    async def _leave_out(self, scope: Scope, reason: left_out.Reason, named: dict[str, str]) -> Any:
        """Handle an unrecorded request, such as telemetry: send it, or make up its answer."""
        run: Run = scope.run
        if run.tape:  # a trace from before such requests were left out may hold this one
            with run.lock:
                run.tape.excuse(self.asked.name)
        if reason == "token":
            is_sent = run.may.ask_model or bool(scope.parent and scope.parent.is_live)
        else:  # a dry run holds back writes, and a user's pattern may name one
            is_sent = run.may.go_live if reason == "telemetry" else run.may.write
        if is_sent:
            # It gets a run of its own, since any open replay would claim a call that has no run.
            scope_token, carrier_token = SCOPE.set(Scope(Run())), IS_CARRIER.set(True)
            try:
                return await self._done(self.send())
            finally:
                IS_CARRIER.reset(carrier_token)
                SCOPE.reset(scope_token)
        kind, text, sent = "application/json", "{}", await self._done(self.body(2**16))
        if reason == "token":
            kind, text = made_up_token(self.asked.url, sent or b"")
        elif named.get("content-type") == "application/x-protobuf":
            kind, text = named["content-type"], ""
        head = Head(200, [("content-type", kind), ("content-length", str(len(text)))], None)
        return await self._built(run, head, [text.encode()])

    async def _send_with_retries(self, call: OpenCall) -> Any:
        """Send a sealed run's model request. The run retries it, and tells the SDK not to."""
        run = call.run
        while (head := self.head(response := await self._done(self.send()))).status >= 400:
            body, named = await self._done(self.read(response)), by_name(head.headers)
            said = decompress(body, named.get("content-encoding", ""), run.max_bytes)
            with run.lock:
                delay = run.mode.retry_delay(
                    call, head.status, named, said.decode(errors="replace")
                )
            if delay is None:
                final = {"content-length": str(len(body)), "x-should-retry": "false"}
                kept = without(head.headers, "transfer-encoding", *final)
                headers = [*((name.lower(), value) for name, value in kept), *final.items()]
                return await self._built(run, head._replace(headers=headers), [body])
            await self._done((_sleep_async if self.IS_ASYNC else time.sleep)(delay))
        return response


def _sleep_async(seconds: float) -> Any:
    if asyncio := running_asyncio():
        return asyncio.sleep(seconds)
    import anyio  # httpx brings it, and no other client runs on trio

    return anyio.sleep(seconds)


def _begin(scope: Scope, asked: Asked, named: dict[str, str], body: bytes | None) -> OpenCall:
    """Have the run decide on a request. `body` is None if it was too large to read."""
    method, url, headers = asked
    parts = urlsplit(url)
    content, problem = None, None
    try:
        content = _request_body(body, named, scope.run.max_bytes)
    except Exception as error:
        raise_if_interrupted(error)
        problem = why_not_encoded(error)
    host, own = parts.hostname or "", settings.model_endpoints
    known = providers.endpoint_effect(method, parts.path, content, host, own)
    effect = known or _effect(scope, asked)
    if effect == "model":
        name, address = f"{method} {parts.path}", parts.path
    else:
        name = asked.name
        query = sorted(parts.query.split("&"), key=lambda pair: pair.partition("=")[0])
        address = parts._replace(query="&".join(query), fragment="").geturl()
    try:
        dump = values.dump if isinstance(content, bytes) else values.dump_parsed
        args = dump({"method": method, "url": address, "body": content})
    except Exception as error:
        raise_if_interrupted(error)
        args, problem = values.dump({"method": method, "url": address}), why_not_encoded(error)
    call = OpenCall("http", name, effect, args, url=url, headers=headers, problem=problem)
    if effect == "model" and isinstance(content, dict):
        call.body_keys = tuple(content)
        check_offered(scope, content)
    scope.run.begin_call(call, scope)
    return call


def _effect(scope: Scope, asked: Asked) -> Effect:
    """Whether a request reads or writes.

    It has its tool's effect, but by default a sealed run takes PUT, PATCH and DELETE for writes.
    """
    run, tool, method = scope.run, scope.parent, asked.method
    if tool is None:
        return "read" if method in ("GET", "HEAD") else "write"
    is_suspect = tool.is_live and not run.may.go_live and method in _CHANGING
    if is_suspect and method not in run.may.send and not _closes_own_session(tool, asked):
        return "write"
    return tool.effect


def _closes_own_session(tool: OpenCall, asked: Asked) -> bool:
    """Whether this is a DELETE of a session that a POST of the same tool call opened."""
    url, sent = _bare(asked.url), by_name(asked.headers)
    for n, posted, head, body in _posts.get(tool.run, ()) if asked.method == "DELETE" else ():
        got, (above, _, id) = by_name(head.headers), url.rpartition("/")
        by_header = url == _bare(posted) and any(
            "session" in name and sent.get(name) == value for name, value in got.items()
        )
        by_location = "location" in got and url == _bare(urljoin(posted, got["location"]))
        is_below = above == _bare(posted) and above.lower().endswith(("session", "sessions"))
        by_id = is_below and re.search(rb"\b%b\b" % re.escape(id).encode(), body)
        is_named = by_header or (by_location and head.status == 201) or by_id
        if n == tool.n and head.status < 300 and is_named:
            return True
    return False


def _bare(url: str) -> str:
    return url.partition("?")[0].rstrip("/")


def _request_body(body: bytes | None, headers: dict[str, str], limit: int) -> Any:
    if body is None or len(body) > limit:
        raise values.Unencodable(f"a request's body passed max_bytes ({limit:,})")
    if not body:
        return None
    if coding := headers.get("content-encoding"):
        body = decompress(body, coding, limit)
    if boundary := _BOUNDARY.match(headers.get("content-type", "")):
        body = body.replace(boundary[1].encode(), b"boundary")
    if body.lstrip()[:1] in (b"{", b"["):
        try:
            if sizes.holds_over(body, values.MAX_ITEMS):
                msgspec.json.decode(body, type=msgspec.Raw)  # JSON lines are kept, as text
                raise values.Unencodable(values.TOO_MANY)
            return msgspec.json.decode(body)
        except RecursionError:
            raise values.Unencodable(f"a body is nested over {values.MAX_DEPTH} deep") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def _rewritten(call: OpenCall, asked: Asked, body: bytes) -> tuple[Asked, bytes] | None:
    """The request and body that the mode wants sent instead, or None if it changes nothing."""
    if (decision := call.answer) is None:
        return None
    url, new_body = decision.url or asked.url, body if decision.body is None else decision.body
    if (url, new_body) == (asked.url, body):
        return None
    is_signed = by_name(asked.headers).get("authorization", "").startswith("AWS4-")
    if is_signed or origin_of(url) != origin_of(asked.url):
        why = "it is signed with SigV4" if is_signed else "it would go to another server"
        what = f"a model request was not sent: it had to be changed, and {why}"
        remedy = f"Make the change in the agent itself ({_change(body, new_body)})"
        remedy += ", or use a Bedrock API key." if is_signed else "."
        refuse(call.run, "request_not_rewritable", what, remedy)
    dropped = ("content-encoding",) if new_body != body else ()
    headers = without(asked.headers, "content-length", "transfer-encoding", *dropped)
    return Asked(asked.method, url, [*headers, ("Content-Length", str(len(new_body)))]), new_body


def _change(body: bytes, new_body: bytes) -> str:
    """Describe a rewrite as steps that the user can make in the agent instead."""
    old, new = obj(parse(body)), obj(parse(new_body))
    steps = [f'leave out "{key}"' for key in old if key not in new]
    steps += [f'set "{key}" to {brief(new[key], 60)}' for key in new if old.get(key) != new[key]]
    return "; ".join(steps) or "name the other model"

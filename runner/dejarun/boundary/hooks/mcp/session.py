"""The hook into the MCP client's session: below its middleware, and above every transport.

A handshake is one call, `mcp/(connect)`. A session that is older than the run makes that call at
its first use, so a trace does not depend on whether the session was opened in the run or before.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from dejarun.boundary.core.call import OpenCall, Scope
from dejarun.boundary.core.run import Run, current_scope
from dejarun.boundary.hooks.mcp import REQUESTS, calls
from dejarun.boundary.hooks.mcp.transports import OnDemand, carrying, server_of
from dejarun.boundary.hooks.policy import needs
from dejarun.boundary.tape import serve

Params = Mapping[str, Any] | None
Send = Callable[[], Awaitable[Any]]

_HANDSHAKES = ("initialize", "server/discover")
_METHOD_NOT_FOUND = -32601
_SEAMS = ("_run_middleware", "_notify_raw", "adopt", "validate_tool_result")
# Where the answer to this task's latest request came from.
_SOURCE: ContextVar[str] = ContextVar("dejarun_mcp_source", default="live")


@needs(*(f"ClientSession.{name}" for name in _SEAMS), used_through=REQUESTS)
def patch(module: Any) -> None:
    kind = module.ClientSession
    run_middleware, notify, adopt, validate = (getattr(kind, name) for name in _SEAMS)

    async def request(session: Any, method: str, params: Params, options: Any, write: Any) -> Any:
        link = _Link.of(session)
        return await run_middleware(session, method, params, options, partial(link.ask, write))

    async def notify_if_connected(session: Any, data: dict[str, Any]) -> None:
        scope = current_scope()
        if not _Link.of(session).is_greeted or (
            scope and not scope.run.may.go_live and data["method"] != "notifications/initialized"
        ):
            return
        with carrying():
            await notify(session, data)

    @wraps(adopt)
    def adopt_and_record(session: Any, result: Any) -> None:
        adopt(session, result)
        _Link.of(session).adopted()

    @wraps(validate)
    async def validate_unrecorded(session: Any, name: str, result: Any) -> None:
        # It lists the tools if no earlier run has, and a trace must not depend on that.
        source, is_listed = _SOURCE.get(), name in session._tool_output_schemas
        if source == "live" and not is_listed:
            with carrying():
                await validate(session, name, result)
        elif is_listed and source != "stub":
            await validate(session, name, result)

    hooks = (request, notify_if_connected, adopt_and_record, validate_unrecorded)
    for name, hook in zip(_SEAMS, hooks, strict=True):
        setattr(kind, name, hook)


class _Link:
    """What is known of one session's server."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._stream = getattr(session._dispatcher, "_write_stream", None)
        self.is_greeted = True  # false while the server has not had the session's handshake
        self._is_made_up = False
        self._initialize: Send | None = None
        self._connecting: OpenCall | None = None
        self._recorded: dict[str, Any] | Exception | None = None
        self._greeting = anyio.Lock()
        self._introduced: WeakKeyDictionary[Run, set[int]] = WeakKeyDictionary()

    @staticmethod
    def of(session: Any) -> "_Link":
        if "_dejarun_link" not in vars(session):
            session._dejarun_link = _Link(session)
        link: _Link = session._dejarun_link
        return link

    async def ask(self, write: Any, method: str, params: Params, options: Any) -> Any:
        scope, send = current_scope(), partial(write, method, params, options)
        if scope and method in _HANDSHAKES:
            is_unopened = isinstance(self._stream, OnDemand) and not self._stream.was_needed
            if is_unopened and not (scope.run.tape or scope.run.may.use_stores):
                return self._made_up_handshake(method, params, send)
            return await self._handshake(scope, method, send)
        if scope and method == "ping" and not scope.run.may.go_live:
            return {"resultType": "complete"}
        if scope is None or method == "ping":
            _SOURCE.set("live")
            return await self._send(None, send)
        await self._introduce(scope)
        info = self._session.server_info
        call = scope.run.begin_call(
            calls.asking(info.name if info else "mcp", method, params), scope
        )
        _SOURCE.set(call.answer.source if call.answer else "live")
        if method == "subscriptions/listen":
            await _listen(call, self._session._listen_routes.get(options.get("request_id")), params)
        if call.is_live:
            return await _reported(call, partial(self._send, call.scope, send))
        if call.answer and (stub := call.answer.stub):
            return await _reported(call, partial(_stubbed, method, stub))
        return await serve.result_async(call)

    async def _send(self, inside: Scope | None, send: Send) -> Any:
        with carrying(inside):
            if not self.is_greeted:
                await self._greet()
            return await send()

    async def _greet(self) -> None:
        """A call is about to go live on a session whose handshake was not."""
        async with self._greeting:
            if self.is_greeted:
                return
            if self._initialize:
                answer = await self._initialize()
                if self._is_made_up:
                    self._adopt({"initialize": answer})
                headers = {"mcp-protocol-version": answer["protocolVersion"]}
                notify = self._session._dispatcher.notify
                await notify("notifications/initialized", None, {"headers": headers})
            self.is_greeted = True

    def _begin_connect(self, scope: Scope) -> OpenCall:
        return scope.run.begin_call(calls.connecting(server_of(self._stream)), scope)

    def _is_new_to(self, scope: Scope) -> bool:
        """To the enclosing tool as well, since its body will not run in a replay."""
        places, place = self._introduced.setdefault(scope.run, set()), scope.parent
        number = place.n if place else 0
        is_new = number not in places
        places.add(number)
        return is_new

    async def _handshake(self, scope: Scope, method: str, send: Send) -> Any:
        """One call over both kinds of handshake, since a client tries one and then the other."""
        if self._is_new_to(scope):
            self._recorded = {}  # if the call is refused, a second try is not sent either
            call = self._connecting = self._begin_connect(scope)
            try:
                self._recorded = None if call.is_live else await serve.result_async(call)
            except Exception as error:
                self._recorded = error
        if isinstance(self._recorded, Exception):
            raise self._recorded
        if self._recorded is not None:
            return self._served(method, send, self._recorded)
        try:
            with carrying(self._connecting.scope if self._connecting else None):
                return await send()
        except BaseException as error:
            # One with a cause is a network error, after which the client gives up.
            is_refusal = isinstance(error, _mcp().MCPError) and not error.__cause__
            will_try_again = method == "server/discover" and is_refusal
            if self._connecting and not will_try_again:
                self._connecting.raised(error)
            raise

    def _served(self, method: str, send: Send, handshake: dict[str, Any]) -> Any:
        if method not in handshake:
            raise _mcp().MCPError(_METHOD_NOT_FOUND, f"the trace holds no answer to {method}")
        self.is_greeted, self._initialize = False, send if method == "initialize" else None
        return handshake[method]

    def _made_up_handshake(self, method: str, params: Params, send: Send) -> Any:
        """For a session that a suite's setup opens: the trace will say what its server is."""
        self._is_made_up = True
        answer: dict[str, Any] = {
            "protocolVersion": (params or {}).get("protocolVersion"),
            "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
            "serverInfo": {"name": "mcp", "version": ""},
        }
        return self._served(method, send, {"initialize": answer})

    def adopted(self) -> None:
        if self._connecting:
            self._connecting.returned(self._handshake_held())
            self._connecting = None

    async def _introduce(self, scope: Scope) -> None:
        if not self._is_new_to(scope):
            return
        call = self._begin_connect(scope)
        if call.is_live:
            await _reported(call, partial(self._send, call.scope, self._described))
            return
        recorded = await serve.result_async(call)
        if self._is_made_up:
            self._adopt(recorded)
            self._initialize = self._initialize if "initialize" in recorded else None

    async def _described(self) -> dict[str, Any]:
        return self._handshake_held()

    def _handshake_held(self) -> dict[str, Any]:
        results = self._session.initialize_result, self._session.discover_result
        return {
            method: result.model_dump(by_alias=True, mode="json", exclude_none=True)
            for method, result in zip(_HANDSHAKES, results, strict=True)
            if result is not None
        }

    def _adopt(self, handshake: dict[str, Any]) -> None:
        types = import_module("mcp.types")
        self._is_made_up = False
        for method, answer in handshake.items():
            kind = types.InitializeResult if method == "initialize" else types.DiscoverResult
            self._session.adopt(kind.model_validate(answer))


def _mcp() -> Any:
    return import_module("mcp.shared.exceptions")


async def _listen(call: OpenCall, route: Any, params: Params) -> None:
    """Events are not recorded, so only a subscription that stayed silent can be replayed."""
    if route is None:
        return
    if call.is_live:
        deliver = route.deliver

        def deliver_and_note(event: Any) -> None:
            call.result_problem = "an MCP subscription delivered an event, which cannot be recorded"
            deliver(event)

        route.deliver = deliver_and_note
    elif serve.was_cut_short(call):
        wanted = import_module("mcp.types").SubscriptionFilter
        route.set_acked(wanted.model_validate((params or {})["notifications"]))
        await anyio.sleep_forever()


async def _stubbed(method: str, stub: Callable[[], Any]) -> Any:
    return calls.stub_result(method, stub())


async def _reported(call: OpenCall, answer: Send) -> Any:
    try:
        result = await answer()
    except BaseException as error:
        call.raised(error)
        raise
    call.returned(result)
    return result

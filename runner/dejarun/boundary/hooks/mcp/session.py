"""The hook into the MCP client's session: below its middleware, and above every transport.

A handshake is one call, `mcp/(connect)`. A session that is older than the run makes that call at
its first use, so a trace does not depend on whether the session was opened in the run or before.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from importlib import import_module
from itertools import product
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from dejarun.boundary.core.call import OpenCall, Scope
from dejarun.boundary.core.run import Run, current_scope
from dejarun.boundary.hooks.frameworks.tools import mcp_tools
from dejarun.boundary.hooks.mcp import REQUESTS, calls
from dejarun.boundary.hooks.mcp.transports import OnDemand, carrying, server_of
from dejarun.boundary.hooks.policy import Method, contained, intercept, needs
from dejarun.boundary.tape import serve
from dejarun.errors import DejarunError
from dejarun.providers.wire import obj, objects, string

Params = Mapping[str, Any] | None
Send = Callable[[], Awaitable[Any]]

_HANDSHAKES = ("initialize", "server/discover")
_INITIALIZED = "notifications/initialized"
_METHOD_NOT_FOUND = -32601
# Where the answer to this task's latest request came from.
_SOURCE: ContextVar[str] = ContextVar("dejarun_mcp_source", default="live")


@needs("ClientSession.send_request", used_through=REQUESTS)
def patch(module: Any) -> None:
    kind = module.ClientSession
    link = _Link if hasattr(kind, "adopt") else _FirstVersionLink
    intercept(kind, link.VALIDATE, _validate_unrecorded)
    for name in ("__aenter__", "send_request", "send_notification", "request"):
        if hasattr(kind, name):
            setattr(kind, name, _linking(link, name, getattr(kind, name)))


def _linking(link: type["_Link"], name: str, method: Method) -> Method:
    """Links a session at its first use, also outside a run, since a run needs its handshake."""

    @wraps(method)
    async def linked(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "_dejarun_link" not in vars(session):
            with contained(current_scope(), "mcp"):
                session._dejarun_link = link(session)
        found = vars(session).get("_dejarun_link")
        if isinstance(found, _FirstVersionLink) and name.startswith("send_"):
            return await getattr(found, name)(partial(method, session), *args, **kwargs)
        return await method(session, *args, **kwargs)

    return linked


def _validate_unrecorded(
    scope: Scope, validate: Method, session: Any, name: str, result: Any
) -> Any:
    """Validate a tool's result without recording a listing.

    The client lists the tools if no earlier run has, and a trace must not depend on that.
    """
    source, is_listed = _SOURCE.get(), name in session._tool_output_schemas

    async def validate_if_possible() -> None:
        if source == "live" and not is_listed:
            with carrying():
                await validate(session, name, result)
        elif is_listed and source != "stub":
            await validate(session, name, result)

    return validate_if_possible


class _Link:
    """What is known of one session's server. Making one reads every name that it will use."""

    VALIDATE = "validate_tool_result"

    def __init__(self, session: Any) -> None:
        self._session = session
        self.is_greeted = True  # false while the server has not had the session's handshake
        self._is_made_up = False
        self._handshake_held: dict[str, Any] = {}
        self._initialize: Send | None = None
        self._connecting: OpenCall | None = None
        self._recorded: dict[str, Any] | Exception | None = None
        self._greeting = anyio.Lock()
        self._introduced: WeakKeyDictionary[Run, set[int]] = WeakKeyDictionary()
        self._attach(session)

    def _attach(self, session: Any) -> None:
        dispatcher, self._routes = session._dispatcher, session._listen_routes
        self._stream = getattr(dispatcher, "_write_stream", None)
        self._refusal = import_module("mcp.shared.exceptions").MCPError
        write, self._notify, adopt = dispatcher.send_raw_request, dispatcher.notify, session.adopt

        async def request(method: str, params: Params = None, *args: Any, **kwargs: Any) -> Any:
            options = args[0] if args else kwargs.get("opts")
            send = partial(write, method, params, *args, **kwargs)
            return await self.ask(method, params, send, (options or {}).get("request_id"))

        async def notify(method: str, *args: Any, **kwargs: Any) -> None:
            await self.tell(method, partial(self._notify, method, *args, **kwargs))

        def adopt_and_note(result: Any) -> None:
            adopt(result)
            self._read_handshake()

        self._read_handshake()
        dispatcher.send_raw_request, dispatcher.notify = request, notify
        session.adopt = adopt_and_note

    def _read_handshake(self) -> None:
        results = self._session.initialize_result, self._session.discover_result
        held = zip(_HANDSHAKES, results, strict=True)
        info = self._session.server_info
        self._shook_hands({method: _dumped(it) for method, it in held if it}, info and info.name)

    def _shook_hands(self, handshake: dict[str, Any], name: str | None) -> None:
        self._handshake_held, self._name = handshake, name
        if self._connecting:
            self._connecting.returned(handshake)
            self._connecting = None

    def _adopt(self, handshake: dict[str, Any]) -> None:
        types = import_module("mcp.types")
        for method, answer in handshake.items():
            kind = types.InitializeResult if method == "initialize" else types.DiscoverResult
            self._session.adopt(kind.model_validate(answer))

    async def _say_initialized(self, version: str) -> None:
        options = {"headers": {"mcp-protocol-version": version}}
        await self._notify(_INITIALIZED, None, options)

    async def tell(self, method: str, send: Send) -> None:
        scope = current_scope()
        if self.is_greeted and not (scope and not scope.run.may.go_live and method != _INITIALIZED):
            with carrying():
                await send()

    async def ask(self, method: str, params: Params, send: Send, id: Any = None) -> Any:
        answer = await self._answer(method, params, send, id)
        if method == "tools/list":
            mcp_tools.update(
                string(tool.get("name")) or "?" for tool in objects(obj(answer).get("tools"))
            )
        return answer

    async def _answer(self, method: str, params: Params, send: Send, id: Any) -> Any:
        scope = current_scope()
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
        call = scope.run.begin_call(calls.asking(self._name or "mcp", method, params), scope)
        _SOURCE.set(call.answer.source if call.answer else "live")
        if method == "subscriptions/listen":
            await _listen(call, self._routes.get(id), params)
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
        """Make the real handshake, before a call goes live on a session that has not had one."""
        async with self._greeting:
            if self.is_greeted:
                return
            if self._initialize:
                answer = await self._initialize()
                if self._is_made_up:
                    self._is_made_up = False
                    self._adopt({"initialize": answer})
                await self._say_initialized(answer["protocolVersion"])
            self.is_greeted = True

    def _begin_connect(self, scope: Scope) -> OpenCall:
        call = calls.connecting(server_of(self._stream))
        scope.run.begin_call(call, scope)
        return call

    def _is_new_to(self, scope: Scope) -> bool:
        """Whether the run, or the enclosing tool, uses the session for the first time."""
        places, place = self._introduced.setdefault(scope.run, set()), scope.parent
        number = place.n if place else 0
        is_new = number not in places
        places.add(number)
        return is_new

    async def _handshake(self, scope: Scope, method: str, send: Send) -> Any:
        """Record or replay a client's handshake.

        Both kinds of handshake make one call, since a client tries one and then the other.
        """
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
            is_refusal = isinstance(error, self._refusal) and not error.__cause__
            will_try_again = method == "server/discover" and is_refusal
            if self._connecting and not will_try_again:
                self._connecting.raised(error)
            raise

    def _served(self, method: str, send: Send, handshake: dict[str, Any]) -> Any:
        if method not in handshake:
            raise self._refusal(_METHOD_NOT_FOUND, f"the trace holds no answer to {method}")
        self.is_greeted, self._initialize = False, send if method == "initialize" else None
        return handshake[method]

    def _made_up_handshake(self, method: str, params: Params, send: Send) -> Any:
        """Answers a session that a setup opens. The trace will say what its server is."""
        self._is_made_up = True
        answer: dict[str, Any] = {
            "protocolVersion": (params or {}).get("protocolVersion"),
            "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
            "serverInfo": {"name": "mcp", "version": ""},
        }
        return self._served(method, send, {"initialize": answer})

    async def _introduce(self, scope: Scope) -> None:
        if not self._is_new_to(scope):
            return
        call = self._begin_connect(scope)
        if call.is_live:
            await _reported(call, partial(self._send, call.scope, self._described))
            return
        recorded = await serve.result_async(call)
        if self._is_made_up:
            self._is_made_up = False
            self._adopt(recorded)
            self._initialize = self._initialize if "initialize" in recorded else None

    async def _described(self) -> dict[str, Any]:
        return self._handshake_held


class _FirstVersionLink(_Link):
    """A session of mcp 1.x, which has no dispatcher and does not keep its handshake."""

    VALIDATE = "_validate_tool_result"

    def _attach(self, session: Any) -> None:
        self._stream, self._routes, self._name = session._write_stream, {}, None
        types, self._refusal = import_module("mcp.types"), DejarunError
        self._initialized = types.ClientNotification(types.InitializedNotification())

    async def send_request(
        self, send: Method, request: Any, result_type: Any, *args: Any, **kwargs: Any
    ) -> Any:
        data, as_it_is = _dumped(request), SimpleNamespace(model_validate=lambda raw: raw)
        live = partial(send, request, as_it_is, *args, **kwargs)
        answer = await self.ask(data["method"], data.get("params"), live)
        if data["method"] == "initialize":
            self._adopt({"initialize": answer})
        return result_type.model_validate(answer)

    async def send_notification(
        self, send: Method, notification: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._notify = send
        await self.tell(
            _dumped(notification)["method"], partial(send, notification, *args, **kwargs)
        )

    def _adopt(self, handshake: dict[str, Any]) -> None:
        self._shook_hands(
            handshake, handshake.get("initialize", {}).get("serverInfo", {}).get("name")
        )

    async def _say_initialized(self, version: str) -> None:
        await self._notify(self._initialized)


def _dumped(message: Any) -> Any:
    return message.model_dump(by_alias=True, mode="json", exclude_none=True)


async def _listen(call: OpenCall, route: Any, params: Params) -> None:
    """Record or replay a subscription.

    Events are not recorded, so only a subscription that stayed silent can be replayed.
    """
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


@needs("Client._cached_fetch", used_through=REQUESTS)
def patch_client(module: Any) -> None:
    """Passes by the cache: an answer that another run left there would be missing from a trace."""

    def afresh(scope: Scope, fetch: Method, /, *args: Any, **options: Any) -> Any:
        is_cached = options.get("cache_mode") == "use"
        return partial(fetch, *args, **options | {"cache_mode": "refresh"}) if is_cached else None

    intercept(module.Client, "_cached_fetch", afresh)


@needs(used_through=REQUESTS)
def patch_pydantic_ai(module: Any) -> None:
    kinds = [kind for name in ("MCPToolset", "MCPServer") if (kind := vars(module).get(name))]
    for kind, name in product(kinds, ("_cached_tools", "_cached_resources", "_cached_prompts")):
        setattr(kind, name, _EmptyInEachRun(name))


class _EmptyInEachRun:
    """An attribute that a run reads as None until it has set it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._filled: WeakKeyDictionary[Run, set[tuple[int, int]]] = WeakKeyDictionary()

    def __get__(self, holder: Any, kind: type | None = None) -> Any:
        if holder is None:
            return self
        scope = current_scope()
        if scope and _place(holder, scope) not in self._filled.get(scope.run, ()):
            return None
        return vars(holder).get(self._name)

    def __set__(self, holder: Any, value: Any) -> None:
        vars(holder)[self._name] = value
        if value is not None and (scope := current_scope()):
            self._filled.setdefault(scope.run, set()).add(_place(holder, scope))


def _place(holder: Any, scope: Scope) -> tuple[int, int]:
    """The key under which a value is kept for the running call.

    What a tool fetched is not there in a replay, where its body does not run.
    """
    return id(holder), scope.parent.n if scope.parent else 0

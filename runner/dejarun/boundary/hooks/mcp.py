"""The hooks into the MCP client: its session, its transports and its caches.

The session is hooked below its middleware. A handshake is recorded as one call, `mcp/(connect)`.
A session opened before the run makes that call at its first use, so a trace does not depend on
when the session was opened. A replay opens no transport until a call is allowed to go live.
"""

import inspect
import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, wraps
from importlib import import_module
from itertools import product
from operator import contains
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary
from zlib import crc32

import anyio

from dejarun.boundary.core.call import OpenCall, Scope
from dejarun.boundary.core.patching import replace_everywhere
from dejarun.boundary.core.run import SCOPE, Run, current_scope
from dejarun.boundary.core.settings import settings
from dejarun.boundary.hooks.frameworks.tools import encoded_call, mcp_tools
from dejarun.boundary.hooks.http import IS_CARRIER
from dejarun.boundary.hooks.policy import Method, intercept, needs, report_misfit
from dejarun.boundary.modes.record import BlockingMode
from dejarun.boundary.tape import serve
from dejarun.errors import DejarunError
from dejarun.net.mcp_address import address_of, whereabouts
from dejarun.providers.wire import obj, objects, string
from dejarun.redaction.stand_ins import IN_TEXT, may_hold
from dejarun.trace.events import Call, Effect

Params = Mapping[str, Any] | None
Send = Callable[[], Awaitable[Any]]
Server = str | list[str]  # a URL or a command, or "" for a transport that names neither

_REQUESTS = "mcp.client.session:ClientSession.send_request"  # every version sends through it
_HANDSHAKES = ("initialize", "server/discover")
_INITIALIZED = "notifications/initialized"
_METHOD_NOT_FOUND = -32601
_PROTOCOL = (
    "tools/list", "prompts/list", "resources/list", "resources/templates/list",
    "resources/subscribe", "resources/unsubscribe", "subscriptions/listen", "logging/setLevel",
)  # fmt: skip
_OPENINGS = ("mcp/(connect)", "mcp/(start)")
_READS = ("resources/read", "prompts/get", "completion/complete")
_HOOKED_TRANSPORTS = re.compile(r"(?:stdio|sse|streamable_?http)_client")

# Where the answer to this task's latest request came from.
_SOURCE: ContextVar[str] = ContextVar("dejarun_mcp_source", default="live")
_servers: dict[int, Server] = {}  # by the id of an open transport's write stream
_counts: WeakKeyDictionary[Run, Counter[tuple[int, object]]] = WeakKeyDictionary()


def _count(scope: Scope, what: object, more: int = 1) -> int:
    """Count an event of the run, and return how often it has happened.

    Each tool call has its own count, since a replay does not run its body.
    """
    with scope.run.lock:
        counts = _counts.setdefault(scope.run, Counter())
        key = scope.parent.n if scope.parent else 0, what
        counts[key] += more
        return counts[key]


def _has_listed(scope: Scope, session: Any) -> bool:
    return _count(scope, (id(session), "tools/list"), 0) > 0


def _address(server: Server) -> str:
    """A server's address, spelled as the trace has it if the URL holds a stand-in.

    An address leaves out long segments, and a stand-in is not as long as the value that it hides.
    """
    address, scope = address_of(server) if server else "", current_scope()
    if not (scope and scope.run.tape and isinstance(server, str) and may_hold(server.encode())):
        return address
    whole = address.split("/")[:1] + urlsplit(server).path.split("/")[1:]
    spellings = [
        (part, "*") if IN_TEXT.search(part) else (short,)
        for part, short in zip(whole, address.split("/"), strict=True)
    ]
    for call in scope.run.tape.trace.calls:
        parts = call.args["server"].split("/") if call.name in _OPENINGS else ()
        if len(parts) == len(spellings) and all(map(contains, spellings, parts)):
            return "/".join(parts)
    return address


# Requests as calls.


@dataclass(frozen=True)
class _Deployment:
    """The server that a call goes to, since two servers may give themselves one name."""

    address: str

    @property
    def code(self) -> str:
        return f"{crc32(self.address.encode(errors='replace')) & 0xFFFF:04x}"

    def rival_for(self, code: str | None) -> str | None:
        return f"server: not {self.address}" if code and code != self.code else None


def _asking(server: str, method: str, params: Mapping[str, Any] | None) -> OpenCall:
    given = {key: value for key, value in (params or {}).items() if key != "_meta"}
    if method == "tools/call":
        tool, arguments = given.pop("name"), given.pop("arguments", None) or {}
        effect: Effect = "read" if settings.is_mcp_read(server, tool) else "write"
        extras = {f"({key})": value for key, value in given.items()}
        return encoded_call("mcp", f"{server}/{tool}", effect, {**arguments, **extras})
    if method in _PROTOCOL:
        return encoded_call("mcp", f"{server}/({method})", "read", given)
    is_read = method in _READS or settings.is_mcp_read(server, method)
    return encoded_call("mcp", f"{server}/{method}", "read" if is_read else "write", given)


async def _stubbed(method: str, make_stub: Callable[[], Any]) -> Any:
    """Turn a stub into an MCP result. A tool's stub is its return value or a whole MCP result."""
    stub = make_stub()
    content = obj(stub).get("content")
    is_whole = isinstance(content, list) and all("type" in obj(block) for block in content)
    if method == "tools/call" and not is_whole:
        text = stub if isinstance(stub, str) else json.dumps(stub, default=str)
        structured = stub if isinstance(stub, dict) else {"result": stub}
        stub = {"content": [{"type": "text", "text": text}], "structuredContent": structured}
    return {"resultType": "complete", **stub} if isinstance(stub, dict) else stub


async def _reported(call: OpenCall, answer: Send) -> Any:
    try:
        result = await answer()
    except BaseException as error:
        call.raised(error)
        raise
    call.returned(result)
    return result


# The session.


@needs("ClientSession.send_request", used_through=_REQUESTS)
def patch_session(module: Any) -> None:
    kind = module.ClientSession
    link = _Link if hasattr(kind, "adopt") else _FirstVersionLink
    intercept(kind, link.VALIDATE, _validate_unrecorded)
    for name in ("__aenter__", "send_request", "send_notification", "request"):
        if hasattr(kind, name):
            setattr(kind, name, _linking(link, name, getattr(kind, name)))


def _linking(link: type["_Link"], name: str, method: Method) -> Method:
    """Wrap a method to give its session a `_Link`, even outside a run, to keep the handshake."""

    @wraps(method)
    async def linked(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "_dejarun_link" not in vars(session):
            try:
                session._dejarun_link = link(session)
            except Exception as error:
                report_misfit(current_scope(), "mcp", error)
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
            with _carrying():
                await validate(session, name, result)
        elif is_listed and source != "stub":
            await validate(session, name, result)

    return validate_if_possible


class _Link:
    """The hook's state for one session. Its constructor fails if mcp lacks a name that it needs."""

    VALIDATE = "validate_tool_result"

    def __init__(self, session: Any) -> None:
        self._session = session
        self.is_greeted = True  # false while the server has not had the session's handshake
        self._is_made_up = False
        self._handshake_held: dict[str, Any] = {}
        self._initialize: Send | None = None
        self._connecting: OpenCall | None = None
        self._recorded: dict[str, Any] | Exception | None = None
        self._greeting, self._listing = anyio.Lock(), anyio.Lock()
        self._key = object()  # a key for `_count` that, unlike `self`, keeps no run alive
        self._attach(session)
        self._server = _servers.get(id(self._stream), "")
        self._deployment = _Deployment(_address(self._server))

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
            with _carrying():
                await send()

    async def ask(self, method: str, params: Params, send: Send, request_id: Any = None) -> Any:
        answer = await self._answer(method, params, send, request_id)
        if method == "tools/list":
            if scope := current_scope():
                _count(scope, (id(self._session), method))
            mcp_tools.update(
                (string(tool.get("name")) or "?", (string(tool.get("description")) or "").strip())
                for tool in objects(obj(answer).get("tools"))
            )
        return answer

    async def list_once(self, scope: Scope) -> None:
        """List the tools, unless this run has already. A failure is hidden from the agent."""
        with suppress(Exception):
            async with self._listing:
                if not _has_listed(scope, self._session):
                    await self._session.list_tools()

    async def _answer(self, method: str, params: Params, send: Send, request_id: Any) -> Any:
        scope = current_scope()
        if scope and method in _HANDSHAKES:
            is_unopened = isinstance(self._stream, _OnDemand) and not self._stream.needed.is_set()
            if is_unopened and not (scope.run.tape or scope.run.may.use_stores):
                return self._made_up_handshake(method, params, send)
            return await self._handshake(scope, method, send)
        if scope and method == "ping" and not scope.run.may.go_live:
            return {"resultType": "complete"}
        if scope is None or method == "ping":
            _SOURCE.set("live")
            return await self._send(None, send)
        if _count(scope, self._key) == 1:
            await self._introduce(scope)
        call = _asking(self._name or "mcp", method, params)
        call.instance = self._deployment if self._deployment.address else None
        scope.run.begin_call(call, scope)
        _SOURCE.set(call.answer.source if call.answer else "live")
        if method == "subscriptions/listen":
            await _listen(call, self._routes.get(request_id), params)
        if call.is_live:
            return await _reported(call, partial(self._send, call.scope, send))
        if call.answer and (stub := call.answer.stub):
            return await _reported(call, partial(_stubbed, method, stub))
        return await serve.result_async(call)

    async def _send(self, inside: Scope | None, send: Send) -> Any:
        with _carrying(inside):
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
        self._deployment = _Deployment(address := _address(self._server))
        call = encoded_call("mcp", "mcp/(connect)", "read", {"server": address})
        call.whereabouts = whereabouts(self._server) if self._server else None
        answer = scope.run.begin_call(call, scope).answer
        if answer and answer.recorded and may_hold(answer.recorded.args["server"].encode()):
            self._deployment = _Deployment("")  # the replay may not know the real address
        return call

    async def _handshake(self, scope: Scope, method: str, send: Send) -> Any:
        """Record or replay a client's handshake.

        `server/discover` and `initialize` share one call, since a client tries one, then the other.
        """
        if _count(scope, self._key) == 1:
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
            with _carrying(self._connecting.scope if self._connecting else None):
                return await send()
        except BaseException as error:
            # An MCP error that has a cause is a network error, after which the client gives up.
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
        """Make up a handshake for a session that a setup opens before the trace is known."""
        self._is_made_up = True
        answer: dict[str, Any] = {
            "protocolVersion": (params or {}).get("protocolVersion"),
            "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
            "serverInfo": {"name": "mcp", "version": ""},
        }
        return self._served(method, send, {"initialize": answer})

    async def _introduce(self, scope: Scope) -> None:
        """Make the `mcp/(connect)` call of a session that is older than the run."""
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
    """The link for mcp 1.x, whose session has no dispatcher and does not keep its handshake."""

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


# The transports.


@needs(used_through=_REQUESTS)
def patch_transport(module: Any) -> None:
    transport = getattr(module, f"{module.__name__.rpartition('.')[2]}_client")
    # Over HTTP, mcp 1.x also yields a function that gives the session's id.
    more = (lambda: None,) if hasattr(module, "GetSessionIdCallback") else ()

    @wraps(transport)
    def connect(*args: Any, **kwargs: Any) -> Any:
        try:
            given = args[0] if args else kwargs.get("server") or kwargs["url"]
            server = [given.command, *given.args] if "stdio" in module.__name__ else str(given)
        except Exception as error:
            report_misfit(current_scope(), "mcp", error)
            return transport(*args, **kwargs)
        return _streams(partial(transport, *args, **kwargs), server, more)

    replace_everywhere({transport: connect})


@needs("Client._build_session", "Client._cached_fetch", used_through=_REQUESTS)
def patch_client(module: Any) -> None:
    intercept(module.Client, "_build_session", partial(_hook_connector, module))
    intercept(module.Client, "_cached_fetch", _fetch_afresh)


def _hook_connector(module: Any, scope: Scope, _: Method, client: Any, /, *args: Any) -> None:
    """Hook an in-process server or a user's own transport in the same way as mcp's transports."""
    server, connect = client.server, client._connect
    if isinstance(server, module.Server | module.MCPServer):
        if scope.run.may.go_live:  # it may be reached without any streams
            client._connect = partial(_connect_carried, connect, _Outages(scope, ""))
            return
        server = module.InMemoryTransport(server, raise_exceptions=client.raise_exceptions)
    elif isinstance(server, str | module.StdioServerParameters) or _is_hooked(server, scope.run):
        return
    client._connect = module._connect_transport(_streams(lambda: server, ""))


async def _connect_carried(connect: Method, outages: "_Outages", stack: Any, *args: Any) -> Any:
    @asynccontextmanager
    async def connected() -> AsyncIterator[Any]:
        async with AsyncExitStack() as own:
            yield await connect(own, *args)

    return await stack.enter_async_context(_Carried(connected(), outages))


def _is_hooked(transport: Any, run: Run) -> bool:
    """Whether a transport is or opens one of mcp's own, which is already hooked.

    The transport's code shows this if it opens one directly. Otherwise only the trace can.
    """
    generator = getattr(transport, "gen", None)  # which `asynccontextmanager` keeps
    code = getattr(generator, "ag_code", None) or getattr(transport.__aenter__, "__code__", None)
    is_ours = code is inspect.unwrap(_streams).__code__
    if is_ours or (code and any(map(_HOOKED_TRANSPORTS.search, code.co_names))):
        return True
    if run.tape is None:
        return not run.may.go_live  # a setup, whose trace is not known yet
    opened = (c for c in run.tape.trace.calls if c.name in _OPENINGS)
    return all(call.args["server"] for call in opened)


@needs(used_through=_REQUESTS)
def patch_fastmcp_transport(module: Any) -> None:
    """Hook FastMCP's transport to a server in this process, which makes the session itself."""

    @asynccontextmanager
    async def session(connect: Method, options: Any, given: Any) -> AsyncIterator[Any]:
        bare = replace(options, session_class=lambda **streams: nullcontext([*streams.values()]))
        async with (
            _streams(partial(connect, transport_options=bare), "") as (read, write),
            options.session_class(read_stream=read, write_stream=write, **given) as opened,
        ):
            yield opened

    def prepare(_: Scope, connect: Method, transport: Any, /, **given: Any) -> Any:
        options = given.pop("transport_options", None) or module.TransportOptions()
        return partial(session, partial(connect, transport), options, given)

    if hasattr(module, "TransportOptions"):  # earlier releases cannot give the streams alone
        intercept(module.FastMCPTransport, "connect_session", prepare)


@asynccontextmanager
async def _streams(connect: Method, server: Server, more: Any = ()) -> AsyncIterator[Any]:
    scope = current_scope()
    outages = _Outages(scope, _address(server)) if scope else None
    if scope and outages and not scope.run.may.go_live:
        opened: Any = _OnDemand(_address(server)).streams(connect, outages, more)
    else:
        opened = _Carried(connect(), outages)
    async with opened as streams:
        _servers.setdefault(id(streams[1]), server)  # an inner transport's address wins
        try:
            yield streams
        finally:
            _servers.pop(id(streams[1]), None)


@contextmanager
def _carrying(inside: Scope | None = None) -> Iterator[None]:
    """Let the block and the tasks that it starts reach a server, with their HTTP unrecorded."""
    scope = current_scope()
    if inside is None and scope and not scope.run.may.write:
        why = "an MCP connection made it, in a replay or dry run"
        inside = Scope(BlockingMode(why, writes_only=True).run, in_agent=True)
    scope_token, carrier_token = SCOPE.set(inside), IS_CARRIER.set(True)
    try:
        yield
    finally:
        with suppress(ValueError):  # the garbage collector is closing it, from another context
            IS_CARRIER.reset(carrier_token)
            SCOPE.reset(scope_token)


class _Carried:
    """A wrapper of a real transport that records its failures but not its HTTP requests."""

    def __init__(self, transport: Any, outages: "_Outages | None" = None) -> None:
        self._transport, self._outages = transport, outages

    async def __aenter__(self) -> Any:
        return await self._step(self._transport.__aenter__)

    async def __aexit__(self, *ending: Any) -> Any:
        return await self._step(self._transport.__aexit__, *ending)

    async def _step(self, step: Method, *ending: Any) -> Any:
        try:
            with _carrying():
                return await step(*ending)
        except BaseException as error:
            if self._outages:
                self._outages.record(error, ending[1] if ending else None, was_open=bool(ending))
            raise


class _Outages:
    """The recorder and replayer of one transport's connection failures.

    The client's `async with` raises them, not a request, so each is recorded as a call of its own.
    The agent never makes that call, so a replay has to look for it in the trace.
    """

    def __init__(self, scope: Scope, address: str) -> None:
        self._scope, self._args = scope, {"server": address, "session": _count(scope, address)}
        self._due: OpenCall | None = None

    def record(self, error: BaseException, given: BaseException | None, *, was_open: bool) -> None:
        """Record a failure, leaving out `given`, the error that the agent's own block raised."""
        passing = _leaves(given) if given else []
        own = [e for e in _leaves(error) if isinstance(e, Exception) and e not in passing]
        run = self._scope.run
        if own and run.may.go_live and not run.closed:
            call = run.begin_call(self._request(was_open), self._scope)
            call.raised(own[0] if len(own) == 1 else ExceptionGroup("the transport failed", own))

    def replay_failure_to_open(self) -> None:
        if self._recorded(request := self._request(was_open=False)):
            serve.result(self._scope.run.begin_call(request, self._scope))

    def when_lost(self, wake: Callable[[], object]) -> None:
        """Call `wake` once the agent is waiting in the call that the failure cancelled."""
        run, request = self._scope.run, self._request(was_open=True)
        if run.tape and (failure := self._recorded(request)):
            self._due = request
            before = [c for c in run.tape.children[failure.parent] if c.n < failure.n]
            if cancelled := [c for c in before if c.error and c.error.type == "CancelledError"]:
                serve.on_waiting(run, cancelled[-1], wake)

    async def replay_loss(self) -> None:
        request, self._due = self._due, None
        if request:
            serve.result(self._scope.run.begin_call(request, self._scope))

    def _request(self, was_open: bool) -> OpenCall:
        name = "mcp/(connection lost)" if was_open else "mcp/(start)"
        return encoded_call("mcp", name, "read", self._args)

    def _recorded(self, request: OpenCall) -> Call | None:
        run, parent = self._scope.run, self._scope.parent
        enclosing = parent.answer.recorded if parent and parent.answer else None
        if not run.tape or (parent and not enclosing):
            return None
        with run.lock:
            return next(iter(run.tape.equal_calls(request, enclosing.n if enclosing else 0)), None)


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


class _OnDemand:
    """A write stream whose transport is opened by the first message that may go out."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.needed, self._opened = anyio.Event(), anyio.Event()
        self._stream: Any = None

    @asynccontextmanager
    async def streams(self, connect: Method, outages: _Outages, more: Any) -> AsyncIterator[Any]:
        outages.replay_failure_to_open()
        incoming, read_stream = anyio.create_memory_object_stream[Any]()
        with incoming, read_stream:
            async with anyio.create_task_group() as tasks:
                # anyio requires one task to both enter and leave a transport, so it gets its own.
                tasks.start_soon(self._connect_when_needed, connect, incoming)
                outages.when_lost(partial(tasks.start_soon, outages.replay_loss))
                yield read_stream, self, *more
                await outages.replay_loss()
                tasks.cancel_scope.cancel()  # as an exception does

    async def _connect_when_needed(self, connect: Callable[[], Any], incoming: Any) -> None:
        await self.needed.wait()
        async with _Carried(connect()) as streams, incoming:
            self._stream = streams[1]
            self._opened.set()
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in streams[0]:
                    await incoming.send(message)

    async def send(self, message: Any) -> None:
        sent = getattr(message.message, "root", message.message)
        is_request = hasattr(sent, "id") and hasattr(sent, "method")
        if not IS_CARRIER.get() and (is_request or not self.needed.is_set()):
            self._refuse()
        self.needed.set()
        await self._opened.wait()
        with _carrying(current_scope() if IS_CARRIER.get() else None):
            await self._stream.send(message)

    def _refuse(self) -> None:
        target = f"the MCP server {self._address}".rstrip()
        if scope := current_scope():
            with scope.run.lock:
                scope.run.on_socket(target)
        raise DejarunError(f"a message to {target} cannot be replayed, so it was not sent")

    async def aclose(self) -> None:
        """Do nothing, since the transport closes its own streams."""

    async def __aenter__(self) -> "_OnDemand":
        return self

    async def __aexit__(self, *ending: object) -> None:
        pass


# The caches. An answer that another run left in one would be missing from a trace.


def _fetch_afresh(scope: Scope, fetch: Method, /, *args: Any, **options: Any) -> Any:
    is_cached = options.get("cache_mode") == "use"
    return partial(fetch, *args, **options | {"cache_mode": "refresh"}) if is_cached else None


@needs(used_through=_REQUESTS)
def patch_fastmcp_client(module: Any) -> None:
    """Have each run list the tools, since FastMCP reads a structured result by its schema."""

    def prepare(
        scope: Scope, parse: Method, client: Any, name: str, result: Any, *args: Any, **kwargs: Any
    ) -> Any:
        link, fields = vars(client.session).get("_dejarun_link"), _dumped(result)

        async def list_and_parse() -> Any:
            await link.list_once(scope)
            return await parse(client, name, result, *args, **kwargs)

        is_structured = "structuredContent" in fields and not fields.get("isError")
        return list_and_parse if link and is_structured else None

    with suppress(AttributeError):
        intercept(module.Client, "_parse_call_tool_result", prepare)


@needs(used_through=_REQUESTS)
def patch_adk(module: Any) -> None:
    def note(scope: Scope, _: Method, toolset: Any, key: Any, /, *tools: Any) -> None:
        _count(scope, (id(toolset), key))

    def miss_until_noted(scope: Scope, _: Method, toolset: Any, key: Any) -> Any:
        return None if _count(scope, (id(toolset), key), 0) else lambda: None

    with suppress(AttributeError):  # earlier releases have no cache
        intercept(module.McpToolset, "_write_tool_list_cache", note)
        intercept(module.McpToolset, "_read_tool_list_cache", miss_until_noted)


@needs(used_through=_REQUESTS)
def patch_openai_agents(module: Any) -> None:
    def is_caching(server: Any) -> Any:
        scope, session = current_scope(), getattr(server, "session", None)
        return vars(server)["cache_tools_list"] and (not scope or _has_listed(scope, session))

    def keep(server: Any, value: Any) -> None:
        vars(server)["cache_tools_list"] = value

    for kind in (module.MCPServerStdio, module.MCPServerSse, module.MCPServerStreamableHttp):
        kind.cache_tools_list = property(is_caching, keep)


@needs(used_through=_REQUESTS)
def patch_pydantic_ai(module: Any) -> None:
    kinds = [kind for name in ("MCPToolset", "MCPServer") if (kind := vars(module).get(name))]
    for kind, name in product(kinds, ("_cached_tools", "_cached_resources", "_cached_prompts")):
        setattr(kind, name, _EmptyInEachRun(name))


class _EmptyInEachRun:
    """A descriptor for a cache attribute, which each run reads as None until that run sets it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, holder: Any, kind: type | None = None) -> Any:
        if holder is None:
            return self
        scope = current_scope()
        is_unset = scope and not _count(scope, (id(holder), self._name), 0)
        return None if is_unset else vars(holder).get(self._name)

    def __set__(self, holder: Any, value: Any) -> None:
        vars(holder)[self._name] = value
        if value is not None and (scope := current_scope()):
            _count(scope, (id(holder), self._name))

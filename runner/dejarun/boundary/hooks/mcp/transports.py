"""The hooks into MCP transports. In a replay none is opened, until a call is allowed to go live."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from dejarun.boundary.core.call import OpenCall, Scope
from dejarun.boundary.core.run import SCOPE, Run, current_scope
from dejarun.boundary.hooks.http import IS_CARRIER
from dejarun.boundary.hooks.mcp import REQUESTS, calls
from dejarun.boundary.hooks.policy import Patch, contained, needs, replace_everywhere
from dejarun.boundary.modes.record import BlockingMode
from dejarun.boundary.tape import serve
from dejarun.errors import DejarunError
from dejarun.net.mcp_address import address_of
from dejarun.trace.events import Call

Server = str | list[str]  # a URL or a command
_servers: dict[int, Server] = {}  # by the id of an open transport's write stream
_sessions: WeakKeyDictionary[Run, Counter[tuple[int, str]]] = WeakKeyDictionary()


def server_of(write_stream: Any) -> Server | None:
    """The server behind a session, or None if its transport is not hooked."""
    return _servers.get(id(write_stream))


def _command(server: Any, *args: Any, **kwargs: Any) -> Server:
    return [server.command, *server.args]


def _url(url: Any, *args: Any, **kwargs: Any) -> Server:
    return str(url)


def _hook(name: str, server: Callable[..., Server]) -> Patch:
    @needs(name, used_through=REQUESTS)
    def patch(module: Any) -> None:
        transport = getattr(module, name)
        # Over HTTP, mcp 1.x also yields a function that gives the session's id.
        more = (lambda: None,) if hasattr(module, "GetSessionIdCallback") else ()

        @wraps(transport)
        def connect(*args: Any, **kwargs: Any) -> Any:
            opener = partial(transport, *args, **kwargs)
            with contained(current_scope(), "mcp"):
                return _streams(opener, server(*args, **kwargs), more)
            return opener()

        replace_everywhere(transport, connect)

    return patch


patch_stdio = _hook("stdio_client", _command)
patch_http = _hook("streamable_http_client", _url)
patch_sse = _hook("sse_client", _url)


class Outages:
    """The connection failures of one transport.

    They are raised by the client's `async with`, not by a request, so each is a call of its own.
    It is made only when it happens, so a replay has to look for it.
    """

    def __init__(self, scope: Scope, address: str) -> None:
        self._scope, self._address = scope, address
        place = (scope.parent.n if scope.parent else 0, address)
        with scope.run.lock:
            counts = _sessions.setdefault(scope.run, Counter())
            counts[place] += 1
            self._session = counts[place]
        self._due: OpenCall | None = None

    def record(self, error: BaseException, given: BaseException | None, *, was_open: bool) -> None:
        """`given` came from the agent's block, and was only passing through the transport."""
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
        """Calls `wake` once the agent is waiting in the call that the failure cancelled."""
        run, request = self._scope.run, self._request(was_open=True)
        if run.tape and (failure := self._recorded(request)):
            self._due = request
            before = [c for c in run.tape.children[failure.parent] if c.n < failure.n]
            if cancelled := [c for c in before if c.error and c.error.type == "CancelledError"]:
                serve.on_waiting(run, cancelled[-1], wake)

    def replay_loss(self) -> None:
        request, self._due = self._due, None
        if request:
            serve.result(self._scope.run.begin_call(request, self._scope))

    def _request(self, was_open: bool) -> OpenCall:
        return calls.failing(self._address, self._session, was_open=was_open)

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


@asynccontextmanager
async def _streams(connect: Callable[[], Any], server: Server, more: Any) -> AsyncIterator[Any]:
    scope, address = current_scope(), address_of(server)
    outages = Outages(scope, address) if scope else None
    if scope and outages and not scope.run.may.go_live:
        opened: Any = _on_demand(connect, address, outages)
    else:
        opened = _Carried(connect(), outages)
    async with opened as streams:
        _servers[id(streams[1])] = server
        try:
            yield (*streams, *more) if isinstance(streams[1], OnDemand) else streams
        finally:
            del _servers[id(streams[1])]


@contextmanager
def carrying(inside: Scope | None = None) -> Iterator[None]:
    """The block, and tasks that it starts, may reach a server. Their HTTP is not recorded."""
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
    def __init__(self, transport: Any, outages: Outages | None = None) -> None:
        self._transport, self._outages = transport, outages

    async def __aenter__(self) -> Any:
        with self._watched(None, was_open=False), carrying():
            return await self._transport.__aenter__()

    async def __aexit__(self, *ending: Any) -> Any:
        with self._watched(ending[1], was_open=True), carrying():
            return await self._transport.__aexit__(*ending)

    @contextmanager
    def _watched(self, given: BaseException | None, *, was_open: bool) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._outages:
                self._outages.record(error, given, was_open=was_open)
            raise


@asynccontextmanager
async def _on_demand(
    connect: Callable[[], Any], address: str, outages: Outages
) -> AsyncIterator[Any]:
    outages.replay_failure_to_open()
    incoming, read_stream = anyio.create_memory_object_stream[Any]()
    outlet = OnDemand(address)
    async with AsyncExitStack() as stack:
        stack.enter_context(incoming)
        stack.enter_context(read_stream)
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)
        # A task of its own, since anyio wants a transport left by the task that entered it.
        tasks.start_soon(outlet.connect_when_needed, connect, incoming)
        outages.when_lost(partial(tasks.start_soon, _lose, outages))
        yield read_stream, outlet
        outages.replay_loss()


async def _lose(outages: Outages) -> None:
    outages.replay_loss()


class OnDemand:
    """A write stream whose transport is opened by the first message that may go out."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._needed, self._opened = anyio.Event(), anyio.Event()
        self._stream: Any = None
        self.was_needed = False

    async def connect_when_needed(self, connect: Callable[[], Any], incoming: Any) -> None:
        await self._needed.wait()
        async with _Carried(connect()) as streams, incoming:
            self._stream = streams[1]
            self._opened.set()
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in streams[0]:
                    await incoming.send(message)

    async def send(self, message: Any) -> None:
        sent = getattr(message.message, "root", message.message)
        is_request = hasattr(sent, "id") and hasattr(sent, "method")
        if not IS_CARRIER.get() and (is_request or not self.was_needed):
            self._refuse()
        self.was_needed = True
        self._needed.set()
        await self._opened.wait()
        with carrying(current_scope() if IS_CARRIER.get() else None):
            await self._stream.send(message)

    def _refuse(self) -> None:
        target = f"the MCP server {self._address}"
        if scope := current_scope():
            with scope.run.lock:
                scope.run.on_socket(target)
        raise DejarunError(f"a message to {target} cannot be replayed, so it was not sent")

    async def aclose(self) -> None:
        """Do nothing, since the transport closes its own streams."""

    async def __aenter__(self) -> "OnDemand":
        return self

    async def __aexit__(self, *ending: object) -> None:
        pass

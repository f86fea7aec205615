"""A run, its open calls, and the scope that ties running code to them."""

from collections.abc import Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from threading import RLock
from typing import Any, Literal, NamedTuple

import msgspec

from dejarun.boundary.core.declarations import Agent
from dejarun.boundary.core.lanes import current_lane, current_worker
from dejarun.boundary.core.messages import (
    UNFINISHED,
    CallData,
    Decision,
    Ending,
    Request,
    why_not_encoded,
)
from dejarun.boundary.core.recorder import Recorder
from dejarun.boundary.core.settings import settings
from dejarun.codes import Code
from dejarun.paths import JsonPath
from dejarun.redaction.redactor import Redactor
from dejarun.trace import sizes
from dejarun.trace.codec import exceptions, values
from dejarun.trace.events import Header, Input, Raised
from dejarun.trace.ids import new_id
from dejarun.trace.sinks import Sink


class Scope(NamedTuple):
    """The run, and the call in it, that the running code belongs to."""

    run: "Run"
    parent: "OpenCall | None" = None
    in_agent: bool = False


SCOPE: ContextVar[Scope | None] = ContextVar("dejarun_scope", default=None)
# Set for code that takes from a queue: gives the scope for its calls, from the one it inherited.
Route = Callable[[Scope | None], Scope | None]
ROUTE: ContextVar[Route | None] = ContextVar("dejarun_route", default=None)
# Where a call goes when it has lost its run. Empty unless a replay or eval is open.
strays: list[Scope] = []
# Why a loaded library is not hooked, by its module. Any run may have used it unseen.
unhooked: dict[str, str] = {}


def current_scope() -> Scope | None:
    """The scope for a call that is made now."""
    scope, route = SCOPE.get(), ROUTE.get()
    if route and not strays:
        scope = route(scope)
    if scope is not None and (not scope.run.closed or scope.run.holds_writes):
        return scope
    return strays[-1] if strays else scope and scope.run.scope_after_end()


def enclosing_scope() -> Scope | None:
    """That of the run which an agent joins, and which `current_run` gives."""
    scope = current_scope()
    return None if scope and isinstance(scope.run, UnknownRun) else scope


class Activity:
    """Something whose body runs in a scope, and whose end is reported once."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.ended = False
        self.classes: dict[str, str] = {}
        self.chunks: list[bytes] | None = None  # encoded, which takes far less memory
        self.problem: str | None = None
        self.returns: Literal["coroutine", "generator", "async_generator"] | None = None
        self._size = 0
        self.is_awaited = False  # if so, `finish` follows its end

    @property
    def scope(self) -> Scope:
        return Scope(self.run)

    async def finish(self) -> None:
        """What is left to do after its end, without holding up the event loop."""

    def returned(self, value: Any) -> None:
        self.end(Ending(self._dump(value)))

    def raised(self, error: BaseException) -> None:
        cancelled = type(error).__name__ in ("CancelledError", "Cancelled", "KeyboardInterrupt")
        try:
            raised = exceptions.describe(error, self.classes)
        except Exception as failure:
            raised = Raised(type(error).__name__, type(error).__module__, "")
            if isinstance(failure, sizes.OverLimit):
                self.problem = str(failure)
        stream: Literal["whole"] | None = None if self.chunks is None else "whole"
        self.end(Ending(None, self._streamed(), None, raised, stream, cancelled))

    def yielded(self, chunk: Any) -> None:
        if self.problem is None and self.chunks is not None:
            data = self._dump(chunk)
            self._size += len(data)
            self.chunks.append(data)
            if self._size > self.run.max_bytes:
                self.problem = f"a stream passed max_bytes ({self.run.max_bytes:,})"
                self.chunks.clear()
            elif len(self.chunks) > sizes.MAX_EVENTS:
                self.problem = f"a stream holds over {sizes.MAX_EVENTS:,} chunks"
                self.chunks.clear()

    def _streamed(self) -> list[Any] | None:
        if not self.chunks:
            return self.chunks
        try:
            data = b"[%b]" % b",".join(self.chunks)
            if len(data) > sizes.MAX_EVENTS:
                sizes.check_stream(data, rb"\n")
            chunks: list[Any] = msgspec.json.decode(data)
        except Exception as error:  # recording never breaks the agent
            self.problem, chunks = why_not_encoded(error), []
        return chunks

    def stream_ended(self, how: Literal["whole", "closed"], returned: Any = None) -> None:
        ending = Ending(chunks=self._streamed() or [], stream=how, cancelled=how == "closed")
        ending.returned = None if returned is None else self._dump(returned)
        self.end(ending)

    def end(self, ending: Ending) -> None:
        if not self.ended:
            self.ended = True
            ending.classes, ending.returns = self.classes or None, self.returns
            ending.problem = ending.problem or self.problem
            self._report(ending)

    def _report(self, ending: Ending) -> None:
        raise NotImplementedError

    def _dump(self, value: Any) -> bytes:
        try:
            return values.dump(value, self.classes)
        except Exception as error:  # recording never breaks the agent
            self.problem = why_not_encoded(error)
            return b"null"


class OpenCall(Activity, CallData):
    """A call that a run has begun. Calls made in its body are its children."""

    parent: "OpenCall | None"

    def __init__(self, scope: Scope, request: Request, n: int) -> None:
        Activity.__init__(self, scope.run)
        CallData.__init__(self, request, n, scope.parent)
        self.worker = current_worker()
        self.read_sets: Callable[[], dict[str, Any]] | None = None
        self.write_sets: Callable[[dict[str, Any], Callable[..., bool]], None] | None = None
        self.abandon: Callable[[], None] | None = None  # ends a stream that was left open

    @property
    def scope(self) -> Scope:
        return Scope(self.run, self, True)

    def _report(self, ending: Ending) -> None:
        if not self.read_sets:
            self.run.end_call(self, ending)
            return
        with self.run.lock:  # so that calls end in the order that their sets were read
            try:
                ending.sets = values.encode(self.read_sets(), self.classes)
                ending.classes = self.classes or None
            except Exception as error:
                ending.problem = why_not_encoded(error)
            self.run.end_call(self, ending)


class Run:
    """What every mode shares: numbering calls, recording them, and ending.

    A mode subclasses this and gives `decide`. Its `on_` methods are called with the lock held.
    """

    # A sealed run guards the network, takes in calls that have lost their run, and stays in
    # force for threads that outlive it.
    sealed = False
    has_live_model = True
    has_threads = False  # whether it has handed work to one

    def __init__(self, *, dry_run: bool = False) -> None:
        self.id = new_id()
        self.dry_run = dry_run
        self.holds_writes = self.sealed or dry_run
        self.max_bytes = settings.max_bytes
        self.closed = False
        self.lock = RLock()
        self.recorder: Recorder | None = None
        self.agent: Agent | None = None
        self.outcome: Ending | None = None  # of the first outermost agent call, or the block
        self.failure: str | None = None
        self.ignore_request: tuple[JsonPath, ...] = ()
        self.turn = 0
        self.worker = current_worker()
        self._count = 0
        self._tagged: set[str] = set()
        self._open: dict[int, OpenCall] = {}
        self._lanes: dict[int, int] = {}
        self._failed: dict[tuple[str, bytes], OpenCall] = {}

    def start_recorder(
        self,
        open_sink: Callable[[Header], Sink],
        redactor: Redactor,
        origin: str | None = None,
        *,
        held: bool = False,
    ) -> Recorder:
        now = datetime.now(UTC)
        self.recorder = Recorder(
            open_sink,
            redactor,
            run_id=self.id,
            started=now.replace(microsecond=now.microsecond // 1000 * 1000),
            max_bytes=self.max_bytes,
            origin=origin,
            held=held,
            spares_loop=not self.sealed,  # a sealed run matches with the same redactor
        )
        return self.recorder

    # What a mode gives.

    def decide(self, call: OpenCall) -> Decision:
        raise NotImplementedError

    def on_input(self, agent: Agent, given: Input) -> None:
        pass

    def on_call_end(self, call: OpenCall, ending: Ending) -> None:
        pass

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        """The guard met an attempt on the world outside any live call. Raising stops it."""

    def on_read_past_end(self, call: OpenCall) -> None:
        """The agent wants more of a stream than it read while recording."""

    def on_block_end(self) -> None:
        """Called without the lock, just before the run is closed."""

    def retry_delay(
        self, call: OpenCall, status: int, headers: dict[str, str], body: str
    ) -> float | None:
        """Seconds after which a sealed run's failed live model request is sent again."""
        return None

    def scope_after_end(self) -> Scope | None:
        """For a call from a thread or task that has outlived this run."""
        return None

    def restore(self, tree: Any) -> Any:
        """A recorded value, as the agent should get it."""
        return tree

    # What tools, hooks and agents call.

    def on_socket(self, target: str) -> None:
        remedy = "The client is not one that dejarun records. Call it inside a @dejarun.tool."
        self.on_blocked("network_blocked", f"the agent tried to reach {target}", remedy)

    def begin_call(self, request: Request, scope: Scope) -> OpenCall:
        with self.lock:
            self._count += 1
            call = OpenCall(scope, request, self._count)
            self._place(call)
            try:
                answer = call.answer = self.decide(call)
            except BaseException as error:
                if self.recorder:
                    self.recorder.call_began(call)
                call.raised(error)
                raise
            if self.recorder:
                self.recorder.call_began(call)
            self._decided(call, answer)
            return call

    def _decided(self, call: OpenCall, answer: Decision) -> None:
        self._open[call.n] = call

    def _place(self, call: OpenCall) -> None:
        request = call.request
        earlier = self._failed.pop((request.name, request.args), None) if self._failed else None
        if earlier:
            call.attempt = earlier.attempt + 1
        if request.effect == "model" and call.parent is None and not earlier:
            self.turn += 1
        call.turn = self.turn
        if self.turn:
            call.lane = self._lanes.setdefault(current_lane(), len(self._lanes))

    def end_call(self, call: OpenCall, ending: Ending) -> None:
        with self.lock:
            self._open.pop(call.n, None)
            if self.closed:
                return
            if ending.error or (ending.response and ending.response.status >= 400):
                self._failed[call.request.name, call.request.args] = call
            if self.recorder:
                self.recorder.call_ended(call, ending, self._count)
            self.on_call_end(call, ending)

    def begin_agent(self, agent: Agent, given: Input, problem: str | None) -> bool:
        """Whether this is the run's first agent call, and so its input and outcome."""
        with self.lock:
            if self.agent is not None:
                return False
            self.agent, self.worker = agent, current_worker()
            if self.recorder:
                self.recorder.agent = agent
                if problem:
                    self.recorder.incomplete(f"{agent.name}: {problem}; use ignore= for it")
            try:
                self.on_input(agent, given)
            finally:
                if self.recorder:
                    self.recorder.input(given)
            return True

    def fail(self, reason: str, inside: OpenCall | None) -> None:
        self.failure = reason if self.failure is None else self.failure
        self.keep()
        # Kept on the calls too, since their bodies will not run in a replay.
        while inside:
            inside.failure, inside = inside.failure or reason, inside.parent

    def keep(self) -> None:
        with self.lock:
            if self.recorder and not self.closed:
                self.recorder.keep()

    def tag(self, labels: dict[str, str], *, replace: bool = True) -> None:
        with self.lock:
            if not replace:
                labels = {name: text for name, text in labels.items() if name not in self._tagged}
            self._tagged.update(labels)
            if self.recorder and labels:
                self.recorder.tags(labels)

    def close(self, block: Ending | None = None) -> None:
        """`block` is how the enclosing block ended: the outcome, if no agent gave one."""
        with self.lock:
            if self.closed:
                return
            try:
                for call in reversed(list(self._open.values())):
                    self._cut_short(call)
            finally:
                self.closed = True
                self._failed.clear()
                if self.outcome is None:
                    # An agent that has not ended is a stream that nobody read to its end.
                    self.outcome = block or Ending(cancelled=self.agent is not None)
                if self.recorder:
                    for why in list(unhooked.values()):
                        self.recorder.incomplete(why)
                    self.recorder.close(self.outcome, self.failure)

    def _cut_short(self, call: OpenCall) -> None:
        if call.abandon:
            call.abandon()
        elif call.chunks is not None:
            call.stream_ended("closed")
        else:
            call.end(Ending(error=UNFINISHED))


class UnknownRun(Run):
    """Stands in where a call's run cannot be known. It records nothing, and no agent joins it."""

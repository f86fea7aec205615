"""A run, the mode that decides on its calls, and the scope that ties running code to it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from threading import RLock
from time import perf_counter
from typing import Any

from msgspec import Struct

from dejarun.boundary.core.call import (
    LIVE,
    UNFINISHED,
    Decision,
    OpenCall,
    Outcome,
    Scope,
    why_not_encoded,
)
from dejarun.boundary.core.declarations import Agent, Tool
from dejarun.boundary.core.lanes import current_lane, current_worker
from dejarun.boundary.core.recorder import Recorder
from dejarun.boundary.core.settings import settings
from dejarun.common.codes import Code
from dejarun.common.paths import JsonPath
from dejarun.errors import DejarunError
from dejarun.trace.codec import values
from dejarun.trace.events import Input, new_id

Tape = Any  # the class in `tape/index.py`, which this layer may not import

SCOPE: ContextVar[Scope | None] = ContextVar("dejarun_scope", default=None)
# For code that reads from a queue: maps the scope that it inherited to the scope for its calls.
Route = Callable[[Scope | None], Scope | None]
ROUTE: ContextVar[Route | None] = ContextVar("dejarun_route", default=None)
# Where a call goes when it has lost its run. Empty unless a replay or eval is open.
strays: list[Scope] = []
# Why a loaded library is not hooked, by its module. Any run may have used it unseen.
unhooked: dict[str, str] = {}
# The loaded libraries whose versions the hooks were not tested with.
untested: dict[str, str] = {}


def current_scope() -> Scope | None:
    """The scope for a call that is made now."""
    scope, route = SCOPE.get(), ROUTE.get()
    if route and not strays:
        scope = route(scope)
    # A run that holds writes stays in force for the threads that outlive it.
    if scope is not None and not (scope.run.closed and scope.run.may.write):
        return scope
    return strays[-1] if strays else scope and scope.run.mode.scope_after_end()


def enclosing_scope() -> Scope | None:
    """The scope of the run that an agent joins, and that `current_run` gives."""
    scope = current_scope()
    return scope if scope and scope.run.may.be_joined else None


class Permits(Struct, frozen=True):
    """What the code in a run may do. Hooks read these, and never ask which mode a run has."""

    write: bool = True  # its writes really run
    go_live: bool = True  # calls that its mode has not decided on may go out for real
    ask_model: bool = True  # its model is asked for real
    use_stores: bool = True  # a framework's real memory is read and written
    be_joined: bool = True  # an agent that is called in it becomes part of it
    send: tuple[str, ...] = ()  # which of PUT, PATCH and DELETE a live read may send


ANYTHING = Permits()


class Mode:
    """The policy that decides on a run's calls.

    The base mode lets every call go live, except the writes of a dry run.

    Its `on_` methods are called with the run's lock held, unless they say otherwise.
    """

    # The guard reads these two, in a run that holds writes.
    answers_to: Sequence[Any] = ()  # the modes of the replays and dry runs that a denial fails
    is_carrier = False  # whether it only runs a connection that carries a run's live calls

    def __init__(self, may: Permits = ANYTHING, tape: Tape | None = None) -> None:
        self.run = Run(self, may, tape)

    def decide(self, call: OpenCall) -> Decision:
        if call.effect != "write" or call.run.may.write:
            return LIVE
        if call.stub is None:
            remedy = "Give it stub=" if call.tool else "Make it inside a write tool with stub="
            raise DejarunError(
                f"{call.name} is a write, and a dry run has no result for it. {remedy}."
            )
        return Decision("stub", stub=call.stub)

    def on_input(self, agent: Agent, given: Input) -> None:
        """The run's first agent has been called."""

    def on_offer(self, tool: Tool) -> None:
        """A framework is about to tell the model of this tool."""

    def on_decided(self, call: OpenCall, answer: Decision) -> None:
        """The call has its decision, and its body has not begun."""

    def on_answered(self, call: OpenCall) -> None:
        """A recorded answer that was delayed is now returned."""

    def on_call_end(self, call: OpenCall) -> None:
        """A call whose body or stub ran has ended."""

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        """The guard caught a side effect outside any live call. Raise to stop it."""

    def on_read_past_end(self, call: OpenCall) -> None:
        """The agent wants more of a stream than it read while recording."""

    def on_block_end(self) -> None:
        """Called without the lock, just before the run is closed."""

    def on_close(self) -> None:
        """The run is about to be closed."""

    def on_closed(self) -> None:
        """Called without the lock, once the run is closed."""

    def retry_delay(
        self, call: OpenCall, status: int, headers: dict[str, str], body: str
    ) -> float | None:
        """Return the seconds to wait before resending a failed live model request, or None."""
        return None

    def scope_after_end(self) -> Scope | None:
        """The scope for a call from a thread or task that has outlived the run."""
        return None

    def counts_failures(self) -> bool:
        return True


class Run:
    """One run: it numbers calls, asks its mode about each, and gives them to its recorder."""

    def __init__(
        self, mode: Mode | None = None, may: Permits = ANYTHING, tape: Tape | None = None
    ) -> None:
        self.mode: Mode = mode or _PLAIN
        self.may, self.tape = may, tape
        self.id = new_id()
        self.max_bytes = settings.max_bytes
        self.closed = False
        self.lock = RLock()
        self.recorder: Recorder | None = None
        self.agent: Agent | None = None
        self.outcome: OpenCall | None = None  # the first outermost agent call, or the block
        self.failure: str | None = None
        self.ignore_request: tuple[JsonPath, ...] = ()
        self.count = self.turn = 0
        self.worker = current_worker()
        self.has_threads = False  # whether it has handed work to a thread
        self._tagged: set[str] = set()
        self._open: dict[int, OpenCall] = {}
        self._lanes: dict[int, int] = {}
        self._attempts: dict[tuple[str, bytes], int] = {}  # tries so far, by failed request

    def begin_call(self, call: OpenCall, scope: Scope) -> OpenCall:
        """Number the call and have the mode decide on it. Raises if the mode blocks it."""
        with self.lock:
            self.count = call.n = self.count + 1
            call.run, call.parent, call.began = self, scope.parent, perf_counter()
            call.worker = current_worker()
            if self._attempts:
                call.attempt += self._attempts.pop((call.name, call.args), 0)
            if call.effect == "model" and call.parent is None and call.attempt == 1:
                self.turn += 1
            if self.turn:
                call.turn = self.turn
                call.lane = self._lanes.setdefault(current_lane(), len(self._lanes))
            try:
                answer = call.answer = self.mode.decide(call)
            except BaseException as error:
                if self.recorder:
                    self.recorder.call_began(call)
                call.raised(error)
                raise
            if self.recorder:
                self.recorder.call_began(call)
            if answer.recorded is None or answer.rerun:
                self._open[call.n] = call
            self.mode.on_decided(call, answer)
            return call

    def end_call(self, call: OpenCall) -> None:
        with self.lock:
            if call.ended:
                return
            call.ended = True
            self._open.pop(call.n, None)
            if self.closed:
                return
            if call.read_sets:  # under the lock, so that calls end in the order of their sets
                try:
                    call.sets = values.encode(call.read_sets(), call.classes)
                except Exception as error:
                    call.result_problem = why_not_encoded(error)
            if call.error or (call.response and call.response.status >= 400):
                self.note_failed(call)
            if self.recorder:
                self.recorder.call_ended(call, self.count)
            if not self.may.write:  # its mode reads the response, and nothing is queued
                call.complete()
            self.mode.on_call_end(call)

    def note_failed(self, call: OpenCall) -> None:
        """Note a failed request, so that a repeat of it counts as another attempt."""
        self._attempts[call.name, call.args] = call.attempt

    def begin_agent(self, agent: Agent, given: Input, problem: str | None) -> bool:
        """Note an agent call. Return whether it is the first, which gives the input and outcome."""
        with self.lock:
            if self.agent is not None:
                return False
            self.agent, self.worker = agent, current_worker()
            if self.recorder:
                self.recorder.agent = agent
                if problem:
                    self.recorder.incomplete(f"{agent.name}: {problem}; use ignore= for it")
            try:
                self.mode.on_input(agent, given)
            finally:
                if self.recorder:
                    self.recorder.input(given)
            return True

    def restore(self, tree: Any) -> Any:
        """Prepare a recorded value for the agent, by restoring what redaction replaced."""
        return self.tape.bindings.restore(tree) if self.tape else tree

    def on_socket(self, target: str) -> None:
        remedy = "The client is not one that dejarun records. Call it inside a @dejarun.tool."
        self.mode.on_blocked("network_blocked", f"the agent tried to reach {target}", remedy)

    def fail(self, reason: str, inside: OpenCall | None) -> None:
        if not self.mode.counts_failures():
            return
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
            if self.recorder and labels and not self.closed:
                self.recorder.tags(labels)

    def abandon(self) -> None:
        """Let go of the run in a forked child.

        The file belongs to the parent, where another thread may have held the lock.
        """
        self.lock = RLock()
        if self.recorder:
            self.recorder.abandon()

    def close(self, block: OpenCall | None = None, *, wait: bool = True) -> None:
        """End the run and its trace.

        `block` is how the enclosing block ended, which is the outcome if no agent gave one.

        With `wait`, the trace is whole on return.
        """
        with self.lock:
            if self.closed:
                return
            try:
                self.mode.on_close()
                if untested:
                    self.tag({"untested": ", ".join(untested.values())}, replace=False)
                for call in reversed(list(self._open.values())):
                    _cut_short(call)
            finally:
                self.closed = True
                self._attempts.clear()
                if self.outcome is None:
                    # An agent that has not ended is a stream that nobody read to its end.
                    self.outcome = block or Outcome(cancelled=self.agent is not None)
                if self.recorder:
                    for why in list(unhooked.values()):
                        self.recorder.incomplete(why)
                    self.recorder.close(self.outcome, self.failure)
        if wait and self.recorder:
            self.recorder.drain()
        self.mode.on_closed()


def _cut_short(call: OpenCall) -> None:
    if call.abandon:
        call.abandon()
    elif call.pieces is not None:
        call.stream_ended("closed")
    else:
        call.error, call.result = UNFINISHED, None
        call.end()


_PLAIN = Mode()

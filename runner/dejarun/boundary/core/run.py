"""What every mode shares: numbering calls, writing them down, and ending."""

import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from threading import RLock
from typing import TYPE_CHECKING, Any

from dejarun.boundary.core.messages import UNFINISHED, Answer, Ending, OpenCall, Request
from dejarun.boundary.core.recorder import Log
from dejarun.boundary.core.scope import Scope, current_lane
from dejarun.boundary.core.settings import settings
from dejarun.paths import JsonPath
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Call, Header, Input
from dejarun.trace.writer import Sink

if TYPE_CHECKING:
    from dejarun.boundary.api.agent import Agent
    from dejarun.boundary.tape.pacing import Pacer


class Run:
    """A mode subclasses this and gives `decide`. Hooks are called with the run's lock held."""

    # A sealed run guards the network, takes in calls that have lost their run, and stays in
    # force for threads that outlive it.
    sealed = False
    has_live_model = True
    has_threads = False  # whether it has handed work to one
    pacer: "Pacer | None" = None

    def __init__(self, *, dry_run: bool = False) -> None:
        self.id = os.urandom(8).hex()
        self.dry_run = dry_run
        self.holds_writes = self.sealed or dry_run
        self.max_bytes = settings.max_bytes
        self.closed = False
        self.lock = RLock()
        self.log: Log | None = None
        self.agent: Agent | None = None
        self.outcome: Ending | None = None  # of the first outermost agent call, or the block
        self.failure: str | None = None
        self.ignore_request: tuple[JsonPath, ...] = ()
        self.turn = 0
        self._count = 0
        self._open: dict[int, OpenCall] = {}
        self._unlogged: dict[int, tuple[OpenCall, Call, Sequence[Call]]] = {}
        self._lanes: dict[int, int] = {}
        self._failed: dict[tuple[str, bytes], OpenCall] = {}

    def keep_log(
        self,
        open_sink: Callable[[Header], Sink],
        redactor: Redactor,
        origin: str | None = None,
    ) -> Log:
        now = datetime.now(UTC)
        self.log = Log(
            open_sink,
            redactor,
            run_id=self.id,
            started=now.replace(microsecond=now.microsecond // 1000 * 1000),
            max_bytes=self.max_bytes,
            origin=origin,
        )
        return self.log

    # What a mode gives.

    def decide(self, call: OpenCall) -> Answer:
        raise NotImplementedError

    def on_input(self, agent: "Agent", given: Input) -> None:
        pass

    def on_call_end(self, call: OpenCall, ending: Ending) -> None:
        pass

    def on_socket(self, target: str) -> None:
        """A sealed run's code is about to reach the network outside any live call."""

    def on_read_past_end(self, call: OpenCall) -> None:
        """The agent wants more of a stream than it read while recording."""

    def on_block_end(self) -> None:
        """Called without the lock, just before the run is closed."""

    def retry_delay(
        self, call: OpenCall, status: int, headers: dict[str, str], body: str
    ) -> float | None:
        """Seconds after which a sealed run's failed live model request is sent again."""
        return None

    def restore(self, tree: Any) -> Any:
        """A recorded value, as the agent should get it."""
        return tree

    def inside(self, recorded: Call) -> Sequence[Call]:
        """The descendants of a recorded call."""
        return ()

    # What tools, hooks and agents call.

    def begin_call(self, request: Request, scope: Scope) -> OpenCall:
        with self.lock:
            self._count += 1
            call = OpenCall(scope, request, self._count)
            self._place(call)
            try:
                answer = call.answer = self.decide(call)
            except BaseException as error:
                if self.log:
                    self.log.call_began(call)
                call.raised(error)
                raise
            if self.log:
                self.log.call_began(call)
            if self.pacer and answer.recorded:
                self.pacer.reached(("asked", answer.recorded.n))
                if answer.rerun:
                    self.pacer.reached(("answered", answer.recorded.n))
            if answer.recorded is None or answer.rerun:
                self._open[call.n] = call
            else:
                self._replayed(call, answer.recorded)
            return call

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

    def _replayed(self, call: OpenCall, recorded: Call) -> None:
        call.ended = True
        if recorded.failure is not None:
            self.fail(self.restore(recorded.failure), call)
        status = recorded.result["status"] if recorded.kind == "http" and recorded.result else 0
        if recorded.error or status >= 400:
            self._failed[call.request.name, call.request.args] = call
        if self.log:
            inside = self.inside(recorded)
            self._count += len(inside)
            self._unlogged[call.n] = call, recorded, inside
            if not (self.pacer and self.pacer.holds(recorded.n)):
                self.answered(call.n)

    def answered(self, n: int) -> None:
        """A call that waits for others is logged only now, so that a new trace overlaps too."""
        with self.lock:
            if self.log and (replayed := self._unlogged.pop(n, None)):
                self.log.call_replayed(*replayed, self._count)

    def end_call(self, call: OpenCall, ending: Ending) -> None:
        with self.lock:
            self._open.pop(call.n, None)
            if self.closed:
                return
            if ending.error or (ending.response and ending.response.status >= 400):
                self._failed[call.request.name, call.request.args] = call
            if self.log:
                self.log.call_ended(call, ending, self._count)
            self.on_call_end(call, ending)

    def begin_agent(self, agent: "Agent", given: Input, problem: str | None) -> bool:
        """Whether this is the run's first agent call, and so its input and outcome."""
        with self.lock:
            if self.agent is not None:
                return False
            self.agent = agent
            if self.log:
                self.log.agent = agent
                if problem:
                    self.log.incomplete(f"{agent.name}: {problem}; use ignore= for it")
            try:
                self.on_input(agent, given)
            finally:
                if self.log:
                    self.log.input(given)
            return True

    def fail(self, reason: str, inside: OpenCall | None) -> None:
        self.failure = reason if self.failure is None else self.failure
        # Kept on the calls too, since their bodies will not run in a replay.
        while inside:
            inside.failure, inside = inside.failure or reason, inside.parent

    def tag(self, labels: dict[str, str]) -> None:
        with self.lock:
            if self.log:
                self.log.tags(labels)

    def close(self, block: Ending | None = None) -> None:
        """`block` is how the enclosing block ended: the outcome, if no agent gave one."""
        with self.lock:
            if self.closed:
                return
            try:
                for n in list(self._unlogged):
                    self.answered(n)
                for call in reversed(list(self._open.values())):
                    self._cut_short(call)
            finally:
                self.closed = True
                self._failed.clear()
                if self.outcome is None:
                    # An agent that has not ended is a stream that nobody read to its end.
                    self.outcome = block or Ending(cancelled=self.agent is not None)
                if self.log:
                    self.log.close(self.outcome, self.failure)

    def _cut_short(self, call: OpenCall) -> None:
        if call.abandon:
            call.abandon()
        elif call.chunks is not None:
            call.stream_ended("closed")
        else:
            call.end(Ending(error=UNFINISHED))

"""A run that answers calls from a tape, in the order that they ended."""

from collections.abc import Sequence
from typing import Any

from dejarun.boundary.core.messages import Decision, Ending
from dejarun.boundary.core.run import OpenCall, Run
from dejarun.boundary.core.settings import settings
from dejarun.boundary.tape.bindings import Bindings
from dejarun.boundary.tape.index import Tape
from dejarun.boundary.tape.pacing import Pacer
from dejarun.trace.events import Call, Trace
from dejarun.trace.turns import with_model_calls


class TapeRun(Run):
    """The state of calls that are answered from a trace, which a recording has no use for."""

    pacer: Pacer | None = None

    def __init__(self, trace: Trace, *, dry_run: bool, redact: dict[str, Any] | None) -> None:
        super().__init__(dry_run=dry_run)
        trace = self.trace = with_model_calls(trace, settings.model_endpoints)
        self.bindings = Bindings(trace, redact)
        self.tape = Tape(trace, self.bindings, lambda: self.ignore_request)
        self._unlogged: dict[int, tuple[OpenCall, Call, Sequence[Call]]] = {}
        self._arguments: dict[str, frozenset[str]] = {}

    def arguments_of(self, tool: str) -> frozenset[str]:
        """The names of the arguments that the tool's recorded calls hold."""
        if tool not in self._arguments:
            named = (c.args for c in self.trace.calls if c.name == tool and type(c.args) is dict)
            self._arguments[tool] = frozenset().union(*named)
        return self._arguments[tool]

    def restore(self, tree: Any) -> Any:
        return self.bindings.restore(tree)

    def _decided(self, call: OpenCall, answer: Decision) -> None:
        if self.pacer and answer.recorded:
            self.pacer.reached(("asked", answer.recorded.n))
            if answer.rerun:
                self.pacer.reached(("answered", answer.recorded.n))
        if answer.recorded is None or answer.rerun:
            self._open[call.n] = call
        else:
            self._replayed(call, answer.recorded)

    def _replayed(self, call: OpenCall, recorded: Call) -> None:
        call.ended = True
        if recorded.failure is not None:
            self.fail(self.restore(recorded.failure), call)
        status = recorded.result["status"] if recorded.kind == "http" and recorded.result else 0
        if recorded.error or status >= 400:
            self._failed[call.request.name, call.request.args] = call
        if self.recorder:
            inside = self.tape.inside(recorded)
            self._count += len(inside)
            self._unlogged[call.n] = call, recorded, inside
            if not (self.pacer and self.pacer.holds(recorded.n)):
                self.answered(call.n)

    def answered(self, n: int) -> None:
        """A call that waits for others is logged only now, so that a new trace overlaps too."""
        with self.lock:
            if self.recorder and (replayed := self._unlogged.pop(n, None)):
                self.recorder.call_replayed(*replayed, self._count)

    def close(self, block: Ending | None = None) -> None:
        with self.lock:
            for n in list(self._unlogged):
                self.answered(n)
            super().close(block)

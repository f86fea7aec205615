"""The base of replays and live evals: they answer from a tape, and cannot reach the world."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import Decision, OpenCall
from dejarun.boundary.core.declarations import Tool
from dejarun.boundary.core.recorder import Recorder
from dejarun.boundary.core.run import Mode, Permits
from dejarun.boundary.core.settings import settings
from dejarun.boundary.tape.bindings import Bindings
from dejarun.boundary.tape.http import same_host
from dejarun.boundary.tape.index import Tape
from dejarun.boundary.tape.serve import PATIENCE
from dejarun.common.results import Finding, Status
from dejarun.errors import StaleTrace, TraceError
from dejarun.trace.codec import decoding, values
from dejarun.trace.events import Call, Trace
from dejarun.trace.sinks import MemorySink
from dejarun.trace.upgrade import is_same_hash, with_model_calls


class GuardedMode(Mode):
    """A mode that collects the guard's findings, if its run may not write."""

    def __init__(self, may: Permits, tape: Tape | None = None) -> None:
        super().__init__(may, tape)
        self.answers_to = [] if may.write else [self]
        self.findings: list[Finding] = []
        self.notices: list[Finding] = []
        self.has_live_calls = may.ask_model
        # These are typed Any, since this layer may not import the guard.
        self.sandbox: Any = None
        self.policy: Any = None
        self.before_model: Callable[[], None] | None = None

    def redacted(self, finding: Finding) -> Finding:
        return finding


_NO_VERDICT = ("stand_in_not_sent", "nothing_replayed")


def refuse_imported(trace: Trace) -> None:
    if trace.header.imported:
        raise TraceError(
            f"{trace.source}: an imported trace cannot be replayed, as no agent's code was "
            'recorded. An eval with no "agent" can send its requests to the model again.'
        )


class SealedMode(GuardedMode):
    """The mode of a replay, trial or refresh: a run that must not reach the world."""

    to_renew = "Record it again, or run: dejarun refresh"

    def __init__(
        self,
        trace: Trace,
        *,
        dry_run: bool,
        asks_model: bool,
        redact: dict[str, Any] | None = None,
    ) -> None:
        refuse_imported(trace)
        if trace.problem:
            raise TraceError(
                f"{trace.source}: the trace is incomplete ({trace.problem}). "
                "It can be shown but not replayed; record the run again."
            )
        self.dry_run, self.bindings = dry_run, Bindings(trace, redact)
        trace = self.trace = with_model_calls(self.bindings.trace, settings.model_endpoints)
        self.tape = Tape(trace, self.bindings, lambda: self.run.ignore_request)
        may = Permits(write=False, go_live=False, ask_model=asks_model, use_stores=False)
        super().__init__(may, self.tape)
        self._unlogged: dict[int, tuple[OpenCall, Call, Sequence[Call]]] = {}
        self.stale: set[str] = set()
        self._changed: dict[Tool, bool] = {}
        self._hashes = {  # of the tools' schemas, as recorded
            (call.name, call.target, trace.schema_of(call))
            for call in trace.calls
            if call.kind == "tool"
        }

    def on_decided(self, call: OpenCall, answer: Decision) -> None:
        if self.before_model and call.effect == "model":
            self.before_model()
            self.before_model = None
        if (recorded := answer.recorded) is None:
            return
        if self.tape.origins.moved:
            self._note_other_hosts()
        if pacer := self.tape.pacer:
            pacer.reached(("asked", recorded.n))
            if answer.rerun:
                pacer.reached(("answered", recorded.n))
        if not answer.rerun:
            self._replayed(call, recorded)

    def _replayed(self, call: OpenCall, recorded: Call) -> None:
        """End a call that the trace has answered, as the recorded one ended."""
        run, call.ended = self.run, True
        if recorded.failure is not None:
            run.fail(run.restore(recorded.failure), call)
        status = recorded.result["status"] if recorded.kind == "http" and recorded.result else 0
        if recorded.error or status >= 400:
            run.note_failed(call)
        if run.recorder:
            inside = self.tape.inside(recorded)
            run.count += len(inside)
            self._unlogged[call.n] = call, recorded, inside
            if not (self.tape.pacer and self.tape.pacer.holds(recorded.n)):
                self.on_answered(call)

    def on_answered(self, call: OpenCall) -> None:
        """Log a call whose answer had to wait for other calls, so that a new trace overlaps too."""
        with self.run.lock:
            if self.run.recorder and (replayed := self._unlogged.pop(call.n, None)):
                self.run.recorder.call_replayed(*replayed, self.run.count)

    def on_close(self) -> None:
        for call, _, _ in list(self._unlogged.values()):
            self.on_answered(call)

    def on_offer(self, tool: Tool) -> None:
        """Raise if the offered tool makes the trace stale, before the model is told of it."""
        called = (each for each in self.trace.calls if each.name == tool.name)
        if any(tool.stands_at(each.target or "") for each in called) and self.is_stale(tool):
            raise self.stale_error()

    def _note_other_hosts(self) -> None:
        for now, before in self.tape.origins.moved.items():
            message = f"requests to {now} were answered with those recorded for {before}"
            notice = Finding("base_url_changed", "notice", message)
            if not same_host(now, before) and notice not in self.notices:
                self.notices.append(notice)

    def redacted(self, finding: Finding) -> Finding:
        return self.bindings.redactor.findings([finding])[0]

    def keep_own_trace(self) -> Recorder:
        """Have the run write a trace of its own.

        Call this before the run starts. The recorder's `text()` is the trace once it has closed.
        """
        run, sink, origin = self.run, MemorySink(), self.trace.header.id
        redactor = self.bindings.redactor
        run.recorder = Recorder(lambda _: sink, redactor, run.id, run.max_bytes, origin=origin)
        return run.recorder

    def wait_for_threads(self) -> None:
        """Wait briefly for the calls that the agent's threads have yet to make.

        Work that the agent left to a thread had more time to start while recording.
        """
        if not self.run.has_threads:
            return
        deadline = time.monotonic() + PATIENCE
        while not self.findings and self.tape.unused() and time.monotonic() < deadline:
            time.sleep(0.002)

    def recorded_arguments(self) -> dict[str, Any]:
        """The agent's input by parameter name, as fresh values."""
        given = self.trace.input
        if given is None:
            return {}
        self.bindings.saw(values.canonical(given.arguments))
        agent = declarations.agents.get(given.agent)
        hints = list(agent.signature.annotations.values()) if agent else None
        tree = self.bindings.restore(given.arguments)
        arguments: dict[str, Any] = decoding.decode(tree, given.classes, hints)
        return arguments

    def find_stale(self, *, final: bool = False) -> None:
        """Find the tools whose schema has changed since the recording.

        A tool defined in a function may yet be defined again, so its check waits for the end.
        """
        checked = {tool.name for tool in list(self._changed)}
        for name, _, recorded in self._hashes:
            tools = list(declarations.tools.get(name, {}).values())
            if not tools or name in checked:
                continue
            # A framework's own tool may share its name with a declared helper that it calls.
            declared = self.trace.header.tools.get(name) == recorded
            settled = final or (declared and not any("<locals>" in tool.target for tool in tools))
            fitting = (is_same_hash(recorded, tool.hash) or self.tolerates(tool) for tool in tools)
            if settled and not any(fitting):
                self.stale.add(name)

    def is_stale(self, tool: Tool | None) -> bool:
        if tool is None:
            return False
        if self.has_changed(tool) and not self.tolerates(tool):
            self.stale.add(tool.name)
        return tool.name in self.stale

    def tolerates(self, tool: Tool) -> bool:
        """Whether the trace can still answer this tool, although its schema has changed."""
        return False

    def has_changed(self, tool: Tool) -> bool:
        """Whether the trace called this tool when it had a different schema."""
        changed = self._changed.get(tool)
        if changed is None:
            recorded = {
                schema
                for name, target, schema in self._hashes
                if name == tool.name and not tool.is_namesake(target)
            }
            is_same = any(is_same_hash(each, tool.hash) for each in recorded)
            changed = self._changed[tool] = bool(recorded) and not is_same
        return changed

    def stale_error(self) -> StaleTrace:
        return StaleTrace(
            f"{self.trace.source} is stale: the schema of {', '.join(sorted(self.stale))} "
            "(name, effect, version, ignore or parameters) changed since it was recorded. "
            + self.to_renew
        )


def status_of(findings: Sequence[Finding]) -> Status:
    """The status of a replay that did not pass."""
    return "inconclusive" if findings[0].code in _NO_VERDICT else "fail"

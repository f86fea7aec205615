"""What replays and live evals share: a tape to answer from, and no way out to the world."""

import os
import time
from collections.abc import Sequence
from typing import Any

from dejarun.boundary.core import declarations
from dejarun.boundary.core.declarations import Tool
from dejarun.boundary.core.messages import LIVE, Decision
from dejarun.boundary.core.recorder import Recorder
from dejarun.boundary.core.run import OpenCall, Run
from dejarun.boundary.modes import children
from dejarun.boundary.modes.guarded import GuardedRun
from dejarun.boundary.tape.pacing import PATIENCE
from dejarun.boundary.tape.run import TapeRun
from dejarun.codes import Code
from dejarun.errors import Divergence, StaleTrace, TraceError
from dejarun.results import Finding, Status
from dejarun.trace.codec import decoding, values
from dejarun.trace.events import Trace
from dejarun.trace.sinks import MemorySink

_NO_VERDICT = ("stand_in_not_sent", "nothing_replayed")


class SealedRun(GuardedRun, TapeRun):
    """A replay, trial or refresh: a run that must not reach the world."""

    sealed = True
    to_renew = "Record it again, or run: dejarun refresh"

    def __init__(self, trace: Trace, *, dry_run: bool, redact: dict[str, Any] | None = None):
        if trace.header.imported:
            raise TraceError(
                f"{trace.source}: an imported trace cannot be replayed, as no agent's code was "
                'recorded. An eval with no "agent" can send its requests to the model again.'
            )
        if trace.problem:
            raise TraceError(
                f"{trace.source}: the trace is incomplete ({trace.problem}). "
                "It can be shown but not replayed; record the run again."
            )
        super().__init__(trace, dry_run=dry_run, redact=redact)
        self._answered_a_call = False
        self.stale: set[str] = set()
        self._checked: set[str] = set()
        self._changed: dict[Tool, bool] = {}
        self._hashes = {
            (call.name, call.target, trace.schema_of(call))
            for call in trace.calls
            if call.kind == "tool"
        }

    def _decided(self, call: OpenCall, answer: Decision) -> None:
        super()._decided(call, answer)
        self._answered_a_call |= call.request.kind not in ("value", "agent")
        if answer.recorded and not self.model_has_answered:
            inside = self.tape.inside(answer.recorded)
            self.model_has_answered = any(each.effect == "model" for each in inside)

    def redacted(self, finding: Finding) -> Finding:
        return self.bindings.redactor.findings([finding])[0]

    def was_recorded(self, error: str) -> bool:
        return any(call.error and call.error.message == error for call in self.trace.calls)

    def lack_of_evidence(self) -> Finding | None:
        """The model may be in that process, and then it was asked for real."""
        if self._answered_a_call or not self.programs:
            return None
        message = f'no call was answered from the trace, and "{self.programs[0]}" ran for real'
        remedy = (
            'Start it inside a @dejarun.tool, with effect="model" if it asks a model, '
            "and record the run again."
        )
        return self.redacted(Finding("nothing_replayed", "breaking", message, remedy=remedy))

    def keep_own_trace(self) -> Recorder:
        """Call before the run starts; `log.text()` has the trace once it has closed."""
        sink = MemorySink()
        return self.start_recorder(lambda _: sink, self.bindings.redactor, self.trace.header.id)

    def wait_for_threads(self) -> None:
        """Work that the agent left to a thread had more time to start while recording."""
        if not self.has_threads:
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
        arguments: dict[str, Any] = decoding.decode(given.arguments, given.classes, hints)
        return arguments

    def find_stale(self, *, final: bool = False) -> None:
        """A tool defined in a function may yet be defined anew, so it waits for the end."""
        for name, _, recorded in self._hashes:
            tools = list(declarations.tools.get(name, {}).values())
            if not tools or name in self._checked:
                continue
            # A framework's own tool may share its name with a declared helper that it calls.
            declared = self.trace.header.tools.get(name) == recorded
            settled = final or (declared and not any("<locals>" in tool.target for tool in tools))
            if settled and all(tool.hash != recorded for tool in tools):
                self.stale.add(name)

    def is_stale(self, call: OpenCall) -> bool:
        tool = call.request.tool
        if tool is None:
            return False
        if self.has_changed(tool):
            self.stale.add(tool.name)
        return tool.name in self.stale

    def has_changed(self, tool: Tool) -> bool:
        """Whether the trace called this tool, and under another schema."""
        changed = self._changed.get(tool)
        if changed is None:
            self._checked.add(tool.name)
            recorded = {
                schema
                for name, target, schema in self._hashes
                if name == tool.name and not tool.is_namesake(target)
            }
            changed = self._changed[tool] = bool(recorded) and tool.hash not in recorded
        return changed

    def stale_error(self) -> StaleTrace:
        return StaleTrace(
            f"{self.trace.source} is stale: the schema of {', '.join(sorted(self.stale))} "
            "(name, effect, version, ignore or parameters) changed since it was recorded. "
            + self.to_renew
        )


class BlockingRun(Run):
    """A run that blocks calls whose own replay cannot be reached, or cannot be told."""

    sealed = True

    def __init__(
        self,
        why: str,
        notify: Sequence[GuardedRun] = (),
        *,
        writes_only: bool = False,
        notes: str = "",  # for a replay in another process
    ) -> None:
        super().__init__()
        self._why, self.notify = why, notify
        self.has_live_model = writes_only  # a setup may get a token, as it may read
        self.seal = children.Seal(notes, writes_only)

    def decide(self, call: OpenCall) -> Decision:
        if self.seal.writes_only and call.request.effect != "write":
            return LIVE
        raise self._blocked(call.request.name if call.request.kind != "http" else "an HTTP request")

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        # Dry runs alone leave the network open.
        if self.notify and not (self.seal.writes_only and code == "network_blocked"):
            raise self._blocked(what.replace("the agent tried", "an attempt"))

    def _blocked(self, what: str) -> Exception:
        finding = Finding("call_blocked", "breaking", f"{what} was blocked: {self._why}")
        for run in self.notify:
            run.findings.append(finding)
        children.leave_note(self.seal.notes, finding.message)
        return Divergence([finding])


def notes_for(run: Run) -> str:
    """The file in which another process tells this run of a call that it blocked."""
    if isinstance(run, BlockingRun) and run.seal.notes:
        return run.seal.notes
    return children.own_notes() if run.holds_writes else ""


def status_of(findings: Sequence[Finding]) -> Status:
    """Of a replay that did not pass."""
    return "inconclusive" if findings[0].code in _NO_VERDICT else "fail"


def label_of(trace: Trace) -> str:
    return os.path.basename(trace.source).removesuffix(".jsonl")

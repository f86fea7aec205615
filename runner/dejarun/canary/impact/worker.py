"""Replay one trace, edited or not, with the bodies of some read tools run. This is in a worker."""

import os
import sys
import sysconfig
import traceback
from contextlib import nullcontext
from typing import Any

from msgspec import Struct

from dejarun.boundary.activate import activate
from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.harness import invoke
from dejarun.boundary.harness.clock import clock_at
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.diff import describe_changes
from dejarun.errors import DejarunError
from dejarun.regression.case import ReplayTask, load_code
from dejarun.results import Impact
from dejarun.trace.events import Call, Trace
from dejarun.trace.reader import parse_trace

_NOT_THE_AGENT = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(invoke.__file__)),
    os.path.dirname(__file__),
    "<",
)


_DENIALS = ("sandbox_denied", "process_blocked", "network_blocked")


class ImpactTask(Struct):
    """A replay case, and what is different this time."""

    replay: ReplayTask
    rerun: list[int]  # the tool calls whose bodies run, against their recorded HTTP
    results: dict[str, Any] = {}  # by the number of the call; none for the control


class Effect(Struct):
    """What was different about one replay. Not yet redacted."""

    impact: Impact
    detail: str = ""


class _EditedMode(ReplayMode):
    """A replay that goes on past a tool's changed result, to see what the agent does with it."""

    def __init__(self, trace: Trace, task: ImpactTask) -> None:
        super().__init__(trace, dry_run=True, any_prompt=True, redact=task.replay.redact)
        self._rerun = set(task.rerun)
        self.effects: list[Effect] = []

    def _reruns(self, call: OpenCall, recorded: Call) -> bool:
        return recorded.n in self._rerun or super()._reruns(call, recorded)

    def on_call_end(self, call: OpenCall) -> None:
        recorded = call.answer.recorded if call.answer else None
        if recorded is None or recorded.n not in self._rerun:
            super().on_call_end(call)
        elif recorded.parent not in self._rerun and not self.findings:
            differences = self._ending_differences(recorded, call, nested=True)
            if differences and call.error and (error := sys.exception()):
                self.effects.append(_raised(recorded.name, error))
            elif differences:
                said = f"{recorded.name} returns something else\n{describe_changes(differences)}"
                self.effects.append(Effect("changes", said))


@placeholder_keys(strict=True)
def try_edit(task: ImpactTask) -> Effect:
    invoke.prepare_worker()
    replay = task.replay
    try:
        trace = parse_trace(replay.trace, replay.source)
        agent, setup = load_code(replay)
        run = _EditedMode(trace, task)
        for call in run.trace.calls:  # the run's own, which it may have upgraded
            call.result = task.results.get(str(call.n), call.result)
        with nullcontext() if replay.real_clock else clock_at(trace.header):
            error = invoke.call_agent(run, agent, setup, activate(run, replay.allow_commands))
    except DejarunError as problem:
        return Effect("unknown", str(problem))
    if denied := [each for each in run.findings if each.code in _DENIALS]:
        return Effect("unknown", denied[0].describe())
    had_diverged, was_raised = bool(run.findings), trace.end and trace.end.error
    is_new = not was_raised or was_raised.type != type(error).__name__
    if error and is_new and not (had_diverged or isinstance(error, DejarunError)):
        run.effects.append(_raised("the agent", error))
    if run.effects:
        return min(run.effects, key=lambda effect: effect.impact != "breaks")
    if (verdict := run.verdict()) is None:
        return Effect("none")
    if not run.findings:
        return Effect("unknown", str(verdict))
    first = run.findings[0]
    return Effect(
        "changes",
        f"{first.message.partition('): ')[2] or first.message}\n{first.detail or ''}".strip(),
    )


def _raised(who: str, error: BaseException) -> Effect:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_AGENT)]
    # An agent that is installed lies among the libraries.
    last = (own or frames)[-1]
    file = next(
        (
            os.path.relpath(last.filename, root)
            for root in sys.path
            if root and last.filename.startswith(root + os.sep)
        ),
        last.filename,
    )
    return Effect("breaks", f"{who} raises {type(error).__name__}: {error} ({file}:{last.lineno})")

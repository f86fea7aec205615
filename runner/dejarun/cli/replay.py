"""`dejarun replay`, and its debugger."""

import os
import pdb
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, Literal

import typer
from msgspec.structs import replace

from dejarun.boundary import harness
from dejarun.boundary.activate import activate
from dejarun.boundary.core.call import Decision, OpenCall
from dejarun.boundary.guard.policy import Sandbox
from dejarun.boundary.harness import clock_at
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.boundary.modes.sealed import refuse_imported, status_of
from dejarun.cli import FAILED, NO_VERDICT, console, explain
from dejarun.cli.app import TraceId, deployment, despite_problems, flag, option, traces_location
from dejarun.cli.steps import show_step
from dejarun.common.codes import Code
from dejarun.common.document import findings
from dejarun.common.text import plural
from dejarun.config import Deployment, Job
from dejarun.config.deployment import trace_cases
from dejarun.errors import ConfigError, Divergence
from dejarun.operations.traces import TraceLookup
from dejarun.trace.timeline import timeline
from dejarun.workers.supervisor import supervise

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = ("<", _OURS, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")))


def replay(
    ctx: typer.Context,
    trace: TraceId,
    agent: Annotated[str | None, option("MODULE:NAME", "The entry point.")] = None,
    setup: Annotated[str | None, option("MODULE:NAME", "Supplies unrecorded arguments.")] = None,
    suite: Annotated[
        str | None, option("NAME", "Take the agent and its settings from this suite.")
    ] = None,
    dry_run: Annotated[
        bool, flag("--dry-run", "Answer writes from the trace. None ever runs.")
    ] = False,
    mode: Annotated[
        Literal["strict", "loose"], typer.Option(help="Loose lets reads go live.")
    ] = "strict",
    max_misses: Annotated[int | None, option("N", "Calls that may miss, if loose.", min=0)] = None,
    real_clock: Annotated[
        bool, flag("--real-clock", "Do not start the clock at the trace's start.")
    ] = False,
    allow_command: Annotated[
        list[str] | None, option("NAME", "A program that the agent may start outside any tool.")
    ] = None,
    sandbox: Annotated[
        bool | None, flag("--sandbox/--no-sandbox", "Stop effects outside tools, as by default.")
    ] = None,
    debug: Annotated[
        bool, flag("--pdb", "Debug at the first divergence, or where it raises.")
    ] = False,
) -> None:
    """Replay one trace on this machine, where a debugger can follow it."""
    if (mode == "loose") != (max_misses is not None):
        raise ConfigError("--mode loose and --max-misses N go together. Give both, or neither.")
    if suite or agent is None:
        loaded = deployment(ctx, required=False)
    else:
        loaded = despite_problems(ctx, sound_settings=True)
    traces = TraceLookup(loaded, traces_location(ctx, loaded))
    read = traces.read(trace)
    refuse_imported(read)
    any_prompt, held = False, Sandbox()
    if suite or agent is None:
        spec = _suite(traces.deployment, suite, read.source).spec
        agent, setup = agent or spec.agent, setup or spec.setup
        dry_run, real_clock = dry_run or spec.dry_run, real_clock or spec.clock == "real"
        any_prompt = getattr(spec, "prompt_change", None) == "notice"
        held = spec.confinement()
        os.environ.update(spec.env)
    held = replace(held, commands=(*held.commands, *(allow_command or ())))
    if sandbox is not None and sandbox == (held.mode == "off"):
        held = replace(held, mode="on" if sandbox else "off")

    # A suite's `env` may have set PYTHONPATH, which Python read only as it started.
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = dict.fromkeys(map(os.path.abspath, [str(traces.deployment.root), *listed, "."]))

    @placeholder_keys(strict=mode != "loose")
    def replay_here() -> int:
        harness.prepare_worker()
        function, manager = harness.load(agent), harness.load(setup) if setup else None
        run = (_Debugged if debug else ReplayMode)(
            read,
            max_misses=max_misses,
            dry_run=dry_run,
            any_prompt=any_prompt,
            label=read.header.id,
            redact=traces.deployment.settings.redact.model_dump(),
            to_dry_run="add --dry-run",
        )
        with nullcontext() if real_clock else clock_at(read.header):
            raised = harness.call_agent(run, function, manager, activate(run, held.commands))
        diverged_at_a_call = bool(run.findings)
        if raised and not diverged_at_a_call:
            _show_traceback(raised)
        status = _report(run)
        if debug and raised and not diverged_at_a_call:
            pdb.post_mortem(raised.__traceback__)
        elif debug and not diverged_at_a_call:
            console.note("No call diverged and nothing was raised. To stop, use breakpoint().")
        return status

    def in_child(unconfined: str | None) -> int:
        if unconfined:
            missing = held.missing(unconfined)
            console.note(f"{missing.code}: {missing.describe()}")
        if unconfined and held.mode == "required":
            return NO_VERDICT
        try:
            return replay_here()
        except (KeyboardInterrupt, Exception) as error:
            return explain(ctx, error)

    raise typer.Exit(supervise(held, str(traces.deployment.root), in_child))


def _suite(loaded: Deployment, name: str | None, source: str) -> Job[Any]:
    file = Path(os.path.abspath(source))
    holders = (
        job
        for job in loaded.jobs.values()
        if job.is_suite and job.spec.agent and any(path == file for _, path, _ in trace_cases(job))
    )
    job = loaded.job(name) if name else min(holders, key=lambda j: j.has_trials, default=None)
    if job is None or not (job.is_suite and job.spec.agent):
        raise ConfigError("Name the code to run: --agent MODULE:NAME, or --suite NAME.")
    if job.unset:
        raise ConfigError("\n".join(job.unset))
    return job


def _report(run: ReplayMode) -> int:
    problem = run.verdict()
    console.show(findings(run.notices), full=True)
    if isinstance(problem, Divergence):
        status = status_of(problem.findings)
        console.say(console.status(status), f"  {problem}")
        return FAILED if status == "fail" else NO_VERDICT
    if problem:
        raise problem
    calls = plural(len(run.trace.calls), "call")
    how = f"with {plural(run.misses, 'miss', 'misses')}" if run.misses else "as recorded"
    again = ", and failed again" if run.trace.end and run.trace.end.status == "failed" else ""
    console.say(console.status("pass"), f"  {run.trace.header.id} replayed {how} ({calls}){again}")
    if not run.misses:
        show_step(timeline(run.trace)[-1], full=False)
    return 0


class _Debugged(ReplayMode):
    """A replay that opens the debugger at the diverging call, before the agent can catch it."""

    _stopped = False

    def decide(self, call: OpenCall) -> Decision:
        with self._stopping():
            return super().decide(call)

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        with self._stopping():
            super().on_blocked(code, what, remedy)

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except Divergence as divergence:
            if not self._stopped:
                self._stopped = True
                console.note(str(divergence))
                debugger = pdb.Pdb(nosigint=True)
                debugger.reset()
                debugger.interaction(_users_frame(), None)
            raise


def _users_frame() -> FrameType:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    own = (frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES))
    return next(own, frames[0])


def _show_traceback(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in shown.stack if not frame.filename.startswith(_OURS)]
    shown.stack = traceback.StackSummary.from_list(frames or shown.stack)
    # Indented, or the text of a recorded exception could pass for a verdict.
    console.note("".join(shown.format()).rstrip().replace("\n", "\n  "))

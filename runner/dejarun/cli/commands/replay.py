"""dejarun replay."""

import os
import sys
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dejarun.cli.app import FAILED, NO_VERDICT, deployment, explain
from dejarun.cli.commands.traces import TraceArgument, option
from dejarun.cli.render import console
from dejarun.common.text import plural
from dejarun.errors import ConfigError, Divergence

if TYPE_CHECKING:
    from dejarun.boundary.modes.replay import ReplayMode
    from dejarun.config import Deployment, Job


class _Mode(StrEnum):
    strict = "strict"
    loose = "loose"


def replay(
    ctx: typer.Context,
    trace: TraceArgument,
    agent: Annotated[str | None, option("MODULE:NAME", "The entry point.")] = None,
    setup: Annotated[str | None, option("MODULE:NAME", "Yields the ignored arguments.")] = None,
    suite: Annotated[
        str | None, option("NAME", "Take the agent and its settings from this suite.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Answer writes from the trace. None ever runs.")
    ] = False,
    mode: Annotated[_Mode, typer.Option(help="Loose lets some reads go live.")] = _Mode.strict,
    max_misses: Annotated[int | None, option("N", "Calls that may miss, if loose.", min=0)] = None,
    real_clock: Annotated[
        bool, typer.Option("--real-clock", help="Do not start the clock at the trace's start.")
    ] = False,
    allow_command: Annotated[
        list[str] | None, option("NAME", "A program that the agent may start outside any tool.")
    ] = None,
    sandbox: Annotated[
        bool | None,
        typer.Option("--sandbox/--no-sandbox", help="Stop effects outside tools. On by default."),
    ] = None,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="Debug at the first divergence, or where it raises.")
    ] = False,
) -> None:
    """Replay one trace here, where a debugger can follow it."""
    from msgspec.structs import replace

    from dejarun.boundary import harness
    from dejarun.boundary.activate import activate
    from dejarun.boundary.guard.policy import Sandbox
    from dejarun.boundary.harness import clock_at
    from dejarun.boundary.hooks.http.sdks import placeholder_keys
    from dejarun.boundary.modes.replay import ReplayMode
    from dejarun.boundary.modes.sealed import refuse_imported
    from dejarun.cli import debugger
    from dejarun.cli.lookup import despite_problems, trace_lookup
    from dejarun.workers.supervisor import supervise

    if (mode == "loose") != (max_misses is not None):
        raise ConfigError("--mode loose and --max-misses N go together. Give both, or neither.")
    if suite or agent is None:
        loaded = deployment(ctx, required=False)
    else:
        loaded = despite_problems(ctx, sound_settings=True)
    traces = trace_lookup(ctx, loaded)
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

    sys.path[:0] = dict.fromkeys([str(traces.deployment.root), os.getcwd()])

    @placeholder_keys(strict=mode != "loose")
    def replay_here() -> int:
        harness.prepare_worker()
        function, manager = harness.load(agent), harness.load(setup) if setup else None
        run = (debugger.Debugged if pdb else ReplayMode)(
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
            debugger.show_traceback(raised)
        status = _report(run)
        if pdb and not diverged_at_a_call:
            debugger.after(raised)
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


def _suite(loaded: "Deployment", name: str | None, source: str) -> "Job[Any]":
    from dejarun.config.deployment import trace_cases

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


def _report(run: "ReplayMode") -> int:
    from dejarun.boundary.modes.sealed import status_of
    from dejarun.cli.render.steps import show_step
    from dejarun.trace.timeline import timeline

    problem = run.verdict()
    for notice in run.notices:
        console.say((notice.code, "dim"), f": {notice.describe()}")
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

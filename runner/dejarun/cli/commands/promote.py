"""dejarun promote."""

from typing import Annotated

import typer

from dejarun.cli.app import FAILED, command, deployment
from dejarun.cli.commands.traces import TraceArgument, option
from dejarun.cli.render import console


def promote(
    ctx: typer.Context,
    trace: TraceArgument,
    suite: Annotated[str, option("NAME", "A replay suite or an eval.")],
    name: Annotated[str | None, option("CASE", "For the case and its file; else the id.")] = None,
    agent: Annotated[
        str | None, option("MODULE:NAME", "Start a new replay suite for this agent.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Copy it though scan flags it.")] = False,
) -> None:
    """Copy a trace into a suite, where it is kept for good."""
    import yaml

    from dejarun.cli.lookup import trace_lookup
    from dejarun.cli.render import scan_hits
    from dejarun.config.yaml.document import shown
    from dejarun.operations import promote as promoting

    loaded = deployment(ctx)
    traces = trace_lookup(ctx, loaded)
    read = traces.read(trace)
    promoting.refuse_unfit(read)
    if (found := scan_hits.in_text(read.data.decode(errors="replace"), loaded)) and not force:
        scan_hits.show(read.source, found)
        console.note(
            f"Nothing was copied. {scan_hits.REMEDY} Or, having read the trace, add --force."
        )
        raise typer.Exit(FAILED)
    done = promoting.promote(traces, read, suite, name, agent)
    if done.case is None:
        console.say(f"{done.job.name} already holds this trace, as {shown(done.file)}.")
        return
    console.say(f'Copied to {shown(done.file)}, as case "{done.case}" of {shown(done.job.file)}.')
    if done.entry:
        drafted = yaml.safe_dump(done.entry, sort_keys=False, allow_unicode=True).rstrip()
        console.say("Review this draft there:\n  ", drafted.replace("\n", "\n  "))
    for warning in done.warnings:
        console.warn(warning)
    console.say(f"Try it: {command(ctx, 'run', done.job.name, '--case', done.case)}")

"""dejarun promote."""

from typing import TYPE_CHECKING, Annotated

import typer

from dejarun.cli.app import FAILED, command, deployment, without_secrets
from dejarun.cli.commands.traces import option
from dejarun.cli.render import console
from dejarun.errors import ConfigError
from dejarun.text import composed

if TYPE_CHECKING:
    from dejarun.operations.promote import Promotion


def promote(
    ctx: typer.Context,
    given: Annotated[list[str], typer.Argument(metavar="TRACE...", help="Paths, or ids' starts.")],
    suite: Annotated[str, option("NAME", "A replay suite or an eval.")],
    name: Annotated[str | None, option("CASE", "For the case and its file; else the id.")] = None,
    agent: Annotated[
        str | None, option("MODULE:NAME", "Start a new replay suite for this agent.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Copy it though scan flags it.")] = False,
) -> None:
    """Copy traces into a suite, where they are kept for good, and see that they replay."""
    from dejarun.cli.lookup import trace_lookup
    from dejarun.cli.render import scan_hits
    from dejarun.operations import promote as promoting

    if name and len(given) > 1:
        raise ConfigError("--name is for one trace. Leave it out, or promote them one by one.")
    traces, flagged = trace_lookup(ctx, loaded := deployment(ctx)), False
    for trace in (chosen := [*map(traces.read, given)]):
        promoting.refuse_unfit(trace, loaded.jobs.get(composed(suite)))
        if not force and (found := scan_hits.in_text(trace.data.decode(errors="replace"), loaded)):
            scan_hits.show(trace.source, found)
            flagged = True
    if flagged:
        console.note(
            f"Nothing was copied. {scan_hits.REMEDY} Or, having read the trace, add --force."
        )
        raise typer.Exit(FAILED)
    added = []
    for trace in chosen:
        _show(done := promoting.promote(traces, trace, suite, name, agent))
        traces.deployment = deployment(ctx)  # the suite may be new
        added += [done] * bool(done.case)
    if added:
        for warning in promoting.replay_warnings(traces.deployment, added):
            console.warn(without_secrets(ctx, warning))
        cases = (word for each in added for word in ("--case", each.case or ""))
        console.say(f"Try it: {command(ctx, 'run', added[0].job.name, *cases)}")


def _show(done: "Promotion") -> None:
    import yaml

    from dejarun.config.yaml.document import shown

    if done.case is None:
        console.say(f"{done.job.name} already holds this trace, as {shown(done.file)}.")
        return
    console.say(f'Copied to {shown(done.file)}, as case "{done.case}" of {shown(done.job.file)}.')
    if done.entry:
        drafted = yaml.safe_dump(done.entry, sort_keys=False, allow_unicode=True).rstrip()
        console.say("Review this draft there:\n  ", drafted.replace("\n", "\n  "))
    for warning in done.warnings:
        console.warn(warning)

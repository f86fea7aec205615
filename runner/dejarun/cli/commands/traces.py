"""`dejarun traces`: find, read, compare, mark, scan and prune recorded runs."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from dejarun.cli.app import FAILED, deployment, duration_option
from dejarun.cli.render import console
from dejarun.durations import format_duration
from dejarun.errors import ConfigError, TraceError
from dejarun.text import plural, shorten

app = typer.Typer(help="Find, read, compare and mark recorded runs.", no_args_is_help=True)

TraceArgument = Annotated[str, typer.Argument(metavar="TRACE", help="A path, or an id's start.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Full = Annotated[bool, typer.Option("--full", help="Shorten no value.")]


class _Status(StrEnum):
    ok = "ok"
    failed = "failed"
    cancelled = "cancelled"
    incomplete = "incomplete"


def option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False, **more)


@app.command("list")
def list_(
    ctx: typer.Context,
    status: Annotated[_Status | None, typer.Option(help="Only runs that ended so.")] = None,
    agent: Annotated[str | None, option("NAME", "Only this agent's.")] = None,
    tag: Annotated[list[str] | None, option("KEY[=VALUE]", "Only with this tag.")] = None,
    since: Annotated[str | None, option("DURATION", "Only younger than this, as in 2h.")] = None,
    older_than: Annotated[str | None, option("DURATION", "Only older than this.")] = None,
    search: Annotated[
        str | None, option("WORDS", "Only with these in the id, tags, input, calls or outcome.")
    ] = None,
    limit: Annotated[
        int | None, option("N", "The newest N, 0 for all; a table has 50.", min=0)
    ] = None,
    as_json: _Json = False,
) -> None:
    """List production traces, newest first."""
    from dejarun.cli.lookup import despite_problems, trace_lookup
    from dejarun.cli.render.steps import STATUS_STYLES, took
    from dejarun.config.yaml.document import shown_location

    now = datetime.now(UTC)
    earliest = now - duration_option("--since", since) if since else None
    latest = now - duration_option("--older-than", older_than) if older_than else None
    traces = trace_lookup(ctx, despite_problems(ctx))
    most = (50 if limit is None and not as_json else limit) or None
    listed, more, total = traces.folder.page(
        status.value if status else None,
        None,
        most,
        agent=agent,
        since=earliest,
        until=latest,
        tags=tuple(tag or ()),
        search=search,
        inputs=True,
    )
    for problem in traces.folder.unreadable:
        console.warn(problem)
    if as_json:
        console.print_json({"traces": listed})
        return
    if not listed:
        filtered = status or agent or tag or since or older_than or search
        remedy = "" if filtered else " An agent records to DEJARUN_TRACES, or else to ./traces."
        if "@" in (search or ""):
            remedy = " E-mail addresses are redacted, so search by a tag or an id."
        place = shown_location(traces.folder.location)
        console.note(f"No trace{' fits' if filtered else ''} in {place}.{remedy}")
        return
    rows: list[list[console.Part]] = [
        [
            each.id,
            f"{each.started.astimezone(traces.deployment.zone):%Y-%m-%d %H:%M:%S}",
            each.agent or "",
            (each.status, STATUS_STYLES[each.status]),
            str(each.calls),
            took(each.ms),
            shorten(" ".join(f"{name}={value}" for name, value in each.tags.items()), 60),
            shorten(each.reason or "", 80),
            shorten(each.input or "", 80),
        ]
        for each in listed
    ]
    started = f"STARTED ({traces.deployment.settings.timezone})"
    console.table(
        ("ID", started, "AGENT", "STATUS", "CALLS", "TOOK", "TAGS", "REASON", "INPUT"), rows
    )
    if more:
        rest = f" of {total:,}" if total else "; there are more"
        console.note(f"The newest {len(listed):,}{rest}. --limit 0 shows them all.")


@app.command()
def show(
    ctx: typer.Context,
    trace: TraceArgument,
    call: Annotated[int | None, option("N", "Only this call, in full.")] = None,
    full: _Full = False,
    as_json: _Json = False,
) -> None:
    """Show a run as a timeline of numbered turns and calls."""
    from dejarun.cli.lookup import despite_problems, trace_lookup
    from dejarun.cli.render import steps
    from dejarun.operations.traces import trace_json, unrecorded_warning
    from dejarun.trace.view.timeline import timeline

    read = trace_lookup(ctx, despite_problems(ctx)).read(trace)
    if call is not None:
        step = next((step for step in timeline(read) if step.n == call), None)
        if step is None:
            raise TraceError(
                f"{read.source}: there is no call {call}. Leave out --call to see them."
            )
        console.print_json(step) if as_json else steps.show_step(step, full=True)
    elif as_json:
        console.print_json(trace_json(read))
    else:
        steps.show_timeline(read, full=full)
        if warning := unrecorded_warning(read):
            console.warn(warning)


@app.command()
def diff(
    ctx: typer.Context,
    trace: TraceArgument,
    other: Annotated[
        str | None,
        typer.Argument(metavar="[OTHER]", help="Without it, a trial is shown beside its original."),
    ] = None,
    full: _Full = False,
    exit_code: Annotated[
        bool, typer.Option("--exit-code", help="Exit with 1 if they differ.")
    ] = False,
) -> None:
    """Compare two runs, step by step."""
    from dejarun.cli.lookup import despite_problems, trace_lookup
    from dejarun.cli.render.steps import show_diff

    traces = trace_lookup(ctx, despite_problems(ctx))
    left = traces.read(trace)
    if other is not None:
        right = traces.read(other)
    elif left.header.origin:
        left, right = traces.read(left.header.origin), left
    else:
        raise ConfigError(f"{left.source} is not a trial of another trace. Name a second trace.")
    if show_diff(left, right, full=full) and exit_code:
        raise typer.Exit(FAILED)


@app.command()
def prune(
    ctx: typer.Context,
    older_than: Annotated[str | None, option("DURATION", "In place of the retention.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them; remove nothing.")] = False,
) -> None:
    """Remove production traces that are past retention. One that a job names stays."""
    from dejarun.cli.lookup import trace_lookup
    from dejarun.config.yaml.document import shown_location
    from dejarun.jobs import copies, retention

    loaded = deployment(ctx, required=False)
    folder = trace_lookup(ctx, loaded).folder
    given = None if older_than is None else duration_option("--older-than", older_than)
    age, removed = retention.prune_traces(loaded, folder, given, datetime.now(UTC), dry_run=dry_run)
    if not dry_run:
        with copies.existing_store(loaded) as store:
            copies.expire(loaded, store, removed, retention.suite_traces(loaded), datetime.now(UTC))
    for location in sorted(removed) if dry_run else ():
        console.say(shown_location(location))
    console.say(
        f"{'Would remove' if dry_run else 'Removed'} {plural(len(removed), 'trace')} older than "
        f"{format_duration(age)} from {shown_location(folder.location)}."
    )

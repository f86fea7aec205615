"""The commands under `dejarun traces`."""

import os
from collections import Counter
from contextlib import nullcontext
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dejarun.cli.app import BAD_USAGE, FAILED, NO_VERDICT, command, deployment, duration_option
from dejarun.cli.commands.alerts import By
from dejarun.cli.render import console
from dejarun.common.durations import format_duration
from dejarun.common.text import plural, shorten
from dejarun.errors import ConfigError, TraceError

if TYPE_CHECKING:
    from dejarun.operations.traces import TraceLookup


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
    from dejarun.trace.timeline import timeline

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
    from dejarun.jobs import retention

    loaded = deployment(ctx, required=False)
    folder = trace_lookup(ctx, loaded).folder
    given = None if older_than is None else duration_option("--older-than", older_than)
    age, removed = retention.prune_traces(loaded, folder, given, datetime.now(UTC), dry_run=dry_run)
    if not dry_run:
        with retention.existing_store(loaded) as store:
            retention.expire(
                loaded, store, removed, retention.suite_traces(loaded), datetime.now(UTC)
            )
    for location in sorted(removed) if dry_run else ():
        console.say(shown_location(location))
    console.say(
        f"{'Would remove' if dry_run else 'Removed'} {plural(len(removed), 'trace')} older than "
        f"{format_duration(age)} from {shown_location(folder.location)}."
    )


def mark(
    ctx: typer.Context,
    trace: Annotated[
        str | None, typer.Argument(metavar="[TRACE]", help="A path, or an id's start.")
    ] = None,
    call: Annotated[int | None, option("N", "The wrong call, as `show` numbers it.")] = None,
    reason: Annotated[str, option("TEXT", "What went wrong.")] = "",
    match: Annotated[list[str] | None, option("PATH", "An argument that made it wrong.")] = None,
    expect: Annotated[
        list[str] | None, option("YAML", "What is right: a tool, words, or 'calls: refund'.")
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Many marks, as CSV or JSON Lines."),
    ] = None,
    by: By = None,
) -> None:
    """Mark a finished run as failed, so that evals take it up."""
    from dejarun.cli.lookup import despite_problems, trace_lookup
    from dejarun.operations import mark as marking

    if labels and (trace or call is not None or reason or match or expect):
        raise ConfigError("With --from, each row says it all. Leave out TRACE and other options.")
    if not (labels or trace):
        raise ConfigError("Name a trace, or a file of labels with --from.")
    if trace and call is None and not (reason.strip() or expect):
        raise ConfigError("Say what went wrong: give --reason TEXT, --call N or --expect YAML.")
    try:
        expected = [item for text in expect or () for item in marking.expectations_in(text)]
    except ConfigError as error:
        raise ConfigError(f"--expect: {error}") from None
    traces = trace_lookup(ctx, despite_problems(ctx, sound_settings=True))
    if labels:
        done = marking.mark_from(traces, labels, by)
        count = len({each.trace.header.id for each in done})
        console.say(f"Marked {plural(count, 'trace')} as failed.")
    else:
        label = marking.Label.model_construct(
            id=trace or "", reason=reason, call=call, match=match or [], expect=expected, by=by
        )
        done = marking.mark(traces, traces.copies(label.id), label)
        for each in done:
            console.say(
                f"Marked {each.trace.source} as failed{f' at call {call}' if call else ''}."
            )
    for warning in dict.fromkeys(text for each in done for text in each.warnings):
        console.warn(warning)
    _show_uptake(traces, {each.trace.header.id: each.location for each in reversed(done)})


def _show_uptake(traces: "TraceLookup", locations: dict[str, str]) -> None:
    """Say which evals take up the marked traces.

    For several traces it prints counts, not a line for each.
    """
    from dejarun.jobs import open_history
    from dejarun.operations.mark import NO_EVAL, Evals

    if not any(job.has_trials for job in traces.deployment.jobs.values()):
        console.say(NO_EVAL.message)
        return
    with open_history(traces.deployment) as store:
        evals = Evals(traces.deployment, store, datetime.now(UTC), rehearse=True)
        found = [each for at in locations.values() for each in evals.uptake(traces.read(at))]
    is_one = len(locations) == 1
    lines = Counter(
        each.message if is_one or not each.checks else f"{each.job} checks it in its next run."
        for each in found
    )
    for line, count in lines.most_common(20):
        console.say(line if is_one else f"{plural(count, 'trace')}: {line}")


def unmark(
    ctx: typer.Context,
    trace: TraceArgument,
    call: Annotated[int | None, option("N", "Only the marks at this call.")] = None,
    by: By = None,
) -> None:
    """Take back a run's marks."""
    from dejarun.cli.lookup import despite_problems, trace_lookup
    from dejarun.config.yaml.document import shown_location
    from dejarun.operations import mark as marking

    for now in marking.unmark(trace_lookup(ctx, despite_problems(ctx)).copies(trace), call, by):
        still = f" It still counts as failed: {now.reason}" if now.status == "failed" else ""
        console.say(f"Unmarked {shown_location(now.source)}.{still}")


def failures(
    ctx: typer.Context,
    agent: Annotated[str | None, option("NAME", "Only this agent's.")] = None,
    since: Annotated[str | None, option("DURATION", "Only younger than this, as in 7d.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Group failed runs by what went wrong, and say which groups a case covers."""
    from dejarun.cli.lookup import despite_problems, trace_lookup
    from dejarun.config.yaml.document import shown_location
    from dejarun.jobs import open_history
    from dejarun.operations.traces import failures as grouped

    earliest = datetime.now(UTC) - duration_option("--since", since) if since else None
    traces = trace_lookup(ctx, loaded := despite_problems(ctx))
    # Seeded cases are known from their suite's last run.
    seeded = any(getattr(job.spec, "seed", None) for job in loaded.suite_jobs)
    with open_history(loaded) if seeded else nullcontext() as store:
        groups = [group for group, _ in grouped(traces, store, agent, earliest)]
    for problem in traces.folder.unreadable:
        console.warn(problem)
    if as_json:
        console.print_json({"failures": groups})
        return
    if not groups:
        console.note(f"No failed run in {shown_location(traces.folder.location)}.")
        return
    rows: list[list[console.Part]] = [
        [
            f"{group.count:,}",
            *(
                f"{at.astimezone(loaded.zone):%Y-%m-%d %H:%M}"
                for at in (group.first_seen, group.last_seen)
            ),
            group.example,
            group.agent or "",
            shorten(group.tool or "", 40),
            ("yes", "green") if group.covered_by else ("no", "yellow"),
            shorten(" ".join(group.reason.split()), 80),
        ]
        for group in groups
    ]
    console.table(("RUNS", "FIRST", "LAST", "EXAMPLE", "AGENT", "TOOL", "COVERED", "REASON"), rows)
    if bare := next((group for group in groups if not group.covered_by), None):
        console.note(f"To cover one: {command(ctx, 'promote', bare.example, '--suite', 'NAME')}")


def scan(
    ctx: typer.Context,
    given: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TRACE]...",
            help="Traces or folders. By default, production's and the suites'.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Look for secrets and personal data that redaction left. Exits with 1 if it finds any."""
    import msgspec

    from dejarun.cli.lookup import trace_lookup
    from dejarun.cli.render import steps
    from dejarun.config.yaml.document import shown_location
    from dejarun.trace import storage
    from dejarun.trace.reader import parse_trace

    traces = trace_lookup(ctx, deployment(ctx, required=False))
    locations, problems = steps.to_scan(traces, given or [])
    flagged, scanned = {}, 0
    for location in locations:
        place, found = shown_location(location), []
        try:
            text = storage.text(location)
            found = steps.in_text(text, traces.deployment)
            # A damaged or newer file may hold a value in a form that no rule sees.
            parse_trace(text, place)
        except TraceError as error:
            problems.append(str(error))
            if not found:
                continue
        scanned += 1
        if found:
            flagged[place] = found
            if not as_json:
                steps.show(place, found)
    for problem in problems:
        console.note(problem)
    if as_json:
        rows = [
            {"trace": place, **msgspec.structs.asdict(flag)}
            for place, found in flagged.items()
            for flag in found
        ]
        console.print_json({"scanned": scanned, "flags": rows})
    elif flagged:
        console.say(f"\nFlagged {len(flagged):,} of {plural(scanned, 'trace')}. {steps.REMEDY}")
    elif scanned:
        console.say(f"Nothing flagged in {plural(scanned, 'trace')}. {steps.LIMIT}")
    if not scanned and not problems:
        console.note("There is no trace to scan.")
    raise typer.Exit(BAD_USAGE if problems else FAILED if flagged else 0 if scanned else NO_VERDICT)


def redact(
    ctx: typer.Context,
    given: Annotated[list[str], typer.Argument(metavar="TRACE...", help="Traces or folders.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them; change nothing.")] = False,
) -> None:
    """Apply today's redaction rules to stored traces, in place. They still replay.

    Trials, drafts and borrowed answers are redacted too.
    """
    from dejarun.cli.lookup import trace_lookup
    from dejarun.cli.render import steps
    from dejarun.config.yaml.document import shown_location
    from dejarun.jobs import retention
    from dejarun.operations.traces import redact_stored
    from dejarun.runtime import lending

    traces = trace_lookup(ctx, deployment(ctx, required=False))
    locations, problems = steps.to_scan(traces, given, every_copy=True)
    changed = read = 0
    for location in locations:
        try:
            if redact_stored(location, traces.deployment, dry_run=dry_run):
                console.say(shown_location(location))
                changed += 1
            read += 1
        except TraceError as error:
            problems.append(str(error))
    kept = 0
    for location in set(retention.files(traces.deployment)) - set(map(os.path.abspath, locations)):
        try:
            kept += redact_stored(location, traces.deployment, dry_run=dry_run)
        except TraceError as error:
            problems.append(str(error))
    with retention.existing_store(traces.deployment) as store:
        kept += lending.redact(traces.deployment, store, dry_run=dry_run) if store else 0
    for problem in problems:
        console.note(problem)
    did = "Would change" if dry_run else "Changed"
    if kept:
        console.say(f"{did} {kept:,} of the trials, drafts and borrowed answers.")
    if read:
        console.say(f"{did} {changed:,} of {plural(read, 'trace')}.")
    elif not problems:
        console.note("There is no trace to redact.")
    raise typer.Exit(BAD_USAGE if problems else 0 if read else NO_VERDICT)

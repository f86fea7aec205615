"""The commands under `dejarun traces`."""

import os
from collections import Counter
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from dejarun.cli import BAD_USAGE, FAILED, NO_VERDICT, console, steps
from dejarun.cli.app import (
    By,
    Json,
    TraceId,
    ago,
    argument,
    command,
    deployment,
    despite_problems,
    duration,
    flag,
    option,
    traces_location,
)
from dejarun.common.document import Line, Table
from dejarun.common.durations import format_duration, format_ms
from dejarun.common.text import plural, shorten
from dejarun.config import Deployment
from dejarun.config.document import shown_location
from dejarun.errors import ConfigError, TraceError
from dejarun.jobs import open_history, retention
from dejarun.operations import mark as marking
from dejarun.operations.mark import NO_EVAL, Evals
from dejarun.operations.redact import redact as redact_all
from dejarun.operations.traces import TraceLookup, trace_json, unrecorded_warning
from dejarun.operations.traces import failures as grouped
from dejarun.redaction.environment import environment_secrets
from dejarun.trace import storage
from dejarun.trace.events import RunStatus
from dejarun.trace.reader import parse_trace
from dejarun.trace.scan import Flag
from dejarun.trace.scan import scan as scan_text
from dejarun.trace.timeline import timeline

app = typer.Typer()

TO_HIDE = (
    "To hide such a value, give its field or pattern to redact in config.yaml and in "
    "dejarun.configure(), and run: dejarun traces redact TRACE. That alone hides personal data. "
    "If it is harmless, add it or its field to redact.allow."
)

_Full = Annotated[bool, flag("--full", "Shorten no value.")]
_Agent = Annotated[str | None, option("NAME", "Only this agent's.")]
_Since = Annotated[str | None, option("DURATION", "Only younger than this, as in 2h.")]
_DryRun = Annotated[bool, flag("--dry-run", "List them, and change nothing.")]


def lookup(ctx: typer.Context, loaded: Deployment) -> TraceLookup:
    return TraceLookup(loaded, traces_location(ctx, loaded))


@app.command("list")
def list_(
    ctx: typer.Context,
    status: Annotated[RunStatus | None, typer.Option(help="Only runs with this status.")] = None,
    agent: _Agent = None,
    tag: Annotated[list[str] | None, option("KEY[=VALUE]", "Only with this tag.")] = None,
    since: _Since = None,
    older_than: Annotated[str | None, option("DURATION", "Only older than this.")] = None,
    search: Annotated[
        str | None, option("WORDS", "Only with these in the id, tags, input, calls or outcome.")
    ] = None,
    limit: Annotated[
        int | None, option("N", "The newest N, 0 for all; a table has 50.", min=0)
    ] = None,
    as_json: Json = False,
) -> None:
    """List production traces, newest first."""

    earliest, latest = ago("--since", since), ago("--older-than", older_than)
    traces = lookup(ctx, despite_problems(ctx))
    most = (50 if limit is None and not as_json else limit) or None
    listed, more, total = traces.folder.page(
        status,
        None,
        most,
        agent=agent,
        since=earliest,
        until=latest,
        tags=tuple(tag or ()),
        search=search,
        inputs=True,
    )
    console.warn(*traces.folder.unreadable)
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
    rows: list[list[Line]] = [
        [
            each.id,
            f"{each.started.astimezone(traces.deployment.zone):%Y-%m-%d %H:%M:%S}",
            each.agent or "",
            console.status(each.status),
            str(each.calls),
            format_ms(each.ms),
            shorten(" ".join(f"{name}={value}" for name, value in each.tags.items()), 60),
            shorten(each.reason or "", 80),
            shorten(each.input or "", 80),
        ]
        for each in listed
    ]
    started = f"STARTED ({traces.deployment.settings.timezone})"
    headings = "ID", started, "AGENT", "STATUS", "CALLS", "TOOK", "TAGS", "REASON", "INPUT"
    console.show(Table(headings, rows))
    if more:
        rest = f" of {total:,}" if total else "; there are more"
        console.note(f"The newest {len(listed):,}{rest}. --limit 0 shows them all.")


@app.command()
def show(
    ctx: typer.Context,
    trace: TraceId,
    call: Annotated[int | None, option("N", "Only this call, in full.")] = None,
    full: _Full = False,
    as_json: Json = False,
) -> None:
    """Show a run as a timeline of numbered turns and calls."""

    read = lookup(ctx, despite_problems(ctx)).read(trace)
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
    trace: TraceId,
    other: Annotated[str | None, argument("[OTHER]", "By default, a trial's original.")] = None,
    full: _Full = False,
    exit_code: Annotated[bool, flag("--exit-code", "Exit with 1 if they differ.")] = False,
) -> None:
    """Compare two runs, step by step."""

    traces = lookup(ctx, despite_problems(ctx))
    left = traces.read(trace)
    if other is not None:
        right = traces.read(other)
    elif left.header.origin:
        left, right = traces.read(left.header.origin), left
    else:
        raise ConfigError(f"{left.source} is not a trial of another trace. Name a second trace.")
    if steps.show_diff(left, right, full=full) and exit_code:
        raise typer.Exit(FAILED)


@app.command()
def prune(
    ctx: typer.Context,
    older_than: Annotated[str | None, option("DURATION", "Overrides the retention.")] = None,
    dry_run: _DryRun = False,
) -> None:
    """Remove production traces that are past retention, except those that a job names."""

    loaded = deployment(ctx, required=False)
    folder = lookup(ctx, loaded).folder
    given = None if older_than is None else duration("--older-than", older_than)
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


@app.command()
def mark(
    ctx: typer.Context,
    trace: Annotated[str | None, argument("[TRACE]", "A path, or an id's start.")] = None,
    call: Annotated[int | None, option("N", "The wrong call, as `show` numbers it.")] = None,
    reason: Annotated[str, option("TEXT", "What went wrong.")] = "",
    match: Annotated[list[str] | None, option("PATH", "An argument that made it wrong.")] = None,
    expect: Annotated[
        list[str] | None, option("YAML", "What is right: a tool, words, or 'calls: refund'.")
    ] = None,
    labels: Annotated[
        Path | None, option("FILE", "Many marks, as CSV or JSON Lines.", "--from")
    ] = None,
    by: By = None,
) -> None:
    """Mark a finished run as failed, so that evals check for that failure."""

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
    traces = lookup(ctx, despite_problems(ctx, sound_settings=True))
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
    console.warn(*dict.fromkeys(text for each in done for text in each.warnings))
    _show_uptake(traces, {each.trace.header.id: each.location for each in reversed(done)})


def _show_uptake(traces: TraceLookup, locations: dict[str, str]) -> None:
    """Say which evals take up the marked traces. For several traces it prints counts."""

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


@app.command()
def unmark(
    ctx: typer.Context,
    trace: TraceId,
    call: Annotated[int | None, option("N", "Only the marks at this call.")] = None,
    by: By = None,
) -> None:
    """Take back a run's marks."""

    for now in marking.unmark(lookup(ctx, despite_problems(ctx)).copies(trace), call, by):
        still = f" It still counts as failed: {now.reason}" if now.status == "failed" else ""
        console.say(f"Unmarked {shown_location(now.source)}.{still}")


@app.command()
def failures(
    ctx: typer.Context,
    agent: _Agent = None,
    since: _Since = None,
    as_json: Json = False,
) -> None:
    """Group failed runs by what went wrong, and say which groups a case covers."""

    earliest = ago("--since", since)
    traces = lookup(ctx, loaded := despite_problems(ctx))
    # Seeded cases are known from their suite's last run.
    seeded = any(getattr(job.spec, "seed", None) for job in loaded.suite_jobs)
    with open_history(loaded) if seeded else nullcontext() as store:
        groups = [group for group, _ in grouped(traces, store, agent, earliest)]
    console.warn(*traces.folder.unreadable)
    if as_json:
        console.print_json({"failures": groups})
        return
    if not groups:
        console.note(f"No failed run in {shown_location(traces.folder.location)}.")
        return
    rows: list[list[Line]] = [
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
    headings = "RUNS", "FIRST", "LAST", "EXAMPLE", "AGENT", "TOOL", "COVERED", "REASON"
    console.show(Table(headings, rows))
    if bare := next((group for group in groups if not group.covered_by), None):
        console.note(f"To cover one: {command(ctx, 'promote', bare.example, '--suite', 'NAME')}")


@app.command()
def scan(
    ctx: typer.Context,
    given: Annotated[
        list[str] | None, argument("[TRACE]...", "Traces or folders. By default, all of them.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Look for secrets and personal data that redaction left. Exits with 1 if it finds any."""

    traces = lookup(ctx, deployment(ctx, required=False))
    locations, problems = _to_scan(traces, given or [])
    flagged, scanned = {}, 0
    for location in locations:
        place, found = shown_location(location), []
        try:
            text = storage.text(location)
            found = flags_in(text, traces.deployment)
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
                show_flags(place, found)
    for problem in problems:
        console.note(problem)
    if as_json:
        rows = [{"trace": place, **asdict(x)} for place, found in flagged.items() for x in found]
        console.print_json({"scanned": scanned, "flags": rows})
    elif flagged:
        console.say(f"\nFlagged {len(flagged):,} of {plural(scanned, 'trace')}. {TO_HIDE}")
    elif scanned:
        limit = "A name or address that stands under no field is not looked for."
        console.say(f"Nothing flagged in {plural(scanned, 'trace')}. {limit}")
    if not scanned and not problems:
        console.note("There is no trace to scan.")
    raise typer.Exit(BAD_USAGE if problems else FAILED if flagged else 0 if scanned else NO_VERDICT)


@app.command()
def redact(
    ctx: typer.Context,
    given: Annotated[list[str], argument("TRACE...", "Traces or folders.")],
    dry_run: _DryRun = False,
) -> None:
    """Apply today's redaction rules to stored traces, in place. They still replay.

    Trials, drafts, borrowed answers and the results and reports that quote them are redacted too.
    """

    traces = lookup(ctx, deployment(ctx, required=False))
    locations, problems = _to_scan(traces, given, every_copy=True)
    read, kept, quoting, reports, more = redact_all(traces.deployment, locations, dry_run=dry_run)
    problems += more
    for location in filter(read.get, read):
        console.say(shown_location(location))
    for problem in problems:
        console.note(problem)
    did = "Would change" if dry_run else "Changed"
    if kept:
        console.say(f"{did} {kept:,} of the trials, drafts and borrowed answers.")
    if quoting:
        console.say(f"{did} {quoting:,} of the stored results and alerts.")
    if reports:
        console.say(f"{did} {plural(reports, 'report')}.")
    if read:
        console.say(f"{did} {sum(read.values()):,} of {plural(len(read), 'trace')}.")
    elif not problems:
        console.note("There is no trace to redact.")
    raise typer.Exit(BAD_USAGE if problems else 0 if read else NO_VERDICT)


def flags_in(text: str, loaded: Deployment) -> list[Flag]:
    secrets = [*loaded.secrets, *environment_secrets()]
    return scan_text(text, loaded.settings.redact.model_dump(), secrets)


def show_flags(place: str, flags: list[Flag]) -> None:
    for each in flags:
        again = f", and on {plural(each.count - 1, 'more line')}" if each.count > 1 else ""
        console.say(f"{place}:{each.line}: ", (each.kind, "red"), f": {each.hint}{again}")


def _to_scan(
    traces: TraceLookup, given: list[str], *, every_copy: bool = False
) -> tuple[list[str], list[str]]:
    """Find the traces to scan. Returns their locations, and why others cannot be read."""
    if not given:
        listed = [summary.location for summary in traces.folder.list()]
        listed += map(str, traces.suite_files())
        return list(dict.fromkeys(listed)), list(traces.folder.unreadable)
    locations: list[str] = []
    problems: list[str] = []
    for each in given:
        if os.path.isdir(each):
            locations += sorted(str(path) for path in Path(each).rglob("*.jsonl") if path.is_file())
            continue
        try:
            locations += traces.copies(each)[: None if every_copy else 1]
        except TraceError as error:
            problems.append(str(error))
    return list(dict.fromkeys(locations)), problems

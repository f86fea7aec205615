"""`dejarun traces scan` and `dejarun traces redact`."""

import os
from typing import Annotated

import typer

from dejarun.cli.app import BAD_USAGE, FAILED, NO_VERDICT, deployment
from dejarun.cli.render import console
from dejarun.errors import TraceError
from dejarun.text import plural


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
    from dejarun.cli.render import scan_hits
    from dejarun.config.yaml.document import shown_location
    from dejarun.trace import storage
    from dejarun.trace.reader import parse_trace

    traces = trace_lookup(ctx, deployment(ctx, required=False))
    locations, problems = scan_hits.to_scan(traces, given or [])
    flagged, scanned = {}, 0
    for location in locations:
        place, found = shown_location(location), []
        try:
            text = storage.text(location)
            found = scan_hits.in_text(text, traces.deployment)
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
                scan_hits.show(place, found)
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
        console.say(f"\nFlagged {len(flagged):,} of {plural(scanned, 'trace')}. {scan_hits.REMEDY}")
    elif scanned:
        console.say(f"Nothing flagged in {plural(scanned, 'trace')}. {scan_hits.LIMIT}")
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
    from dejarun import lending
    from dejarun.cli.lookup import trace_lookup
    from dejarun.cli.render import scan_hits
    from dejarun.config.yaml.document import shown_location
    from dejarun.jobs import copies
    from dejarun.operations.traces import redact_stored

    traces = trace_lookup(ctx, deployment(ctx, required=False))
    locations, problems = scan_hits.to_scan(traces, given, every_copy=True)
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
    for location in set(copies.files(traces.deployment)) - set(map(os.path.abspath, locations)):
        try:
            kept += redact_stored(location, traces.deployment, dry_run=dry_run)
        except TraceError as error:
            problems.append(str(error))
    with copies.existing_store(traces.deployment) as store:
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

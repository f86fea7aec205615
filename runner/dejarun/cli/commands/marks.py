"""`dejarun traces mark`, `unmark` and `failures`: say which runs failed, and how."""

from collections import Counter
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dejarun.cli.app import command, duration_option
from dejarun.cli.commands.alerts import By
from dejarun.cli.commands.traces import TraceArgument, option
from dejarun.cli.render import console
from dejarun.errors import ConfigError
from dejarun.text import plural, shorten

if TYPE_CHECKING:
    from dejarun.operations.lookup import TraceLookup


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
    from dejarun.operations.uptake import NO_EVAL, Evals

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
    from dejarun.operations.failures import failures as grouped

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

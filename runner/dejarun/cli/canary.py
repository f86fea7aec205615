"""`dejarun canary`: make canaries, and record or accept their baselines."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from dejarun.canary.cases import cases_of
from dejarun.canary.record import (
    RecordedBaseline,
    RecordOptions,
    add_url,
    record_cases,
    refuse_faulty,
)
from dejarun.canary.suggest import survey, write_suggestions
from dejarun.cli import BAD_USAGE, FAILED, NO_VERDICT, console
from dejarun.cli.app import argument, command, deployment, duration, flag, option
from dejarun.common.document import Item, Line, Table, Verbatim, findings
from dejarun.common.text import plural
from dejarun.config import Deployment, Job
from dejarun.config.document import shown
from dejarun.errors import ConfigError

app = typer.Typer()

_Samples = Annotated[int, typer.Option(min=1, max=100, help="Answers to learn from.")]
_Force = Annotated[bool, flag("--force", "Record an answer that looks like an error.")]


@app.command()
def add(
    ctx: typer.Context,
    url: Annotated[str, argument("URL")],
    job: Annotated[str | None, option("JOB", "By default, named for the host.", "--job")] = None,
    name: Annotated[str | None, option("CASE", "By default, named for the path.")] = None,
    header: Annotated[
        list[str] | None, option("'NAME: VALUE'", "Write a secret as ${VAR}.", "--header", "-H")
    ] = None,
    compare: Annotated[str | None, option("HOW", "shape, exact, or text (for pages).")] = None,
    same: Annotated[list[str] | None, option("PATH", "A value that must not change.")] = None,
    ignore: Annotated[list[str] | None, option("PATH", "A path to leave out.")] = None,
    selector: Annotated[str | None, option("CSS", "The part of a page to watch.")] = None,
    no_robots: Annotated[bool, flag("--no-robots", "Skip robots.txt, as by contract.")] = False,
    samples: _Samples = 3,
    force: _Force = False,
) -> None:
    """Watch a URL: write its case and record its baseline."""

    given: dict[str, Any] = {"name": name, "headers": _headers(header or []), "compare": compare}
    given |= {"same": same, "ignore": ignore, "selector": selector}
    entry = {"url": url} | {key: value for key, value in given.items() if value}
    entry |= {"robots": False} if no_robots else {}
    file, recorded = add_url(deployment(ctx), entry, job, RecordOptions(samples, force=force))
    _show(file.stem, recorded)
    if recorded.action == "refused":
        console.note("Nothing was added.")
    else:
        console.say(f"Added to {shown(file)}. Try it: {command(ctx, 'run', file.stem)}")
    _exit([recorded])


@app.command()
def record(
    ctx: typer.Context,
    jobs: Annotated[list[str] | None, argument("[JOB]...", "By default, every canary.")] = None,
    case: Annotated[list[str] | None, option("NAME", "Only this case.")] = None,
    add: Annotated[
        bool, flag("--add", "Widen the baseline's shape instead of replacing it.")
    ] = False,
    samples: _Samples = 3,
    force: _Force = False,
) -> None:
    """Record baselines, or accept a change by recording them again."""

    loaded = deployment(ctx)
    chosen = _canaries(loaded, jobs or [])
    if case and len(chosen) > 1:
        raise ConfigError("--case needs one job. Write: dejarun canary record JOB --case NAME")
    work = [(job, cases_of(job, tuple(case or ()))) for job in chosen]
    refuse_faulty([one for _, cases in work for one in cases])
    outcomes, skipped = [], False
    for job, cases in work:
        if job.unset or not cases:
            console.note("\n".join(job.unset) or f'{job.place()}: "{job.name}" has no cases.')
            skipped = True
            continue
        for recorded in record_cases(loaded, job, cases, RecordOptions(samples, add, force)):
            _show(job.name, recorded)
            outcomes.append(recorded)
    _exit(outcomes, skipped=skipped)


@app.command()
def suggest(
    ctx: typer.Context,
    since: Annotated[str, option("DURATION", "How far back to read.")] = "7d",
    write: Annotated[bool, flag("--write", "Write cases for the unwatched.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most cases to write.")] = 10,
    job: Annotated[str | None, option("JOB", "By default, one for each host.", "--job")] = None,
) -> None:
    """List the third-party reads in recent traces, and which of them no canary watches."""

    start = datetime.now(UTC) - duration("--since", since)
    loaded = deployment(ctx)
    found = survey(loaded, start)
    console.warn(*found.unreadable)
    traces = f"{plural(found.traces, 'trace')} from the last {since}"
    if not found.reads:
        console.say(f"No third-party reads in {traces}. Try a longer --since.")
        return
    rows: list[list[Line]] = []
    for read in found.reads:
        missing = "none" if read.entry else "none (write this one by hand)"
        rows.append([read.what, f"{read.calls:,}", read.watched_by or (missing, "yellow")])
    console.show(Table(("READ", "CALLS", "CANARY"), rows))
    unwatched = [read for read in found.reads if not read.watched_by]
    console.say(f"\n{len(unwatched)} of {plural(len(rows), 'read')} in {traces} not covered.")
    if write:
        _show_written(ctx, write_suggestions(loaded, unwatched, job, limit))
    elif any(read.entry for read in unwatched):
        console.say(f"To write cases for them: {command(ctx, 'canary', 'suggest', '--write')}")


def _show_written(ctx: typer.Context, written: list[tuple[Path, dict[str, Any]]]) -> None:
    for file, entry in written:
        console.say(f'Added "{entry["name"]}" to {shown(file)}')
    if variables := sorted(set(re.findall(r"\$\{(\w+)\}", str(written)))):
        console.say(f"Set {', '.join(variables)}: secrets are never taken from a trace.")
    if names := dict.fromkeys(file.stem for file, _ in written):
        console.say(f"Review the cases, then run: {command(ctx, 'canary', 'record', *names)}")


def _headers(lines: list[str]) -> dict[str, str]:
    if not all(":" in line for line in lines):
        raise ConfigError("--header needs a name and a value: --header 'Accept: application/json'")
    pairs = (line.split(":", 1) for line in lines)
    return {name.strip(): value.strip() for name, value in pairs}


def _canaries(loaded: Deployment, names: list[str]) -> list[Job[Any]]:
    jobs = [loaded.job(name) for name in dict.fromkeys(names)]
    for job in jobs:
        if job.is_suite:
            raise ConfigError(f'"{job.name}" is a suite. To record it again: dejarun refresh')
    if jobs := jobs or loaded.canary_jobs:
        return jobs
    raise ConfigError("There are no canaries. Make one with: dejarun canary add URL")


def _show(job: str, recorded: RecordedBaseline) -> None:
    refused = recorded.action == "refused"
    where = "" if refused else f"  {shown(recorded.file)}"
    action = recorded.action.ljust(10), "red" if refused else "green"
    console.say(action, f"{job}/{recorded.case}", (where, "dim"))
    accepted = [
        Item(f"accepted: {x.message}", [Verbatim(x.detail or "")]) for x in recorded.accepted
    ]
    console.show(*accepted, findings(recorded.findings), full=True, margin="  ")
    for problem in recorded.problems:
        console.note(problem)


def _exit(outcomes: list[RecordedBaseline], *, skipped: bool = False) -> None:
    if any(recorded.problems for recorded in outcomes):
        raise typer.Exit(BAD_USAGE)
    if any(recorded.status == "fail" for recorded in outcomes):
        raise typer.Exit(FAILED)
    if skipped or any(recorded.status != "pass" for recorded in outcomes):
        raise typer.Exit(NO_VERDICT)

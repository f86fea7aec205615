"""`dejarun import`."""

import io
import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from threading import Event
from typing import Annotated

import typer
from msgspec.structs import asdict

from dejarun.cli import BAD_USAGE, FAILED, console, without_secrets
from dejarun.cli.app import Json, argument, command, deployment, option, traces_location
from dejarun.common.document import Table
from dejarun.common.text import plural
from dejarun.config import Deployment
from dejarun.config.specs.settings import ScoreRule, Source
from dejarun.errors import ConfigError, TraceError
from dejarun.importing import sources
from dejarun.importing.files import NoExport, read
from dejarun.importing.importer import ImportedRun, Importer, Tally
from dejarun.importing.records import Record
from dejarun.trace import storage

_MOST_LINES = 20


def import_(
    ctx: typer.Context,
    paths: Annotated[
        list[Path] | None,
        argument("[PATH]...", "Exports, folders, or - for stdin. By default, traces.sources."),
    ] = None,
    agent: Annotated[str | None, option("NAME", "File every run under this agent.")] = None,
    failed: Annotated[
        list[str] | None, option("RULE", "Scores that mean failure, as in 'user-feedback < 1'.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make traces of the runs that OpenTelemetry, Langfuse or LangSmith exported."""
    try:
        rules = [ScoreRule.parse(rule) for rule in failed or ()]
    except ValueError as error:
        raise ConfigError(f"--failed: {error}") from None
    loaded = deployment(ctx, required=False)
    folder, tally = storage.open(traces_location(ctx, loaded)), Tally()
    runs: dict[str, ImportedRun] = {}

    def importer(source: Source | None = None) -> Importer:
        own_agent, own_rules = (source.agent, source.failed) if source else (None, [])
        return Importer(loaded, folder, agent or own_agent, failed or own_rules, tell, tally)

    def tell(run: ImportedRun) -> None:
        runs[run.id] = run

    try:
        if paths:
            _import_files(_files(paths, folder.location), made := importer())
            rules = made.rules
        else:
            _pull_sources(loaded, importer)
    except OSError as error:
        where = error.filename or folder.location
        raise TraceError(f"{where}: {error.strerror}. Fix that, and import again.") from None
    for problem in tally.problems[:_MOST_LINES]:
        console.note(without_secrets(ctx, problem))
    if (more := len(tally.problems) - _MOST_LINES) > 0:
        console.note(f"{plural(more, 'more record')} could not be read.")
    if as_json:
        _print_json(list(runs.values()))
    else:
        _summarise(ctx, tally, list(runs.values()))
    for line in _advice(tally, [rule.name for rule in rules]):
        (console.note if as_json else console.say)(without_secrets(ctx, line))
    if tally.problems or (paths and not runs):
        raise typer.Exit(FAILED if runs else BAD_USAGE)


def _pull_sources(loaded: Deployment, importer: Callable[[Source], Importer]) -> None:
    if not loaded.settings.traces.sources:
        raise ConfigError("Give the path of an export, or list a project under traces.sources.")
    for source in loaded.settings.traces.sources:
        console.note(f"Pulling {sources.label(source)}.")
        made = importer(source)
        try:
            sources.pull(source, made, loaded, datetime.now(UTC), Event())
        except sources.SourceError as error:
            made.tally.problems.append(str(error))


def _import_files(files: dict[Path, bool], importer: Importer) -> None:
    with console.progress("Importing") as progress:
        records = _records(files, importer.tally.problems, progress)
        importer.add_all(records, lambda done, total: progress(50 + 50 * done // total, 100))


def _files(paths: list[Path], traces: str) -> dict[Path, bool]:
    """Map each file to whether the user named it. One found in a folder may be no export."""
    found: dict[Path, bool] = {}
    for path in paths:
        if not (str(path) == "-" or path.exists()):
            raise ConfigError(f"{path}: there is no such file. Check the path.")
        for each in sorted(path.rglob("*")) if path.is_dir() else ():
            is_hidden = any(part.startswith(".") for part in each.relative_to(path).parts)
            if each.is_file() and not is_hidden and os.path.abspath(each.parent) != traces:
                found.setdefault(each, False)
        if not path.is_dir():
            found[path] = True
    return found


def _records(
    files: dict[Path, bool], problems: list[str], progress: Callable[[int, int], None]
) -> Iterator[Record]:
    """Yield the records of the files, which fills the first half of the progress bar."""
    sizes = {path: path.stat().st_size if path.is_file() else 0 for path in files}
    total, done = sum(sizes.values()), 0
    for path, is_named in files.items():
        try:
            raw = (
                io.FileIO(sys.stdin.fileno(), closefd=False)
                if str(path) == "-"
                else io.FileIO(path)
            )
            with io.BufferedReader(raw, 2**16) as file:
                for record in read(file, str(path)):
                    yield record
                    if sizes[path] and not file.closed:
                        progress(50 * (done + raw.tell()) // total, 100)
        except NoExport as error:
            problems.append(str(error)) if is_named else console.note(f"Passed over {error}")
        except OSError as error:
            problems.append(f"{path}: {error.strerror}. Check the file.")
        done += sizes[path]


def _print_json(runs: list[ImportedRun]) -> None:
    """Print the runs as JSON, one on each line, so that no huge string is built."""
    console.say('{"runs": [')
    for number, run in enumerate(runs, 1):
        console.say(f"  {json.dumps(asdict(run))}{',' if number < len(runs) else ''}")
    console.say("]}")


def _summarise(ctx: typer.Context, tally: Tally, runs: list[ImportedRun]) -> None:
    others = {"updated": tally.updated, "already here": tally.known}
    also = "".join(f", {count:,} {what}" for what, count in others.items() if count)
    console.say(f"Imported {plural(tally.new, 'run')}{also}.")
    if not runs:
        return
    counts: dict[str, Counter[str]] = {}
    for run in runs:
        counts.setdefault(run.agent or "", Counter()).update(("runs", run.status, run.fidelity))
    columns = ("runs", "failed", "exact", "rebuilt", "unusable")
    rows = [[agent, *(f"{each[name]:,}" for name in columns)] for agent, each in counts.items()]
    console.show(Table(["AGENT", *map(str.upper, columns)], rows))
    lacks = Counter((run.fidelity, what) for run in runs for what in run.missing)
    for (fidelity, what), count in lacks.most_common(_MOST_LINES):
        console.say(f"Missing from {plural(count, f'{fidelity} run')}: {what}.")
    if tally.new and any(run.fidelity != "unusable" for run in runs):
        console.say(f"To watch the model with them, run: {command(ctx, 'init')} --provider URL")


def _advice(tally: Tally, ruled: list[str]) -> Iterator[str]:
    names = ", ".join(
        f"{name} ({count:,})" for name, count in tally.scores.most_common(_MOST_LINES)
    )
    if tally.not_agents:
        yield f"Passed over {plural(tally.not_agents, 'trace')} with no model, tool or agent span."
    if tally.stray_scores:
        yield f"Passed over {plural(tally.stray_scores, 'score')} of no run that is here."
    if names and not tally.has_rules:
        rule = f"--failed {shlex.quote(f'{tally.scores.most_common(1)[0][0]} < 1')}"
        yield f"Scores found: {names}. To say which fail, import again with a rule such as: {rule}"
    for name in ruled:
        if name not in tally.scores:
            there = f"Scores found: {names}." if names else "Scores are often exported apart."
            yield f'No score is named "{name}". {there}'

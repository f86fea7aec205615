"""`dejarun import`."""

import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dejarun.cli.app import BAD_USAGE, FAILED, command, deployment, without_secrets
from dejarun.cli.render import console
from dejarun.errors import ConfigError, TraceError
from dejarun.text import plural

if TYPE_CHECKING:
    from dejarun.importing.importer import ImportedRun, Importer
    from dejarun.importing.records import Record

_MOST_LINES = 20


def import_(
    ctx: typer.Context,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Exports, folders of them, or - for standard input. By default, traces.sources.",
        ),
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="File every run under this agent.")
    ] = None,
    failed: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="Scores that mean failure, as in 'user-feedback < 1'."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Make traces of the runs that OpenTelemetry, Langfuse or LangSmith exported."""
    from dejarun.cli.lookup import trace_lookup
    from dejarun.config.score_rule import ScoreRule
    from dejarun.importing.importer import Importer

    try:
        rules = [ScoreRule.parse(rule) for rule in failed or ()]
    except ValueError as error:
        raise ConfigError(f"--failed: {error}") from None
    loaded = deployment(ctx, required=False)
    folder = trace_lookup(ctx, loaded).folder
    runs: dict[str, ImportedRun] = {}
    importer = Importer(loaded, folder, agent, rules, lambda run: runs.update({run.id: run}))
    try:
        files = _files(paths or [], folder.location)
        with console.progress("Importing") as progress:
            records = _records(files, importer.tally.problems, progress)
            importer.add_all(records, lambda done, total: progress(50 + 50 * done // total, 100))
    except OSError as error:
        raise TraceError(
            f"{folder.location}: {error.strerror}. Import again once that is fixed."
        ) from None
    problems = importer.tally.problems
    for problem in problems[:_MOST_LINES]:
        console.note(without_secrets(ctx, problem))
    if len(problems) > _MOST_LINES:
        console.note(f"{plural(len(problems) - _MOST_LINES, 'more record')} could not be read.")
    if as_json:
        console.print_json({"runs": list(runs.values())})
    else:
        _summarise(ctx, importer, list(runs.values()))
    for line in _advice(importer):
        (console.note if as_json else console.say)(importer.redactor().text(line))
    raise typer.Exit(
        (FAILED if runs else BAD_USAGE) if problems else 0 if runs or not paths else FAILED
    )


def _files(paths: list[Path], traces: str) -> dict[Path, bool]:
    """Each file, and whether it was named. A folder may hold other things than exports."""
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
) -> Iterator["Record"]:
    """Reading is the first half of the progress bar."""
    from dejarun.importing.files import NoExport, read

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


def _summarise(ctx: typer.Context, importer: "Importer", runs: list["ImportedRun"]) -> None:
    tally = importer.tally
    others = {"updated": tally.updated, "already here": tally.known}
    also = "".join(f", {count:,} {what}" for what, count in others.items() if count)
    console.say(f"Imported {plural(tally.new, 'run')}{also}.")
    if not runs:
        return
    counts: dict[str, Counter[str]] = {}
    for run in runs:
        counts.setdefault(run.agent or "", Counter()).update(("runs", run.status, run.fidelity))
    columns = ("runs", "failed", "exact", "rebuilt", "unusable")
    rows = ([agent, *(f"{each[name]:,}" for name in columns)] for agent, each in counts.items())
    console.table(["AGENT", *map(str.upper, columns)], rows)
    lacks = Counter((run.fidelity, what) for run in runs for what in run.missing)
    for (fidelity, what), count in lacks.most_common(_MOST_LINES):
        console.say(f"Missing from {plural(count, f'{fidelity} run')}: {what}.")
    if tally.new and any(run.fidelity != "unusable" for run in runs):
        console.say(f"To watch the model with them, run: {command(ctx, 'init')} --provider URL")


def _advice(importer: "Importer") -> Iterator[str]:
    tally = importer.tally
    names = ", ".join(
        f"{name} ({count:,})" for name, count in tally.scores.most_common(_MOST_LINES)
    )
    if tally.not_agents:
        yield f"Passed over {plural(tally.not_agents, 'trace')} with no model, tool or agent span."
    if tally.stray_scores:
        yield f"Passed over {plural(tally.stray_scores, 'score')} of no run that is here."
    if names and not importer.rules:
        yield (
            f"Scores found: {names}. To say which are failures, import again with a rule such as: "
            f"--failed '{tally.scores.most_common(1)[0][0]} < 1'"
        )
    for rule in importer.rules:
        if rule.name not in tally.scores:
            there = f"Scores found: {names}." if names else "Scores are often exported apart."
            yield f'No score is named "{rule.name}". {there}'

"""dejarun run."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dejarun.cli.app import deployment
from dejarun.cli.render import console, summary
from dejarun.errors import ConfigError
from dejarun.results import JobResult, exit_status
from dejarun.text import composed

if TYPE_CHECKING:
    from dejarun.config import Deployment
    from dejarun.context import Selection
    from dejarun.jobs import Runner

Timed = tuple[JobResult, float]


def run(
    ctx: typer.Context,
    jobs: Annotated[
        list[str] | None, typer.Argument(metavar="JOB", help="By default, every job.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write them as JUnit XML.")
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Try this case alone, outside drift history and alerts."),
    ] = None,
    repeat: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10_000, help="Try each eval case N times, likewise."),
    ] = None,
    no_store: Annotated[
        bool, typer.Option("--no-store", help="Use no history, store nothing and alert nobody.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show every case and finding.")
    ] = False,
) -> None:
    """Run jobs once, store the results and deliver alerts."""
    from dejarun.context import Selection
    from dejarun.jobs import Runner

    # Written first, so that CI never reads an earlier run's green file as this one's.
    _write_junit(junit, [], ["dejarun run did not finish. Its output says why."])
    loaded = deployment(ctx)
    names = list(dict.fromkeys(loaded.job(name).name for name in jobs or loaded.jobs))
    selection = Selection(tuple(map(composed, case or ())), repeat) if case or repeat else None
    if selection and len(names) != 1:
        raise ConfigError("--case and --repeat apply to one job. Name it: dejarun run JOB ...")

    if problems := _canary_problems(loaded, names):
        raise ConfigError("\n".join(problems))

    timed: list[Timed] = []
    with Runner(loaded, keep=not no_store) as runner:
        for result, seconds in _run_each(runner, names, selection):
            timed.append((result, seconds))
            if not as_json:
                summary.show_job(result, seconds, everything=verbose)
        troubles = [str(undelivered) for undelivered in runner.deliver()]

    results = [result for result, _ in timed]
    if not results:
        troubles.append(f"There is no job to run. {loaded.how_to_add_a_job}")
    if as_json:
        console.print_json({"jobs": results})
    elif len(results) > 1:
        summary.show_total(results)
    for trouble in troubles:
        console.note(trouble)
    _write_junit(junit, timed, troubles)
    raise typer.Exit(exit_status(results, undelivered=bool(troubles)))


def _canary_problems(loaded: "Deployment", names: list[str]) -> list[str]:
    canaries = [job for job in map(loaded.job, names) if not (job.is_suite or job.unset)]
    if not canaries:
        return []
    from dejarun.canary import validate

    return [problem for job in canaries for problem in validate.problems(job)]


def _run_each(runner: "Runner", names: list[str], selection: "Selection | None") -> Iterator[Timed]:
    for name in names:
        runner.check(name, selection)
    for name in names:
        started = time.monotonic()
        with console.progress(name) as progress:
            result = runner.run(name, selection, progress)
        yield result, time.monotonic() - started


def _write_junit(file: Path | None, timed: list[Timed], troubles: list[str]) -> None:
    if file:
        from dejarun.cli.render import junit

        junit.write(file, timed, troubles)

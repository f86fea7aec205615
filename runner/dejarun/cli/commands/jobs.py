"""The commands that check and run jobs, and report on them."""

import re
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dejarun.cli.app import BAD_USAGE, NO_VERDICT, config_path, deployment
from dejarun.cli.render import console, summary
from dejarun.common.results import JobResult, exit_status
from dejarun.common.text import composed, plural
from dejarun.errors import ConfigError

if TYPE_CHECKING:
    from dejarun.config import Deployment
    from dejarun.jobs import Runner
    from dejarun.runtime.context import Selection


def check(ctx: typer.Context) -> None:
    """List every problem in the deployment, and when each job runs next."""
    from dejarun.config.deployment import DeploymentRedactor
    from dejarun.config.loading import survey
    from dejarun.operations.validate import examine

    loaded, problems = survey(config_path(ctx))
    faults = examine(loaded)
    redactor = DeploymentRedactor(loaded)
    # A failed import's message is the user's own, and can quote anything.
    problems = _by_place([*problems, *map(redactor.text, faults.problems)])
    warnings = _by_place([*loaded.warnings, *map(redactor.text, faults.warnings)])

    if not problems:
        console.table(("Job", "Kind", "Cases", "Schedule", "Next run"), _timetable(loaded))
    for warning in warnings:
        console.warn(warning)
    for problem in problems:
        console.note(problem)
    found = plural(len(problems), "problem") if problems else "No problems"
    console.say(f"\n{found}, {plural(len(warnings), 'warning')}." if warnings else f"\n{found}.")
    raise typer.Exit(BAD_USAGE if problems else 0)


def _by_place(messages: Iterable[str]) -> list[str]:
    def place(message: str) -> tuple[str, int]:
        found = re.match(r"(.*?):(?:(\d+):)? ", message)
        return (found[1], int(found[2] or 0)) if found else (message, 0)

    return sorted(dict.fromkeys(messages), key=place)


def _timetable(loaded: "Deployment") -> Iterator[list[console.Part]]:
    from dejarun.config.deployment import trace_cases
    from dejarun.config.schedules import next_run

    def when(schedule: str | None) -> str:
        if schedule is None:
            return "on request"
        moment = next_run(schedule, datetime.now(UTC), loaded.zone).astimezone(loaded.zone)
        return moment.strftime("%a %Y-%m-%d %H:%M:%S %Z")

    for job in loaded.jobs.values():
        count = len(trace_cases(job) if job.is_suite else job.spec.cases)
        cases = f"{count:,}" + (" + seeded" if getattr(job.spec, "seed", None) else "")
        if job.unset:
            blocked = ("not until its variables are set", "yellow")
            yield [job.name, job.kind, cases, job.written("schedule") or "", blocked]
        else:
            yield [job.name, job.kind, cases, job.spec.schedule or "", when(job.spec.schedule)]
    schedule = loaded.settings.report.schedule
    yield ["(report)", "", "", schedule or "", when(schedule)]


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
    from dejarun.jobs import Runner
    from dejarun.runtime.context import Selection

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
        summary.write_junit(file, timed, troubles)


def report(
    ctx: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole report.")] = False,
) -> None:
    """Write the drift report now, and send its summary."""
    from dejarun.config.yaml.document import shown
    from dejarun.jobs import Runner

    loaded = deployment(ctx)
    with Runner(loaded) as runner:
        try:
            written = runner.report()
        except OSError as error:
            folder = shown(loaded.settings.state / "reports")
            console.note(
                f"{folder}: the report cannot be written ({error.strerror}). "
                "Make room or allow writing there; the next report covers this period too."
            )
            raise typer.Exit(NO_VERDICT) from None
        if as_json:
            console.say(written.json.read_text(encoding="utf-8").rstrip())
        else:
            console.say((written.headline, "bold"), written.summary.removeprefix(written.headline))
            console.say("\n", shown(written.html), ("  (.md and .json beside it)", "dim"))
        undelivered = runner.deliver()
    for waiting in undelivered:
        console.warn(str(waiting))
    if undelivered:
        raise typer.Exit(NO_VERDICT)

"""dejarun check."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import typer

from dejarun.cli.app import BAD_USAGE, config_path
from dejarun.cli.render import console
from dejarun.text import plural

if TYPE_CHECKING:
    from dejarun.config import Deployment


def check(ctx: typer.Context) -> None:
    """List every problem in the deployment, and when each job runs next."""
    from dejarun.config.loading import survey
    from dejarun.config.secrets import DeploymentRedactor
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
    from dejarun.config.cases import trace_cases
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

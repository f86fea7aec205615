"""The commands that set up a deployment and check it."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from dejarun.cli import BAD_USAGE, console
from dejarun.cli.app import argument, config_path, option
from dejarun.common.document import Line, Table
from dejarun.common.text import plural
from dejarun.config import Deployment, loading
from dejarun.config.deployment import DeploymentRedactor, trace_cases
from dejarun.config.document import shown, shown_location
from dejarun.config.schedules import next_run
from dejarun.errors import ConfigError
from dejarun.operations.starter import check_provider, starter_jobs
from dejarun.operations.validate import examine
from dejarun.trace.storage.folder import is_url

_STARTER = Path(__file__).with_name("starter")
_AGENT, _SUITE, _TRACE = "example_agent.py", "suites/example.yaml", "suites/example/order.jsonl"
_TEMPLATES = ("suites/nightly.yaml.example", "canaries/api.yaml.example")


def init(
    ctx: typer.Context,
    folder: Annotated[Path, argument("FOLDER", "Where to put it.")] = Path(),
    provider: Annotated[str | None, option("URL", "The model API that evals may send to.")] = None,
) -> None:
    """Write jobs for the agents in your traces, or else a small example. Overwrites nothing."""

    config = folder / (config_path(ctx) or "config.yaml")
    taken = next(filter(os.path.lexists, (config, config.with_suffix(".yml"))), None)
    loaded = loading.load(taken) if taken else _new_deployment(config)
    if provider is not None:
        check_provider(loaded, provider := provider.strip())
    starter = starter_jobs(loaded, provider, datetime.now(UTC))
    if not starter.agents and provider:
        raise ConfigError(
            f"{shown_location(loaded.settings.traces.dir)} holds no trace to make an eval of, so "
            "nothing was changed. First record a run, or: dejarun import EXPORT"
        )
    if not starter.agents and taken:
        raise ConfigError(
            f"{taken} already exists, so nothing was changed. "
            "To start a second deployment: dejarun init FOLDER"
        )
    if not starter.agents:
        _create_example(config.parent)
    if not taken:
        _create(config, _first_config(loaded))
    for file, text in starter.files.items():
        _create(Path(shown(file)), text)
    if starter.agents and not (starter.files or starter.notes):
        console.say("Each agent in the traces has its jobs, so nothing was changed.")
    if starter.notes:
        console.say("\n" + "\n".join(starter.notes))
    if starter.files and not loaded.settings.alerts:
        console.say(
            f'Nobody is alerted until you name a receiver under "alerts" in {taken or config}.'
        )
    command = shlex.join(
        ["dejarun", *(["--config", str(config)] * (config != Path("config.yaml")))]
    )
    console.say(f"\nNext:\n  {command} check\n  {command} {'serve' if starter.agents else 'run'}")


def _new_deployment(config: Path) -> Deployment:
    """The default deployment, with its traces at DEJARUN_TRACES if that is set."""
    loaded = loading.defaults(config)
    if not (place := os.environ.get("DEJARUN_TRACES")):
        return loaded
    place = place if is_url(place) else os.path.abspath(place)
    traces = loaded.settings.traces.model_copy(update={"dir": place})
    return replace(loaded, settings=loaded.settings.model_copy(update={"traces": traces}))


def _first_config(loaded: Deployment) -> str:
    place = str(loaded.settings.traces.dir).removeprefix(f"{loaded.root}{os.sep}")
    written = place if place.isalpha() else json.dumps(place.replace("${", "$${"))
    return (_STARTER / "config.yaml").read_text().replace("dir: traces", f"dir: {written}")


def _create_example(root: Path) -> None:
    # The example's files only work together, so one taken name leaves all of them out.
    example_fits = not any(os.path.lexists(root / name) for name in (_AGENT, _SUITE, _TRACE))
    for name in _TEMPLATES:
        _create(root / name, (_STARTER / name).read_text())
    if example_fits:
        _create(root / _AGENT, (_STARTER / f"{_AGENT}.txt").read_text())
        _record_example(root)
        _create(root / _SUITE, (_STARTER / _SUITE).read_text())


def _create(file: Path, text: str) -> None:
    if os.path.lexists(file):
        console.say(f"kept     {file}")
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise ConfigError(
            f"{file} cannot be created ({error.strerror}). Choose another folder."
        ) from None
    console.say(f"created  {file}")


def _record_example(root: Path) -> None:
    """Record the example's trace. A copy would not be in this version's format."""

    subprocess.run([sys.executable, "-P", root / _AGENT], check=True, stdout=subprocess.DEVNULL)
    console.say(f"created  {root / _TRACE}")


def check(ctx: typer.Context) -> None:
    """List every problem in the deployment, and when each job runs next."""

    loaded, problems = loading.survey(config_path(ctx))
    faults = examine(loaded)
    redactor = DeploymentRedactor(loaded)
    # A failed import's message is the user's own, and can quote anything.
    problems = _by_place([*problems, *map(redactor.text, faults.problems)])
    warnings = _by_place([*loaded.warnings, *map(redactor.text, faults.warnings)])

    if not problems:
        console.show(Table(("Job", "Kind", "Cases", "Schedule", "Next run"), [*_timetable(loaded)]))
    console.warn(*warnings)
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


def _timetable(loaded: Deployment) -> Iterator[list[Line]]:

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

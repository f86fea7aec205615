"""`dejarun demo`. Every result that it prints comes from the real jobs."""

import json
import os
import shutil
import tempfile
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Annotated, cast

import httpx

from dejarun import config, daemon
from dejarun.canary.cases import cases_of
from dejarun.canary.record import RecordOptions, record_cases
from dejarun.cli.app import (
    flag,
    option,
)
from dejarun.cli.console import say
from dejarun.cli.run import show_job
from dejarun.common.results import (
    JobResult,
)
from dejarun.common.text import shorten
from dejarun.config.schedules import next_run
from dejarun.demo.world import World, open_world
from dejarun.errors import ConfigError
from dejarun.importing import files
from dejarun.importing.importer import Importer
from dejarun.jobs import Runner
from dejarun.operations.starter import starter_jobs
from dejarun.trace import storage
from dejarun.workers.interface import OpenWorkers
from dejarun.workers.local import LocalWorkers

QUESTIONS = {
    "orders": "I am customer C-9. What have I ordered?",
    "tracking": "Where is parcel P-123?",
    "lockers": "Are there lockers in Porto?",
    "refund": "Please refund order A-200.",
    "unasked-refund": "I am customer C-7. What have I ordered?",
}
_EXPORTED = [
    *(f"Has P-{number} left the depot?" for number in (1, 22, 333, 4444, 55555)),
    *(f"Any lockers in {city}?" for city in ("Braga", "Faro", "Lisbon", "Sintra", "Viseu")),
]
NIGHTS = 30
_DAY, _MORNING = timedelta(days=1), "0 6 * * *"
REPLAY, EVAL, CANARY, DIRECT = "support", "support-eval", "carrier", "helpdesk-model"
_LABEL = "Demo: the real jobs, run on a simulated calendar against a loopback shop and carrier."


def demo(
    model_url: Annotated[
        str | None, option("URL", "An OpenAI-compatible server. Key: EXAMPLE_MODEL_KEY.")
    ] = None,
    model: Annotated[str, option("NAME", "Its model's name.")] = "support",
    folder: Annotated[
        Path | None, option("DIR", "Where to work. By default, a temporary folder.", "--dir")
    ] = None,
    serve: Annotated[bool, flag("--serve", "Leave the daemon running.")] = False,
) -> None:
    """See the whole story on loopback, with no key and no network."""
    folder = (folder or Path(tempfile.mkdtemp(prefix="dejarun-demo-"))).absolute()
    copy_deployment(folder)
    if model_url:
        say(f'The model is "{model}" at the server that you named.')
    else:
        say("The model is a scripted stand-in. For a real one, give --model-url.")
    with open_world() as world:
        os.environ.update(_environment(folder, world.url, model_url, model))
        report = _Story(folder, world, scripted=not model_url).tell()
        say(("\nReport: ", "bold"), str(report))
        if serve:
            daemon.serve(
                folder / "config.yaml",
                ready=lambda url: say(f"The daemon is at {url}. Ctrl-C stops it."),
                make_admin=True,
            )


def _environment(folder: Path, world: str, model_url: str | None, model: str) -> dict[str, str]:
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    server = (model_url or world).rstrip("/")
    return {
        "EXAMPLE_URL": world,
        "EXAMPLE_ALERT_URL": f"{world}/alerts",
        "EXAMPLE_MODEL": model,
        "EXAMPLE_MODEL_URL": server if server.count("/") > 2 else f"{server}/v1",
        "DEJARUN_TRACES": str(folder / "traces"),
        "DEJARUN_RECORD": "1",
        "no_proxy": ",".join(filter(None, ["127.0.0.1", direct])),
    }


def copy_deployment(folder: Path) -> None:
    """Copy the example deployment into a folder.

    It is the one at the top of this repository, which the wheel includes.
    """
    package = Path(__file__).parents[1] / "demo"
    source = package / "deployment" if (package / "deployment").is_dir() else package.parents[2]
    remedy = "Give a new folder, or leave --dir out."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty. {remedy}")
    except OSError as error:
        raise ConfigError(f"{folder} cannot be used ({error.strerror}). {remedy}") from None
    for name in ("suites", "canaries"):
        shutil.copytree(source / name, folder / name)
    shutil.copy(source / "config.yaml", folder)


class _Story:
    """The demo's steps, on a simulated calendar."""

    def __init__(self, folder: Path, world: World, *, scripted: bool) -> None:
        self._folder, self._world, self._scripted = folder, world, scripted
        self._steps = count(1)
        self._shift = timedelta()
        self._last_morning = next_run(_MORNING, self._clock() - _DAY, UTC)

    def tell(self) -> Path:
        """Run the whole story, and return the HTML report's path."""
        self._record()
        if self._scripted:
            self._import_another_agent()
        deployment = config.load(self._folder / "config.yaml")
        canary = deployment.job(CANARY)
        record_cases(deployment, canary, cases_of(canary), RecordOptions())
        # One set of workers for every run: the code does not change, and a month must be quick.
        with (
            LocalWorkers(deployment.root)(concurrency=2) as workers,
            Runner(
                deployment, self._clock, cast(OpenWorkers, lambda **_: nullcontext(workers))
            ) as runner,
        ):
            self._replay_and_evaluate(runner)
            self._live_a_month(runner)
            self._move_the_carrier(runner)
            return self._report(runner, NIGHTS)

    def _step(self, title: str) -> None:
        say((f"\n{next(self._steps)}. {title}", "bold cyan"))

    def _run(self, runner: Runner, job: str, night: int) -> JobResult:
        """Run a job at the time that its schedule gives for that night."""
        schedule = runner.deployment.job(job).spec.schedule
        self._set_clock(next_run(schedule, self._morning_after(night - 1), UTC))
        return runner.run(job)

    def _report(self, runner: Runner, night: int) -> Path:
        self._set_clock(self._morning_after(night))
        return runner.report(_LABEL).html

    def _clock(self) -> datetime:
        return datetime.now(UTC) + self._shift

    def _set_clock(self, moment: datetime) -> None:
        self._shift = moment - datetime.now(UTC)

    def _morning_after(self, night: int) -> datetime:
        return self._last_morning - (NIGHTS - night) * _DAY

    def _record(self) -> None:
        from dejarun.demo.agent import answer  # reads the model's name when it is imported

        self._step("Record five production runs")
        traces = storage.open(os.environ["DEJARUN_TRACES"])
        for name, question in QUESTIONS.items():
            self._world.model.refunds_unasked = float(name == "unasked-refund")
            earlier = {run.id for run in traces.list()}
            try:
                answer(question)
            except (httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError) as error:
                raise ConfigError(
                    f"The model gave no chat completion ({type(error).__name__}: {error}).\n"
                    "Check --model-url (it usually ends in /v1), --model and EXAMPLE_MODEL_KEY."
                ) from None
            (run,) = (run for run in traces.list() if run.id not in earlier)
            shutil.copy(run.location, self._folder / "suites" / REPLAY / f"{name}.jsonl")
            say(f"{run.id[:8]}  {run.status:6}  {question}")
            if run.reason:
                say(f"{'':18}{run.reason}")

    def _import_another_agent(self) -> None:
        from dejarun.demo.agent import first_request

        self._step("Import another agent's export, and let init write an eval with no agent")
        export = self._folder / "export.jsonl"
        with export.open("w") as file:
            for question in _EXPORTED:
                run = first_request(question)
                run["messages"].append(self._world.model.complete(run)["choices"][0]["message"])
                print(json.dumps(run), file=file)
        deployment = config.load(self._folder / "config.yaml")
        importer = Importer(deployment, storage.open(deployment.settings.traces.dir), "helpdesk")
        with export.open("rb") as lines:
            importer.add_all(files.read(lines, export.name))
        say(f"Imported {importer.tally.new} runs from {export.name}.")
        suite = deployment.settings.suites / f"{DIRECT}.yaml"
        written = starter_jobs(deployment, f"{self._world.url}/v1", self._clock())
        suite.write_text(written.files[suite])
        say(f"suites/{suite.name} sends their requests to the model each night.")

    def _replay_and_evaluate(self, runner: Runner) -> None:
        refunds = len(self._world.refunds)
        self._step("Did our code change? Replay them, with no model and no network")
        show_job(self._run(runner, REPLAY, 1), None)
        self._step("Does the failure happen again? Ask the live model, with recorded tools")
        self._world.model.refunds_unasked, self._world.model.skips_tool = 0.95, 0.03
        # A real model is asked only this once, so its result is dated for the last report.
        show_job(self._run(runner, EVAL, 1 if self._scripted else NIGHTS), None)
        if self._scripted:
            show_job(self._run(runner, DIRECT, 1), None)
        more = len(self._world.refunds) - refunds
        say(f"Refunds at the shop: {refunds} while recording, {more} since.")

    def _live_a_month(self, runner: Runner) -> None:
        self._step(f"Run the jobs nightly for {NIGHTS} days of a simulated calendar")
        if not self._scripted:
            say("The eval sits this out, so as not to spend your model's tokens.")
        self._run(runner, CANARY, 1)
        for night in range(2, NIGHTS):
            if self._scripted:
                self._move_the_model(night)
            for job in (REPLAY, EVAL, DIRECT, CANARY) if self._scripted else (REPLAY, CANARY):
                self._run(runner, job, night)
            self._deliver(runner, f"night {night}")
        self._report(runner, NIGHTS - 1)

    def _move_the_model(self, night: int) -> None:
        model = self._world.model
        if night == 7:
            say(f"Night {night}: the provider ships a better model.")
            model.version, model.refunds_unasked = "support-2", 0.05
        if night == 25:
            say(f"Night {night}: the model gets worse, and keeps its name.")
            model.refunds_unasked, model.skips_tool = 0.6, 0.3

    def _move_the_carrier(self, runner: Runner) -> None:
        self._step("Did the world change? The carrier drops a field and edits robots.txt")
        del self._world.parcel["eta"]
        self._world.robots = "User-agent: ShopAgent\nDisallow: /carrier/lockers\n"
        if self._scripted:
            self._run(runner, EVAL, NIGHTS)
            self._run(runner, DIRECT, NIGHTS)
        for job in (REPLAY, CANARY):
            show_job(self._run(runner, job, NIGHTS), None)
        self._deliver(runner, f"night {NIGHTS}")

    def _deliver(self, runner: Runner, when: str) -> None:
        for undelivered in runner.deliver():
            say(str(undelivered))
        while self._world.alerts:
            alert = self._world.alerts.pop(0)
            subject = "/".join(filter(None, [alert["job"], alert["case"]]))
            what = "".join(f": {finding['message']}" for finding in alert["findings"][:1])
            say(shorten(f"Webhook, {when}: {alert['state']} {subject}{what}", 240))

"""The commands to start with: init and demo."""

import os
import shlex
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from dejarun.cli.app import config_path
from dejarun.cli.render import console, summary
from dejarun.common.results import JobResult
from dejarun.errors import ConfigError

_STARTER = Path(__file__).with_name("starter")
_AGENT, _SUITE, _TRACE = "example_agent.py", "suites/example.yaml", "suites/example/order.jsonl"
_TEMPLATES = ("suites/nightly.yaml.example", "canaries/api.yaml.example")


def init(
    ctx: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to put it.")] = Path(),
    provider: Annotated[
        str | None, typer.Option(metavar="URL", help="The model API that evals may send to.")
    ] = None,
) -> None:
    """Write jobs for the agents in your traces, or else a small example. Overwrites nothing."""
    from dejarun.config import loading
    from dejarun.config.yaml.document import shown, shown_location
    from dejarun.operations.starter import check_provider, starter_jobs

    config = folder / (config_path(ctx) or "config.yaml")
    taken = next(filter(os.path.lexists, (config, config.with_suffix(".yml"))), None)
    loaded = loading.load(taken) if taken else loading.defaults(config)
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
        _create(config, (_STARTER / "config.yaml").read_text())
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
    import subprocess

    subprocess.run([sys.executable, "-P", root / _AGENT], check=True, stdout=subprocess.DEVNULL)
    console.say(f"created  {root / _TRACE}")


def demo(
    model_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An OpenAI-compatible server. Key: EXAMPLE_MODEL_KEY."),
    ] = None,
    model: Annotated[str, typer.Option(metavar="NAME", help="Its model's name.")] = "support",
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Where to work. By default, a temporary folder."),
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Leave the daemon running.")] = False,
) -> None:
    """See the whole story on loopback, with no key and no network."""
    from dejarun import daemon
    from dejarun.demo.story import Story, copy_deployment
    from dejarun.demo.world import open_world

    folder = (folder or Path(tempfile.mkdtemp(prefix="dejarun-demo-"))).absolute()
    copy_deployment(folder)
    if model_url:
        console.say(f'The model is "{model}" at the server that you named.')
    else:
        console.say("The model is a scripted stand-in. For a real one, give --model-url.")
    with open_world() as world:
        os.environ.update(_environment(folder, world.url, model_url, model))
        report = Story(folder, world, _Narrator(), scripted=not model_url).tell()
        console.say(("\nReport: ", "bold"), str(report))
        if serve:
            daemon.serve(folder / "config.yaml", ready=_announce, make_admin=True)


def _announce(url: str) -> None:
    console.say(f"The daemon is at {url}. Ctrl-C stops it.")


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


class _Narrator:
    def __init__(self) -> None:
        self._steps = 0

    def step(self, title: str) -> None:
        self._steps += 1
        console.say((f"\n{self._steps}. {title}", "bold cyan"))

    def line(self, text: str) -> None:
        console.say(text)

    def result(self, result: JobResult) -> None:
        summary.show_job(result, None, everything=False)

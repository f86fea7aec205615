"""dejarun init."""

import os
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from dejarun.cli.app import config_path
from dejarun.cli.render import console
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
            f"{shown_location(loaded.settings.traces.dir)} holds no trace to make an eval of, so nothing "
            "was changed. First record a run, or: dejarun import EXPORT"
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

"""dejarun init."""

import os
import sys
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
) -> None:
    """Start a deployment, with a small example. Overwrites nothing."""
    config = folder / (config_path(ctx) or "config.yaml")
    root = config.parent
    for taken in (config, config.with_suffix(".yml")):
        if os.path.lexists(taken):
            raise ConfigError(
                f"{taken} already exists, so nothing was changed. "
                "To start a second deployment: dejarun init FOLDER"
            )
    # The example's files only work together, so one taken name leaves all of them out.
    example_fits = not any(os.path.lexists(root / name) for name in (_AGENT, _SUITE, _TRACE))
    for name in _TEMPLATES:
        _create(root / name, name)
    if example_fits:
        _create(root / _AGENT, f"{_AGENT}.txt")
        _record_example(root)
        _create(root / _SUITE, _SUITE)
    _create(config, "config.yaml")

    import shlex

    command = shlex.join(
        ["dejarun", *(["--config", str(config)] * (config != Path("config.yaml")))]
    )
    console.say(f"\nNext:\n  {command} check\n  {command} run")


def _create(file: Path, starter: str) -> None:
    if os.path.lexists(file):
        console.say(f"kept     {file}")
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as stream:
            stream.write((_STARTER / starter).read_bytes())
    except OSError as error:
        raise ConfigError(
            f"{file} cannot be created ({error.strerror}). Choose another folder."
        ) from None
    console.say(f"created  {file}")


def _record_example(root: Path) -> None:
    """Recorded and not copied, so that the trace is in this version's format."""
    import subprocess

    subprocess.run([sys.executable, "-P", root / _AGENT], check=True, stdout=subprocess.DEVNULL)
    console.say(f"created  {root / _TRACE}")

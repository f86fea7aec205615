"""The options that commands share, and the deployment that a command works on."""

import os
import shlex
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from dejarun.cli import console
from dejarun.common.durations import parse_duration
from dejarun.config import Deployment, loading
from dejarun.config.deployment import DeploymentRedactor
from dejarun.errors import ConfigError


def argument(metavar: str, help: str | None = None, **more: Any) -> Any:
    return typer.Argument(metavar=metavar, help=help, **more)


def option(metavar: str, help: str, *names: str, **more: Any) -> Any:
    """Declare an option that takes a value.

    Give `names` if the metavar is the option's own name. Some versions of typer would otherwise
    spell the option in capitals, as --JOB.
    """
    return typer.Option(*names, metavar=metavar, help=help, **more)


def flag(names: str, help: str) -> Any:
    return typer.Option(*names.split(), help=help)


Json = Annotated[bool, flag("--json", "Print JSON.")]
Markdown = Annotated[bool, flag("--markdown", "Print Markdown, for a pull request.")]
Verbose = Annotated[bool, flag("--verbose -v", "Show every case, and cut nothing short.")]
By = Annotated[str | None, option("NAME", "Who is doing this.", envvar=["USER", "USERNAME"])]
TraceId = Annotated[str, argument("TRACE", "A path, or an id's start.")]


def duration(name: str, given: str | None) -> timedelta:
    try:
        return parse_duration(given)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def ago(name: str, given: str | None) -> datetime | None:
    """The time that long ago, or None if the option was not given."""
    return datetime.now(UTC) - duration(name, given) if given else None


def one_format(as_json: bool, markdown: bool) -> None:
    if as_json and markdown:
        raise ConfigError("Give --json or --markdown, not both.")


def config_path(ctx: typer.Context) -> Path | None:
    """The path that was given with --config, if any."""
    return ctx.meta.get("config")


def command(ctx: typer.Context, *words: str) -> str:
    """Spell out a command to suggest, which reads the same configuration as this one."""
    path = config_path(ctx)
    return shlex.join(["dejarun", *(["--config", str(path)] if path else []), *words])


def deployment(ctx: typer.Context, *, required: bool = True) -> Deployment:
    """Load the deployment. Unless it is required, no config.yaml means the defaults and no jobs."""
    found = required or _has_config(ctx)
    return _in_use(ctx, loading.load(config_path(ctx)) if found else loading.defaults())


def despite_problems(ctx: typer.Context, *, sound_settings: bool = False) -> Deployment:
    """Load the deployment, and only warn of its problems, so that a typo hides no trace.

    Faulty parts are left out, so never run a job from the result. Pass `sound_settings` if the
    command depends on the redaction rules.
    """
    if not _has_config(ctx):
        return loading.defaults()
    loaded, problems = loading.survey(config_path(ctx), sound_settings=sound_settings)
    console.warn(*problems)
    return _in_use(ctx, loaded)


def traces_location(ctx: typer.Context, loaded: Deployment) -> str:
    """The traces' location: the one in a --config file, else DEJARUN_TRACES, else the default."""
    named = config_path(ctx) and "dir" in loaded.settings.traces.model_fields_set
    return (None if named else os.environ.get("DEJARUN_TRACES")) or str(loaded.settings.traces.dir)


def _has_config(ctx: typer.Context) -> bool:
    return bool(config_path(ctx)) or any(map(os.path.lexists, ("config.yaml", "config.yml")))


def _in_use(ctx: typer.Context, loaded: Deployment) -> Deployment:
    ctx.meta["hide"] = lambda text: DeploymentRedactor(loaded).text(text)
    return loaded

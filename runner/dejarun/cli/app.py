"""The root command: global options, the configuration, and how a failure becomes an exit status."""

import os
import shlex
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from dejarun.cli.render import console
from dejarun.common.durations import parse_duration
from dejarun.errors import ConfigError, DejarunError, Divergence, StaleTrace, TraceError

if TYPE_CHECKING:
    from dejarun.config import Deployment

FAILED, BAD_USAGE, NO_VERDICT, INTERRUPTED = 1, 2, 3, 130


@dataclass
class _Session:
    config: Path | None = None
    loaded: "Deployment | None" = None


class _Root(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.Abort, typer.TyperException):
            raise
        except (KeyboardInterrupt, Exception) as error:
            raise typer.Exit(explain(ctx, error)) from None


def explain(ctx: typer.Context, error: KeyboardInterrupt | Exception) -> int:
    """Say why a command stopped, and return its exit status."""
    if isinstance(error, KeyboardInterrupt):
        console.note("Interrupted.")
        return INTERRUPTED
    if isinstance(error, DejarunError):
        console.note(without_secrets(ctx, str(error)))
        return _status_of(error)
    console.note(without_secrets(ctx, _crash_report(error)))
    return NO_VERDICT


app = typer.Typer(
    name="dejarun",
    cls=_Root,
    help="Record agent runs, replay them, and learn when the model or a third party drifts.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        console.say(f"dejarun {version('dejarun')}")
        raise typer.Exit


@app.callback()
def _global_options(
    ctx: typer.Context,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read this file in place of ./config.yaml.")
    ] = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    ctx.ensure_object(_Session).config = config


def config_path(ctx: typer.Context) -> Path | None:
    """The path that was given with --config, if any."""
    return ctx.ensure_object(_Session).config


def duration_option(name: str, given: str | None) -> timedelta:
    try:
        return parse_duration(given)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def one_format(as_json: bool, markdown: bool) -> None:
    if as_json and markdown:
        raise ConfigError("Give --json or --markdown, not both.")


def command(ctx: typer.Context, *words: str) -> str:
    """Spell out a command to suggest, which reads the same configuration as this one."""
    path = config_path(ctx)
    return shlex.join(["dejarun", *(["--config", str(path)] if path else []), *words])


def deployment(ctx: typer.Context, *, required: bool = True) -> "Deployment":
    """When not required, a folder with no config.yaml gives the default settings and no jobs."""
    from dejarun.config import loading

    path = config_path(ctx)
    if not (required or path or os.path.lexists("config.yaml") or os.path.lexists("config.yml")):
        return loading.defaults()
    loaded = ctx.ensure_object(_Session).loaded = loading.load(path)
    return loaded


def without_secrets(ctx: typer.Context, text: str) -> str:
    from dejarun.config.deployment import DeploymentRedactor

    loaded = ctx.ensure_object(_Session).loaded
    return DeploymentRedactor(loaded).text(text) if loaded else text


def _status_of(error: DejarunError) -> int:
    if isinstance(error, Divergence | StaleTrace):
        return FAILED
    return BAD_USAGE if isinstance(error, ConfigError | TraceError) else NO_VERDICT


def _crash_report(error: Exception) -> str:
    import traceback

    if os.environ.get("DEJARUN_DEBUG"):
        return "".join(traceback.format_exception(error)).rstrip()
    what = "".join(traceback.format_exception_only(error)).strip()
    return f"dejarun could not finish: {what}\nSet DEJARUN_DEBUG=1 to see the traceback."

"""The `dejarun` command: its subcommands, and how a failure becomes an exit status."""

import atexit
import gc
import os
import traceback
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from dejarun.cli import console
from dejarun.errors import ConfigError, DejarunError, Divergence, StaleTrace, TraceError

FAILED, BAD_USAGE, NO_VERDICT, INTERRUPTED = 1, 2, 3, 130

# Each command's function or group, and its line in --help. Its module is imported only when the
# command is given, so that no command waits for another's libraries.
COMMANDS = {
    "demo": ("demo.demo", "See the whole story on loopback."),
    "import": ("importing.import_", "Make traces of another tool's export."),
    "init": ("start.init", "Write a deployment, or the jobs that it lacks."),
    "check": ("start.check", "List every problem in the deployment."),
    "run": ("run.run", "Run jobs once."),
    "compare": ("changes.compare", "Try another model, prompt or commit."),
    "bisect": ("changes.bisect", "Find the commit that broke a replay."),
    "report": ("run.report", "Write the drift report now."),
    "serve": ("daemon.serve", "Run jobs on their schedules, and serve the pages."),
    "worker": ("daemon.worker", "Run a cluster's tasks."),
    "replay": ("replay.replay", "Replay one trace, where a debugger can follow it."),
    "promote": ("suites.promote", "Copy traces into a suite."),
    "refresh": ("suites.refresh", "Record a suite's cases again."),
    "traces": ("traces.app", "Find, read, compare and mark recorded runs."),
    "canary": ("canary.app", "Make canaries, and record their baselines."),
    "alerts": ("alerts.app", "List, acknowledge, silence and accept alerts."),
    "database": ("daemon.app", "Work with the history's database."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. It always ends by raising SystemExit."""
    if arguments is None:  # the process is ours
        gc.set_threshold(20_000)  # collect less often, as most objects belong to libraries
        atexit.register(gc.freeze)  # collecting the libraries' objects at exit takes 0.2 s or more
    root(arguments, prog_name="dejarun")


@cache
def load(name: str) -> Any:
    """Import one of COMMANDS, and build it."""
    place, summary = COMMANDS[name]
    module, _, attribute = place.partition(".")
    found = getattr(import_module(f"dejarun.cli.{module}"), attribute)
    holder = typer.Typer(rich_markup_mode=None)
    if isinstance(found, typer.Typer):
        holder.add_typer(found, name=name, help=summary, no_args_is_help=True)
    else:
        holder.command(name)(found)
    return typer.main.get_group(holder).commands[name]


class _Root(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, _, rest = super().resolve_command(ctx, args)
        return name, name and load(name), rest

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
        said = str(error)
    elif os.environ.get("DEJARUN_DEBUG"):
        said = "".join(traceback.format_exception(error)).rstrip()
    else:
        what = "".join(traceback.format_exception_only(error)).strip()
        said = f"dejarun could not finish: {what}\nSet DEJARUN_DEBUG=1 to see the traceback."
    console.note(without_secrets(ctx, said))
    if isinstance(error, Divergence | StaleTrace):
        return FAILED
    return BAD_USAGE if isinstance(error, ConfigError | TraceError) else NO_VERDICT


def without_secrets(ctx: typer.Context, text: str) -> str:
    """Hide the configuration's secrets in a text, if the command has loaded one."""
    return str(ctx.meta.get("hide", str)(text))


root = typer.Typer(
    name="dejarun",
    cls=_Root,
    help="Record agent runs, replay them, and learn when the model or a third party drifts.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, (_, _summary) in COMMANDS.items():  # stubs for --help; `load` builds the real ones
    root.command(_name, help=_summary)(lambda: None)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        console.say(f"dejarun {version('dejarun')}")
        raise typer.Exit


@root.callback()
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
    ctx.meta["config"] = config

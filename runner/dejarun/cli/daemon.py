"""The commands that run the daemon and its workers, and move its database."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dejarun import daemon
from dejarun.cli import console
from dejarun.cli.app import argument, config_path, deployment, flag, option
from dejarun.common.text import plural
from dejarun.errors import ConfigError


def serve(
    ctx: typer.Context,
    link: Annotated[
        bool, flag("--link", "Only print the link that signs in to the pages.")
    ] = False,
) -> None:
    """Run jobs on their schedules, deliver alerts, and serve the status pages.

    SIGHUP or an edited file reloads the configuration. SIGTERM or Ctrl-C lets running jobs end.
    """
    if link:
        console.say(_sign_in_link(ctx))
    elif not daemon.serve(config_path(ctx)):
        # An ordinary exit would wait for the job's threads. Its workers end with this process.
        os._exit(0)


def _sign_in_link(ctx: typer.Context) -> str:
    from dejarun.daemon.web.access import LINK_FILE

    settings = deployment(ctx).settings
    try:
        return (settings.state / LINK_FILE).read_text().strip()
    except FileNotFoundError:
        if settings.web.token:
            raise ConfigError("web.token is set, so give it as the pages' password.") from None
        raise ConfigError("There is no link yet. Start the daemon: dejarun serve") from None
    except OSError as error:
        raise ConfigError(
            f"{error.filename}: {error.strerror}. Ask as the daemon's user."
        ) from None


def worker(
    ctx: typer.Context,
    slots: Annotated[int, option("N", "How many tasks to run at a time.", min=1, max=256)] = 4,
) -> None:
    """Run replay cases and eval trials for a cluster.

    It takes them from the configured broker, and only for the suites in its own configuration.
    """
    from dejarun.workers.interface import require_cluster

    require_cluster()
    from dejarun.daemon.worker import run

    run(config_path(ctx), slots)


app = typer.Typer()


@app.command()
def copy(
    ctx: typer.Context,
    file: Annotated[Path | None, argument("FILE", "By default, the state folder's.")] = None,
) -> None:
    """Copy a SQLite history into the configured PostgreSQL database, which must be empty."""
    from dejarun.store.database import copy_history

    loaded = deployment(ctx)
    if not (url := loaded.settings.database) or url.startswith("sqlite"):
        raise ConfigError(
            f"{loaded.file.name} names no PostgreSQL database to copy into. "
            "Add one, as in: database: postgresql://user@host/name"
        )
    source = file or loaded.settings.state / "dejarun.db"
    counts = copy_history(source, url)
    copied = ", ".join(plural(count, table.removesuffix("s")) for table, count in counts.items())
    console.say(f"Copied {copied}.")
    console.say(f"{source} is kept, and is no longer used.")

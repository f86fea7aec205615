"""`dejarun serve`."""

import os
from typing import Annotated

import typer

from dejarun.cli.app import config_path, deployment
from dejarun.cli.render import console
from dejarun.errors import ConfigError


def serve(
    ctx: typer.Context,
    link: Annotated[
        bool, typer.Option("--link", help="Only print the link that signs in to the pages.")
    ] = False,
) -> None:
    """Run jobs on their schedules, deliver alerts, and serve the status pages.

    SIGHUP or an edited file reloads the configuration. SIGTERM or Ctrl-C lets running jobs end.
    """
    from dejarun import daemon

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

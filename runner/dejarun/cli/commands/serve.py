"""`dejarun serve`."""

import os

import typer

from dejarun.cli.app import config_path


def serve(ctx: typer.Context) -> None:
    """Run jobs on their schedules, deliver alerts, and serve the status pages.

    SIGHUP or an edited file reloads the configuration. SIGTERM or Ctrl-C lets running jobs end.
    """
    from dejarun import daemon

    if not daemon.serve(config_path(ctx)):
        # An ordinary exit would wait for the job's threads. Its workers end with this process.
        os._exit(0)

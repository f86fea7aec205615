"""`dejarun worker`."""

from typing import Annotated

import typer

from dejarun.cli.app import config_path


def worker(
    ctx: typer.Context,
    slots: Annotated[
        int, typer.Option(metavar="N", min=1, max=256, help="How many tasks to run at a time.")
    ] = 4,
) -> None:
    """Run replay cases and eval trials for a cluster.

    It takes them from the configured broker, and only for the suites in its own configuration.
    """
    from dejarun.workers.cluster.extra import require_cluster

    require_cluster()
    from dejarun.daemon.worker import run

    run(config_path(ctx), slots)

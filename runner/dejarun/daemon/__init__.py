"""The daemon, which runs jobs on their schedules and serves the pages."""

from collections.abc import Callable
from pathlib import Path
from threading import Event

__all__ = ["serve"]


def serve(
    config_path: Path | None = None,
    *,
    stop: Event | None = None,
    ready: Callable[[str], object] | None = None,
    make_admin: bool = False,
) -> bool:
    """Run until `stop` is set or, on the main thread, until SIGTERM or SIGINT.

    `ready` is given the address of the pages. Returns False if a job outlasted the drain:
    its threads then keep the process alive. Raises ConfigError or StoreError if it cannot start.
    With `make_admin`, its sign-in link also allows changes.
    """
    from dejarun.daemon.service import run  # slow to import

    return run(config_path, stop or Event(), ready, make_admin)

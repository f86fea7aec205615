"""The `dejarun` command. Each module imports what is slow inside its functions."""

import atexit
import gc
from collections.abc import Sequence

from dejarun.cli.app import app as root
from dejarun.cli.commands import (
    alerts,
    canary,
    changes,
    daemon,
    importing,
    jobs,
    replay,
    start,
    suites,
    traces,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. It always ends by raising SystemExit."""
    if arguments is None:  # the process is ours
        atexit.register(gc.freeze)  # collecting the libraries' objects at exit takes 0.2 s or more
    root(arguments, prog_name="dejarun")


# One line for each command, in the order of --help:
# root.command()(module.function), or root.add_typer(module.app, name="noun").
root.command()(start.demo)
root.command("import")(importing.import_)
root.command()(start.init)
root.command()(jobs.check)
root.command()(jobs.run)
root.command()(changes.compare)
root.command()(changes.bisect)
root.command()(jobs.report)
root.command()(daemon.serve)
root.command()(daemon.worker)
root.command()(replay.replay)
traces.app.command()(traces.mark)
traces.app.command()(traces.unmark)
traces.app.command()(traces.failures)
traces.app.command()(traces.scan)
traces.app.command()(traces.redact)
root.add_typer(traces.app, name="traces")
root.command()(suites.promote)
root.command()(suites.refresh)
root.add_typer(canary.app, name="canary")
root.add_typer(alerts.app, name="alerts")
root.add_typer(daemon.app, name="database")

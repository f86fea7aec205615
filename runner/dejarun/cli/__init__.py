"""The `dejarun` command. Each module imports what is slow inside its functions."""

import atexit
import gc
from collections.abc import Sequence

from dejarun.cli.app import app as root
from dejarun.cli.commands import (
    alerts,
    bisect,
    canary,
    check,
    compare,
    database,
    demo,
    importing,
    init,
    marks,
    promote,
    refresh,
    replay,
    report,
    run,
    scan,
    serve,
    traces,
    worker,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. It always ends by raising SystemExit."""
    if arguments is None:  # the process is ours
        atexit.register(gc.freeze)  # collecting the libraries' objects at exit takes 0.2 s or more
    root(arguments, prog_name="dejarun")


# One line for each command, in the order of --help:
# root.command()(module.function), or root.add_typer(module.app, name="noun").
root.command()(demo.demo)
root.command("import")(importing.import_)
root.command()(init.init)
root.command()(check.check)
root.command()(run.run)
root.command()(compare.compare)
root.command()(bisect.bisect)
root.command()(report.report)
root.command()(serve.serve)
root.command()(worker.worker)
root.command()(replay.replay)
traces.app.command()(marks.mark)
traces.app.command()(marks.unmark)
traces.app.command()(marks.failures)
traces.app.command()(scan.scan)
traces.app.command()(scan.redact)
root.add_typer(traces.app, name="traces")
root.command()(promote.promote)
root.command()(refresh.refresh)
root.add_typer(canary.app, name="canary")
root.add_typer(alerts.app, name="alerts")
root.add_typer(database.app, name="database")

"""The guard: an audit hook that blocks or reports what code does outside any tool."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from dejarun.boundary.core.run import Run
from dejarun.boundary.modes.guarded import GuardedRun


@cache
def install() -> None:
    """An audit hook slows the process and cannot be removed, so it waits until it is needed."""
    from dejarun.boundary.guard import connections, files, loops, processes

    files.prepare()
    processes.prepare()
    handlers: dict[str, Callable[..., None]] = {
        **connections.HANDLERS,
        **files.HANDLERS,
        **loops.HANDLERS,
        **processes.HANDLERS,
    }

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*args)

    sys.addaudithook(audit)


@contextmanager
def watching(run: Run) -> Iterator[None]:
    """Around a run's block: what has no audit event is found by a look before and after."""
    if not (isinstance(run, GuardedRun) and run.holds_writes):
        yield
        return
    from dejarun.boundary.guard import denials, descriptors, effects, files, loops

    loops.check_running(run)
    denials.forget_connection()
    before = descriptors.scan()
    try:
        yield
    except BaseException as error:
        if not run.findings and (denied := denials.denial(error, run.was_recorded)):
            run.findings.append(run.redacted(denied))
        raise
    finally:
        files.report_databases(run)
        descriptors.report_used(run, before)
        effects.report_imports(run)

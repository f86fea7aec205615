"""The guard and the sandbox, which keep a run from causing side effects outside its tools.

The guard is an audit hook that stops what Python code does, and knows its place in the source.
The sandbox, in `sandbox.py`, has the kernel stop the rest. Both follow `policy.py`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

from msgspec.structs import replace

from dejarun.boundary.core.run import Mode


@cache
def install() -> None:
    """Install the guard's audit hook and patches.

    An audit hook slows the process and cannot be removed, so it waits until it is needed.
    """
    import tempfile

    from dejarun.boundary.guard import connections, descriptors, files, processes, unaudited

    with suppress(OSError):
        tempfile.gettempdir()  # now, since finding it writes files and holds a lock
    connections.prepare()
    files.prepare()
    unaudited.prepare()
    processes.prepare()
    handlers: dict[str, Callable[..., None]] = {
        **connections.HANDLERS,
        **files.HANDLERS,
        "socket.__new__": descriptors.note_socket,
        **processes.HANDLERS,
    }

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*args)

    sys.addaudithook(audit)


def is_alone() -> bool:
    """Whether the guard runs without the sandbox, though the user did not turn that off."""
    from dejarun.boundary.guard.denials import Process

    return Process.channel is None and not (Process.policy and Process.policy.is_off)


@contextmanager
def watching(mode: Mode) -> Iterator[None]:
    """Add to a run's findings the denials in this block that raise no audit event."""
    if mode not in mode.answers_to:
        yield
        return
    from dejarun.boundary.guard import connections, denials, descriptors

    (guarded,) = mode.answers_to
    held: Any = nullcontext()
    if denials.Process.policy is None:
        connections.patch_libraries()
        guarded.policy = denials.local_policy(guarded.sandbox)
        held = descriptors.held_back(guarded)
    denials.keep(*denials.from_kernel())
    raised = None
    try:
        with held:
            yield
    except BaseException as error:
        raised = error
        # A dry run has no verdict, so raise the denial in place of SQLite's vague error.
        for finding in [] if mode.run.tape else guarded.findings[:1]:
            if finding.message not in str(error):
                error.add_note(finding.describe())
        raise
    finally:
        if denied := denials.from_kernel(raised):
            denials.add(guarded, denied)
        survived = denials.Process.between_runs
        guarded.notices += [guarded.redacted(replace(each, severity="notice")) for each in survived]

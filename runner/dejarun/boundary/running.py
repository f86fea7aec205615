"""Put a run in force: its scope, the hooks, and for a sealed run the guard."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from dejarun.boundary import guard, hooks
from dejarun.boundary.calls import Activity, Ending
from dejarun.boundary.run import Run
from dejarun.boundary.scope import SCOPE, SEALED_VARIABLE, Scope, started_in_a_replay, strays
from dejarun.boundary.sealed import Blocking, SealedRun

_lock = Lock()
_open: list[Run] = []
_for_good: list[Scope] = []


class _Block(Activity):
    __slots__ = ()

    def _report(self, ending: Ending) -> None:
        self.run.on_block_end()
        self.run.close(ending)


@contextmanager
def running(run: Run) -> Iterator[None]:
    """The run is closed when the block ends, however that happens."""
    hooks.install()
    block = _Block(run)
    token = SCOPE.set(block.scope)
    if run.sealed:
        guard.install()
        _change(run, opened=True)
    try:
        yield
    except BaseException as error:
        block.raised(error)
        raise
    else:
        run.on_block_end()
        run.close()
    finally:
        if run.sealed:
            _change(run, opened=False)
        try:
            SCOPE.reset(token)
        except ValueError:  # left in another context than it was entered in
            SCOPE.set(None)


def _change(run: Run, *, opened: bool) -> None:
    with _lock:
        _open.append(run) if opened else _open.remove(run)
        taker = _open[0] if len(_open) == 1 else None
        if len(_open) > 1:
            why = "it has lost its run, and several replays are open in this process"
            taker = Blocking(why, [other for other in _open if isinstance(other, SealedRun)])
        strays[:] = [Scope(taker)] if taker else _for_good
        if _open:
            os.environ[SEALED_VARIABLE] = str(os.getpid())
        elif not _for_good:
            os.environ.pop(SEALED_VARIABLE, None)


def seal_process(why: str, *, writes_only: bool = False) -> None:
    """From now on, a call outside any run is blocked, where it would have been live."""
    _for_good[:] = [Scope(Blocking(why, writes_only=writes_only), in_agent=True)]
    if not _open:
        strays[:] = _for_good


def _after_fork() -> None:
    global _lock
    _lock = Lock()
    scope = SCOPE.get()
    if scope and scope.run.log:
        scope.run.log.abandon()
    SCOPE.set(None)
    if _open or (scope and scope.run.holds_writes):
        _open.clear()
        seal_process("its process was forked from a replay or a dry run")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
if started_in_a_replay():
    seal_process("its process was started by a replay")

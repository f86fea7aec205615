"""Put a run in force: its scope, the hooks, and for a sealed run the guard."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from dejarun.boundary import guard, hooks
from dejarun.boundary.core.messages import Ending
from dejarun.boundary.core.run import SCOPE, Activity, Run, Scope, strays
from dejarun.boundary.hooks import policy
from dejarun.boundary.modes import children
from dejarun.boundary.modes.children import Seal
from dejarun.boundary.modes.sealed import BlockingRun, SealedRun
from dejarun.results import Finding

_lock = Lock()
_open: list[Run] = []
_lasting: BlockingRun | None = None  # takes the calls outside any run, once the process is sealed


class _Block(Activity):
    def _report(self, ending: Ending) -> None:
        _close(self.run, ending)


@contextmanager
def activate(run: Run) -> Iterator[None]:
    """The run is closed when the block ends, however that happens."""
    hooks.install()
    block = _Block(run)
    token = SCOPE.set(block.scope)
    if run.sealed:
        guard.install()
        _opened(run)
    try:
        policy.refuse_if_unhooked(run)
        yield
    except BaseException as error:
        block.raised(error)
        raise
    else:
        _close(run, None)
    finally:
        if run.sealed:
            with _lock:
                _open.remove(run)
                _route_strays()
        try:
            SCOPE.reset(token)
        except ValueError:  # left in another context than it was entered in
            SCOPE.set(None)


def _close(run: Run, ending: Ending | None) -> None:
    run.on_block_end()
    if run.sealed and (note := children.take_note()):
        remedy = "Start the process inside a @dejarun.tool, or make the call in this one."
        for each in _open_replays():
            each.findings.append(Finding("call_blocked", "breaking", note, remedy=remedy))
    run.close(ending)


def _opened(run: Run) -> None:
    with _lock:
        if not _open:
            children.take_note()  # from a child that outlived its replay
        _open.append(run)
        _route_strays()


def _route_strays() -> None:
    """Say where a call goes that has lost its run, here and in the processes started here."""
    if len(_open) > 1:
        why = "it has lost its run, and several replays are open in this process"
        strays[:] = [Scope(BlockingRun(why, _open_replays()))]
    elif _open:
        strays[:] = [Scope(_open[0])]
    else:
        strays[:] = [Scope(_lasting, in_agent=True)] if _lasting else []
    children.pass_on(Seal(children.own_notes()) if _open else _lasting.seal if _lasting else None)


def _open_replays() -> list[SealedRun]:
    return [run for run in _open if isinstance(run, SealedRun)]


def seal_process(why: str, *, writes_only: bool = False, notes: str | None = None) -> None:
    """From now on, a call outside any run is blocked, here and in the processes started here."""
    global _lasting
    notes = children.own_notes() if notes is None else notes
    _lasting = BlockingRun(why, writes_only=writes_only, notes=notes)
    _route_strays()


def _after_fork() -> None:
    global _lock
    _lock = Lock()
    scope = SCOPE.get()
    if scope and scope.run.recorder:
        scope.run.recorder.abandon()
    SCOPE.set(None)
    if _open or (scope and scope.run.holds_writes):
        _open.clear()
        sent_here = scope and isinstance(scope.run, BlockingRun) and scope.run.seal.notes
        seal = children.inherited()
        notes = sent_here or (seal.notes if seal else "")
        seal_process("its process was forked from a replay or a dry run", notes=notes)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
if _seal := children.inherited():
    seal_process(
        "its process was started by a replay", writes_only=_seal.writes_only, notes=_seal.notes
    )

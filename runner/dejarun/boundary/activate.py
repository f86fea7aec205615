"""Activates a run: sets its scope, and installs the hooks and, if it may not write, the guard."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from threading import Lock, RLock, active_count

from dejarun.boundary import guard, hooks
from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import Outcome, Scope
from dejarun.boundary.core.declarations import Agent, Tool
from dejarun.boundary.core.run import SCOPE, Mode, Run, strays
from dejarun.boundary.core.signature import Signature
from dejarun.boundary.guard.policy import Names, sandbox_of
from dejarun.boundary.hooks import policy
from dejarun.boundary.hooks.frameworks.tools import named_effect
from dejarun.boundary.modes import children
from dejarun.boundary.modes.children import Seal
from dejarun.boundary.modes.record import BlockingMode
from dejarun.boundary.modes.sealed import GuardedMode
from dejarun.common.results import Finding
from dejarun.redaction.escapes import Reading
from dejarun.redaction.rules import Rules, forget_compiled
from dejarun.trace.events import Trace
from dejarun.trace.turns import unanswered_tools

_lock = Lock()
_has_threads = False  # whether the process had threads at the last fork
_open: list[Run] = []
_lasting: BlockingMode | None = None  # takes the calls outside any run in a sealed process
standing_by: list[Scope] = []  # for the calls outside any run, during a marked test's fixtures


@contextmanager
def activate(mode: Mode, allow_commands: Names = (), sandbox_paths: Names = ()) -> Iterator[None]:
    """Activate a mode for the block, and close its run however the block ends."""
    run = mode.run
    if isinstance(mode, GuardedMode):
        mode.sandbox = sandbox_of(allow_commands, sandbox_paths)
    hooks.install()
    token = SCOPE.set(Scope(run))
    if not run.may.write:
        guard.install()
        _opened(run)
    try:
        policy.refuse_if_unhooked(run)
        if isinstance(mode, GuardedMode) and run.tape and guard.is_alone():
            mode.before_model = partial(_refuse_undeclared_tools, run, run.tape.trace)
        with guard.watching(mode):
            yield
    except BaseException as error:
        block = Outcome()
        block.raised(error)
        _close(run, block)
        raise
    else:
        _close(run, None)
    finally:
        if not run.may.write:
            with _lock:
                _open[:] = [each for each in _open if each is not run]
                _route_strays()
        try:
            SCOPE.reset(token)
        except ValueError:  # the block was entered in another context
            SCOPE.set(None)


def _refuse_undeclared_tools(run: Run, trace: Trace) -> None:
    """Block a run whose trace used a tool that nothing declares.

    The guard cannot see all that such a tool does. A framework has declared its own by now.
    """
    for name in unanswered_tools(trace):
        if not (declarations.tools.get(name) or named_effect(run, name)):
            message = f'the model asked for "{name}", which is not declared and would run for real'
            remedy = (
                "Declare it with @dejarun.tool or tools=, and record the run again. "
                f'If it touches nothing outside, list it, as in tools={{"local": ["{name}"]}}.'
            )
            run.mode.on_blocked("call_blocked", message, remedy)


def _close(run: Run, block: Outcome | None) -> None:
    run.mode.on_block_end()
    if not run.may.write and (note := children.take_note()):
        remedy = "Start the process inside a @dejarun.tool, or make the call in this one."
        for each in _guarded():
            each.findings.append(Finding("call_blocked", "breaking", note, remedy=remedy))
    run.close(block)


def _opened(run: Run) -> None:
    with _lock:
        if not _open:
            children.take_note()  # from a child that outlived its replay
        _open.append(run)
        _route_strays()


def _route_strays() -> None:
    """Decide where calls that have lost their run go, in this process and its children."""
    only_dry_runs = all(run.may.go_live for run in _open)
    if len(_open) > 1:
        several = "dry runs" if only_dry_runs else "replays"
        why = f"it has lost its run, and several {several} are open in this process"
        strays[:] = [Scope(BlockingMode(why, _guarded(), writes_only=only_dry_runs).run)]
    elif _open:
        strays[:] = [Scope(_open[0])]
    else:
        strays[:] = [Scope(_lasting.run, in_agent=True)] if _lasting else standing_by
    lasting = _lasting.seal if _lasting else None
    children.pass_on(Seal(children.own_notes(), only_dry_runs) if _open else lasting)


def stand_by(scope: Scope) -> None:
    """Give this scope the calls that belong to no run, on any thread, while no replay is open."""
    with _lock:
        standing_by.append(scope)
        _route_strays()


def stand_down(scope: Scope) -> None:
    with _lock:
        standing_by[:] = [each for each in standing_by if each is not scope]
        _route_strays()


def _guarded() -> list[GuardedMode]:
    return [run.mode for run in _open if isinstance(run.mode, GuardedMode)]


def seal_process(why: str, *, writes_only: bool = False, notes: str | None = None) -> None:
    """Block every later call outside a run, in this process and in those that it starts."""
    global _lasting
    if notes is None:  # a worker, which is about to import the user's code
        notes = children.own_notes()
        guard.install()
    _lasting = BlockingMode(why, writes_only=writes_only, notes=notes)
    _route_strays()


def _before_fork() -> None:
    global _has_threads
    _has_threads = active_count() > 1


def _free_locks() -> None:
    """Replace the locks in a forked child.

    Another thread may have been redacting, and does not exist in the child.
    """
    forget_compiled()
    for kind in (Rules, Reading, Tool, Agent, Signature):
        for each in vars(kind).values():
            if isinstance(each, cached_property):  # which has a lock before Python 3.12
                vars(each)["lock"] = RLock()


def _after_fork() -> None:
    global _lock
    _lock = Lock()
    if _has_threads:
        _free_locks()
    scope = SCOPE.get()
    if scope:
        scope.run.abandon()
    SCOPE.set(None)
    if _open or (scope and not scope.run.may.write):
        _open.clear()
        sent_here = scope and isinstance(scope.run.mode, BlockingMode) and scope.run.mode.seal.notes
        seal = children.inherited()
        notes = sent_here or (seal.notes if seal else "")
        seal_process("its process was forked from a replay or a dry run", notes=notes)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
if _seal := children.inherited():
    seal_process(
        "its process was started by a replay or a dry run",
        writes_only=_seal.writes_only,
        notes=_seal.notes,
    )

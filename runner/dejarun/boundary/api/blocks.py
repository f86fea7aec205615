"""record() and replay(), and what code inside a run can ask of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from dejarun.boundary.activate import activate
from dejarun.boundary.core.messages import StopRun
from dejarun.boundary.core.run import SCOPE, Run, Scope, current_scope
from dejarun.boundary.core.settings import settings
from dejarun.boundary.modes.record import FileRecordRun, RecordRun
from dejarun.boundary.modes.replay import ReplayRun
from dejarun.errors import ConfigError
from dejarun.trace.reader import read_trace
from dejarun.trace.storage.folder import TraceFolder


class CurrentRun:
    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def id(self) -> str:
        return self._run.id


class Replay(CurrentRun):
    _run: ReplayRun

    @property
    def args(self) -> tuple[Any, ...]:
        """The agent's recorded positional arguments."""
        return self._input()[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._input()[1]

    @property
    def misses(self) -> int:
        """Of a loose replay, so far."""
        return self._run.misses

    def _input(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self._run.trace.input
        return given.as_passed(self._run.recorded_arguments()) if given else ((), {})


@contextmanager
def record(path: str | os.PathLike[str], dry_run: bool = False) -> Iterator[CurrentRun]:
    """Record the block to a file. In a dry run, writes return their stubs."""
    scope = current_scope()
    if scope and scope.run.sealed:
        # Code that records itself must not go live by being replayed.
        yield CurrentRun(scope.run)
        return
    run = FileRecordRun(path, dry_run=dry_run or bool(scope and scope.run.dry_run))
    with activate(run):
        yield CurrentRun(run)


@contextmanager
def replay(
    path: str | os.PathLike[str],
    mode: Literal["strict", "loose"] = "strict",
    max_misses: int | None = None,
    dry_run: bool = False,
) -> Iterator[Replay]:
    """Answer the block's calls from a trace. Raises Divergence unless it does just the same."""
    if mode not in ("strict", "loose"):
        raise ConfigError(f'replay: mode is "{mode}". Give "strict" or "loose".')
    if (mode == "loose") != (max_misses is not None) or (max_misses or 0) < 0:
        raise ConfigError(
            'replay: mode="loose" and max_misses go together. '
            "Give the number of calls that may miss the trace, or neither."
        )
    run = ReplayRun(read_trace(path), max_misses=max_misses, dry_run=dry_run)
    with judged(run):
        yield Replay(run)


@contextmanager
def judged(run: ReplayRun) -> Iterator[None]:
    """Run the block, then raise the replay's verdict in place of whatever that raised."""
    try:
        with activate(run):
            yield
    except BaseException as error:
        interrupted = not isinstance(error, Exception | StopRun) and not run.findings
        if not interrupted and (verdict := run.verdict()):
            raise verdict from error
        raise
    if verdict := run.verdict():
        raise verdict


def current_run() -> CurrentRun | None:
    """The run that this code is part of, if any."""
    scope = current_scope()
    return CurrentRun(scope.run) if scope else None


def tag(**labels: object) -> None:
    """Label the current run, to find it later. Does nothing outside a run."""
    if scope := current_scope():
        scope.run.tag({key: _text(value) for key, value in labels.items()})


def fail(reason: str) -> None:
    """Mark the current run as failed, without raising. Does nothing outside a run."""
    if scope := current_scope():
        scope.run.fail(_text(reason), scope.parent)


def mark(id: str, reason: str, call: int | None = None) -> None:
    """Mark a recorded run as failed, from any process. `call` numbers the call that was wrong."""
    scope = current_scope()
    if scope and scope.run.sealed:  # a replay changes nothing, traces included
        return
    # A run with no log, so that requests to an object store belong to no recording or replay.
    aside = RecordRun()
    token = SCOPE.set(Scope(aside))
    try:
        TraceFolder(settings.traces_location()).mark(id, reason, call)
    finally:
        SCOPE.reset(token)
        aside.close()


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()

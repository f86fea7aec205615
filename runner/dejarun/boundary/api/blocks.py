"""The record() and replay() blocks, and the functions for code inside a run."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from random import Random
from typing import Any, Literal

from dejarun.boundary.activate import activate, standing_by
from dejarun.boundary.core.call import OpenCall, Scope, StopRun
from dejarun.boundary.core.run import SCOPE, Run, current_scope, enclosing_scope
from dejarun.boundary.core.settings import settings
from dejarun.boundary.guard.policy import Names
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.record import RecordMode
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.boundary.tape import serve
from dejarun.common.results import Finding
from dejarun.errors import BucketError, ConfigError, TraceError
from dejarun.trace import backlog, storage
from dejarun.trace.reader import read_trace
from dejarun.trace.storage.marks import Expect, mark_file


class CurrentRun:
    """A handle on the current run, for the code inside it."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def id(self) -> str:
        return self._run.id

    def keep(self) -> None:
        """Keep this run's trace, even if sampling did not choose it."""
        self._run.keep()


@contextmanager
def record(
    path: str | os.PathLike[str],
    dry_run: bool = False,
    allow_commands: Names = (),
    sandbox_paths: Names = (),
) -> Iterator[CurrentRun]:
    """Record the block to a file. In a dry run, writes return their stubs."""
    scope = current_scope()
    if scope and not scope.run.may.go_live:
        # Code that records itself must not go live by being replayed.
        yield CurrentRun(scope.run)
        return
    writes_are_held = bool(standing_by or (scope and not scope.run.may.write))
    mode = RecordMode(path, dry_run=dry_run or writes_are_held)
    with activate(mode, allow_commands, sandbox_paths):
        yield CurrentRun(mode.run)


def current_run() -> CurrentRun | None:
    """The run that this code is part of, if any."""
    scope = enclosing_scope()
    return CurrentRun(scope.run) if scope else None


def tag(**labels: object) -> None:
    """Label the current run, to find it later. Does nothing outside a run."""
    if scope := current_scope():
        scope.run.tag({key: _text(value) for key, value in labels.items()})


def fail(reason: str) -> None:
    """Mark the current run as failed, without raising. Does nothing outside a run."""
    if scope := current_scope():
        scope.run.fail(_text(reason), scope.parent)


def mark(
    id: str,
    reason: str,
    call: int | None = None,
    *,
    match: str | Iterable[str] = (),
    expect: Expect = (),
) -> None:
    """Mark a recorded run as failed, from any process.

    `call` numbers the call that was wrong, and `match` names the arguments that made it so.
    `expect` says what a right run does, as in `[{"calls": {"tool": "refund"}}]`.
    """
    scope = current_scope()
    if scope and not scope.run.may.go_live:  # a replay changes nothing, traces included
        return
    backlog.settle(str(id))
    # A run with no recorder, so that requests to an object store belong to no recording or replay.
    aside = Run()
    token = SCOPE.set(Scope(aside))
    try:
        location = storage.open(settings.traces_location()).find_to_mark(id)
        mark_file(location, reason, call, match=match, expect=expect)
    except BucketError as error:
        raise TraceError(f"{error} Then mark the run again.") from None
    finally:
        SCOPE.reset(token)
        aside.close()


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def now() -> datetime:
    """The time, in UTC: real while recording, and the same again in a replay."""
    moment: datetime = _recorded("now", lambda: datetime.now(UTC))
    return moment


def uuid4() -> uuid.UUID:
    made: uuid.UUID = _recorded("uuid4", uuid.uuid4)
    return made


def rng() -> Random:
    """A new generator. Its seed is in the trace, so never use it for secrets."""
    return Random(_recorded("rng", lambda: os.urandom(16).hex()))


def _recorded(name: str, make: Callable[[], Any]) -> Any:
    scope = current_scope()
    if scope is None:
        return make()
    call = scope.run.begin_call(OpenCall("value", name, "read", b"{}"), scope)
    if not call.is_live:
        return serve.result(call)
    value = make()
    call.returned(value)
    return value


class Replay(CurrentRun):
    """A handle on the replay under way, which `replay()` yields."""

    def __init__(self, mode: ReplayMode) -> None:
        super().__init__(mode.run)
        self._mode = mode

    @property
    def args(self) -> tuple[Any, ...]:
        """The agent's recorded positional arguments."""
        return self._input()[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._input()[1]

    @property
    def misses(self) -> int:
        """The number of calls so far that a loose replay found no recording for."""
        return self._mode.misses

    @property
    def notices(self) -> list[Finding]:
        """Findings that do not fail the replay, such as a counted miss. Complete once it ends."""
        return list(self._mode.notices)

    def _input(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self._mode.trace.input
        return given.as_passed(self._mode.recorded_arguments()) if given else ((), {})


@contextmanager
def replay(
    path: str | os.PathLike[str],
    mode: Literal["strict", "loose"] = "strict",
    max_misses: int | None = None,
    dry_run: bool = False,
    allow_commands: Names = (),
    sandbox_paths: Names = (),
) -> Iterator[Replay]:
    """Answer the block's calls from a trace. Raise Divergence if the block departs from it."""
    if mode not in ("strict", "loose"):
        raise ConfigError(f'replay: mode is "{mode}". Give "strict" or "loose".')
    if (mode == "loose") != (max_misses is not None) or (max_misses or 0) < 0:
        raise ConfigError(
            'replay: mode="loose" and max_misses go together. '
            "Give the number of calls that may miss the trace, or neither."
        )
    replayed = ReplayMode(read_trace(path), max_misses=max_misses, dry_run=dry_run)
    try:
        with (
            placeholder_keys(strict=mode == "strict"),
            activate(replayed, allow_commands, sandbox_paths),
        ):
            yield Replay(replayed)
    except BaseException as error:
        interrupted = not isinstance(error, Exception | StopRun) and not replayed.findings
        if not interrupted and (verdict := replayed.verdict()):
            raise verdict from error
        raise
    if verdict := replayed.verdict():
        raise verdict

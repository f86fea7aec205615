"""replay(): answer a block's calls from a trace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from dejarun.boundary.activate import activate
from dejarun.boundary.api.blocks import CurrentRun
from dejarun.boundary.core.call import StopRun
from dejarun.boundary.guard.policy import Names
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.errors import ConfigError
from dejarun.results import Finding
from dejarun.trace.reader import read_trace


class Replay(CurrentRun):
    """What `replay()` gives its block."""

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
        """What did not fail the replay, such as a counted miss. The list is whole once it ends."""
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
    """Answer the block's calls from a trace. Raises Divergence unless it does just the same."""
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

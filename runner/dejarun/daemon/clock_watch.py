"""Notice that the wall clock was set, by comparing it with one that cannot be."""

import time
from collections.abc import Callable

from dejarun.context import Clock

_NOISE = 2.0  # seconds
_LEAP, _DOUBT = 3600.0, 3600.0


class ClockWatch:
    """The steps of the wall clock."""

    def __init__(self, clock: Clock, steady: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._steady = clock, steady
        self._offset = self._read()
        self._doubted_until = 0.0

    def step(self) -> float:
        """Seconds that it has moved since the last call, or 0. Waking from a suspend counts."""
        before, self._offset = self._offset, self._read()
        moved = self._offset - before
        if moved > _LEAP:
            self._doubted_until = self._steady() + _DOUBT
        return moved if abs(moved) > _NOISE else 0.0

    def is_trusted(self) -> bool:
        """Not for an hour after a leap ahead, when everything may look old enough to delete."""
        return self._steady() >= self._doubted_until and self._read() - self._offset <= _LEAP

    def _read(self) -> float:
        return self._clock().timestamp() - self._steady()

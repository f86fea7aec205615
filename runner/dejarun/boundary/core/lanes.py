"""Lanes and workers: which thread, task or greenlet a call was made on."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from threading import get_ident
from typing import Any, NamedTuple


class Worker(NamedTuple):
    """A thread, greenlet or pool's job that was started in a run."""

    code: object  # what it runs
    is_alive: Callable[[], bool]

    @classmethod
    def running(cls, function: Any, is_alive: Callable[[], bool]) -> "Worker":
        function = getattr(function, "func", function)
        return cls(getattr(function, "__code__", type(function)), is_alive)


WORKER: ContextVar[Worker | None] = ContextVar("dejarun_worker", default=None)
LANE: ContextVar[tuple[tuple[int, int], int] | None] = ContextVar("dejarun_lane", default=None)

_lanes = count(1)


def running_asyncio() -> Any:
    """The asyncio module, if its loop is running on this thread. It is never imported for this."""
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio if asyncio and asyncio._get_running_loop() else None
    except AttributeError:  # another thread is importing it
        return None


def current_worker() -> Any:
    """The asyncio task, or else the Worker, that this code runs on."""
    asyncio = running_asyncio()
    return (asyncio and asyncio.current_task()) or WORKER.get()


def current_lane() -> int:
    """Return a number shared by the calls that one thread or task makes for one piece of work."""
    task = asyncio.current_task() if (asyncio := running_asyncio()) else None
    owner, lane = (get_ident(), id(task)), LANE.get()
    if lane is None or lane[0] != owner:
        lane = owner, next(_lanes)
        LANE.set(lane)
    return lane[1]

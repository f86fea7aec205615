"""Lanes: which of a run's threads or tasks a call was made on."""

import sys
from contextvars import ContextVar
from itertools import count
from threading import get_ident
from typing import Any

LANE: ContextVar[tuple[tuple[int, int], int] | None] = ContextVar("dejarun_lane", default=None)

_lanes = count(1)


def running_asyncio() -> Any:
    """The asyncio module, if its loop is running on this thread. It is never imported for this."""
    asyncio = sys.modules.get("asyncio")
    return asyncio if asyncio and asyncio._get_running_loop() else None


def current_lane() -> int:
    """The same for calls made one after another, by one thread or task, on one piece of work."""
    task = asyncio.current_task() if (asyncio := running_asyncio()) else None
    owner, lane = (get_ident(), id(task)), LANE.get()
    if lane is None or lane[0] != owner:
        lane = owner, next(_lanes)
        LANE.set(lane)
    return lane[1]

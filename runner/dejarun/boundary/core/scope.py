"""Which run, and which call in it, the running code belongs to."""

import sys
from contextvars import ContextVar
from itertools import count
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dejarun.boundary.core.messages import OpenCall
    from dejarun.boundary.core.run import Run


class Scope(NamedTuple):
    run: "Run"
    parent: "OpenCall | None" = None
    in_agent: bool = False


SCOPE: ContextVar[Scope | None] = ContextVar("dejarun_scope", default=None)
LANE: ContextVar[tuple[tuple[int, int], int] | None] = ContextVar("dejarun_lane", default=None)

_lanes = count(1)
# Where a call goes when it has lost its run. Empty unless a replay or eval is open.
strays: list[Scope] = []


def current_scope() -> Scope | None:
    scope = SCOPE.get()
    if scope is not None and (not scope.run.closed or scope.run.holds_writes):
        return scope
    return strays[-1] if strays else None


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

"""One event loop for all of a worker's runs, as the agent has in production.

Clients, pools and locks that live in a module belong to the loop that first used them.
"""

import atexit
from collections.abc import Coroutine
from contextvars import copy_context
from threading import local
from typing import Any, TypeVar

T = TypeVar("T")

_kept = local()


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, it leaves no task or generator running. The loop stays open."""
    import asyncio

    if not hasattr(_kept, "runner"):
        _kept.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        atexit.register(_kept.runner.close)
    runner: asyncio.Runner = _kept.runner
    try:
        return runner.run(work, context=copy_context())
    finally:
        runner.run(_end_the_rest(), context=copy_context())


async def _end_the_rest() -> None:
    import asyncio

    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    loop = asyncio.get_running_loop()
    await loop.shutdown_asyncgens()
    loop._asyncgens_shutdown_called = False  # type: ignore[attr-defined]  # or later ones warn

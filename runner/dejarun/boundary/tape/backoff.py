"""Once a replay has diverged, the agent's sleeps are cut short.

An agent that retries whatever fails would otherwise wait out its back-off, and its case would end
as a timeout. Nothing is patched before a process's first divergence.
"""

import sys
import time
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any
from weakref import WeakSet

from dejarun.boundary.core.run import Run, current_scope

_MOMENT = 0.001  # not zero, or a loop that polls would spin
_diverged: WeakSet[Run] = WeakSet()


def skip_sleeps(run: Run) -> None:
    if run in _diverged:
        return
    _diverged.add(run)
    sleeps = [time.sleep, getattr(sys.modules.get("asyncio"), "sleep", None)]
    short = {id(each): _shortened(each) for each in sleeps if each and not _is_short(each)}
    for module in list(sys.modules.values()) if short else ():
        if issubclass(type(module), ModuleType):  # which may have imported it by name
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            if id(names.get("sleep")) in short:
                names["sleep"] = short[id(names["sleep"])]


def _is_short(sleep: Callable[..., Any]) -> bool:
    return hasattr(sleep, "__dejarun_short__")


def _seconds(wanted: float) -> float:
    scope = current_scope()
    is_pointless = scope and scope.run in _diverged and not scope.run.closed
    return min(wanted, _MOMENT) if is_pointless else wanted


def _shortened(sleep: Callable[..., Any]) -> Callable[..., Any]:
    def wait(seconds: float = 0, *args: Any, **kwargs: Any) -> Any:  # as gevent's takes them
        return sleep(_seconds(seconds), *args, **kwargs)

    async def wait_async(delay: float, *args: Any, **kwargs: Any) -> Any:
        return await sleep(_seconds(delay), *args, **kwargs)

    short: Any = wraps(sleep)(wait if sleep is time.sleep else wait_async)
    short.__dejarun_short__ = True
    return short  # type: ignore[no-any-return]

"""Time in a replay: calls that overlapped end in their recorded order, and futile sleeps are cut.

Answered at once, calls would end in the order that they began, and code that takes results as
they come, or leaves work to a background task, would not do what it did while recording.
"""

import sys
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any
from weakref import WeakSet

from dejarun.boundary.core.call import UNFINISHED
from dejarun.boundary.core.lanes import running_asyncio
from dejarun.boundary.core.run import Run, current_scope
from dejarun.net.event_streams import is_stream
from dejarun.trace.events import Call, Trace, is_incidental, is_mcp_upkeep

# Seconds without progress after which today's code is taken not to overlap as the recorded did.
PATIENCE = 0.5
_HEAD_START = 0.002  # for the thread before, to hand on its result
_MOMENT = 0.001  # not zero, or a loop that polls would spin
_real_sleep = time.sleep  # which a test or `skip_sleeps` may replace
_diverged: WeakSet[Run] = WeakSet()

Step = tuple[str, int]  # "asked" or "answered", and the call's number


class Pacer:
    """Holds back each answer until the steps that came before it in the recording are reached."""

    def __init__(self, needs: dict[int, list[Step]]) -> None:
        self._needs = needs
        self._steps: dict[Step, Future[None]] = {
            step: Future() for steps in needs.values() for step in steps
        }
        self._progress = 0

    def reached(self, step: Step) -> None:
        self._progress += 1
        if step in self._steps:
            with suppress(InvalidStateError):
                self._steps[step].set_result(None)

    def give_up(self) -> None:
        for step in self._steps:
            self.reached(step)

    def holds(self, n: int) -> bool:
        return n in self._needs

    def hold(self, n: int) -> None:
        # On a loop's thread, waiting would stop the very tasks that are waited for.
        if n in self._needs and not running_asyncio():
            for step in self._missing(n):
                wait([step], PATIENCE)
            _real_sleep(_HEAD_START)

    async def hold_async(self, n: int) -> None:
        if n in self._needs and (asyncio := running_asyncio()):
            for step in self._missing(n):
                await asyncio.wait([asyncio.wrap_future(step)], timeout=PATIENCE)
            await asyncio.sleep(0)

    def _missing(self, n: int) -> Iterator[Future[None]]:
        for step in map(self._steps.__getitem__, self._needs[n]):
            while not step.done():
                before = self._progress
                yield step
                if self._progress == before:
                    self.give_up()


def pacer_for(trace: Trace) -> Pacer | None:
    """A pacer for the trace, or None if none of its calls overlapped."""
    if not any(call.until for call in trace.calls):
        return None
    ended = {n: place for place, n in enumerate(trace.end_order)}
    needs: dict[int, list[Step]] = {}
    for group in _overlapping(trace):
        numbers, before = [call.n for call in group], None
        for call in sorted(filter(_ends_at_once, group), key=lambda call: ended[call.n]):
            needs[call.n] = [("answered", before.n)] if before else []
            if (last := numbers[bisect_right(numbers, max(call.n, call.until)) - 1]) != call.n:
                needs[call.n].append(("asked", last))
            before = call
    return Pacer(needs) if needs else None


def _overlapping(trace: Trace) -> Iterator[list[Call]]:
    group: list[Call] = []
    reach = 0
    for call in trace.calls:
        if call.parent or call.kind in ("value", "agent") or is_mcp_upkeep(call.kind, call.name):
            continue
        if is_incidental(call):
            continue
        if call.n > reach:
            if len(group) > 1:
                yield group
            group = []
        group.append(call)
        reach = max(reach, call.until)
    if len(group) > 1:
        yield group


def _ends_at_once(call: Call) -> bool:
    """Whether a call ends as soon as it is answered.

    A stream ends when its reader is done, and a call that was given up on never does.
    """
    if call.stream or call.error == UNFINISHED:
        return False
    if call.error and call.error.type == "CancelledError":
        return False
    body = call.result.get("body") if call.kind == "http" and call.result else None
    return not (isinstance(body, str) and is_stream(body))


def skip_sleeps(run: Run) -> None:
    """Shorten sleeps once a run has diverged.

    An agent that retries would otherwise wait out its back-off, and time out.
    """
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

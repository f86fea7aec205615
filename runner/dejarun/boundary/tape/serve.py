"""Give a caller its recorded answer or its stub, in the tool's form and at the recorded pace."""

import inspect
import sys
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import msgspec
from msgspec import Raw

from dejarun.boundary.core.call import UNFINISHED, OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.lanes import running_asyncio
from dejarun.boundary.core.run import Run, current_scope
from dejarun.errors import DejarunError, raise_if_interrupted
from dejarun.net.event_streams import is_stream
from dejarun.trace.codec import decoding, exceptions, values
from dejarun.trace.codec.objects import ClassFinder, loaded_class
from dejarun.trace.events import Call, Effect, Trace, is_incidental, is_mcp_upkeep

# After this many seconds without progress, a replay stops waiting for calls to overlap as recorded.
PATIENCE = 0.5
_HEAD_START = 0.002  # seconds for the previous call's thread to pass on its result
_MOMENT = 0.001  # the length of a shortened sleep; at zero, a polling loop would spin
_real_sleep = time.sleep  # saved, since a test or `skip_sleeps` may replace `time.sleep`
_diverged: WeakSet[Run] = WeakSet()
Step = tuple[str, int]  # "asked" or "answered", and the call's number
_GRACE = 2.0  # an abandoned call is held for this many seconds beyond its recorded time
_setters: WeakKeyDictionary[Run, dict[object, tuple[object, Call]]] = WeakKeyDictionary()
_cancellers: WeakKeyDictionary[Run, dict[int, Callable[[], object]]] = WeakKeyDictionary()


def result(call: OpenCall) -> Any:
    recorded = _recorded(call)
    if recorded is None:
        with _reporting(call):
            value = _call_stub(call)
        call.returned(value)
        return value
    if recorded.returns == "coroutine":
        return result_async(call)
    if recorded.returns:
        return chunks(call) if recorded.returns == "generator" else chunks_async(call)
    if recorded.error or (call.run.tape and call.run.tape.pacer):
        wait_as_recorded(call)
    return _recorded_result(call, recorded)


async def result_async(call: OpenCall) -> Any:
    recorded = _recorded(call)
    if recorded is None:
        with _reporting(call):
            value = _call_stub(call)
            value = await value if inspect.isawaitable(value) else value
        call.returned(value)
        return value
    if recorded.stream:
        return chunks(call) if recorded.returns == "generator" else chunks_async(call)
    await wait_as_recorded_async(call)
    return _recorded_result(call, recorded)


def chunks(call: OpenCall) -> Generator[Any, Any, Any]:
    recorded = _recorded(call)
    if recorded is None:
        with _reporting(call):
            source = _call_stub(call)
        return (yield from _stubbed_chunks(call, source))
    _restore_sets(call, recorded)
    decode = _decoder(call, recorded)
    for count, tree in enumerate(recorded.result or (), 1):
        chunk = decode(tree)
        try:
            sent = yield chunk
        except Exception as thrown:
            came_back = count == len(recorded.result) and _is_recorded_error(thrown, recorded)
            if not call.has_sends or hand_in(call, count, "throw", thrown) or came_back:
                raise
        else:
            if sent is not None:
                hand_in(call, count, "send", sent)
    if recorded.error:
        raise recorded_error(call, recorded)
    if recorded.stream == "closed":
        with call.run.lock:
            call.run.mode.on_read_past_end(call)
    return decode(recorded.returned)


def _is_recorded_error(thrown: Exception, recorded: Call) -> bool:
    """Whether a generator ended with what it was thrown. Python wraps one that ends iteration."""
    is_wrapped = isinstance(thrown, StopIteration | StopAsyncIteration)
    name = "RuntimeError" if is_wrapped else type(thrown).__name__
    return recorded.error is not None and recorded.error.type == name


def _stubbed_chunks(call: OpenCall, stub_result: Any) -> Generator[Any, Any, Any]:
    call.pieces, stubbed = [], []
    with _reporting(call):
        source = iter(stub_result or ())
        try:
            while True:
                stubbed.append(next(source))
                call.yielded(stubbed[-1])
        except StopIteration as stop:
            returned = stop.value
    call.stream_ended("whole", returned)
    for count, chunk in enumerate(stubbed, 1):
        try:
            sent = yield chunk
        except Exception as thrown:
            hand_in(call, count, "throw", thrown)
            raise
        if sent is not None:
            hand_in(call, count, "send", sent)
    return returned


def hand_in(call: OpenCall, count: int, how: Literal["send", "throw"], value: Any) -> bool:
    """Make a call of what a generator tool is sent or thrown after `count` chunks.

    Return whether a stub took it, since a stub catches nothing.
    """
    run, recorded = call.run, _recorded(call)
    if run.closed or not call.has_sends:
        return False
    effect: Effect = "write" if call.effect == "write" else "read"
    step = OpenCall("tool", f"{call.name}.{how}", effect, b"{}", instance=call.instance)
    try:
        given: dict[str, Any] = {"of": Raw(call.args), "after": count}
        # An error's message often holds a time or an id, so only its class is compared.
        given |= _as_sent(call, value) if how == "send" else {"class": type(value).__name__}
        step.args = msgspec.json.encode(given)
    except Exception as error:  # recording never breaks the agent
        raise_if_interrupted(error)
        step.problem = why_not_encoded(error)
    if not recorded:
        step.stub = lambda: True
    scope = current_scope()
    run.begin_call(step, scope if scope and scope.run is run else Scope(run, call.parent, True))
    if not step.is_live:
        return result(step) is True
    step.returned(None)
    if recorded:  # the trace cannot say what the tool would yield next
        with run.lock:
            run.mode.on_read_past_end(call)
    return False


def _as_sent(call: OpenCall, value: Any) -> Any:
    """Encode a sent value without its ignored paths, or name its class if it has no encoding."""
    try:
        return values.encode({"send": value}, None, call.tool.ignore_sent if call.tool else ())
    except values.Unencodable:
        return {"class": type(value).__name__}


async def chunks_async(call: OpenCall) -> AsyncIterator[Any]:
    if (recorded := _recorded(call)) is None:
        with _reporting(call):
            source = _call_stub(call)
            source = await source if inspect.isawaitable(source) else source
            source = [each async for each in source] if hasattr(source, "__aiter__") else source
    elif recorded.until:
        await let_tasks_run()
    served = chunks(call) if recorded else _stubbed_chunks(call, source)
    with suppress(StopIteration):
        chunk = next(served)
        while True:
            try:
                sent = yield chunk
            except Exception as thrown:
                chunk = served.throw(thrown)
            else:
                chunk = served.send(sent)


def _recorded_result(call: OpenCall, recorded: Call) -> Any:
    if recorded.sets:
        _restore_sets(call, recorded)
    if recorded.error:
        raise recorded_error(call, recorded)
    return _decoder(call, recorded)(recorded.result)


def recorded_error(call: OpenCall, recorded: Call) -> BaseException:
    if recorded.error is None:
        return DejarunError(f"call {recorded.n} holds neither a result nor an error")
    restored = call.run.restore(msgspec.to_builtins(recorded.error))
    near = call.tool.signature.namespace if call.tool else None
    return exceptions.rebuild(type(recorded.error)(**restored), recorded.classes, near)


def _decoder(call: OpenCall, recorded: Call) -> Callable[[Any], Any]:
    tool = call.tool
    hint = tool.signature.returns if tool and recorded.classes else None
    finder = ClassFinder(recorded.classes or {}, hint)
    return lambda tree: decoding.decode_with(finder, call.run.restore(tree))


def _restore_sets(call: OpenCall, recorded: Call) -> None:
    if recorded.sets and call.write_sets:
        with call.run.lock:
            sets = decoding.decode(call.run.restore(recorded.sets), _classes(call, recorded))
            call.write_sets(sets, partial(_is_newest, call.run, recorded))


def _classes(call: OpenCall, recorded: Call) -> dict[str, str]:
    """The module of each recorded class. A script that was `__main__` may now be imported."""
    own = call.tool.target.partition(":")[0] if call.tool else ""
    return {
        name: own if module == "__main__" and loaded_class(own, name) else module
        for name, module in (recorded.classes or {}).items()
    }


def _is_newest(run: Run, recorded: Call, holder: object, key: object) -> bool:
    """Whether this call's change to a field is the one to keep.

    Parallel calls replay in any order, and the one that ended last saw the others' changes.
    """
    setters = _setters.setdefault(run, {})
    _, other = setters.get((id(holder), key), (None, recorded))
    pair = sorted((other, recorded), key=lambda call: call.n)
    if other.sets_order > recorded.sets_order and ran_in_parallel(*pair):
        return False
    setters[id(holder), key] = holder, recorded  # held, so that its id is not used again
    return True


def ran_in_parallel(first: Call, second: Call) -> bool:
    if first.until >= second.n:
        return True
    asked_together = first.turn == second.turn > 0 and "model" not in (first.effect, second.effect)
    return asked_together and first.lane != second.lane


def _recorded(call: OpenCall) -> Call | None:
    return call.answer.recorded if call.answer else None


def _call_stub(call: OpenCall) -> Any:
    assert call.answer and call.answer.stub
    return call.answer.stub()


@contextmanager
def _reporting(call: OpenCall) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        call.raised(error)
        raise


def was_cut_short(call: OpenCall) -> bool:
    """Whether the recorded call was cancelled, or was unfinished when its run ended.

    Such a call must be as slow again, or its caller's timeout would not fire.
    """
    return _was_given_up(recorded) if (recorded := _recorded(call)) else False


def _was_given_up(call: Call) -> bool:
    return call.error is not None and (
        call.error == UNFINISHED or call.error.type == "CancelledError"
    )


def wait_as_recorded(call: OpenCall) -> None:
    run, recorded = call.run, _recorded(call)
    if recorded and run.tape and (pacer := run.tape.pacer):
        pacer.hold(recorded.n)
        run.mode.on_answered(call)
        pacer.reached(("answered", recorded.n))
    if recorded and _was_given_up(recorded):
        deadline = time.monotonic() + recorded.ms / 1000 + _GRACE
        while not run.closed and time.monotonic() < deadline:
            time.sleep(0.01)


async def wait_as_recorded_async(call: OpenCall) -> None:
    run, recorded = call.run, _recorded(call)
    if recorded and run.tape and (pacer := run.tape.pacer):
        try:
            await pacer.hold_async(recorded.n)
        finally:
            run.mode.on_answered(call)
            pacer.reached(("answered", recorded.n))
    if recorded and _was_given_up(recorded):
        import asyncio

        if cancel := _cancellers.get(run, {}).pop(recorded.n, None):
            cancel()
        await asyncio.sleep(recorded.ms / 1000 + _GRACE)


def on_waiting(run: Run, recorded: Call, cancel: Callable[[], object]) -> None:
    """Have `cancel` called once the agent waits in this call, to replay what cancelled it."""
    _cancellers.setdefault(run, {})[recorded.n] = cancel


async def let_tasks_run() -> None:
    """Yield to the event loop as real I/O would, so that a new task gets to start."""
    if asyncio := running_asyncio():
        await asyncio.sleep(0)


class Pacer:
    """A gate that holds each answer until the steps that preceded it in the recording are reached.

    Without it, calls would end in the order that they began. Code that takes results as they
    come, or leaves work to a background task, would then not do what it did while recording.
    """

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


def _overlapping(trace: Trace) -> list[list[Call]]:
    """The groups of outermost calls in which each began before an earlier one had ended."""
    groups: list[list[Call]] = []
    reach = 0
    for call in trace.calls:
        is_upkeep = is_mcp_upkeep(call.kind, call.name) or is_incidental(call)
        if not (call.parent or call.kind in ("value", "agent") or is_upkeep):
            if call.n > reach or not groups:
                groups.append([])
            groups[-1].append(call)
            reach = max(reach, call.until)
    return [group for group in groups if len(group) > 1]


def _ends_at_once(call: Call) -> bool:
    """Whether a call ends as soon as it is answered.

    A stream ends when its reader is done, and a call that was given up on never does.
    """
    if call.stream or _was_given_up(call):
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
    long = (each for each in sleeps if each and not hasattr(each, "__dejarun_short__"))
    short = {id(each): _shortened(each) for each in long}
    for module in list(sys.modules.values()) if short else ():
        if issubclass(type(module), ModuleType):  # which may have imported it by name
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            if id(names.get("sleep")) in short:
                names["sleep"] = short[id(names["sleep"])]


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

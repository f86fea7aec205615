"""Give a tool's caller its recorded answer or its stub, in the form that the tool would."""

import inspect
import time
from collections.abc import AsyncIterator, Callable, Generator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from dejarun.boundary.core.call import UNFINISHED, OpenCall
from dejarun.boundary.core.lanes import running_asyncio
from dejarun.boundary.core.run import Run
from dejarun.boundary.tape.index import ran_in_parallel
from dejarun.errors import DejarunError
from dejarun.trace.codec import decoding, exceptions
from dejarun.trace.events import Call

_GRACE = 2.0
_setters: WeakKeyDictionary[Run, dict[tuple[int, object], tuple[object, Call]]] = (
    WeakKeyDictionary()
)
_cancellers: WeakKeyDictionary[Run, dict[int, Callable[[], object]]] = WeakKeyDictionary()


def result(call: OpenCall) -> Any:
    recorded = call.answer.recorded if call.answer else None
    if recorded is None:
        return _stubbed(call)
    if recorded.returns == "coroutine":
        return result_async(call)
    if recorded.returns:
        return chunks(call) if recorded.returns == "generator" else chunks_async(call)
    if recorded.error or (call.run.tape and call.run.tape.pacer):
        wait_as_recorded(call)
    return _recorded_result(call, recorded)


async def result_async(call: OpenCall) -> Any:
    recorded = call.answer.recorded if call.answer else None
    if recorded is None:
        return await _stubbed_async(call)
    if recorded.stream:
        return chunks(call) if recorded.returns == "generator" else chunks_async(call)
    await wait_as_recorded_async(call)
    return _recorded_result(call, recorded)


def chunks(call: OpenCall) -> Generator[Any, Any, Any]:
    recorded = call.answer.recorded if call.answer else None
    if recorded is None:
        return (yield from _stubbed_chunks(call))
    _restore_sets(call, recorded)
    for chunk in recorded.result or ():
        yield _decode(call, recorded, chunk)
    if recorded.error:
        raise recorded_error(call, recorded)
    if recorded.stream == "closed":
        with call.run.lock:
            call.run.mode.on_read_past_end(call)
    return _decode(call, recorded, recorded.returned)


def _stubbed_chunks(call: OpenCall) -> Generator[Any, Any, Any]:
    source, stubbed = iter(_stub_of(call)() or ()), []
    call.pieces = []
    try:
        while True:
            stubbed.append(next(source))
            call.yielded(stubbed[-1])
    except StopIteration as stop:
        returned = stop.value
    call.stream_ended("whole", returned)
    for chunk in stubbed:  # noqa: UP028 (`yield from` a list would refuse a `send`)
        yield chunk
    return returned


async def chunks_async(call: OpenCall) -> AsyncIterator[Any]:
    if call.answer and call.answer.recorded and call.answer.recorded.until:
        await let_tasks_run()
    for chunk in chunks(call):
        yield chunk


def _recorded_result(call: OpenCall, recorded: Call) -> Any:
    if recorded.sets:
        _restore_sets(call, recorded)
    if recorded.error:
        raise recorded_error(call, recorded)
    return _decode(call, recorded, recorded.result)


def recorded_error(call: OpenCall, recorded: Call) -> BaseException:
    if recorded.error is None:
        return DejarunError(f"call {recorded.n} holds neither a result nor an error")
    restored = call.run.restore(msgspec.to_builtins(recorded.error))
    near = call.tool.signature.namespace if call.tool else None
    return exceptions.rebuild(type(recorded.error)(**restored), recorded.classes, near)


def _decode(call: OpenCall, recorded: Call, tree: Any) -> Any:
    tool = call.tool
    hint = tool.signature.returns if tool and recorded.classes else None
    return decoding.decode(call.run.restore(tree), recorded.classes, hint)


def _restore_sets(call: OpenCall, recorded: Call) -> None:
    if recorded.sets and call.write_sets:
        with call.run.lock:
            sets = decoding.decode(call.run.restore(recorded.sets), recorded.classes)
            call.write_sets(sets, partial(_is_newest, call.run, recorded))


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


def _stub_of(call: OpenCall) -> Any:
    return call.answer.stub if call.answer else None


def _stubbed(call: OpenCall) -> Any:
    try:
        value = _stub_of(call)()
    except BaseException as error:
        call.raised(error)
        raise
    call.returned(value)
    return value


async def _stubbed_async(call: OpenCall) -> Any:
    try:
        value = _stub_of(call)()
        value = await value if inspect.isawaitable(value) else value
    except BaseException as error:
        call.raised(error)
        raise
    call.returned(value)
    return value


def _seconds_until_cut_short(call: OpenCall) -> float:
    """How long to delay a recorded call.

    A call that its caller gave up on must be as slow again, or the timeout would not fire.
    """
    recorded = call.answer.recorded if call.answer else None
    error = recorded.error if recorded else None
    if recorded and error and (error == UNFINISHED or error.type == "CancelledError"):
        return recorded.ms / 1000 + _GRACE
    return 0.0


def was_cut_short(call: OpenCall) -> bool:
    return _seconds_until_cut_short(call) > 0


def wait_as_recorded(call: OpenCall) -> None:
    run, recorded = call.run, call.answer and call.answer.recorded
    if recorded and run.tape and (pacer := run.tape.pacer):
        pacer.hold(recorded.n)
        run.mode.on_answered(call)
        pacer.reached(("answered", recorded.n))
    if seconds := _seconds_until_cut_short(call):
        deadline = time.monotonic() + seconds
        while not call.run.closed and time.monotonic() < deadline:
            time.sleep(0.01)


def on_waiting(run: Run, recorded: Call, cancel: Callable[[], object]) -> None:
    """Register how to cancel a call, where what cancelled it is itself being replayed."""
    _cancellers.setdefault(run, {})[recorded.n] = cancel


async def let_tasks_run() -> None:
    """Yield to the event loop as real I/O would, so that a new task gets to start."""
    if asyncio := running_asyncio():
        await asyncio.sleep(0)


async def wait_as_recorded_async(call: OpenCall) -> None:
    run, recorded = call.run, call.answer and call.answer.recorded
    if recorded and run.tape and (pacer := run.tape.pacer):
        try:
            await pacer.hold_async(recorded.n)
        finally:
            run.mode.on_answered(call)
            pacer.reached(("answered", recorded.n))
    if seconds := _seconds_until_cut_short(call):
        import asyncio

        if recorded and (cancel := _cancellers.get(call.run, {}).pop(recorded.n, None)):
            cancel()
        await asyncio.sleep(seconds)

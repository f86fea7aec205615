"""Wrap a function of any of the four kinds, so that it stays that kind."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import partial, wraps
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any

from dejarun.boundary.core.run import SCOPE, Activity, OpenCall, current_scope
from dejarun.boundary.tape import serve

# Gives None outside any run.
Begin = Callable[[tuple[Any, ...], dict[str, Any]], Activity | None]

_DEFERRED = (GeneratorType, AsyncGeneratorType, CoroutineType)
_KINDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def wrap(function: Callable[..., Any], begin: Begin) -> Any:
    called = function if inspect.isroutine(function) else type(function).__call__
    for is_kind, wrapper in (
        (inspect.isasyncgenfunction, _async_generator),
        (inspect.iscoroutinefunction, _coroutine),
        (inspect.isgeneratorfunction, _generator),
    ):
        if is_kind(function) or is_kind(called):
            return wraps(function)(_bound_when_made(wraps(function)(wrapper(function)), begin))
    return wraps(function)(_function(function, begin))


def _bound_when_made(body: Any, begin: Begin) -> Callable[..., Any]:
    """A coroutine or generator belongs to the replay that made it, whenever it starts.

    Only a plain function runs at the call. It is given the flags of `body`'s kind, by which
    `inspect`, and so every framework, tells the kinds apart.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        held = scope is not None and scope.run.holds_writes
        return body(partial(_begin_in, scope, begin) if held else begin, args, kwargs)

    flags = wrapper.__code__.co_flags | body.__code__.co_flags & _KINDS
    code = wrapper.__code__.replace(co_flags=flags)
    return FunctionType(code, globals(), closure=wrapper.__closure__)


def _begin_in(made: Any, begin: Begin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    now = current_scope()
    if now and now.run.holds_writes and (now.run is made.run or not made.run.closed):
        return begin(args, kwargs)
    token = SCOPE.set(made)
    try:
        return begin(args, kwargs)
    finally:
        SCOPE.reset(token)


def _answered(activity: Activity) -> OpenCall | None:
    """The call, if its body must not run."""
    if not isinstance(activity, OpenCall):
        return None
    answer = activity.answer
    return None if answer and (answer.source == "live" or answer.rerun) else activity


def _function(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        activity = begin(args, kwargs)
        if activity is None:
            return function(*args, **kwargs)
        if call := _answered(activity):
            return serve.result(call)
        token = SCOPE.set(activity.scope)
        try:
            value = function(*args, **kwargs)
        except BaseException as error:
            activity.raised(error)
            raise
        finally:
            SCOPE.reset(token)
        return _returned(activity, value)

    return wrapper


def _coroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(begin: Begin, args: Any, kwargs: Any) -> Any:
        activity = begin(args, kwargs)
        if activity is None:
            return await function(*args, **kwargs)
        if call := _answered(activity):
            return await serve.result_async(call)
        return await _awaited(activity, lambda: function(*args, **kwargs))

    return wrapper


async def _awaited(activity: Activity, start: Callable[[], Awaitable[Any]]) -> Any:
    try:
        value = await _await_in_scope(activity, start)
    except BaseException as error:
        await _raised(activity, error)
        raise
    return await _ending(activity, _returned, activity, value)


async def _raised(activity: Activity, error: BaseException) -> None:
    if isinstance(error, Exception):
        await _ending(activity, activity.raised, error)
    else:  # cancelled or closed, so it may not wait
        activity.raised(error)


async def _ending(activity: Activity, end: Callable[..., Any], *args: Any) -> Any:
    activity.is_awaited = True
    try:
        return end(*args)
    finally:
        activity.is_awaited = False
        await activity.finish()


async def _await_in_scope(activity: Activity | None, start: Callable[[], Awaitable[Any]]) -> Any:
    if activity is None:
        return await start()
    token = SCOPE.set(activity.scope)
    try:
        return await start()
    finally:
        try:
            SCOPE.reset(token)
        except ValueError:  # the garbage collector is closing it, from another context
            del token


def _returned(activity: Activity, value: Any) -> Any:
    """What is returned may only start the work: the activity then lasts until that is done."""
    if isinstance(value, _DEFERRED):
        if isinstance(value, CoroutineType):
            activity.returns = "coroutine"
            return _awaited(activity, lambda: value)
        return _stream(activity, value)
    if not isinstance(activity, OpenCall) and hasattr(type(value), "stream_response"):
        body = getattr(value, "body_iterator", None)
        if body is not None:  # Starlette's StreamingResponse
            value.body_iterator = _stream(activity, body)
            return value
    activity.returned(value)
    return value


def _stream(activity: Activity, source: Any) -> Any:
    if isinstance(source, GeneratorType):
        activity.returns, activity.chunks = "generator", []
        return _pass_through(activity, lambda: source)
    activity.returns, activity.chunks = "async_generator", []
    return _async_generator(lambda: source)(lambda args, kwargs: activity, (), {})


def _generator(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(begin: Begin, args: Any, kwargs: Any) -> Generator[Any, Any, Any]:
        activity = begin(args, kwargs)
        if activity is None:
            return (yield from function(*args, **kwargs))
        if call := _answered(activity):
            return (yield from serve.chunks(call))
        return (yield from _pass_through(activity, lambda: function(*args, **kwargs)))

    return wrapper


def _pass_through(activity: Activity, start: Callable[[], Any]) -> Generator[Any, Any, Any]:
    """The scope is in force only while the generator runs, not while its consumer does."""

    def step(method: Callable[..., Any], *args: Any) -> Any:
        token = SCOPE.set(activity.scope)
        try:
            return method(*args)
        finally:
            SCOPE.reset(token)

    activity.chunks = []
    try:
        source = step(start)
        chunk = step(source.send, None)
        while True:
            activity.yielded(chunk)
            try:
                method, sent = source.send, (yield chunk)
            except GeneratorExit:
                step(source.close)
                activity.stream_ended("closed")
                raise
            except BaseException as thrown:
                method, sent = source.throw, thrown
            chunk = step(method, sent)
    except StopIteration as stop:
        activity.stream_ended("whole", stop.value)
        return stop.value
    except BaseException as error:
        activity.raised(error)
        raise


def _async_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(begin: Begin, args: Any, kwargs: Any) -> AsyncGenerator[Any, Any]:
        activity = begin(args, kwargs)
        if activity and (call := _answered(activity)):
            async for chunk in serve.chunks_async(call):
                yield chunk
            return
        if activity:
            activity.chunks = []
        try:
            source = aiter(function(*args, **kwargs))
            step = source.__anext__
            while True:
                chunk = await _await_in_scope(activity, step)
                if activity:
                    activity.yielded(chunk)
                try:
                    sent = yield chunk
                    step = source.__anext__ if sent is None else partial(source.asend, sent)
                except GeneratorExit:
                    if close := getattr(source, "aclose", None):
                        await _await_in_scope(activity, close)
                    if activity:
                        activity.stream_ended("closed")
                    raise
                except BaseException as thrown:
                    step = partial(source.athrow, thrown)
        except StopAsyncIteration:
            if activity:
                await _ending(activity, activity.stream_ended, "whole")
        except BaseException as error:
            if activity:
                await _raised(activity, error)
            raise

    return wrapper

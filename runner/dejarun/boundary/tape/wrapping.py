"""Wrap a plain, async, generator or async generator function so that it stays that kind."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import partial, wraps
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any

from dejarun.boundary.core.call import LIVE, OpenCall
from dejarun.boundary.core.run import SCOPE, current_scope
from dejarun.boundary.tape import serve

# A `Begin` opens a call from a function's arguments. It returns None outside any run.
Begin = Callable[[tuple[Any, ...], dict[str, Any]], OpenCall | None]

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
    """Wrap a coroutine or generator function so its result belongs to the replay that called it.

    Only a plain function runs as soon as it is called, so the wrapper is one. It gets `body`'s code
    flags, by which `inspect`, and so every framework, tells the kinds of function apart.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        held = scope is not None and not scope.run.may.write
        return body(partial(_begin_in, scope, begin) if held else begin, args, kwargs)

    flags = wrapper.__code__.co_flags | body.__code__.co_flags & _KINDS
    code = wrapper.__code__.replace(co_flags=flags)
    return FunctionType(code, globals(), closure=wrapper.__closure__)


def _begin_in(made: Any, begin: Begin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    now = current_scope()
    if now and not now.run.may.write and (now.run is made.run or not made.run.closed):
        return begin(args, kwargs)
    token = SCOPE.set(made)
    try:
        return begin(args, kwargs)
    finally:
        SCOPE.reset(token)


def _is_answered(call: OpenCall) -> bool:
    """Whether the trace or a stub answers in place of the body. An agent's body always runs."""
    answer = call.answer
    return answer is not None and answer.source != "live" and not answer.rerun


def _function(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = begin(args, kwargs)
        if call is None:
            return function(*args, **kwargs)
        if call.answer is not LIVE and _is_answered(call):
            return serve.result(call)
        token = SCOPE.set(call.scope)
        try:
            value = function(*args, **kwargs)
        except BaseException as error:
            call.raised(error)
            raise
        finally:
            SCOPE.reset(token)
        return _returned(call, value)

    return wrapper


def _coroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(begin: Begin, args: Any, kwargs: Any) -> Any:
        call = begin(args, kwargs)
        if call is None:
            return await function(*args, **kwargs)
        if _is_answered(call):
            return await serve.result_async(call)
        return await _awaited(call, lambda: function(*args, **kwargs))

    return wrapper


async def _awaited(call: OpenCall, start: Callable[[], Awaitable[Any]]) -> Any:
    try:
        value = await _await_in_scope(call, start)
    except BaseException as error:
        call.raised(error)
        raise
    return _returned(call, value)


async def _await_in_scope(call: OpenCall | None, start: Callable[[], Awaitable[Any]]) -> Any:
    if call is None:
        return await start()
    call.is_awaited, token = True, SCOPE.set(call.scope)
    try:
        return await start()
    finally:
        try:
            SCOPE.reset(token)
        except ValueError:  # the garbage collector is closing it, from another context
            del token


def _returned(call: OpenCall, value: Any) -> Any:
    """Record what a call returned.

    If that only starts the work, as a coroutine does, the call lasts until the work is done.
    """
    if isinstance(value, _DEFERRED):
        if isinstance(value, CoroutineType):
            call.returns = "coroutine"
            return _awaited(call, lambda: value)
        return _stream(call, value)
    if call.kind == "agent" and hasattr(type(value), "stream_response"):
        body = getattr(value, "body_iterator", None)
        if body is not None:  # Starlette's StreamingResponse
            value.body_iterator = _stream(call, body)
            return value
    call.returned(value)
    return value


def _stream(call: OpenCall, source: Any) -> Any:
    if isinstance(source, GeneratorType):
        call.returns, call.pieces = "generator", []
        return _pass_through(call, lambda: source)
    call.returns, call.pieces = "async_generator", []
    return _async_generator(lambda: source)(lambda args, kwargs: call, (), {})


def _generator(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(begin: Begin, args: Any, kwargs: Any) -> Generator[Any, Any, Any]:
        call = begin(args, kwargs)
        if call is None:
            return (yield from function(*args, **kwargs))
        if _is_answered(call):
            return (yield from serve.chunks(call))
        return (yield from _pass_through(call, lambda: function(*args, **kwargs)))

    return wrapper


def _pass_through(call: OpenCall, start: Callable[[], Any]) -> Generator[Any, Any, Any]:
    """Record a generator as it is read.

    The scope is in force only while the generator runs, not while its consumer does.
    """

    def step(method: Callable[..., Any], *args: Any) -> Any:
        token = SCOPE.set(call.scope)
        try:
            return method(*args)
        finally:
            SCOPE.reset(token)

    call.pieces = []
    try:
        source = step(start)
        chunk = step(source.send, None)
        while True:
            call.yielded(chunk)
            try:
                method, sent = source.send, (yield chunk)
            except GeneratorExit:
                step(source.close)
                call.stream_ended("closed")
                raise
            except BaseException as thrown:
                method, sent = source.throw, thrown
            if sent is not None:
                _hand_in(call, sent, is_thrown=method == source.throw)
            chunk = step(method, sent)
    except StopIteration as stop:
        call.stream_ended("whole", stop.value)
        return stop.value
    except BaseException as error:
        call.raised(error)
        raise


def _hand_in(call: OpenCall, value: Any, *, is_thrown: bool) -> None:
    # A cancellation is chance, and not something that the code chose to give.
    if not is_thrown or isinstance(value, Exception):
        serve.hand_in(call, len(call.pieces or ()), "throw" if is_thrown else "send", value)


def _async_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(begin: Begin, args: Any, kwargs: Any) -> AsyncGenerator[Any, Any]:
        call, served = begin(args, kwargs), None
        if call and _is_answered(call):
            served, call = serve.chunks_async(call), None
        if call:
            call.pieces = []
        try:
            source: Any = served or aiter(function(*args, **kwargs))
            step = source.__anext__
            while True:
                chunk = await _await_in_scope(call, step)
                if call:
                    call.yielded(chunk)
                try:
                    sent = yield chunk
                    step = source.__anext__ if sent is None else partial(source.asend, sent)
                except GeneratorExit:
                    if close := getattr(source, "aclose", None):
                        await _await_in_scope(call, close)
                    if call:
                        call.stream_ended("closed")
                    raise
                except BaseException as thrown:
                    step = partial(source.athrow, thrown)
                    if call:
                        _hand_in(call, thrown, is_thrown=True)
                else:
                    if call and sent is not None:
                        _hand_in(call, sent, is_thrown=False)
        except StopAsyncIteration:
            if call:
                call.stream_ended("whole")
        except BaseException as error:
            if call:
                call.raised(error)
            raise

    return wrapper

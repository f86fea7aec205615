"""Find a case's tool, give it its arguments, and call it to its end."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager, nullcontext
from typing import Any

import msgspec

from dejarun.boundary.core.declarations import Tool
from dejarun.boundary.harness.invoke import load
from dejarun.boundary.harness.loop import run_async
from dejarun.canary.findings import Stopped
from dejarun.canary.tool.mode import Probing, redacted_argument, write_refused
from dejarun.errors import ConfigError
from dejarun.redaction.redactor import holds_stand_in
from dejarun.trace.codec import decoding

# Where frameworks' tool objects keep the function that they were given.
_HOLDERS = ("func", "coroutine", "function", "fn")


class Wanted(msgspec.Struct, kw_only=True):
    tool: str
    setup: str | None
    recorded: dict[str, Any]  # tagged JSON, from a trace
    classes: dict[str, str]
    overrides: dict[str, Any]


class ToolCall:
    """Raises ConfigError or Stopped. What the tool raises is left on the run."""

    def __init__(self, wanted: Wanted, run: Probing) -> None:
        self._wanted, self._run = wanted, run
        found = load(wanted.tool)
        candidates = [found, *(getattr(found, name, None) for name in _HOLDERS)]
        function = next((x for x in candidates if hasattr(x, "__dejarun_tool__")), None)
        if function is None:
            raise ConfigError(f'{wanted.tool} is not marked with @dejarun.tool(effect="read").')
        self._function: Callable[..., Any] = function
        self._tool: Tool = function.__dejarun_tool__
        if self._tool.effect != "read":
            raise write_refused(self._tool.name, self._tool.effect)
        self._setup = load(wanted.setup) if wanted.setup else None

    def __call__(self) -> None:
        wanted, hints = self._wanted, self._tool.signature.annotations
        arguments = {
            name: decoding.decode(tree, wanted.classes, hints.get(name))
            for name, tree in wanted.recorded.items()
        } | wanted.overrides
        try:
            manager = _open(self._setup, arguments) if self._setup else nullcontext()
            is_async = inspect.iscoroutinefunction(self._function)
            if is_async or (self._setup and hasattr(manager, "__aenter__")):
                run_async(self._call_async(manager, arguments))
            else:
                self._call(manager, arguments)
        except (ConfigError, Stopped):
            raise
        except Exception as error:
            raise ConfigError(f"setup raised {type(error).__name__}: {error}") from None

    def _call(self, manager: Any, arguments: dict[str, Any]) -> None:
        with ExitStack() as stack:
            bound = self._bind(arguments, stack.enter_context(manager))
            with self._watched():
                answer = self._function(*bound.args, **bound.kwargs)
                if inspect.isgenerator(answer):
                    list(answer)
                elif inspect.isawaitable(answer) or inspect.isasyncgen(answer):
                    run_async(_finish(answer))

    async def _call_async(self, manager: Any, arguments: dict[str, Any]) -> None:
        async with AsyncExitStack() as stack:
            if hasattr(manager, "__aenter__"):
                supplied = await stack.enter_async_context(manager)
            else:
                supplied = stack.enter_context(manager)
            bound = self._bind(arguments, supplied)
            with self._watched():
                await _finish(self._function(*bound.args, **bound.kwargs))

    @contextmanager
    def _watched(self) -> Iterator[None]:
        run = self._run
        run.watching, run.ending = True, None
        try:
            yield
        except BaseException as error:
            if run.ending is None and run.stop is None:  # a wrapper around the tool raised
                raise ConfigError(f"{self._wanted.tool} did not run: {error!r}") from None
        finally:
            run.watching = False

    def _bind(self, arguments: dict[str, Any], supplied: Any) -> inspect.BoundArguments:
        wanted, known = self._wanted, self._tool.signature
        if supplied is not None and not isinstance(supplied, Mapping):
            if len(known.left_out) != 1:
                raise ConfigError('setup must yield a dict of arguments, as in {"pool": pool}.')
            supplied = dict.fromkeys(known.left_out, supplied)
        given = wanted.overrides | dict(supplied or {})
        for name, tree in wanted.recorded.items():
            if name not in given and name in known.parameters and holds_stand_in(tree):
                raise redacted_argument(f'the recorded argument "{name}"')
        signature = inspect.signature(self._function)
        named = {name: x for name, x in (arguments | given).items() if name in signature.parameters}
        extra = {name: x for name, x in given.items() if name not in signature.parameters}
        bound = inspect.BoundArguments(signature, named)
        try:
            return signature.bind(*bound.args, **bound.kwargs | extra)
        except TypeError as error:
            raise ConfigError(
                f'{wanted.tool} cannot be called ({error}). Correct "args" or "setup".'
            ) from None


def _open(setup: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """As a suite's setup is: with the arguments that it names, or with all of them as one."""
    names = inspect.signature(setup).parameters
    opener = contextmanager(setup) if inspect.isgeneratorfunction(setup) else setup
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values()):
        return opener(**arguments)
    chosen = {name: arguments[name] for name in names.keys() & arguments.keys()}
    return opener(dict(arguments)) if len(names) == 1 and not chosen else opener(**chosen)


async def _finish(answer: Any) -> None:
    if inspect.isawaitable(answer):
        answer = await answer
    if inspect.isasyncgen(answer):
        async for _ in answer:
            pass
    elif inspect.isgenerator(answer):
        list(answer)

"""What the frameworks' hooks share: a tool with no decorator, recorded as if it had one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.declarations import AdoptedTool, ToolEffects
from dejarun.boundary.core.run import Run, current_scope
from dejarun.boundary.tape.wrapping import wrap
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

Function = Callable[..., Any]

_effects: WeakKeyDictionary[Run, list[ToolEffects]] = WeakKeyDictionary()


def adopt_tools(run: Run, effects: ToolEffects) -> None:
    """From now on this run records its frameworks' tools. A later agent's names come first."""
    with run.lock:
        _effects[run] = [effects, *(each for each in _effects.get(run, ()) if each is not effects)]


def named_effect(run: Run, name: str) -> Effect | None:
    return next(filter(None, (each.of(name) for each in _effects.get(run, ()))), None)


def adopting() -> Scope | None:
    """The scope, if its run was started with `tools=`."""
    scope = current_scope()
    return scope if scope and scope.run in _effects else None


def is_decorated(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return any(hasattr(each, "__dejarun_tool__") for each in (function, type(function).__call__))


class Changes(Protocol):
    """What a tool does to its framework's context, which a replay must do in its place."""

    def watch(self) -> Callable[[], dict[str, Any]]:
        """Called before the body. What it returns is called after it, and gives the changes."""

    def restore(self, recorded: dict[str, Any], is_newest: Callable[..., bool]) -> None: ...


class Converter(Protocol):
    """For results that cannot be recorded as they are, or that belong to one call."""

    def to_trace(self, result: Any, bound: dict[str, Any]) -> Any: ...

    def from_trace(self, recorded: Any, bound: dict[str, Any]) -> Any: ...


@dataclass(frozen=True)
class FrameworkTool:
    """A tool as its framework has it."""

    name: str  # as the model knows it
    function: Function  # gives the hash, the target and the type of the result
    hidden: frozenset[str] = frozenset()  # parameters that the framework fills
    schema: Mapping[str, Any] | None = None  # where the function does not show the arguments
    default: Effect = "write"

    def declared(self, effect: Effect) -> AdoptedTool:
        tool = AdoptedTool(self.function, effect, self.name, self.hidden, self.schema)
        declarations.add_adopted(tool)
        return tool

    def _in(self, run: Run) -> AdoptedTool:
        return self.declared(named_effect(run, self.name) or self.default)

    def offer(self, scope: Scope) -> None:
        """The model is about to be told of it, so a trace that it makes stale is found now."""
        run = scope.run
        if run.tape and not is_decorated(self.function):
            tool = self._in(run)
            with run.lock:
                run.mode.on_offer(tool)

    def marked(self, effect: Effect) -> Function:
        """The function, as `@dejarun.tool` would give it."""
        tool = self.declared(effect)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall | None:
            scope, bound = current_scope(), tool.signature.bind(args, kwargs)
            return (
                None if not scope or bound is None else _begin(scope, tool, tool.key(bound), None)
            )

        wrapper = wrap(self.function, begin)
        wrapper.__dejarun_tool__ = tool
        return wrapper  # type: ignore[no-any-return]

    def recorded(
        self,
        body: Function | None = None,
        *,
        arguments: Mapping[str, Any] | None = None,
        changes: Changes | None = None,
        converter: Converter | None = None,
    ) -> Function:
        """The function, for one call. Given a `body`, that runs in its place.

        The call is identified by `arguments`, and by what the function itself is passed.
        """
        scope, function = adopting(), self.function
        if scope is None or is_decorated(function):
            return body or function
        if body is None and isinstance(function, partial):  # frameworks look inside a partial
            given = list(inspect.signature(function.func).parameters)[: len(function.args)]
            hidden = self.hidden.union(given, function.keywords)
            inner = replace(self, function=function.func, hidden=hidden)
            recorded = inner.recorded(arguments=arguments, changes=changes, converter=converter)
            return partial(recorded, *function.args, **function.keywords)
        tool, bound = self._in(scope.run), {}

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall | None:
            if body is None:
                if (passed := tool.signature.bind(args, kwargs)) is None:
                    return None
                bound.update(passed)
            key = tool.key(bound) if body is None else {}
            return _begin(scope, tool, key | dict(arguments or {}), changes)

        if converter is None:
            wrapped: Callable[..., Any] = wrap(body or function, begin)
            return wrapped
        live: list[Any] = []

        def to_trace(result: Any) -> Any:
            live.append(result)
            return converter.to_trace(result, bound)

        inner_call = wrap(_then(body or function, to_trace), begin)
        return _then(inner_call, lambda it: live.pop() if live else converter.from_trace(it, bound))


def _then(function: Function, convert: Callable[[Any], Any]) -> Function:
    """The function, with its result converted. A stream passes as it is."""

    async def awaited(answer: Any) -> Any:
        return convert(await answer)

    @wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        answer = function(*args, **kwargs)
        if inspect.isgenerator(answer) or inspect.isasyncgen(answer):
            return answer
        return awaited(answer) if inspect.isawaitable(answer) else convert(answer)

    return call_async if inspect.iscoroutinefunction(function) else call


def _begin(scope: Scope, tool: AdoptedTool, key: Any, changes: Changes | None) -> OpenCall:
    request = OpenCall("tool", tool.name, tool.effect, b"{}", tool)
    try:
        request.args = values.dump(key)
    except Exception as error:  # recording never breaks the agent
        request.problem = None if tool.effect == "local" else why_not_encoded(error)
    call = scope.run.begin_call(request, scope)
    if changes and tool.effect != "local":
        call.read_sets = changes.watch() if call.is_live else None
        call.write_sets = changes.restore
    return call


class AsText:
    """For frameworks that send the model `str()` of a result that is not JSON."""

    def to_trace(self, result: Any, bound: dict[str, Any]) -> Any:
        try:
            values.dump(result)
        except values.Unencodable:
            return str(result)
        except Exception:  # the recorder will meet it too, and say so
            return result
        return result

    def from_trace(self, recorded: Any, bound: dict[str, Any]) -> Any:
        return recorded

"""@tool: a function whose calls are recorded, and answered from the recording in a replay."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, Literal, ParamSpec, TypeVar

from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import OpenCall, why_not_encoded
from dejarun.boundary.core.declarations import NO_STUB, Tool
from dejarun.boundary.core.instances import instance_of
from dejarun.boundary.core.run import current_scope
from dejarun.boundary.core.settings import as_tuple
from dejarun.boundary.tape.wrapping import wrap
from dejarun.errors import ConfigError, raise_if_interrupted
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

P = ParamSpec("P")
R = TypeVar("R")
_NONE: frozenset[str] = frozenset()


def tool(
    *misplaced: object,
    effect: Effect | None = None,
    name: str | None = None,
    version: str | int | None = None,
    stub: Any = NO_STUB,
    replay_at: Literal["http"] | None = None,
    ignore: str | Iterable[str] = (),
    context: str | Iterable[str] = (),
    sets: str | Iterable[str] = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function as a tool.

    `effect` is required: "read", "write" (its body never runs in a replay or eval), or
    "model" (a model that is not reached through a hooked HTTP client).
    """
    if misplaced or effect is None or effect not in ("read", "write", "model"):
        raise ConfigError(
            '@dejarun.tool needs effect="read", effect="write" or effect="model". '
            "If a call changes anything, it is a write."
        )
    if replay_at not in (None, "http") or (replay_at and effect != "read"):
        raise ConfigError('@dejarun.tool: replay_at takes "http", and only on a read.')
    if stub is not NO_STUB and effect != "write":
        raise ConfigError("@dejarun.tool: only a write takes stub=. A read is live in a dry run.")
    paths = {"ignore": as_tuple(ignore), "context": as_tuple(context), "sets": as_tuple(sets)}

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function) or isinstance(function, type):
            raise ConfigError(
                f"@dejarun.tool takes a function, not a {type(function).__name__}. "
                "Put it below a framework's decorator, next to the def."
            )
        defined = Tool(function, effect, name, version, stub, replay_at == "http", paths)
        declarations.add_tool(defined)
        wrapper = wrap(function, partial(_begin, defined))
        wrapper.__dejarun_tool__ = defined
        return wrapper

    return decorate


def _begin(declared: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall | None:
    scope = current_scope()
    if scope is None:
        return None
    bound = declared.signature.bind(args, kwargs)
    if bound is None:
        return None
    call = OpenCall("tool", declared.name, declared.effect, b"null", declared)
    try:
        kept = tape.arguments_of(declared.name) if (tape := scope.run.tape) else _NONE
        call.args = values.dump(declared.key(bound, kept), None, declared.signature.inner_ignore)
    except Exception as error:  # recording never breaks the agent
        raise_if_interrupted(error)
        call.problem = why_not_encoded(error)
    if declared.is_method:
        call.instance = instance_of(declared, bound, scope.run.agent)
    if declared.stub is not NO_STUB:
        stub = declared.stub
        call.stub = partial(stub, *args, **kwargs) if callable(stub) else partial(deepcopy, stub)
    scope.run.begin_call(call, scope)
    if declared.sets:
        call.read_sets = partial(declared.read, declared.sets, bound)
        call.write_sets = partial(declared.write_sets, bound)
    return call

"""The decorators: @agent makes each call a run, and @tool has a function's calls recorded."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from itertools import takewhile
from typing import Any, Literal, ParamSpec, TypeVar, overload
from weakref import WeakSet

import msgspec

from dejarun.boundary import hooks
from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import OpenCall, Outcome, Scope, why_not_encoded
from dejarun.boundary.core.declarations import NO_STUB, Agent, Tool
from dejarun.boundary.core.instances import instance_of
from dejarun.boundary.core.run import current_scope, enclosing_scope
from dejarun.boundary.core.settings import as_tuple, recording_is_on
from dejarun.boundary.core.signature import UNNAMED
from dejarun.boundary.hooks.frameworks import openai_agents
from dejarun.boundary.hooks.frameworks.tools import adopt_tools
from dejarun.boundary.modes.production import ProductionMode
from dejarun.boundary.tape.wrapping import wrap
from dejarun.errors import ConfigError, raise_if_interrupted
from dejarun.redaction import streams
from dejarun.trace.codec import values
from dejarun.trace.events import Effect, Input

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
        wrapper = wrap(function, partial(_begin_tool, defined))
        wrapper.__dejarun_tool__ = defined
        return wrapper

    return decorate


def _begin_tool(declared: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall | None:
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


_called: WeakSet[Agent] = WeakSet()


@overload
def agent(function: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def agent(
    *,
    name: str | None = None,
    prompt: object = None,
    model: str | None = None,
    model_version: str | None = None,
    ignore: str | Iterable[str] = (),
    ignore_request: str | Iterable[str] = (),
    ignore_result: str | Iterable[str] = (),
    tools: Mapping[str, str | Iterable[str]] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def agent(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    prompt: object = None,
    model: str | None = None,
    model_version: str | None = None,
    ignore: str | Iterable[str] = (),
    ignore_request: str | Iterable[str] = (),
    ignore_result: str | Iterable[str] = (),
    tools: Mapping[str, str | Iterable[str]] | None = None,
) -> Any:
    """Mark an agent's entry point. Outside any run, each call of it writes one trace.

    With `tools`, as in {"read": ["get_*"], "local": ["think"]}, the tools that a framework runs
    are recorded with no decorator of their own. One that is not named is a write.
    """

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise ConfigError('@dejarun.agent takes keywords only, as in name="support".')
        paths = as_tuple(ignore), as_tuple(ignore_request), as_tuple(ignore_result)
        defined = Agent(function, name, prompt, model, model_version, *paths, tools)
        declarations.agents[defined.name] = defined
        hooks.install()  # now, so that an MCP connection opened at start-up is seen
        wrapper = wrap(function, partial(_begin, defined))
        wrapper.__dejarun_agent__ = defined
        return wrapper

    return decorate if function is None else decorate(function)


def _begin(declared: Agent, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall | None:
    scope = enclosing_scope()
    if scope is None and not recording_is_on():
        return None
    if scope and scope.in_agent:
        _share(declared, scope)
        return None
    bound = declared.signature.bind(args, kwargs)
    if bound is None:
        return None
    given, problem = _input(declared, bound, len(args), kwargs)
    outer = scope or Scope(ProductionMode().run)
    call = _AgentCall(run=outer.run, outer=outer, declared=declared, given=given)
    call.owns_run = scope is None
    _share(declared, call.scope)
    call.is_first = call.run.begin_agent(declared, given, problem)
    if not call.is_first:
        call.result_problem = problem
    return call


def _share(declared: Agent, scope: Scope) -> None:
    """Apply an agent's `tools` and ignore settings to its whole run."""
    if declared not in _called:
        _called.add(declared)
        openai_agents.hook_lookalikes()
    if declared.tool_effects:
        adopt_tools(scope.run, declared.tool_effects)
    if declared.ignore_request:
        paths = (*scope.run.ignore_request, *declared.ignore_request)
        scope.run.ignore_request = tuple(dict.fromkeys(paths))


def _input(
    declared: Agent, bound: dict[str, Any], positions: int, kwargs: dict[str, Any]
) -> tuple[Input, str | None]:
    signature = declared.signature
    kept = {name: value for name, value in bound.items() if name not in signature.left_out}
    given = Input(declared.name, {}, keywords=signature.double_star)
    by_position = [n for n in list(signature.parameters)[:positions] if n in bound]
    by_position = [name for name in by_position if name not in ("self", "cls", *kwargs)]
    # Arguments after an ignored one have lost their position, so pass them by name.
    given.positional = [
        f"*{name}" if name == signature.star else name
        for name in takewhile(kept.__contains__, by_position)
        if name != signature.double_star
    ]
    if UNNAMED in kept:
        given.positional.append(f"*{UNNAMED}")
    try:
        given.arguments = values.encode(kept, given.classes, signature.inner_ignore)
    except Exception as error:  # recording never breaks the agent
        raise_if_interrupted(error)
        return given, why_not_encoded(error)
    return given, None


class _AgentCall(Outcome, kw_only=True):
    """One outermost call of an agent."""

    outer: Scope
    declared: Agent
    given: Input
    owns_run: bool = False
    is_first: bool = True

    @property
    def scope(self) -> Scope:
        return Scope(self.run, in_agent=True)

    def end(self) -> None:
        self.ended = True
        if not self.is_first:
            self._report_as_call()
        elif not self.run.closed:
            self.run.outcome = self
            if self.owns_run:
                self.run.close(wait=not self.is_awaited)

    def _report_as_call(self) -> None:
        """Record a block's later agent call as a call, so that a replay checks its outcome too."""
        comparable, result = self.declared.comparable, None
        if self.result:
            result = comparable(msgspec.json.decode(self.result))
        elif self.chunks:
            result = streams.joined(comparable(self.chunks, is_stream=True) or [])
        facts = {
            "input": self.given.arguments,
            "result": result,
            "raised": self.error and self.error.summary,
        }
        if self.returned_value:
            facts["returned"] = msgspec.json.decode(self.returned_value)
        args = msgspec.json.encode(facts)
        call = OpenCall("agent", self.given.agent, "read", args, problem=self.result_problem)
        self.run.begin_call(call, self.outer).returned(None)

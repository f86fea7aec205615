"""Find the function in a framework's tool and wrap it like `@dejarun.tool`, for a canary."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.frameworks import adk, langchain, openai_agents, pydantic_ai
from dejarun.boundary.hooks.frameworks.tools import FrameworkTool, begin_tool, is_decorated
from dejarun.boundary.tape.wrapping import wrap
from dejarun.trace.events import Effect


def find_tool(found: Any, effect: Effect | None) -> Callable[..., Any] | None:
    """Return a recorded function for a tool, a tool class that takes no arguments, or a function.

    A decorated function keeps its own effect. Any other needs `effect`, or the result is None.
    """
    described = _describe(found)
    if described and is_decorated(described.function):
        return described.function
    if described is None or effect is None:
        return None
    tool = described.declared(effect)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope, bound = current_scope(), tool.signature.bind(args, kwargs)
        return None if bound is None else scope and begin_tool(scope, tool, tool.key(bound), None)

    wrapper = wrap(_validating(described.function, tool.signature.annotations), begin)
    wrapper.__dejarun_tool__ = tool
    return wrapper  # type: ignore[no-any-return]


def _describe(found: Any) -> FrameworkTool | None:
    if isinstance(found, type):
        try:
            found = found()
        except Exception:
            return None
    if hasattr(found, "function_schema"):
        described = pydantic_ai.describe(found.name, found.function_schema)
    elif hasattr(found, "tool_call_schema"):
        described = next(iter(langchain.bodies(found).values()))
    elif hasattr(found, "on_invoke_tool"):
        described = openai_agents.describe(found)
        if described.schema is not None:
            return _by_name(described, lambda given: found.on_invoke_tool(None, json.dumps(given)))
    elif hasattr(found, "process_llm_request"):
        described = adk.describe(found)
        if described.schema is not None:
            return _by_name(described, lambda given: found.run_async(args=given, tool_context=None))
    else:
        function = getattr(found, "fn", found)  # FastMCP's tools keep it there
        name = getattr(function, "__name__", type(function).__name__)
        return FrameworkTool(name, function) if callable(function) else None
    if described.schema is None or is_decorated(described.function):
        return described
    return _by_name(described, lambda given: described.function(**given))


def _by_name(described: FrameworkTool, call: Callable[[dict[str, Any]], Any]) -> FrameworkTool:
    """Turn a tool into a function that has a parameter for each argument in its schema."""

    def function(**given: Any) -> Any:
        return call(given)

    names = filter(str.isidentifier, (described.schema or {}).get("properties", ()))
    named = [
        inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY, default=None) for each in names
    ]
    function.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    return FrameworkTool(described.name, function)


def _validating(function: Callable[..., Any], hints: dict[str, Any]) -> Callable[..., Any]:
    """Wrap a function to turn JSON arguments into their annotated types, as its framework would."""
    import pydantic

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if type(value) in (dict, list, str):
                with suppress(Exception):
                    bound.arguments[name] = pydantic.TypeAdapter(hints[name]).validate_python(value)
        return function(*bound.args, **bound.kwargs)

    @wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(function) else call

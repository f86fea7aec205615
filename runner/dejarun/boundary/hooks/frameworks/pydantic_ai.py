"""Pydantic AI's tools: functions, and those of a toolset that the user wrote."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.frameworks.memory import tag_conversation
from dejarun.boundary.hooks.frameworks.tools import ChangedFields, FrameworkTool, adopts, note_held
from dejarun.boundary.hooks.policy import (
    Method,
    for_each_subclass,
    intercept_methods,
    intercepted,
    needs,
    watch_result,
)


@needs("FunctionToolset.get_tools", "AbstractToolset.call_tool")
def patch(module: Any) -> None:
    def patch_toolset(kind: Any) -> None:
        see = _adopt if kind is module.FunctionToolset else _note
        watch_result(kind, "get_tools", see, "pydantic_ai")
        # The framework's own toolsets only pass a call on, to a function or to an MCP server.
        if not kind.call_tool.__module__.startswith("pydantic_ai."):
            intercept_methods(kind, ["call_tool"], _recorded, "pydantic_ai")

    for_each_subclass(module.AbstractToolset, patch_toolset)


def _note(scope: Scope | None, tools: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    if scope:
        note_held(scope.run, tools)


def _adopt(scope: Scope | None, tools: dict[str, Any], toolset: Any, ctx: Any) -> None:
    if scope:
        note_held(scope.run, tools)
        tag_conversation(scope.run, getattr(ctx, "conversation_id", None))
        for name, tool in tools.items() if adopts(scope) else ():
            describe(name, tool.call_func.__self__).offer(scope)
            call = intercepted(tool.call_func, partial(_function_recorded, name))
            tools[name] = replace(tool, call_func=call)


def describe(name: str, schema: Any) -> FrameworkTool:
    parameters = inspect.signature(schema.function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    hidden = frozenset(list(parameters)[: schema.takes_ctx])
    return FrameworkTool(name, schema.function, hidden, schema.json_schema if takes_any else None)


def _function_recorded(name: str, scope: Scope, call: Any, arguments: Any, ctx: Any) -> Any:
    schema = call.__self__
    changes = ChangedFields("deps", ctx.deps) if schema.takes_ctx else None
    function = describe(_name_asked(ctx, name), schema).recorded(changes=changes)
    return partial(replace(schema, function=function).call, arguments, ctx)


def _name_asked(ctx: Any, name: str) -> str:
    """The name by which the model called the tool, which an outer toolset may have changed."""
    for message in reversed(ctx.messages):
        for part in message.parts:
            if part.part_kind == "tool-call" and part.tool_call_id == ctx.tool_call_id:
                return str(part.tool_name)
    return name


def _recorded(
    scope: Scope, call_tool: Method, toolset: Any, /, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    # A call through super() is skipped, since the subclass's method is recorded already.
    is_outermost = getattr(type(toolset).call_tool, "__wrapped__", None) is call_tool
    if not (adopts(scope) and is_outermost) or _is_passed_on(toolset, tool):
        return None
    schema = tool.tool_def.parameters_json_schema
    described = FrameworkTool(_name_asked(ctx, name), call_tool, schema=schema, owner=toolset)
    body = partial(call_tool, toolset, name, tool_args, ctx, tool)
    return described.recorded(body, arguments=tool_args, changes=ChangedFields("deps", ctx.deps))


def _is_passed_on(toolset: Any, tool: Any) -> bool:
    """Whether the tool is recorded further in: as a function, over MCP or by another toolset."""
    if hasattr(tool, "call_func"):
        return True
    if _bases(toolset) == {"AbstractToolset"}:
        return False
    if hasattr(tool, "source_tool") or _bases(tool.toolset) & {"MCPToolset", "MCPServer"}:
        return True
    return type(tool.toolset) is not type(toolset) and "FunctionToolset" not in _bases(tool.toolset)


def _bases(toolset: Any) -> set[str]:
    kinds = type(toolset).__mro__
    return {each.__name__ for each in kinds if each.__module__.startswith("pydantic_ai.")}

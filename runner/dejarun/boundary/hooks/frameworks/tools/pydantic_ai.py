"""Pydantic AI's tools: functions, and those of a toolset that the user wrote."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.frameworks.memory.shadow import tag_conversation
from dejarun.boundary.hooks.frameworks.subclasses import Method, for_each_subclass, wrap_methods
from dejarun.boundary.hooks.frameworks.tools.adoption import FrameworkTool, adopting
from dejarun.boundary.hooks.frameworks.tools.fields import ChangedFields
from dejarun.boundary.hooks.policy import needs


@needs("FunctionToolset.get_tools", "AbstractToolset.call_tool")
def patch(module: Any) -> None:
    get_tools = module.FunctionToolset.get_tools

    @wraps(get_tools)
    async def get_recorded_tools(toolset: Any, ctx: Any) -> Any:
        tools = await get_tools(toolset, ctx)
        if scope := current_scope():
            tag_conversation(scope.run, getattr(ctx, "conversation_id", None))
        if scope := adopting():
            for name, tool in tools.items():
                schema = tool.call_func.__self__
                describe(name, schema).offer(scope)
                tools[name] = replace(tool, call_func=_recorded(name, schema))
        return tools

    module.FunctionToolset.get_tools = get_recorded_tools
    for_each_subclass(module.AbstractToolset, _patch_toolset)


def describe(name: str, schema: Any) -> FrameworkTool:
    parameters = inspect.signature(schema.function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    hidden = frozenset(list(parameters)[: schema.takes_ctx])
    return FrameworkTool(name, schema.function, hidden, schema.json_schema if takes_any else None)


def _recorded(name: str, schema: Any) -> Callable[..., Any]:
    async def call(arguments: dict[str, Any], ctx: Any) -> Any:
        changes = ChangedFields("deps", ctx.deps) if schema.takes_ctx else None
        function = describe(_name_asked(ctx, name), schema).recorded(changes=changes)
        return await replace(schema, function=function).call(arguments, ctx)

    return call


def _name_asked(ctx: Any, name: str) -> str:
    """A toolset around this one may have renamed the tool."""
    for message in reversed(ctx.messages):
        for part in message.parts:
            if part.part_kind == "tool-call" and part.tool_call_id == ctx.tool_call_id:
                return str(part.tool_name)
    return name


def _patch_toolset(kind: type) -> None:
    """The framework's own toolsets only pass a call on, to a function or to an MCP server."""
    own = [each for each in kind.__mro__ if each.__module__.startswith("pydantic_ai.")]
    if [each.__name__ for each in own] == ["AbstractToolset"] and kind not in own:
        wrap_methods(kind, ["call_tool"], _recording)


def _recording(_: str, call_tool: Method) -> Method:
    @wraps(call_tool)
    async def call(toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any) -> Any:
        async def body() -> Any:
            return await call_tool(toolset, name, tool_args, ctx, tool)

        # A subclass that calls this through super() has been recorded, and so has a function.
        if not adopting() or type(toolset).call_tool is not call or hasattr(tool, "call_func"):
            return await body()
        schema = tool.tool_def.parameters_json_schema
        described = FrameworkTool(_name_asked(ctx, name), call_tool, schema=schema)
        changes = ChangedFields("deps", ctx.deps)
        return await described.recorded(body, arguments=tool_args, changes=changes)()

    return call

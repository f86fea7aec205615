"""The tools of the OpenAI Agents SDK that run in the agent's process."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial, wraps
from typing import Any

from dejarun.boundary.core import declarations
from dejarun.boundary.hooks.frameworks.subclasses import Method, for_each_subclass, wrap_methods
from dejarun.boundary.hooks.frameworks.tools.adoption import AsText, FrameworkTool, adopting
from dejarun.boundary.hooks.frameworks.tools.fields import ChangedFields
from dejarun.boundary.hooks.policy import needs

_EDITS = ("create_file", "update_file", "delete_file")
_ACTIONS = (
    "screenshot", "click", "double_click", "scroll", "type", "wait", "move", "keypress", "drag",
)  # fmt: skip


@needs("AgentBase.get_all_tools")
def patch(module: Any) -> None:
    get_all_tools = module.AgentBase.get_all_tools

    @wraps(get_all_tools)
    async def get_recorded_tools(agent: Any, *args: Any, **kwargs: Any) -> Any:
        tools = await get_all_tools(agent, *args, **kwargs)
        # Outside a run too: a paused run's state may be read, with its tools, before one starts.
        if adopting() or any(each.tool_effects for each in list(declarations.agents.values())):
            for tool in tools:
                _prepare(tool)
        return tools

    module.AgentBase.get_all_tools = get_recorded_tools


def _prepare(tool: Any) -> None:
    """In place, since the SDK knows a tool by its identity. Outside a run the wrapper is idle."""
    if hasattr(tool, "params_json_schema"):
        if _origin(tool) == "mcp":  # the MCP hook records it
            return
        described = describe(tool)
        # Inside the SDK's handler, if it has one, which turns an exception into a text.
        if hasattr(tool.on_invoke_tool, "_invoke_tool_impl"):
            _wrap(tool.on_invoke_tool, "_invoke_tool_impl", partial(_invoker, described, _parsed))
        else:
            _wrap(tool, "on_invoke_tool", partial(_invoker, described, _parsed))
        if scope := adopting():
            described.offer(scope)
    elif hasattr(tool, "on_invoke_tool"):
        described = FrameworkTool(tool.name, tool.on_invoke_tool, schema=_takes("input"))
        _wrap(tool, "on_invoke_tool", partial(_invoker, described, lambda text: {"input": text}))
    elif getattr(tool, "executor", None):
        _wrap(tool, "executor", partial(_executor, tool.name))
    elif hasattr(tool, "editor"):
        wrap_methods(type(tool.editor), _EDITS, partial(_editing, tool.name))


def _origin(tool: Any) -> str | None:
    origin = getattr(tool, "_tool_origin", None)
    return origin.type.value if origin else None


def describe(tool: Any) -> FrameworkTool:
    if _origin(tool) == "agent_as_tool":
        return FrameworkTool(tool.name, _sub_agent, schema=tool.params_json_schema, default="local")
    if function := getattr(tool, "__wrapped__", None):
        return FrameworkTool(tool.name, function)
    return FrameworkTool(tool.name, tool.on_invoke_tool, schema=tool.params_json_schema)


def _sub_agent(**arguments: Any) -> None:
    """Stands for `Agent.as_tool`, whose own function would tie the hash to the SDK's version."""


def _takes(*names: str) -> dict[str, Any]:
    return {"properties": {name: {} for name in names}}


def _wrap(holder: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    function = getattr(holder, name)
    if not hasattr(function, "__dejarun_adopted__"):
        wrapper = wraps(function)(wrap(function))
        wrapper.__dejarun_adopted__ = True  # type: ignore[attr-defined]
        setattr(holder, name, wrapper)


def _invoker(described: FrameworkTool, parse: Callable[[str], Any], invoke: Any) -> Any:
    async def invoke_recorded(ctx: Any, text: str) -> Any:
        async def body() -> Any:
            return await _resolved(invoke(ctx, text))

        if not adopting():
            return await body()
        # A copy of the tool may have another name, and shares this function.
        name = getattr(ctx, "tool_name", described.name)
        return await replace(described, name=name).recorded(
            body,
            arguments=parse(text),
            changes=ChangedFields("context", ctx.context),
            converter=AsText(),
        )()

    return invoke_recorded


def _parsed(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    return {"input": text}


def _executor(name: str, execute: Any) -> Any:
    """A shell tool's."""

    async def execute_recorded(request: Any) -> Any:
        async def body() -> Any:
            return await _resolved(execute(request))

        action = _given(request.data.action)
        described = FrameworkTool(name, execute, schema=_takes(*action))
        return await described.recorded(body, arguments=action)()

    return lambda request: execute_recorded(request) if adopting() else execute(request)


def _editing(name: str, _: str, edit: Method) -> Method:
    """A method of an `ApplyPatchTool`'s editor."""

    @wraps(edit)
    def edit_recorded(editor: Any, operation: Any) -> Any:
        given = {k: v for k, v in _given(operation).items() if k not in ("ctx_wrapper", "call_id")}
        described = FrameworkTool(name, edit, schema=_takes(*given))
        return described.recorded(lambda: edit(editor, operation), arguments=given)()

    return edit_recorded


def _given(action: Any) -> dict[str, Any]:
    names = [each.name for each in fields(action)] if is_dataclass(action) else vars(action)
    return {name: getattr(action, name) for name in names}


async def _resolved(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer


@needs("Computer", "AsyncComputer")
def patch_computer(module: Any) -> None:
    for base in (module.Computer, module.AsyncComputer):
        for_each_subclass(base, lambda kind: wrap_methods(kind, _ACTIONS, _acting))


def _acting(action: str, act: Method) -> Method:
    @wraps(act)
    def act_recorded(*args: Any, **kwargs: Any) -> Any:
        return FrameworkTool(f"computer.{action}", act).recorded()(*args, **kwargs)

    @wraps(act)
    async def act_async(*args: Any, **kwargs: Any) -> Any:
        return await act_recorded(*args, **kwargs)

    return act_async if inspect.iscoroutinefunction(act) else act_recorded

"""Google ADK's tools, and what they do through their `ToolContext`."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from functools import wraps
from typing import Any

from dejarun.boundary.hooks.frameworks.subclasses import Method, for_each_subclass, wrap_methods
from dejarun.boundary.hooks.frameworks.tools.adoption import FrameworkTool, adopting, is_decorated
from dejarun.boundary.hooks.policy import needs
from dejarun.trace.events import Effect

# ADK's own tools that only steer the run. A sub-agent's tools and model calls are recorded.
_STEERING = frozenset({
    "AgentTool", "NodeTool", "TransferToAgentTool", "SetModelResponseTool", "FinishTaskTool",
    "LoadArtifactsTool", "ListSkillsTool", "LoadSkillTool", "UnloadSkillTool",
    "LoadSkillResourceTool", "transfer_to_agent", "exit_loop", "get_user_choice", "task_completed",
})  # fmt: skip
_BY_CALL = ("requested_tool_confirmations", "requested_auth_configs")  # keyed by the call's id
_running: ContextVar[Any] = ContextVar("dejarun_adk_tool", default=None)


@needs("BaseTool.run_async", "BaseTool.process_llm_request")
def patch(module: Any) -> None:
    process = module.BaseTool.process_llm_request

    @wraps(process)
    async def offer(tool: Any, *args: Any, **kwargs: Any) -> Any:
        if (scope := adopting()) and not scope.run.may.go_live and not _is(tool, "McpTool"):
            describe(tool).offer(scope)
        return await process(tool, *args, **kwargs)

    module.BaseTool.process_llm_request = offer
    for_each_subclass(module.BaseTool, lambda kind: wrap_methods(kind, ["run_async"], _recording))


def _names(tool: Any) -> set[str]:
    """Of ADK's own classes and function in it."""
    parts = (*type(tool).__mro__, getattr(tool, "func", None))
    own = (each for each in parts if str(getattr(each, "__module__", "")).startswith("google.adk."))
    return {getattr(each, "__name__", "") for each in own}


def _is(tool: Any, name: str) -> bool:
    return name in _names(tool)


def describe(tool: Any) -> FrameworkTool:
    default: Effect = "local" if _names(tool) & _STEERING else "write"
    if _holds_function(tool):
        return FrameworkTool(tool.name, tool.func, frozenset(tool._ignore_params), default=default)
    declaration = tool._get_declaration()
    schema = declaration and (declaration.parameters_json_schema or declaration.parameters)
    if hasattr(schema, "model_dump"):
        schema = schema.model_dump(mode="json", exclude_none=True)
    function = inspect.unwrap(type(tool).run_async)
    return FrameworkTool(tool.name, function, schema=schema or {}, default=default)


def _holds_function(tool: Any) -> bool:
    """Unless a subclass does more around it, such as fetching a credential."""
    owner = next(each for each in type(tool).__mro__ if "run_async" in vars(each))
    return _is(tool, "FunctionTool") and (
        owner.__name__ == "FunctionTool" or is_decorated(tool.func)
    )


def _recording(_: str, run_async: Method) -> Method:
    @wraps(run_async)
    async def run(tool: Any, *, args: dict[str, Any], tool_context: Any) -> Any:
        async def body(tool: Any = tool) -> Any:
            return await run_async(tool, args=args, tool_context=tool_context)

        # The MCP hook records an MCP tool. A call through super() has been recorded.
        if not adopting() or _running.get() is tool_context or _is(tool, "McpTool"):
            return await body()
        described, changes = describe(tool), _Actions(tool_context)
        answer = tool_context.tool_confirmation
        confirmation = {"(confirmation)": [answer.confirmed, answer.payload]} if answer else {}
        token = _running.set(tool_context)
        try:
            if not _holds_function(tool):
                return await described.recorded(
                    body, arguments=args | confirmation, changes=changes
                )()
            twin = copy(tool)
            twin.func = described.recorded(arguments=confirmation, changes=changes)
            return await body(twin)
        finally:
            _running.reset(token)

    return run


class _Actions:
    """The state that a tool set, and the transfer, pause or end that it asked for."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def watch(self) -> Callable[[], dict[str, Any]]:
        return self._taken

    def _taken(self) -> dict[str, Any]:
        taken = {name: value for name, value in self._context.actions if value}
        for name in taken.keys() & _BY_CALL:
            taken[name] = list(taken[name].values())
        return taken

    def restore(self, recorded: dict[str, Any], is_newest: Callable[..., bool]) -> None:
        context = self._context
        for name, value in recorded.items():
            if name == "state_delta":
                context.state.update(value)
            elif name in _BY_CALL:
                getattr(context.actions, name)[context.function_call_id] = value[-1]
            else:
                setattr(context.actions, name, value)

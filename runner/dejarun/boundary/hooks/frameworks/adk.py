"""Google ADK's tools, its session services and its memory services."""

import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.frameworks.memory import UNKNOWN, Shadow, Use, tag_conversation
from dejarun.boundary.hooks.frameworks.tools import FrameworkTool, adopts, is_decorated, note_held
from dejarun.boundary.hooks.policy import (
    Method,
    for_each_subclass,
    intercepted,
    needs,
    wrap_methods,
)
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
    for_each_subclass(module.BaseTool, _patch_tool)


def _patch_tool(kind: type) -> None:
    hooks: dict[str, Method] = {"run_async": _recorded, "process_llm_request": _offer}
    wrap_methods(kind, hooks, lambda name, method: intercepted(method, hooks[name], "google.adk"))


def _offer(scope: Scope, _: Method, tool: Any, /, *args: Any, **kwargs: Any) -> None:
    note_held(scope.run, [tool.name])
    if adopts(scope) and scope.run.tape and not _is(tool, "McpTool"):
        describe(tool).offer(scope)


def _names(tool: Any) -> set[str]:
    """The names of ADK's own classes and function in the tool."""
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
    """Whether a tool can be recorded by wrapping its function.

    It cannot where a subclass does more around the function, such as fetching a credential.
    """
    owner = next(each for each in type(tool).__mro__ if "run_async" in vars(each))
    return _is(tool, "FunctionTool") and (
        owner.__name__ == "FunctionTool" or is_decorated(tool.func)
    )


def _recorded(
    scope: Scope, run_async: Method, tool: Any, /, *, args: Any, tool_context: Any
) -> Any:
    async def body(tool: Any = tool) -> Any:
        token = _running.set((id(tool), id(tool_context)))
        try:
            return await run_async(tool, args=args, tool_context=tool_context)
        finally:
            _running.reset(token)

    # The MCP hook records an MCP tool. A call through super() has been recorded.
    is_running = _running.get() == (id(tool), id(tool_context))
    if not adopts(scope) or is_running or _is(tool, "McpTool"):
        return None
    described, changes = describe(tool), _Actions(tool_context)
    answer = tool_context.tool_confirmation
    confirmation = {"(confirmation)": [answer.confirmed, answer.payload]} if answer else {}
    if not _holds_function(tool):
        return described.recorded(body, arguments=args | confirmation, changes=changes)
    twin = copy(tool)
    twin.func = described.recorded(arguments=confirmation, changes=changes)
    return partial(body, twin)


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


@needs("BaseSessionService.get_session", "BaseSessionService.append_event", "Session")
def patch_sessions(module: Any) -> None:
    _Sessions.hook(module.BaseSessionService)


@needs("BaseMemoryService.search_memory", "SearchMemoryResponse")
def patch_memories(module: Any) -> None:
    _Memories.hook(module.BaseMemoryService)


def _is_same(one: Any, other: Any) -> bool:
    def contents(session: Any) -> Any:
        return session and (session.state, [event.id for event in session.events])

    return bool(contents(one) == contents(other))


def _at_once(step: Coroutine[Any, Any, Any]) -> Any:
    """The result of a method of the in-memory service, which never waits."""
    try:
        step.send(None)
    except StopIteration as done:
        return done.value
    raise TypeError("InMemorySessionService waits")


class _Sessions(Shadow):
    """A session service, for which ADK's `InMemorySessionService` stands in."""

    LIBRARY, NAME = "google.adk", "sessions"
    SAVES = ("create_session", "delete_session", "append_event", "append_events")
    METHODS = {
        **{name: name for name in ("get_session", "list_sessions", "get_user_state", *SAVES)},
        **dict.fromkeys(("flush", "flush_session", "prepare_tables"), "skip"),
    }

    def __init__(self, store: Any, *, answers: bool) -> None:
        super().__init__(store, answers=answers)
        self._library = import_module("google.adk.sessions.base_session_service")
        self._twin = import_module("google.adk.sessions").InMemorySessionService()
        self._known: set[tuple[str, str, str]] = set()

    def _held(self, app_name: str, user_id: str) -> dict[str, Any]:
        held: dict[str, Any] = self._twin.sessions.setdefault(app_name, {}).setdefault(user_id, {})
        return held

    def create_session(
        self, use: Use, *, app_name: str, user_id: str, state: Any = None, **options: Any
    ) -> Any:
        """Create a session, recording only what the service added: the id and the shared state."""
        wanted = options.get("session_id")
        if use.real is not UNKNOWN:
            shared = {k: v for k, v in use.real.state.items() if k.startswith(("app:", "user:"))}
            use.real = {"state": shared} | ({} if wanted else {"id": use.real.id})
        key = {"conversation": wanted, "app": app_name, "user": user_id}
        added = use.load("create_session", key, empty={"state": {}}, new=True)
        is_taken = (app_name, user_id, added.get("id")) in self._known
        named = wanted or (None if is_taken else added.get("id"))
        self._held(app_name, user_id).pop(named or "", None)
        given = {"session_id": named, "state": added["state"] | (state or {})}
        session = _at_once(self._twin.create_session(app_name=app_name, user_id=user_id, **given))
        self._known.add((app_name, user_id, session.id))
        tag_conversation(use.run, session.id)
        return session

    def get_session(
        self, use: Use, *, app_name: str, user_id: str, session_id: str, config: Any = None
    ) -> Any:
        tag_conversation(use.run, session_id)
        expected = UNKNOWN
        if (app_name, user_id, session_id) in self._known:
            given = {"app_name": app_name, "user_id": user_id, "session_id": session_id}
            expected = _at_once(self._twin.get_session(**given, config=config))
        key = {"conversation": session_id, "app": app_name, "user": user_id}
        key |= {"recent": config and config.num_recent_events}
        session = use.load("get_session", key, expected, same=_is_same)
        if session is not expected:
            self.delete_session(use, app_name=app_name, user_id=user_id, session_id=session_id)
            if session:
                self._held(app_name, user_id)[session_id] = _detached(session)
        return session

    def list_sessions(self, use: Use, *, app_name: str, user_id: str | None = None) -> Any:
        empty = self._library.ListSessionsResponse()
        return use.load("list_sessions", {"app": app_name, "user": user_id}, empty=empty)

    def get_user_state(self, use: Use, *, app_name: str, user_id: str) -> Any:
        return use.load("get_user_state", {"app": app_name, "user": user_id}, empty={})

    def delete_session(self, use: Use, *, app_name: str, user_id: str, session_id: str) -> None:
        self._known.add((app_name, user_id, session_id))
        self._held(app_name, user_id).pop(session_id, None)

    def append_event(self, use: Use, session: Any, event: Any) -> Any:
        if not use.answers:  # the real service has added it to this session already
            session = session.model_copy(update={"events": [], "state": {}})
        self._held(session.app_name, session.user_id).setdefault(session.id, _detached(session))
        return _at_once(self._twin.append_event(session, event))

    def append_events(self, use: Use, session: Any, events: list[Any]) -> Any:
        return [self.append_event(use, session, event) for event in events]


def _detached(session: Any) -> Any:
    """A copy, since the runner adds to a session that it has been given."""
    return session.model_copy(update={"events": list(session.events), "state": dict(session.state)})


class _Memories(Shadow):
    """A memory service. Only the real one can search, so what a replay or trial adds is dropped."""

    LIBRARY, NAME = "google.adk", "memories"
    SAVES = ("add_session_to_memory", "add_events_to_memory", "add_memory", "delete_memory")
    METHODS = {"search_memory": "search_memory", **dict.fromkeys(SAVES, "skip")}
    IN_TOOLS = True

    def __init__(self, store: Any, *, answers: bool) -> None:
        super().__init__(store, answers=answers)
        self._found: dict[tuple[str, str, str], Any] = {}

    def search_memory(self, use: Use, *, app_name: str, user_id: str, query: str) -> Any:
        key = {"app": app_name, "user": user_id, "query": query}
        empty = import_module("google.adk.memory.base_memory_service").SearchMemoryResponse()
        expected = self._found.get((app_name, user_id, query), UNKNOWN)
        found = self._found[app_name, user_id, query] = use.load(
            "search", key, expected, empty=empty
        )
        return self.copy(found)

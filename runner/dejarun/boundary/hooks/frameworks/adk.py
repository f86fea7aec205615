"""Google ADK's tools, and its session, memory and artifact services."""

import inspect
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from copy import copy, deepcopy
from functools import partial
from importlib import import_module
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.frameworks.memory import UNKNOWN, Shadow, Use, tag_conversation
from dejarun.boundary.hooks.frameworks.tools import FrameworkTool, adopts, is_decorated, note_held
from dejarun.boundary.hooks.policy import Method, for_each_subclass, intercept_methods, needs
from dejarun.trace.events import Effect

# These tools of ADK only steer the run. A sub-agent's tools and model calls are still recorded.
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
    intercept_methods(kind, ["run_async"], _recorded, "google.adk")
    intercept_methods(kind, ["process_llm_request"], _offer, "google.adk")


def _offer(scope: Scope, _: Method, tool: Any, /, *args: Any, **kwargs: Any) -> None:
    note_held(scope.run, [tool.name])
    if adopts(scope) and scope.run.tape and "McpTool" not in _names(tool):
        describe(tool).offer(scope)


def _names(tool: Any) -> set[str]:
    """The names of those of the tool's classes, and of its function, that ADK itself defines."""
    parts = (*type(tool).__mro__, getattr(tool, "func", None))
    own = (each for each in parts if str(getattr(each, "__module__", "")).startswith("google.adk."))
    return {getattr(each, "__name__", "") for each in own}


def describe(tool: Any) -> FrameworkTool:
    default: Effect = "local" if _names(tool) & _STEERING else "write"
    if _holds_function(tool):
        return FrameworkTool(tool.name, tool.func, frozenset(tool._ignore_params), default=default)
    declaration = tool._get_declaration()
    schema = declaration and (declaration.parameters_json_schema or declaration.parameters)
    if hasattr(schema, "model_dump"):
        schema = schema.model_dump(mode="json", exclude_none=True)
    function = inspect.unwrap(type(tool).run_async)
    return FrameworkTool(tool.name, function, schema=schema or {}, default=default, owner=tool)


def _holds_function(tool: Any) -> bool:
    """Whether a tool can be recorded by wrapping its function.

    It cannot where a subclass does more around the function, such as fetching a credential.
    """
    owner = next(each for each in type(tool).__mro__ if "run_async" in vars(each))
    return "FunctionTool" in _names(tool) and (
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

    # Skip an MCP tool, which the MCP hook records, and a super() call, which is recorded already.
    is_running = _running.get() == (id(tool), id(tool_context))
    if not adopts(scope) or is_running or "McpTool" in _names(tool):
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
        """Start watching. What a callback did earlier is left out, since a replay runs it again."""
        before = {}
        with suppress(Exception):  # recording never breaks the agent
            before = deepcopy({name: value for name, value in self._context.actions if value})
        return partial(self._taken, before)

    def _taken(self, before: dict[str, Any]) -> dict[str, Any]:
        taken = {}
        for name, value in self._context.actions:
            if isinstance(value, dict) and (old := before.get(name)):
                value = {key: it for key, it in value.items() if key not in old or old[key] != it}
            if value and value != before.get(name):
                taken[name] = value
        for name in taken.keys() & _BY_CALL:
            taken[name] = list(taken[name].values())
        return taken

    def restore(self, recorded: dict[str, Any], is_newest: Callable[..., bool]) -> None:
        context = self._context
        for name, value in recorded.items():
            if name == "state_delta":
                context.state.update(value)
            elif name == "artifact_delta":
                context.actions.artifact_delta.update(value)
            elif name in _BY_CALL:
                getattr(context.actions, name)[context.function_call_id] = value[-1]
            else:
                setattr(context.actions, name, value)


def _is_same(one: Any, other: Any) -> bool:
    def contents(session: Any) -> Any:
        return session and (session.state, [event.id for event in session.events])

    return bool(contents(one) == contents(other))


def _at_once(step: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine of the in-memory service, which never suspends, and return its result."""
    try:
        step.send(None)
    except StopIteration as done:
        return done.value
    raise TypeError("InMemorySessionService waits")


class _Sessions(Shadow):
    """The shadow of a session service, backed by ADK's `InMemorySessionService`."""

    LIBRARY, NAME = "google.adk", "sessions"
    SAVES = ("create_session", "delete_session", "append_event", "append_events")
    METHODS = {
        **{name: name for name in ("get_session", "list_sessions", "get_user_state", *SAVES)},
        **dict.fromkeys(("flush", "flush_session", "prepare_tables"), "skip"),
    }

    def set_up(self) -> None:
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
    """Copy a session, since the runner appends to the one that it is given."""
    return session.model_copy(update={"events": list(session.events), "state": dict(session.state)})


class _Memories(Shadow):
    """The shadow of a memory service. It cannot search, so it drops what a replay or trial adds."""

    LIBRARY, NAME = "google.adk", "memories"
    SAVES = ("add_session_to_memory", "add_events_to_memory", "add_memory", "delete_memory")
    METHODS = {"search_memory": "search_memory", **dict.fromkeys(SAVES, "skip")}
    IN_TOOLS = True

    def set_up(self) -> None:
        self._found: dict[tuple[str, str, str], Any] = {}

    def search_memory(self, use: Use, *, app_name: str, user_id: str, query: str) -> Any:
        key = {"app": app_name, "user": user_id, "query": query}
        empty = import_module("google.adk.memory.base_memory_service").SearchMemoryResponse()
        expected = self._found.get((app_name, user_id, query), UNKNOWN)
        found = self._found[app_name, user_id, query] = use.load(
            "search", key, expected, empty=empty
        )
        return self.copy(found)


class _Artifacts(Shadow):
    """The shadow of an artifact service. It holds what the run saved; the trace has the rest."""

    LIBRARY, NAME = "google.adk", "artifacts"
    SAVES = ("save_artifact", "delete_artifact")
    _FACTS = ("list_versions", "list_artifact_versions", "get_artifact_version")
    METHODS = {name: name for name in ("load_artifact", "list_artifact_keys", *SAVES, *_FACTS)}
    IN_TOOLS, SHOWN_BY = True, "artifacts."
    FRONTS = ("ForwardingArtifactService",)

    def set_up(self) -> None:
        self._saved: dict[tuple[Any, ...], dict[int, Any]] = {}  # by place, and then by version

    def save_artifact(self, use: Use, artifact: Any, **given: Any) -> Any:
        versions = self._saved.setdefault(_place(**given), {})
        given.pop("custom_metadata", None)
        version = use.load("save", _artifact_key(**given), max(versions, default=-1) + 1)
        part = import_module("google.genai.types").Part.model_validate(artifact)
        versions[version] = self.copy(part)
        return version

    def delete_artifact(self, use: Use, **given: Any) -> None:
        self._saved[_place(**given)] = {}

    def load_artifact(self, use: Use, version: int | None = None, **given: Any) -> Any:
        saved = self._saved.get(_place(**given), {-1: UNKNOWN})  # it is empty once deleted
        wanted = max(saved, default=0) if version is None else version
        expected = saved.get(wanted, UNKNOWN) if saved else None
        return self.copy(use.load("load", _artifact_key(**given, version=version), expected))

    def list_artifact_keys(self, use: Use, **given: Any) -> Any:
        own = {it[-1]: held for it, held in self._saved.items() if it == _place(it[-1], **given)}
        if use.real and use.real is not UNKNOWN:
            use.real = [name for name in use.real if name not in own]
        earlier = use.load("list", _artifact_key(**given), empty=[])
        return sorted(name for name in {*earlier, *own} if own.get(name, True))

    def list_versions(self, use: Use, **given: Any) -> Any:
        return use.load("list_versions", _artifact_key(**given), empty=[])

    def list_artifact_versions(self, use: Use, **given: Any) -> Any:
        return use.load("describe_versions", _artifact_key(**given), empty=[])

    def get_artifact_version(self, use: Use, **given: Any) -> Any:
        return use.load("describe_version", _artifact_key(**given))


def _artifact_key(app_name: str, user_id: str, session_id: Any = None, **more: Any) -> Any:
    return {"conversation": session_id, "app": app_name, "user": user_id, **more}


def _place(filename: str, *, app_name: str, user_id: str, session_id: Any = None, **_: Any) -> Any:
    return app_name, user_id, None if filename.startswith("user:") else session_id, filename


patch_sessions = _Sessions.hook("BaseSessionService", "get_session", "append_event")
patch_memories = _Memories.hook("BaseMemoryService", "search_memory")
patch_artifacts = _Artifacts.hook("BaseArtifactService", *_Artifacts.METHODS)

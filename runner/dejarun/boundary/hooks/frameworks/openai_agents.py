"""The OpenAI Agents SDK: the tools that run in the agent's process, and its sessions."""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.frameworks.memory import UNKNOWN, Shadow, Use, tag_conversation
from dejarun.boundary.hooks.frameworks.tools import (
    AsText,
    ChangedFields,
    FrameworkTool,
    adopts,
    note_held,
)
from dejarun.boundary.hooks.policy import (
    Method,
    Prepare,
    for_each_subclass,
    intercept,
    intercept_methods,
    intercepted,
    needs,
    watch_result,
)
from dejarun.trace.codec.objects import descendants

_LIBRARY = "agents"
_OPERATIONS = ("get_items", "add_items", "pop_item", "clear_session")
_EDITS = ("create_file", "update_file", "delete_file")
_ACTIONS = (
    "screenshot", "click", "double_click", "scroll", "type", "wait", "move", "keypress", "drag",
)  # fmt: skip


@needs("AgentBase.get_all_tools")
def patch(module: Any) -> None:
    watch = partial(watch_result, name="get_all_tools", see=_adopt, module=_LIBRARY)
    for_each_subclass(module.AgentBase, watch)


def _adopt(scope: Scope | None, tools: list[Any], agent: Any, *args: Any, **kwargs: Any) -> None:
    scope = scope if scope and adopts(scope) else None
    # Wrap tools outside a run too: a paused run's state, with its tools, may be loaded before one.
    if scope or any(each.tool_effects for each in list(declarations.agents.values())):
        for tool in tools:
            _prepare(tool, scope)
    if scope:
        note_held(scope.run, [*(tool.name for tool in tools), *_hand_offs(agent)])


def _hand_offs(agent: Any) -> list[str]:
    default = sys.modules["agents.handoffs"].Handoff.default_tool_name
    return [getattr(it, "tool_name", None) or default(it) for it in getattr(agent, "handoffs", ())]


def _prepare(tool: Any, scope: Scope | None) -> None:
    """Wrap the tool in place, since the SDK knows a tool by its identity."""
    if hasattr(tool, "params_json_schema"):
        if _origin(tool) == "mcp":  # the MCP hook records it
            return
        described = describe(tool)
        # Wrap inside the SDK's error handler, if there is one, since it turns exceptions into text.
        if hasattr(tool.on_invoke_tool, "_invoke_tool_impl"):
            _wrap(tool.on_invoke_tool, "_invoke_tool_impl", partial(_invoked, described, _parsed))
        else:
            _wrap(tool, "on_invoke_tool", partial(_invoked, described, _parsed))
        if scope:
            described.offer(scope)
    elif hasattr(tool, "on_invoke_tool"):
        described = FrameworkTool(tool.name, tool.on_invoke_tool, schema=_takes("input"))
        _wrap(tool, "on_invoke_tool", partial(_invoked, described, lambda text: {"input": text}))
    elif getattr(tool, "executor", None):
        _wrap(tool, "executor", partial(_executed, tool.name))
    elif hasattr(tool, "editor"):
        intercept_methods(type(tool.editor), _EDITS, partial(_edited, tool.name), _LIBRARY)


def _origin(tool: Any) -> str | None:
    origin = getattr(tool, "_tool_origin", None)
    return origin.type.value if origin else None


def describe(tool: Any) -> FrameworkTool:
    if _origin(tool) == "agent_as_tool":
        return FrameworkTool(tool.name, _sub_agent, schema=tool.params_json_schema, default="local")
    if function := getattr(tool, "__wrapped__", None) or _enclosed_function(tool):
        return FrameworkTool(tool.name, function)
    return FrameworkTool(tool.name, tool.on_invoke_tool, schema=tool.params_json_schema)


def _enclosed_function(tool: Any) -> Any:
    """The function given to `function_tool`, which older releases keep only in a closure."""
    invoke = inspect.unwrap(getattr(tool.on_invoke_tool, "_invoke_tool_impl", tool.on_invoke_tool))
    if inspect.isfunction(invoke) and invoke.__module__ == "agents.tool":
        return inspect.getclosurevars(invoke).nonlocals.get("the_func")
    return None


def _sub_agent(**arguments: Any) -> None:
    """A stand-in for `Agent.as_tool`'s function, which would tie the hash to the SDK's version."""


def _takes(*names: str) -> dict[str, Any]:
    return {"properties": {name: {} for name in names}}


def _wrap(holder: Any, name: str, prepare: Prepare) -> None:
    if not hasattr(function := getattr(holder, name), "__dejarun_adopted__"):
        wrapper = intercepted(function, prepare, _LIBRARY)
        wrapper.__dejarun_adopted__ = True  # type: ignore[attr-defined]
        setattr(holder, name, wrapper)


def _invoked(
    described: FrameworkTool,
    parse: Callable[[str], Any],
    scope: Scope,
    invoke: Method,
    ctx: Any,
    text: str,
) -> Any:
    # A copy of the tool may have another name, and shares this function.
    return replace(described, name=getattr(ctx, "tool_name", described.name)).recorded(
        partial(_resolved, invoke, ctx, text),
        arguments=parse(text),
        changes=ChangedFields("context", ctx.context),
        converter=AsText(),
    )


def _parsed(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text or "{}"), dict):
            return arguments
    return {"input": text}


def _executed(name: str, scope: Scope, execute: Method, request: Any) -> Any:
    """Prepare to record a call of a shell tool's executor."""
    if not adopts(scope):
        return None
    action = _given(request.data.action)
    described = FrameworkTool(name, execute, schema=_takes(*action))
    return described.recorded(partial(_resolved, execute, request), arguments=action)


def _edited(name: str, scope: Scope, edit: Method, editor: Any, operation: Any) -> Any:
    """Prepare to record a call of a method of an `ApplyPatchTool`'s editor."""
    given = {k: v for k, v in _given(operation).items() if k not in ("ctx_wrapper", "call_id")}
    described = FrameworkTool(name, edit, schema=_takes(*given))
    return described.recorded(partial(edit, editor, operation), arguments=given)


def _given(action: Any) -> dict[str, Any]:
    names = [each.name for each in fields(action)] if is_dataclass(action) else vars(action)
    return {name: getattr(action, name) for name in names}


async def _resolved(function: Method, *args: Any) -> Any:
    return await answer if inspect.isawaitable(answer := function(*args)) else answer


@needs("Computer", "AsyncComputer")
def patch_computer(module: Any) -> None:
    def hook(kind: type) -> None:
        for action in _ACTIONS:
            intercept_methods(kind, [action], partial(_acted, action), _LIBRARY)

    for base in (module.Computer, module.AsyncComputer):
        for_each_subclass(base, hook)


def _acted(action: str, scope: Scope, act: Method, /, *args: Any, **kwargs: Any) -> Any:
    return partial(FrameworkTool(f"computer.{action}", act).recorded(), *args, **kwargs)


@needs("Session", "SessionABC")
def patch_sessions(module: Any) -> None:
    for base in (module.Session, module.SessionABC):
        for_each_subclass(base, _Items.hook_class)


def hook_lookalikes() -> None:
    """Hook each class with a session's methods, which an agent may use before the SDK sees it."""
    for kind in descendants(object) if "agents.memory.session" in sys.modules else ():
        if "get_items" in vars(kind) and all(hasattr(kind, name) for name in _OPERATIONS):
            _Items.hook_class(kind)


@needs("AgentRunner.run", "AgentRunner.run_streamed")
def patch_runner(module: Any) -> None:
    def hook_session(*args: Any, session: Any = None, **kwargs: Any) -> None:
        if session is not None:
            _Items.hook_class(type(session))

    intercept_methods(module.AgentRunner, ("run", "run_streamed"), hook_session)


@needs("SQLiteSession")
def patch_sqlite(module: Any) -> None:
    """Keep a replay's SQLiteSession in memory, since merely making one writes to its file."""

    def in_memory(scope: Scope, init: Method, session: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scope.run.may.use_stores:
            return None
        bound = inspect.signature(init).bind(session, *args, **kwargs)
        bound.arguments["db_path"] = ":memory:"
        return partial(init, *bound.args, **bound.kwargs)

    intercept(module.SQLiteSession, "__init__", in_memory)
    # Fail if the snapshot API was renamed, or a replay's compaction would reach the real store.
    if any("snapshot" in name.lower() for name in (*vars(module), *vars(module.SQLiteSession))):
        attrgetter("_CompactionSnapshot", "SQLiteSession._get_compaction_snapshot")(module)


class _Items(Shadow):
    """The shadow of a session. It keeps a list of items, on which the SDK's compaction works."""

    LIBRARY, NAME = _LIBRARY, "session"
    SAVES = ("add_items", "pop_item", "clear_session", "replace_items")
    METHODS = {name: name for name in _OPERATIONS} | {
        "_get_compaction_snapshot": "snapshot",
        "_atomic_replace_items": "replace_items",
    }
    FRONTS = ("OpenAIResponsesCompactionSession",)

    _items: list[Any] | None = None  # only the newest items, if they were loaded with a limit

    def _key(self, use: Use) -> dict[str, Any]:
        conversation = None
        with suppress(AttributeError, ValueError):  # a session that OpenAI hosts has no id at first
            conversation = self.store.session_id
        tag_conversation(use.run, conversation)
        return {"conversation": conversation}

    def get_items(self, use: Use, limit: int | None = None, **_: Any) -> Any:
        key, known = self._key(use), self._items
        if limit is None:
            limit = getattr(getattr(self.store, "session_settings", None), "limit", None)
        if use.answers and (window := getattr(self.store, "_take_history_window", lambda: None)()):
            window.limit = limit  # the SDK drops what the limit has cut in half
        last = slice(None) if limit is None or limit < 0 else slice(-limit, None if limit else 0)
        expected = UNKNOWN if known is None else known[last]
        items = use.load("get_items", key | {"limit": limit}, expected, empty=[])
        if items is not expected:
            self._items = list(items)
        if key["conversation"] is None and "conversation" in use.recorded_key:
            self.store.session_id = use.recorded_key["conversation"]
        return self.copy(items)

    def add_items(self, use: Use, items: list[Any], **_: Any) -> None:
        self._key(use)
        if self._items is not None:
            self._items += self.copy(items)

    def pop_item(self, use: Use, **_: Any) -> Any:
        return use.load("pop_item", self._key(use), self._items.pop() if self._items else UNKNOWN)

    def clear_session(self, use: Use, **_: Any) -> None:
        self._items = []

    def replace_items(self, use: Use, items: list[Any]) -> bool:
        self._items = self.copy(list(items))
        return True

    def snapshot(self, use: Use, limit: int, **_: Any) -> Any:
        """Load the last items and a function to replace some, or None if the store declines."""
        if use.real and use.real is not UNKNOWN:
            use.real = {"items": use.real.items, "complete": use.real.complete}
        known = self._items
        expected = {"items": known[-limit:], "complete": len(known) <= limit} if known else UNKNOWN
        found = use.load("snapshot", self._key(use), expected)

        async def replace_suffix(start: int, items: list[Any]) -> bool:
            replaced = len(found["items"]) - start
            if replaced and self._items is not None:
                self._items[-replaced:] = self.copy(items)
            return bool(replaced)

        kind = sys.modules["agents.memory.session"]._CompactionSnapshot
        return found and kind(self.copy(found["items"]), found["complete"], replace_suffix)

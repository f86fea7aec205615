"""LangChain's tools, whether a LangGraph node or the agent's own loop runs them."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from dejarun.boundary.core.call import OpenCall, Scope
from dejarun.boundary.core.declarations import assign
from dejarun.boundary.hooks.frameworks.tools import (
    AsText,
    ChangedFields,
    FrameworkTool,
    adopts,
    note_held,
)
from dejarun.boundary.hooks.policy import Method, for_each_subclass, intercept_methods, needs
from dejarun.trace.codec import values

_FILLED = frozenset({"callbacks", "run_manager"})
_FROM_STATE = "(from the state)"
_SEND, _RUNTIME = "__pregel_send", "__pregel_runtime"


@needs("BaseTool.run", "BaseTool.arun", "BaseTool._run", "BaseTool._arun")
def patch(module: Any) -> None:
    intercept_methods(module.BaseTool, ("run", "arun"), _run_recorded)
    for_each_subclass(module.BaseTool, _patch_overrides)


def _run_recorded(scope: Scope, run: Method, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a copy of the tool whose body is recorded. The body's `self` is still the original."""
    if not adopts(scope):
        return None
    twin, converter = copy(tool), _Commands(kwargs.get("tool_call_id"))
    changes = _GraphChanges(args[0] if args else None)
    for name, body in bodies(tool).items():
        vars(twin)[name] = body.recorded(converter=converter, changes=changes)
    return partial(run, twin, *args, **kwargs)


def _patch_overrides(kind: type) -> None:
    """Wrap a tool class's own `invoke` and `run`, which may never reach the base class."""
    own = [
        name
        for name in ("invoke", "ainvoke", "run", "arun")
        if inspect.isfunction(method := getattr(kind, name)) and not _is_langchains(method)
        if "super" not in inspect.unwrap(method).__code__.co_names
    ]
    intercept_methods(kind, own, _override_recorded, "langchain_core")


def _override_recorded(scope: Scope, run: Method, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not adopts(scope):
        return None
    given, call_id = [*args, *kwargs.values()][0], kwargs.get("tool_call_id")
    if isinstance(given, dict) and given.get("type") == "tool_call":
        given, call_id = given["args"], given["id"]
    return FrameworkTool(tool.name, run, schema={"properties": tool.args}, owner=tool).recorded(
        partial(run, tool, *args, **kwargs),
        arguments=given if isinstance(given, dict) else {"input": given},
        converter=_Commands(call_id),
    )


def bodies(tool: Any) -> dict[str, FrameworkTool]:
    """The user's functions in a tool, keyed by the name of the attribute that holds each."""
    names = [
        held if _is_langchains(getattr(type(tool), method)) else method
        for method, held in (("_run", "func"), ("_arun", "coroutine"))
    ]
    found = {name: getattr(tool, name, None) for name in names}
    return {name: _describe(tool, function) for name, function in found.items() if function}


def _is_langchains(method: Any) -> bool:
    return bool(method.__module__.startswith("langchain_core.tools."))


def _describe(tool: Any, function: Callable[..., Any]) -> FrameworkTool:
    try:
        kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    except ValueError:  # a built-in, as in Tool(func=math.log)
        return FrameworkTool(tool.name, lambda *input: function(*input))
    schema = {"properties": tool.args} if inspect.Parameter.VAR_KEYWORD in kinds else None
    hands_off = "__handoff_destination" in (tool.metadata or ())  # langgraph-supervisor and -swarm
    return FrameworkTool(tool.name, function, _FILLED, schema, "local" if hands_off else "write")


class _GraphChanges:
    """What a tool writes to its graph's state, to `runtime.context` and to the custom stream."""

    def __init__(self, tool_input: Any) -> None:
        given = tool_input.values() if isinstance(tool_input, dict) else ()
        self._injected = [each for each in given if hasattr(each, "stream_writer")]
        self._config = import_module("langchain_core.runnables.config").var_child_runnable_config

    def _given(self) -> dict[str, Any]:
        return dict((self._config.get() or {}).get("configurable") or {})

    def _context(self) -> ChangedFields:
        runtime = self._given().get(_RUNTIME)
        return ChangedFields("context", getattr(runtime, "context", None))

    def watch(self) -> Callable[[], dict[str, Any]]:
        given, changed = self._given(), self._context().watch()
        sent: list[Any] = []
        streamed: list[Any] = []

        def send(writes: Any) -> Any:
            writes = list(writes)
            sent.extend(list(write) for write in writes if write[0] != "__resume__")
            return given[_SEND](writes)

        def stream(event: Any) -> Any:
            with suppress(Exception):  # an event that cannot be recorded is passed over
                values.dump(event)
                streamed.append(deepcopy(event))
            return given[_RUNTIME].stream_writer(event)

        watched: dict[str, Any] = {_SEND: send} if _SEND in given else {}
        if _RUNTIME in given:
            watched[_RUNTIME] = runtime = copy(given[_RUNTIME])
            for each in (runtime, *self._injected):
                assign(each, "stream_writer", stream)
        if watched:  # LangChain runs each tool in a context of its own
            self._config.set(self._config.get() | {"configurable": given | watched})
        return lambda: changed() | {k: v for k, v in (("state", sent), ("stream", streamed)) if v}

    def restore(self, recorded: dict[str, Any], is_newest: Callable[..., bool]) -> None:
        self._context().restore(recorded, is_newest)
        if "state" in recorded:
            self._given()[_SEND]([tuple(write) for write in recorded["state"]])
        if runtime := self._given().get(_RUNTIME):
            for event in recorded.get("stream", ()):
                runtime.stream_writer(event)


class _Commands(AsText):
    """A converter for a `Command`, which holds its tool call's id and often the state's messages.

    Both are new in each run, so a replay swaps in its own.
    """

    def __init__(self, call_id: str | None) -> None:
        self._call_id = call_id

    def to_trace(self, result: Any, bound: dict[str, Any]) -> Any:
        history = _history(bound)
        places = {id(message): at - len(history) for at, message in enumerate(history)}

        def refer(messages: list[Any]) -> list[Any]:
            whole = len(history) if history and messages[: len(history)] == history else 0
            rest = [
                {_FROM_STATE: places[id(m)]} if id(m) in places else m for m in messages[whole:]
            ]
            return [{_FROM_STATE: "all"}, *rest] if whole else rest

        if _is_command(result):
            return _map_lists(result, refer)
        return result if isinstance(result, tuple) else super().to_trace(result, bound)

    def from_trace(self, recorded: Any, bound: dict[str, Any]) -> Any:
        history = _history(bound)

        def resolve(messages: list[Any]) -> list[Any]:
            answers = [message for message in messages if _call_id_of(message)]
            if answers and self._call_id:
                last = answers[-1]
                (last if isinstance(last, dict) else vars(last))["tool_call_id"] = self._call_id
            found = []
            for message in messages:
                at = message.get(_FROM_STATE) if isinstance(message, dict) else None
                found += [message] if at is None else history if at == "all" else history[at:][:1]
            return found

        if _is_command(recorded):
            return _map_lists(recorded, resolve)
        return resolve([recorded])[0] if hasattr(recorded, "tool_call_id") else recorded


def _is_command(result: Any) -> bool:
    members = result if isinstance(result, list) else [result]
    return any(_is_graphs(member, "Command") for member in members)


def _is_graphs(value: Any, name: str) -> bool:
    return (type(value).__module__, type(value).__name__) == ("langgraph.types", name)


def _call_id_of(message: Any) -> Any:
    is_dict = isinstance(message, dict)
    return message.get("tool_call_id") if is_dict else getattr(message, "tool_call_id", None)


def _map_lists(value: Any, change: Callable[[list[Any]], list[Any]]) -> Any:
    """Copy a `Command`, applying `change` to each list in its `update` and `goto`."""
    if _is_graphs(value, "Command"):
        update, goto = _map_lists(value.update, change), _map_lists(value.goto, change)
        return replace(value, update=update, goto=goto)
    if _is_graphs(value, "Send"):
        value = copy(value)
        value.arg = _map_lists(value.arg, change)
    elif type(value) is dict:
        return {key: _map_lists(item, change) for key, item in value.items()}
    elif type(value) is list:
        nested = any(_is_graphs(item, "Command") or _is_graphs(item, "Send") for item in value)
        return change([_map_lists(item, change) for item in value] if nested else value)
    return value


def _history(bound: dict[str, Any]) -> list[Any]:
    """The messages of the state that was injected, whole or as `InjectedState("messages")`."""
    for value in bound.values():
        state = getattr(value, "state", value) if hasattr(value, "tool_call_id") else value
        found = (
            state.get("messages") if isinstance(state, dict) else getattr(state, "messages", state)
        )
        if isinstance(found, list) and found and hasattr(found[-1], "content"):
            return found
    return []


@needs("Pregel.stream", "Pregel.astream", used_through="langgraph.pregel:Pregel.invoke")
def patch_graph(module: Any) -> None:
    intercept_methods(module.Pregel, ("stream", "astream"), _announce)


def _announce(
    scope: Scope, _: Method, graph: Any, /, input: Any, *args: Any, **kwargs: Any
) -> None:
    if not adopts(scope):
        return
    for node in graph.nodes.values():
        for tool in getattr(node.bound, "tools_by_name", {}).values():
            note_held(scope.run, [tool.name])
            for body in bodies(tool).values() if scope.run.tape else ():
                body.offer(scope)
    if _is_graphs(input, "Command") and input.resume is not None:
        _note_resume(scope, input.resume)


def _note_resume(scope: Scope, answer: Any) -> None:
    """Record the answer that resumes a graph.

    A tool gets it from `interrupt()`, not as an argument, so a replay compares it here.
    Answers to several interrupts are compared without their ids, which may be new in each run.
    The ids are kept as the call's result, so that a replay with the same ids can order its answers.
    """
    by_id = isinstance(answer, Mapping) and all(len(str(key)) == 32 for key in answer)
    ids = None
    if by_id:
        calls = scope.run.tape.trace.calls if scope.run.tape else ()
        recorded = (c.result for c in calls if (c.kind, c.name) == ("agent", "resume") and c.result)
        ids = next((each for each in recorded if set(each) == set(answer)), list(answer))
        answer = [answer[id] for id in ids]
    with suppress(values.Unencodable):
        request = OpenCall("agent", "resume", "read", values.dump({"input": {"resume": answer}}))
        scope.run.begin_call(request, scope).returned(ids)

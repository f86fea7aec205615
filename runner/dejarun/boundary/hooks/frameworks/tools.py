"""Record a framework's undecorated tools as if they had `@dejarun.tool`."""

import gc
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, wraps
from operator import attrgetter
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import msgspec

from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.declarations import AdoptedTool, ToolEffects, assign
from dejarun.boundary.core.instances import instance_of
from dejarun.boundary.core.recorder import warn_once
from dejarun.boundary.core.run import Run, current_scope
from dejarun.boundary.hooks.policy import Method, refuse
from dejarun.boundary.tape.serve import ran_in_parallel
from dejarun.boundary.tape.wrapping import wrap
from dejarun.common.diff import ABSENT
from dejarun.common.diff import changes as differences
from dejarun.errors import raise_if_interrupted
from dejarun.providers.requests import offered_tools
from dejarun.providers.wire import string
from dejarun.trace.codec import objects, values
from dejarun.trace.events import Call, CallKind, Effect

_FRAMEWORKS = ("agents.agent", "google.adk", "langchain_core", "pydantic_ai")
_NUMBER = attrgetter("n")
_LARGEST_FIELD = 2**18  # bytes
_PARTS = "(changed parts)"  # the key that says which parts of the recorded fields changed
_IN_PLACE = "(in place)"  # the key that lists the fields that still hold the same object
_ITEMS = "(items)"  # the only field of a context that is a collection

_effects: WeakKeyDictionary[Run, list[ToolEffects]] = WeakKeyDictionary()
_held: WeakKeyDictionary[Run, set[str]] = WeakKeyDictionary()  # tool names that a hook has seen
mcp_tools: set[tuple[str, str]] = set()  # the name and description of each that a server listed
_langchain_tools: dict[str, bool] = {}  # whether the process has a LangChain tool of each name
_unwatched: set[tuple[type, Any]] = set()  # fields that are too large to encode on every call


def adopt_tools(run: Run, effects: ToolEffects) -> None:
    """Have this run record its frameworks' tools from now on.

    The effects that a later agent names take precedence.
    """
    with run.lock:
        _effects[run] = [effects, *(each for each in _effects.get(run, ()) if each is not effects)]


def named_effect(run: Run, name: str) -> Effect | None:
    return next(filter(None, (each.of(name) for each in _effects.get(run, ()))), None)


def adopts(scope: Scope) -> bool:
    """Whether the run was started with `tools=`."""
    return scope.run in _effects


def note_held(run: Run, names: Iterable[str]) -> None:
    """Note that a hook will see every call of these tools."""
    _held.setdefault(run, set()).update(names)


def check_offered(scope: Scope, body: Any) -> None:
    """Warn if a model request offers a tool that no hook covers. A replay or dry run refuses it."""
    run = scope.run
    if not adopts(scope) or (scope.parent and scope.parent.effect != "model"):
        return
    for tool, is_own in offered_tools(body):
        if not (is_own and (name := string(tool.get("name")))):
            continue
        if name in _held.get(run, ()) or _is_recorded(run, name, tool.get("description")):
            note_held(run, [name])
            continue
        what = f'no hook can hold back the tool "{name}", so tools= does not cover it'
        remedy = 'Put @dejarun.tool on its function. If it only computes, list it under "local".'
        if not run.may.write:
            refuse(run, "tool_not_held", what, remedy)
        warn_once(what, "%s: it is not recorded, and a replay will refuse. %s", what, remedy)


def _is_recorded(run: Run, name: str, description: object) -> bool:
    effect = named_effect(run, name)
    if effect == "local" or name in declarations.tools:
        return True
    # A known framework also offers hand-offs and the form of its answer, which nobody lists.
    if effect is None and any(module in sys.modules for module in _FRAMEWORKS):
        return True
    return _is_mcps(run, name, string(description) or "") or _is_langchains(run, name)


def _is_mcps(run: Run, name: str, description: str) -> bool:
    """Whether an MCP server has this tool, to whose name the agent may have added a prefix.

    The ending alone is no proof: a local `cancel_order` is not a server's `order`.
    """
    for listed, described in list(mcp_tools):
        is_alike = described in description if described else description in ("", name, listed)
        if name == listed or (name.endswith(listed) and is_alike):
            return True
    calls = run.tape.trace.calls if run.tape else ()
    called = (call.name.rpartition("/") for call in calls if call.kind == "mcp")
    return any(name == tool or (name.endswith(tool) and at in name) for at, _, tool in called)


def _is_langchains(run: Run, name: str) -> bool:
    """Whether a LangChain tool has this name.

    An agent's own loop shows its LangChain tools to no hook before it calls one.
    """
    # Before it refuses, a run looks again, since the tool may have been made meanwhile.
    is_known = _langchain_tools.get(name) or (run.may.write and name in _langchain_tools)
    if not is_known and (module := sys.modules.get("langchain_core.tools.base")):
        if not run.may.write:  # a worker has frozen the objects of its imports, which hides them
            gc.unfreeze()
        tools = (each for each in gc.get_objects() if module.BaseTool in type(each).__mro__)
        _langchain_tools[name] = any(vars(tool).get("name") == name for tool in tools)
    return _langchain_tools.get(name, False)


def is_decorated(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return any(hasattr(each, "__dejarun_tool__") for each in (function, type(function).__call__))


class Changes(Protocol):
    """What a tool does to its framework's context, which a replay must do in its place."""

    def watch(self) -> Callable[[], dict[str, Any]]:
        """Start watching before the tool's body runs. The result gives the changes afterwards."""

    def restore(self, recorded: dict[str, Any], is_newest: Callable[..., bool]) -> None: ...


class AsText:
    """A converter that records a result as its `str()` if it cannot be encoded."""

    def to_trace(self, result: Any, bound: dict[str, Any]) -> Any:
        try:
            values.dump(result)
        except values.Unencodable:
            return str(result)
        except Exception:  # the recorder will meet it too, and say so
            return result
        return result

    def from_trace(self, recorded: Any, bound: dict[str, Any]) -> Any:
        return recorded


@dataclass(frozen=True)
class FrameworkTool:
    """A description of a framework's tool, from which its calls can be recorded."""

    name: str  # as the model knows it
    function: Method  # gives the hash, the target and the type of the result
    hidden: frozenset[str] = frozenset()  # parameters that the framework fills
    schema: Mapping[str, Any] | None = None  # set if the function's signature lacks the arguments
    default: Effect = "write"
    owner: Any = None  # the function's `self`, if the function is an unbound method

    def declared(self, effect: Effect | None) -> AdoptedTool:
        effect = effect or self.default
        tool = AdoptedTool(self.function, effect, self.name, self.hidden, self.schema)
        declarations.add_adopted(tool)
        return tool

    def offer(self, scope: Scope) -> None:
        """Show the run a tool that the model will be offered, so a stale trace is found at once."""
        run = scope.run
        if run.tape and not is_decorated(self.function):
            with run.lock:
                run.mode.on_offer(self.declared(named_effect(run, self.name)))

    def recorded(
        self,
        body: Method | None = None,
        *,
        arguments: Mapping[str, Any] | None = None,
        changes: Changes | None = None,
        converter: AsText | None = None,
    ) -> Method:
        """Wrap the function to record one call. If `body` is given, it runs instead.

        The call is identified by `arguments`, and by what the function itself is passed.
        """
        scope, function = current_scope(), self.function
        if not (scope and adopts(scope)) or is_decorated(function):
            return body or function
        if body is None and isinstance(function, partial):  # frameworks look inside a partial
            given = list(inspect.signature(function.func).parameters)[: len(function.args)]
            hidden = self.hidden.union(given, function.keywords)
            inner = replace(self, function=function.func, hidden=hidden)
            recorded = inner.recorded(arguments=arguments, changes=changes, converter=converter)
            return partial(recorded, *function.args, **function.keywords)
        tool, bound = self.declared(named_effect(scope.run, self.name)), {}

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall | None:
            if (passed := {} if body else tool.signature.bind(args, kwargs)) is None:
                return None
            bound.update(passed)
            key = {} if body else tool.key(bound)
            return begin_tool(scope, tool, key | dict(arguments or {}), changes, self.owner)

        if converter is None:
            wrapped: Callable[..., Any] = wrap(body or function, begin)
            return wrapped
        live: list[Any] = []

        def to_trace(result: Any) -> Any:
            live.append(result)
            return converter.to_trace(result, bound)

        inner_call = wrap(_then(body or function, to_trace), begin)
        return _then(inner_call, lambda it: live.pop() if live else converter.from_trace(it, bound))


def _then(function: Method, convert: Callable[[Any], Any]) -> Method:
    """Wrap a function to convert its result. A generator is returned unchanged."""

    async def awaited(answer: Any) -> Any:
        return convert(await answer)

    @wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        answer = function(*args, **kwargs)
        if inspect.isgenerator(answer) or inspect.isasyncgen(answer):
            return answer
        return awaited(answer) if inspect.isawaitable(answer) else convert(answer)

    return call_async if inspect.iscoroutinefunction(function) else call


def encoded_call(kind: CallKind, name: str, effect: Effect, arguments: Any) -> OpenCall:
    try:
        return OpenCall(kind, name, effect, values.dump(arguments))
    except Exception as error:  # recording never breaks the agent
        raise_if_interrupted(error)
        problem = None if effect == "local" else why_not_encoded(error)
        return OpenCall(kind, name, effect, b"{}", problem=problem)


def begin_tool(
    scope: Scope, tool: AdoptedTool, key: Any, changes: Changes | None, owner: Any = None
) -> OpenCall:
    call = encoded_call("tool", tool.name, tool.effect, key)
    call.tool = tool
    call.instance = instance_of(tool, {} if owner is None else {"self": owner}, scope.run.agent)
    scope.run.begin_call(call, scope)
    if changes and tool.effect != "local":
        call.read_sets = changes.watch() if call.is_live else None
        call.write_sets = partial(_restore, changes, scope.run, call.answer)
    return call


def _restore(changes: Changes, run: Run, answer: Any, sets: Any, is_newest: Method) -> None:
    """Restore a tool's changes.

    Parallel calls replay in any order, so their fields are restored whole and the newest wins.
    """
    own: Call = answer.recorded
    others = (c for c in run.tape.trace.calls if c.sets and c is not own) if run.tape else ()
    if _PARTS in sets and any(ran_in_parallel(*sorted((own, c), key=_NUMBER)) for c in others):
        del sets[_PARTS]
    changes.restore(sets, is_newest)


class ChangedFields:
    """The fields of the user's deps or context that a tool changed.

    A replay restores only the parts that the tool changed, or it would undo an edit to the code
    that fills the rest. Fields that cannot be recorded, such as a connection, are passed over.
    """

    def __init__(self, name: str, holder: Any) -> None:
        self._name, self._given = name, holder
        self._holder = {_ITEMS: holder} if isinstance(holder, list | set | deque) else holder

    def watch(self) -> Callable[[], dict[str, Any]]:
        held, before = self._fields(), self._encoded()

        def changed() -> dict[str, Any]:
            fields, after = self._fields(), self._encoded()
            found = {key: fields[key] for key in after if before.get(key) != after[key]}
            parts = dict.fromkeys(key for key in before if key not in fields)
            for key in (key for key in found if key in before):
                if inner := _changed_parts(*map(msgspec.json.decode, (before[key], after[key]))):
                    parts[key] = inner
            kept = [
                k for k, it in found.items() if held.get(k) is it and objects.maker_of(type(it))
            ]
            # Nested, so that a field with a secret's name is still known as one.
            every = (self._name, found), (_PARTS, parts), (_IN_PLACE, kept)
            return {name: it for name, it in every if it}

        return changed

    def restore(self, recorded: dict[str, Any], is_newest: Callable[..., bool]) -> None:
        fields, parts = recorded.get(self._name, {}), recorded.get(_PARTS, {})
        for key in fields | parts if self._holder is not None else ():
            old = self._fields().get(key, ABSENT)
            if is_newest(self._given, key) and (key in fields or old is not ABSENT):
                _put_back(self._holder, fields, key, parts.get(key))
                new = self._fields().get(key)
                if key in recorded.get(_IN_PLACE, ()) and type(new) is type(old):
                    objects.set_attributes(old, objects.attributes(new))  # others may hold it
                    assign(self._holder, key, old)

    def _fields(self) -> dict[Any, Any]:
        holder = self._holder
        if isinstance(holder, Mapping):
            return dict(holder)
        names = getattr(holder, "__dict__", None) or getattr(holder, "__slots__", ())
        return {name: getattr(holder, name, None) for name in list(names) if name[0] != "_"}

    def _encoded(self) -> dict[Any, bytes]:
        encoded = {}
        for key, value in self._fields().items():
            if (type(self._given), key) not in _unwatched:
                with suppress(Exception):
                    encoded[key] = values.dump(value)
                    if len(encoded[key]) > _LARGEST_FIELD:
                        del encoded[key]
                        _unwatched.add((type(self._given), key))
        return encoded


def _changed_parts(before: Any, after: Any) -> dict[str, Any] | int | None:
    """Describe where two encoded values differ.

    The result is a dict by key for a dict or object, the old length of a list that grew, or None.
    """
    if type(before) is list and type(after) is list:
        return len(before) if after[: len(before)] == before else None
    if not (type(before) is dict and type(after) is dict):
        return None
    others = (before.keys() | after.keys()) - {"fields", "unset"}  # its class and private state
    if "$object" in before and all(before.get(key) == after.get(key) for key in others):
        return _changed_parts(before.get("fields"), after.get("fields"))
    pairs = {key: (before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after}
    if any(key.startswith("$") for key in pairs):
        return None
    return {key: _changed_parts(*it) for key, it in pairs.items() if any(differences(*it))}


def _put_back(holder: Any, recorded: Any, key: Any, parts: Any) -> None:
    """Restore from `recorded` the parts of the holder's member `key` that the tool changed."""
    now, then = (
        each.get(key, ABSENT) if isinstance(each, Mapping) else getattr(each, key, ABSENT)
        for each in (holder, recorded)
    )
    if then is ABSENT:
        if isinstance(holder, MutableMapping):
            holder.pop(key, None)
        else:
            delattr(holder, key)
        return
    if isinstance(now, list) and isinstance(then, list) and type(parts) is int:
        then = now + then[parts:]
    elif isinstance(now, type(then)) and isinstance(parts, dict):
        with suppress(Exception):  # an immutable value, such as a named tuple, is replaced whole
            merged = copy(now)  # the tool may have replaced an object that others still hold
            for name, inner in parts.items():
                _put_back(merged, then, name, inner)
            then = merged
    assign(holder, key, then)

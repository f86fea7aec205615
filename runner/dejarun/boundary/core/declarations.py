"""The tools and agents that this process has declared. The latest of a name wins."""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence, Set
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain, combinations
from typing import Any

from dejarun.boundary.core.signature import Signature, digest, parse_paths
from dejarun.common.paths import JsonPath, select, without
from dejarun.errors import ConfigError
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

NO_STUB: Any = object()


class Tool:
    """A tool as it was declared: its name, its effect, and which arguments identify a call."""

    def __init__(
        self,
        function: Callable[..., Any],
        effect: Effect,
        name: str | None,
        version: str | int | None,
        stub: Any,
        replay_at_http: bool,
        paths: dict[str, tuple[str, ...]],
    ) -> None:
        named = function if hasattr(function, "__qualname__") else type(function)
        self.name: str = name or named.__name__
        self.target = f"{named.__module__}:{named.__qualname__}"
        # The name is the default, so another tool with the same name is a different tool.
        self._is_distinct = name is None and "<" not in named.__qualname__
        self.effect, self.replay_at_http = effect, replay_at_http
        self._version, self.stub, self._paths = version, stub, paths
        where = f"@dejarun.tool on {self.name}"
        ignore, context, sets = (parse_paths(paths[key], f"{where}: {key}") for key in paths)
        self.ignore_sent: tuple[JsonPath, ...] = ()
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            self.ignore_sent = tuple(path for path in ignore if path[0] == "send")
            if self.ignore_sent and "send" not in inspect.signature(function).parameters:
                ignore = tuple(path for path in ignore if path not in self.ignore_sent)
        self.signature = Signature(function, ignore, f"{where}: ignore")
        self.bound_to = function.__self__ if inspect.ismethod(function) else None
        self.is_method = self.bound_to is not None or self.signature.owner is not None
        self.ignored = [f"{self.name}: {text}" for text in paths["ignore"]]
        self._context = dict(zip(paths["context"], context, strict=True))
        self.sets = dict(zip(paths["sets"], sets, strict=True))
        for path in (*context, *sets):
            starts = path[0] in self.signature.parameters or self.signature.takes_context
            if ... in path or not starts:
                raise ConfigError(
                    f"{where}: context= and sets= take paths without *, that start at a "
                    "parameter or at the framework's context. Annotate the context parameter."
                )

    @cached_property
    def hash(self) -> str:
        return self._hash_without(())

    @property
    def defaults(self) -> dict[str, Any]:
        """The value of each optional parameter that a call leaves out."""
        return self.signature.defaults

    def has_grown_from(self, hash: str | None, recorded: Set[str]) -> bool:
        """Whether the tool had this hash before it gained optional parameters not in `recorded`."""
        new = [name for name in self.defaults if name not in recorded]
        choices = chain([new], *(combinations(new, n) for n in range(1, min(len(new), 3))))
        return bool(new) and any(self._hash_without(names) == hash for names in choices)

    def _hash_without(self, names: Collection[str]) -> str:
        declared = [sorted(self._paths["ignore"]), sorted(self._paths["context"])]
        parameters = [each for each in self.signature.schema() if each[0] not in names]
        return digest([self.name, self.effect, self._version_without(names), declared, parameters])

    def _version_without(self, names: Collection[str]) -> str | None:
        return None if self._version is None else str(self._version)

    def is_namesake(self, target: str | None) -> bool:
        """Whether a recorded call was to another tool of this name, as Users.get is to Orders.get.

        One that is no longer defined may have become this one, so it does not count.
        """
        if target is None or self.stands_at(target):
            return False
        others = tools.get(self.name, {}).values()
        return any(other._is_distinct and other.stands_at(target) for other in others)

    def stands_at(self, target: str) -> bool:
        (module, _, name), (own, _, own_name) = target.partition(":"), self.target.partition(":")
        return name == own_name and (module == own or "__main__" in (module, own))

    def argument_names(self) -> set[str]:
        """The names of the arguments that a recorded call of this tool can hold."""
        return self.signature.parameters.keys() - self.signature.left_out | self._context.keys()

    def key(self, bound: dict[str, Any], kept: Set[str] = frozenset()) -> dict[str, Any]:
        """The arguments that identify a call.

        `kept` are injected arguments that an older trace holds, and so needs for a match.
        """
        signature = self.signature
        key = signature.defaults | bound if signature.defaults else bound
        left_out = signature.left_out
        if signature.may_be_injected:
            left_out |= signature.injected_in(bound) - kept
        if left_out:
            key = {name: value for name, value in key.items() if name not in left_out}
        return key | self.read(self._context, bound) if self._context else key

    def read(self, paths: dict[str, JsonPath], bound: dict[str, Any]) -> dict[str, Any]:
        found = {text: _follow(self._root(path, bound), path) for text, path in paths.items()}
        return {text: it.to_dict() if _is_adk_state(it) else it for text, it in found.items()}

    def write_sets(
        self, bound: dict[str, Any], recorded: dict[str, Any], is_newest: Callable[..., bool]
    ) -> None:
        for text in self.sets.keys() & recorded.keys():
            path = self.sets[text]
            holder = _follow(self._root(path, bound), path[:-1])
            if is_newest(holder, path[-1]):
                assign(holder, path[-1], recorded[text])

    def _root(self, path: JsonPath, bound: dict[str, Any]) -> Any:
        """The object at which a path starts.

        A path starts at a parameter, unless only the framework's context has the rest of it.
        """
        context = self.signature.context_in(bound)
        if path[0] not in bound:
            return context
        given, rest = bound[str(path[0])], path[1:2]
        if not hasattr(context, str(path[0])):
            return bound
        if not rest:
            return context if given is context else bound
        fits = _is_keyed(given) or isinstance(rest[0], int) or hasattr(given, str(rest[0]))
        return bound if fits else context


class AdoptedTool(Tool):
    """A framework's tool that has no decorator. Its agent's `tools=` gives its effect."""

    def __init__(
        self,
        function: Callable[..., Any],
        effect: Effect,
        name: str,
        hidden: Set[str],
        schema: Mapping[str, Any] | None,
    ) -> None:
        self._arguments = None if schema is None else set(schema.get("properties") or ())
        self._schema = None if schema is None else _without_prose(dict(schema))
        paths: dict[str, tuple[str, ...]] = {"ignore": (), "context": (), "sets": ()}
        super().__init__(function, effect, name, None, NO_STUB, False, paths)
        signature = self.signature
        # An injected argument identifies the call if it is a plain value, such as an id.
        objects = {
            name
            for name, marks in signature.marks.items()
            if "InjectedToolArg" in marks and signature.annotations[name] not in (str, int, bool)
        }
        signature.left_out |= signature.injected | objects | (hidden & signature.parameters.keys())

    @property
    def defaults(self) -> dict[str, Any]:
        schema = self._schema or {}
        optional = {
            name: value.get("default")
            for name, value in (schema.get("properties") or {}).items()
            if isinstance(value, dict) and name not in (schema.get("required") or ())
        }
        return optional | super().defaults

    def _version_without(self, names: Collection[str]) -> str | None:
        if (schema := self._schema) is None:
            return None
        if names:
            schema = dict(schema)
            properties = {
                k: v for k, v in (schema.get("properties") or {}).items() if k not in names
            }
            schema["properties"] = properties
            if "required" in schema:  # a strict schema lists optional parameters too
                schema["required"] = [name for name in schema["required"] if name not in names]
        return digest(schema)

    def argument_names(self) -> set[str]:
        return super().argument_names() if self._arguments is None else self._arguments

    def key(self, bound: dict[str, Any], kept: Set[str] = frozenset()) -> dict[str, Any]:
        """The arguments that identify a call, with `**kwargs` spread out.

        The model names each argument, whether or not the function does.
        """
        key = dict(super().key(bound))
        more: dict[str, Any] = key.pop(self.signature.double_star or "", {})
        return key | more


def _without_prose(schema: Any) -> Any:
    """A schema without its descriptions and titles, which are part of the prompt."""
    if isinstance(schema, list):
        return [_without_prose(item) for item in schema]
    if not isinstance(schema, dict):
        return schema if isinstance(schema, str | int | float | None) else str(type(schema))
    return {
        str(key): _without_prose(item)
        for key, item in schema.items()
        if not (key in ("description", "title") and isinstance(item, str))
    }


class ToolEffects:
    """An agent's `tools=`: the effects of the tools that its framework runs."""

    # Where two patterns fit, the safer effect wins.
    _KINDS: tuple[Effect, ...] = ("write", "read", "local")

    def __init__(self, given: object, where: str) -> None:
        example = 'Write it as tools={"read": ["get_*"], "local": ["think"]}.'
        if not isinstance(given, Mapping):
            raise ConfigError(f"{where} is a {type(given).__name__}. {example}")
        if unknown := [key for key in given if key not in self._KINDS]:
            raise ConfigError(
                f'{where}: "{unknown[0]}" is not "read", "write" or "local". {example}'
            )
        self._patterns: dict[str, Effect] = {}
        for effect in self._KINDS:
            named = given.get(effect, ())
            is_list = isinstance(named, Collection) and not isinstance(named, str | Mapping)
            for name in named if is_list else [named]:
                if not isinstance(name, str):
                    kind = type(name).__name__
                    raise ConfigError(f'{where}: "{effect}" takes names, not a {kind}. {example}')
                if (other := self._patterns.setdefault(name, effect)) != effect:
                    raise ConfigError(f'{where}: "{name}" is under "{other}" and "{effect}".')

    def of(self, name: str) -> Effect | None:
        fitting = (effect for text, effect in self._patterns.items() if fnmatchcase(name, text))
        return self._patterns.get(name) or next(fitting, None)


def assign(holder: Any, key: Any, value: Any) -> None:
    """Set an item or an attribute, changing its present value in place where possible.

    The tool may have changed a list that others hold too.
    """
    if _is_keyed(holder):
        current = holder.get(key)
    else:
        current = holder[key] if isinstance(holder, list) else getattr(holder, key, None)
    if _is_adk_state(current):
        current.update({k: v for k, v in value.items() if k not in current or current[k] != v})
    elif _is_adk_state(holder):  # ADK's state tracks each assignment
        if value is not None or key in holder:
            holder[key] = value
    elif isinstance(current, list) and type(value) in (list, type(current)):
        current[:] = value
    elif type(current) is type(value) and isinstance(value, deque):
        current.clear()
        current.extend(value)
    elif type(current) is type(value) and isinstance(value, dict | set):
        current.clear()
        current.update(value)
    elif isinstance(holder, MutableMapping | list):
        holder[key] = value
    else:
        try:
            setattr(holder, key, value)
        except (AttributeError, ValueError):  # it is frozen, but its value was changed in place
            object.__setattr__(holder, key, value)


def _is_adk_state(value: Any) -> bool:
    return type(value).__module__ == "google.adk.sessions.state"


def _is_keyed(value: Any) -> bool:
    return isinstance(value, Mapping) or _is_adk_state(value)


def _follow(value: Any, path: JsonPath) -> Any:
    for step in path:
        if _is_keyed(value):
            value = value.get(step)
        elif isinstance(value, Sequence) and isinstance(step, int):
            value = value[step]
        else:
            try:
                value = getattr(value, str(step))
            except AttributeError:
                raise values.Unencodable(f'a {type(value).__name__} has no "{step}"') from None
    return value


class Agent:
    """An agent as it was declared: its name, prompt and model, and what it leaves out."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        prompt: object,
        model: str | None,
        model_version: str | None,
        ignore: tuple[str, ...],
        ignore_request: tuple[str, ...],
        ignore_result: tuple[str, ...],
        tools: object,
    ) -> None:
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.code = getattr(inspect.unwrap(function), "__code__", None)
        self.model = None if model is None else str(model)
        self.model_version = None if model_version is None else str(model_version)
        where = f"@dejarun.agent on {self.name}"
        self.signature = Signature(function, parse_paths(ignore, f"{where}: ignore"), where)
        self.ignore_request = parse_paths(ignore_request, f"{where}: ignore_request")
        self.ignore_result = parse_paths(ignore_result, f"{where}: ignore_result")
        self.tool_effects = None if tools is None else ToolEffects(tools, f"{where}: tools")
        self.ignored = [
            *(f"{self.name}: {text}" for text in ignore),
            *(f"model requests: {text}" for text in ignore_request),
            *(f"{self.name}'s result: {text}" for text in ignore_result),
        ]
        try:
            self._prompt = values.encode(prompt)
        except values.Unencodable as error:
            raise ConfigError(f"{where}: prompt: {error}. Give its text.") from None

    @cached_property
    def prompt_hash(self) -> str | None:
        return None if self._prompt is None else digest(self._prompt)

    def comparable(self, result: Any, *, is_stream: bool = False) -> Any:
        """Return an encoded result without its `ignore_result` paths, ready to compare."""
        for path in self.ignore_result:
            result = _without({"result": result}, path).get("result")
            result = _without(result, path)
            if is_stream and isinstance(result, list):
                result = _without(result, (..., *path))
        return result


def _without(tree: Any, path: JsonPath) -> Any:
    """Return a copy of the tree without the values at a path.

    A path passes through the tags of objects and tuples, and may also spell them out.
    """
    if isinstance(tree, dict) and (tag := _tag_of(tree)) and path[0] != tag:
        inside = tree | {tag: _without(tree[tag], path)}
        if len(path) == 1 and "unset" in tree:  # a pydantic model also lists its unset fields
            inside["unset"] = [name for name in tree["unset"] if name in inside[tag]]
        return inside
    if len(path) == 1:
        return without(tree, path)
    found = {place[0]: _without(item, path[1:]) for place, item in select(tree, path[:1])}
    if isinstance(tree, list):
        return [found.get(at, item) for at, item in enumerate(tree)]
    return tree | found if found else tree


def _tag_of(tree: dict[str, Any]) -> str | None:
    tags = ("$tuple", "$deque", "$ordered")
    return "fields" if "$object" in tree else next((tag for tag in tags if tag in tree), None)


tools: dict[str, dict[str, Tool]] = {}  # by name, then by where it is defined
agents: dict[str, Agent] = {}
_adopted: dict[str, set[str]] = {}  # the arguments of the tools that frameworks have offered


def add_tool(tool: Tool) -> None:
    namesakes = {t.target: t for t in tools.get(tool.name, {}).values() if t.target != tool.target}
    tools[tool.name] = namesakes | {tool.target: tool}


def add_adopted(tool: AdoptedTool) -> None:
    """Note the argument names of a framework's tool.

    It is kept out of `tools`, since its effect, and so its hash, belongs to its agent and not to
    the process.
    """
    _adopted[tool.name] = _adopted.get(tool.name, set()) | tool.argument_names()


def latest_tools() -> list[Tool]:
    return [next(reversed(namesakes.values())) for namesakes in list(tools.values())]


def argument_names() -> dict[str, set[str] | None]:
    """The names that each tool's recorded arguments can have."""
    names = {name: set(arguments) for name, arguments in list(_adopted.items())}
    for name, namesakes in list(tools.items()):
        for tool in namesakes.values():
            names.setdefault(name, set()).update(tool.argument_names())
    return dict(names)

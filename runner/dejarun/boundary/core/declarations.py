"""The tools and agents that this process has declared. The latest of a name wins."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any

from dejarun.boundary.core.signature import Signature, digest, parse_paths
from dejarun.errors import ConfigError
from dejarun.paths import JsonPath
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
        # Its name was not chosen, so one that it shares with another tool is a coincidence.
        self._is_distinct = name is None and "<" not in named.__qualname__
        self.effect, self.replay_at_http = effect, replay_at_http
        self._version, self.stub, self._paths = version, stub, paths
        where = f"@dejarun.tool on {self.name}"
        ignore, context, sets = (parse_paths(paths[key], f"{where}: {key}") for key in paths)
        self.signature = Signature(function, ignore, f"{where}: ignore")
        self.ignored = [f"{self.name}: {text}" for text in paths["ignore"]]
        self._context = dict(zip(paths["context"], context, strict=True))
        self.sets = dict(zip(paths["sets"], sets, strict=True))
        for path in (*context, *sets):
            if ... in path or not (path[0] in self.signature.parameters or self.signature.context):
                raise ConfigError(
                    f"{where}: context= and sets= take paths without *, that start at a "
                    "parameter or at the framework's context. Annotate the context parameter."
                )

    @cached_property
    def hash(self) -> str:
        version = None if self._version is None else str(self._version)
        declared = [sorted(self._paths["ignore"]), sorted(self._paths["context"])]
        return digest([self.name, self.effect, version, declared, self.signature.schema()])

    def is_namesake(self, target: str | None) -> bool:
        """Whether a recorded call was to another tool of this name, as Users.get is to Orders.get.

        One that is no longer defined may have become this one, so it does not count.
        """
        if target is None or self._stands_at(target):
            return False
        others = tools[self.name].values()
        return any(other._is_distinct and other._stands_at(target) for other in others)

    def _stands_at(self, target: str) -> bool:
        (module, _, name), (own, _, own_name) = target.partition(":"), self.target.partition(":")
        return name == own_name and (module == own or "__main__" in (module, own))

    def argument_names(self) -> set[str]:
        """Those that a recorded call can hold."""
        return self.signature.parameters.keys() - self.signature.left_out | self._context.keys()

    def key(self, bound: dict[str, Any]) -> dict[str, Any]:
        signature = self.signature
        key = signature.defaults | bound if signature.defaults else bound
        if signature.left_out:
            key = {name: value for name, value in key.items() if name not in signature.left_out}
        return key | self.read(self._context, bound) if self._context else key

    def read(self, paths: dict[str, JsonPath], bound: dict[str, Any]) -> dict[str, Any]:
        return {text: _follow(self._root(path, bound), path) for text, path in paths.items()}

    def write_sets(
        self, bound: dict[str, Any], recorded: dict[str, Any], is_newest: Callable[..., bool]
    ) -> None:
        for text in self.sets.keys() & recorded.keys():
            path, value = self.sets[text], recorded[text]
            holder, last = _follow(self._root(path, bound), path[:-1]), path[-1]
            if not is_newest(holder, last):
                continue
            current: Any = (
                holder.get(last) if isinstance(holder, Mapping) else _follow(holder, (last,))
            )
            # In place where possible: the tool may have changed a list that others hold too.
            if type(current) is type(value) and isinstance(value, list):
                current[:] = value
            elif type(current) is type(value) and isinstance(value, dict | set):
                current.clear()
                current.update(value)
            elif isinstance(holder, MutableMapping | list):
                holder[last] = value  # type: ignore[index]
            else:
                setattr(holder, str(last), value)

    def _root(self, path: JsonPath, bound: dict[str, Any]) -> Any:
        return bound if path[0] in bound else bound[self.signature.context or ""]


def _follow(value: Any, path: JsonPath) -> Any:
    for step in path:
        if isinstance(value, Mapping):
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
    ) -> None:
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.model = None if model is None else str(model)
        self.model_version = None if model_version is None else str(model_version)
        where = f"@dejarun.agent on {self.name}"
        self.signature = Signature(function, parse_paths(ignore, f"{where}: ignore"), where)
        self.ignore_request = parse_paths(ignore_request, f"{where}: ignore_request")
        self.ignored = [
            *(f"{self.name}: {text}" for text in ignore),
            *(f"model requests: {text}" for text in ignore_request),
        ]
        try:
            self._prompt = values.encode(prompt)
        except values.Unencodable as error:
            raise ConfigError(f"{where}: prompt: {error}. Give its text.") from None

    @cached_property
    def prompt_hash(self) -> str | None:
        return None if self._prompt is None else digest(self._prompt)


tools: dict[str, dict[str, Tool]] = {}  # by name, then by where it is defined
agents: dict[str, Agent] = {}


def add_tool(tool: Tool) -> None:
    namesakes = {t.target: t for t in tools.get(tool.name, {}).values() if t.target != tool.target}
    tools[tool.name] = namesakes | {tool.target: tool}


def latest_tools() -> list[Tool]:
    return [next(reversed(namesakes.values())) for namesakes in list(tools.values())]


def argument_names() -> dict[str, set[str] | None]:
    """By tool, the names that its recorded arguments can have."""
    return {
        name: {argument for tool in namesakes.values() for argument in tool.argument_names()}
        for name, namesakes in list(tools.items())
    }

"""@tool: a function whose calls are recorded, and answered from the recording in a replay."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Literal, ParamSpec, TypeVar

from dejarun.boundary.api.wrapping import wrap
from dejarun.boundary.core import declarations
from dejarun.boundary.core.messages import OpenCall, Request, why_not_encoded
from dejarun.boundary.core.scope import current_scope
from dejarun.boundary.core.settings import as_tuple
from dejarun.boundary.core.signature import Signature, digest, parse_paths
from dejarun.errors import ConfigError
from dejarun.paths import JsonPath
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

P = ParamSpec("P")
R = TypeVar("R")

_NO_STUB: Any = object()


def tool(
    *misplaced: object,
    effect: Effect | None = None,
    name: str | None = None,
    version: str | int | None = None,
    stub: Any = _NO_STUB,
    replay_at: Literal["http"] | None = None,
    ignore: str | Iterable[str] = (),
    context: str | Iterable[str] = (),
    sets: str | Iterable[str] = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function as a tool.

    `effect` is required: "read", "write" (its body never runs in a replay or eval), or
    "model" (a model that is not reached through a hooked HTTP client).
    """
    if misplaced or effect is None or effect not in ("read", "write", "model"):
        raise ConfigError(
            '@dejarun.tool needs effect="read", effect="write" or effect="model". '
            "If a call changes anything, it is a write."
        )
    if replay_at not in (None, "http") or (replay_at and effect != "read"):
        raise ConfigError('@dejarun.tool: replay_at takes "http", and only on a read.')
    if stub is not _NO_STUB and effect != "write":
        raise ConfigError("@dejarun.tool: only a write takes stub=. A read is live in a dry run.")
    paths = {"ignore": as_tuple(ignore), "context": as_tuple(context), "sets": as_tuple(sets)}

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function) or isinstance(function, type):
            raise ConfigError(
                f"@dejarun.tool takes a function, not a {type(function).__name__}. "
                "Put it below a framework's decorator, next to the def."
            )
        defined = Tool(function, effect, name, version, stub, replay_at == "http", paths)
        declarations.add_tool(defined)
        wrapper = wrap(function, defined.begin)
        wrapper.__dejarun_tool__ = defined
        return wrapper

    return decorate


class Tool:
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
        self._version, self._stub, self._paths = version, stub, paths
        where = f"@dejarun.tool on {self.name}"
        ignore, context, sets = (parse_paths(paths[key], f"{where}: {key}") for key in paths)
        self.signature = Signature(function, ignore, f"{where}: ignore")
        self.ignored = [f"{self.name}: {text}" for text in paths["ignore"]]
        self._context = dict(zip(paths["context"], context, strict=True))
        self._sets = dict(zip(paths["sets"], sets, strict=True))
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
        others = declarations.tools[self.name].values()
        return any(other._is_distinct and other._stands_at(target) for other in others)

    def _stands_at(self, target: str) -> bool:
        (module, _, name), (own, _, own_name) = target.partition(":"), self.target.partition(":")
        return name == own_name and (module == own or "__main__" in (module, own))

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall | None:
        scope = current_scope()
        if scope is None:
            return None
        bound = self.signature.bind(args, kwargs)
        if bound is None:
            return None
        request = Request("tool", self.name, self.effect, b"null", self)
        try:
            request.args = values.dump(self._key(bound), None, self.signature.inner_ignore)
        except Exception as error:  # recording never breaks the agent
            request.problem = why_not_encoded(error)
        if self._stub is not _NO_STUB:
            stub = self._stub
            request.stub = (
                partial(stub, *args, **kwargs) if callable(stub) else partial(deepcopy, stub)
            )
        call = scope.run.begin_call(request, scope)
        if self._sets:
            call.read_sets = partial(self._read, self._sets, bound)
            call.write_sets = partial(self._write_sets, bound)
        return call

    def argument_names(self) -> set[str]:
        """Those that a recorded call can hold."""
        return self.signature.parameters.keys() - self.signature.left_out | self._context.keys()

    def _key(self, bound: dict[str, Any]) -> dict[str, Any]:
        signature = self.signature
        key = signature.defaults | bound if signature.defaults else bound
        if signature.left_out:
            key = {name: value for name, value in key.items() if name not in signature.left_out}
        return key | self._read(self._context, bound) if self._context else key

    def _read(self, paths: dict[str, JsonPath], bound: dict[str, Any]) -> dict[str, Any]:
        return {text: _follow(self._root(path, bound), path) for text, path in paths.items()}

    def _write_sets(
        self, bound: dict[str, Any], recorded: dict[str, Any], is_newest: Callable[..., bool]
    ) -> None:
        for text in self._sets.keys() & recorded.keys():
            path, value = self._sets[text], recorded[text]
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

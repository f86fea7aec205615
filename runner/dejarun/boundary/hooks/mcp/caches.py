"""Hooks past MCP caches: an answer that another run left there would be missing from a trace."""

from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

from dejarun.boundary.core.call import Scope
from dejarun.boundary.core.run import Run, current_scope
from dejarun.boundary.hooks.mcp import REQUESTS
from dejarun.boundary.hooks.policy import Method, intercept, needs


@needs("Client._cached_fetch", used_through=REQUESTS)
def patch_client(module: Any) -> None:
    def afresh(scope: Scope, fetch: Method, /, *args: Any, **options: Any) -> Any:
        is_cached = options.get("cache_mode") == "use"
        return partial(fetch, *args, **options | {"cache_mode": "refresh"}) if is_cached else None

    intercept(module.Client, "_cached_fetch", afresh)


@needs(used_through=REQUESTS)
def patch_pydantic_ai(module: Any) -> None:
    kinds = [kind for name in ("MCPToolset", "MCPServer") if (kind := vars(module).get(name))]
    for kind, name in product(kinds, ("_cached_tools", "_cached_resources", "_cached_prompts")):
        setattr(kind, name, _EmptyInEachRun(name))


class _EmptyInEachRun:
    """An attribute that a run reads as None until it has set it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._filled: WeakKeyDictionary[Run, set[tuple[int, int]]] = WeakKeyDictionary()

    def __get__(self, holder: Any, kind: type | None = None) -> Any:
        if holder is None:
            return self
        scope = current_scope()
        if scope and _place(holder, scope) not in self._filled.get(scope.run, ()):
            return None
        return vars(holder).get(self._name)

    def __set__(self, holder: Any, value: Any) -> None:
        vars(holder)[self._name] = value
        if value is not None and (scope := current_scope()):
            self._filled.setdefault(scope.run, set()).add(_place(holder, scope))


def _place(holder: Any, scope: Scope) -> tuple[int, int]:
    """What a tool fetched is not there in a replay, where its body does not run."""
    return id(holder), scope.parent.n if scope.parent else 0

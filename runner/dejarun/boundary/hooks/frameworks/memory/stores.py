"""LangGraph's stores, which keep items across threads."""

import sys
from datetime import UTC, datetime
from typing import Any

from dejarun.boundary.hooks.frameworks.memory.shadow import UNKNOWN, Shadow, Use
from dejarun.boundary.hooks.policy import needs
from dejarun.trace.codec import values

Namespace = tuple[str, ...]

# An async store queues these for a task of its own, so its `abatch` alone would lose the run.
_OPERATIONS = ("get", "search", "list_namespaces", "put", "delete", "batch", "setup")


@needs("BaseStore.batch", "BaseStore.abatch", "Item", "SearchItem")
def patch(module: Any) -> None:
    _Items.hook(module.BaseStore)


def _contents(items: list[Any]) -> list[Any]:
    return [item and (item.namespace, item.key, item.value) for item in items]


class _Items(Shadow):
    NAME = "store"
    METHODS = {prefix + name: name for name in _OPERATIONS for prefix in ("", "a")}
    SAVES = ("put", "delete")
    IN_TOOLS = True  # for a read that goes live

    def __init__(self, store: Any, *, answers: bool) -> None:
        super().__init__(store, answers=answers)
        self._library = sys.modules["langgraph.store.base"]
        self._items: dict[tuple[Namespace, str], Any] = {}
        self._puts: list[tuple[Namespace, str]] = []
        self._searches: dict[bytes, tuple[list[Any], int]] = {}  # each result, and the puts by then

    @classmethod
    def is_save(cls, operation: str, args: tuple[Any, ...]) -> bool:
        batch = args[0] if operation == "batch" and args else ()
        return operation in cls.SAVES or any(hasattr(each, "value") for each in batch)

    def get(self, use: Use, namespace: Namespace, key: str, **_: Any) -> Any:
        place = tuple(namespace), str(key)
        self._items[place] = use.load(
            "get",
            {"namespace": list(namespace), "item": place[1]},
            self._items.get(place, UNKNOWN),
            same=lambda one, other: _contents([one]) == _contents([other]),
        )
        return self.copy(self._items[place])

    def search(
        self,
        use: Use,
        namespace_prefix: Namespace,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        **_: Any,
    ) -> Any:
        key: dict[str, Any] = {
            "namespace": list(namespace_prefix),
            "query": query,
            "filter": filter,
        }
        key |= {"limit": limit, "offset": offset or None}
        expected = UNKNOWN
        if earlier := self._searches.get(values.dump(key)):
            expected = self._brought_up_to_date(*earlier, tuple(namespace_prefix), filter)[:limit]
        found = use.load(
            "search", key, expected, empty=[], same=lambda a, b: _contents(a) == _contents(b)
        )
        self._searches[values.dump(key)] = list(found), len(self._puts)
        return self.copy(found)

    def _brought_up_to_date(
        self, found: list[Any], puts: int, prefix: Namespace, wanted: dict[str, Any] | None
    ) -> list[Any]:
        """Nothing here can rank by meaning, so an item that this run put comes last."""
        items = {(item.namespace, item.key): item for item in found}
        for place in self._puts[puts:]:
            item = self._items[place]
            fits = item and all(item.value.get(k) == v for k, v in (wanted or {}).items())
            if fits and item.namespace[: len(prefix)] == prefix:
                times = item.created_at, item.updated_at
                items[place] = self._library.SearchItem(*place, item.value, *times)
            else:
                items.pop(place, None)
        return list(items.values())

    def list_namespaces(self, use: Use, **options: Any) -> Any:
        return use.load("list_namespaces", options, empty=[])

    def put(self, use: Use, namespace: Namespace, key: str, value: Any, *_: Any, **__: Any) -> None:
        place, now = (tuple(namespace), str(key)), datetime.now(UTC)
        named = {"namespace": place[0], "key": place[1], "created_at": now, "updated_at": now}
        item = None if value is None else self._library.Item(value=self.copy(value), **named)
        self._items[place] = item
        self._puts.append(place)

    def delete(self, use: Use, namespace: Namespace, key: str) -> None:
        self.put(use, namespace, key, None)

    def batch(self, use: Use, ops: Any) -> list[Any]:
        real, use.may_read = use.real, False
        results = []
        for at, op in enumerate(ops):
            use.real = real if real is UNKNOWN else real[at]
            name = {"GetOp": "get", "SearchOp": "search", "PutOp": "put"}.get(type(op).__name__)
            results.append(getattr(self, name or "list_namespaces")(use, **op._asdict()))
        return results

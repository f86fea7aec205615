"""The sessions of the OpenAI Agents SDK."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.frameworks.memory.shadow import (
    UNKNOWN,
    Shadow,
    Use,
    is_replaying,
    tag_conversation,
)
from dejarun.boundary.hooks.frameworks.subclasses import descendants, for_each_subclass
from dejarun.boundary.hooks.policy import needs

_OPERATIONS = ("get_items", "add_items", "pop_item", "clear_session")


@needs("Session", "SessionABC")
def patch(module: Any) -> None:
    """A session only has to fit a protocol, so a class is known by its methods."""
    for base in (module.Session, module.SessionABC):
        for_each_subclass(base, _hook)


def hook_lookalikes() -> None:
    """Before an agent's first call, since it may use its session before the SDK has seen it."""
    for kind in descendants(object) if "agents.memory.session" in sys.modules else ():
        if "get_items" in vars(kind) and all(hasattr(kind, name) for name in _OPERATIONS):
            _hook(kind)


def _hook(kind: type) -> None:
    # A protocol is only a description, and a compacting session keeps its items in another one.
    is_no_store = kind is _Items or kind.__name__ == "OpenAIResponsesCompactionSession"
    if not (vars(kind).get("_is_protocol") or is_no_store):
        _Items.hook_class(kind)


@needs("AgentRunner.run", "AgentRunner.run_streamed")
def patch_runner(module: Any) -> None:
    run = module.AgentRunner.run

    @wraps(run)
    async def run_hooked(*args: Any, **kwargs: Any) -> Any:
        return await _hooking(run)(*args, **kwargs)

    module.AgentRunner.run = run_hooked
    module.AgentRunner.run_streamed = _hooking(module.AgentRunner.run_streamed)


def _hooking(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def start(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("session") is not None and current_scope():
            _hook(type(kwargs["session"]))
        return run(*args, **kwargs)

    return start


@needs("SQLiteSession")
def patch_sqlite(module: Any) -> None:
    """Merely making one writes to its file."""
    init = module.SQLiteSession.__init__

    @wraps(init)
    def init_in_memory(session: Any, session_id: str, *args: Any, **kwargs: Any) -> None:
        if is_replaying(current_scope()):
            args = (":memory:", *args[1:])
            kwargs.pop("db_path", None)
        init(session, session_id, *args, **kwargs)

    module.SQLiteSession.__init__ = init_in_memory


class _Items(Shadow):
    NAME = "session"
    METHODS = {name: name for name in _OPERATIONS}
    SAVES = ("add_items", "pop_item", "clear_session")

    _items: list[Any] | None = None  # the last of them, if a limit was given

    def _key(self, use: Use) -> dict[str, Any]:
        conversation = None
        with suppress(AttributeError, ValueError):  # one that OpenAI keeps has no id at first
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

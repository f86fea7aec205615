"""Google ADK's session service, and its memory service."""

import inspect
import sys
import time
import uuid
from typing import Any

from dejarun.boundary.hooks.frameworks.memory.shadow import UNKNOWN, Shadow, Use, tag_conversation
from dejarun.boundary.hooks.policy import needs

Address = tuple[str, str, str]  # the app, the user and the session

_SHARED = ("app:", "user:")  # state that a new session takes over from earlier ones
_UPKEEP = ("flush", "flush_session", "prepare_tables")


@needs("BaseSessionService.get_session", "BaseSessionService.append_event", "Session")
def patch_sessions(module: Any) -> None:
    _Sessions.hook(module.BaseSessionService)


@needs("BaseMemoryService.search_memory", "SearchMemoryResponse")
def patch_memories(module: Any) -> None:
    _Memories.hook(module.BaseMemoryService)


def _is_same(one: Any, other: Any) -> bool:
    def contents(session: Any) -> Any:
        return session and (session.state, [event.id for event in session.events])

    return bool(contents(one) == contents(other))


def _detached(session: Any) -> Any:
    """The runner adds to a session that it has been given."""
    own = {"events": list(session.events), "state": dict(session.state)} if session else None
    return session and session.model_copy(update=own)


def _lasting(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not key.startswith("temp:")}


class _Sessions(Shadow):
    NAME = "sessions"
    SAVES = ("create_session", "delete_session", "append_event", "append_events")
    METHODS = {
        **{name: name for name in ("get_session", "list_sessions", "get_user_state", *SAVES)},
        **dict.fromkeys(_UPKEEP, "setup"),
    }

    def __init__(self, store: Any, *, answers: bool) -> None:
        super().__init__(store, answers=answers)
        self._library = sys.modules["google.adk.sessions.base_session_service"]
        self._sessions: dict[Address, Any] = {}

    def create_session(
        self, use: Use, *, app_name: str, user_id: str, state: Any = None, **options: Any
    ) -> Any:
        """Only what the service added is recorded: the id, and the state that sessions share."""
        wanted, state = options.get("session_id"), _lasting(state or {})
        if use.real is not UNKNOWN:
            shared = {k: v for k, v in use.real.state.items() if k.startswith(_SHARED)}
            use.real = {"state": shared} | ({} if wanted else {"id": use.real.id})
        key = {"conversation": wanted, "app": app_name, "user": user_id}
        added = use.load("create_session", key, empty={"state": {}}, new=True)
        created = wanted or added.get("id")
        if not created or (not wanted and (app_name, user_id, created) in self._sessions):
            created = str(uuid.uuid4())
        tag_conversation(use.run, created)
        session = self._sessions[app_name, user_id, created] = self._library.Session(
            id=created,
            app_name=app_name,
            user_id=user_id,
            state=added["state"] | self.copy(state),
            last_update_time=time.time(),
        )
        return self.copy(session)

    def get_session(
        self, use: Use, *, app_name: str, user_id: str, session_id: str, config: Any = None
    ) -> Any:
        tag_conversation(use.run, session_id)
        key = {"conversation": session_id, "app": app_name, "user": user_id}
        expected = self._sessions.get((app_name, user_id, session_id), UNKNOWN)
        recent = config.num_recent_events if config else None
        if config and expected not in (None, UNKNOWN):
            expected = _detached(expected)
            events = [e for e in expected.events if e.timestamp >= (config.after_timestamp or 0)]
            expected.events = events if recent is None else events[-recent:] if recent else []
        session = use.load("get_session", key | {"recent": recent}, expected, same=_is_same)
        if session is not expected:
            self._sessions[app_name, user_id, session_id] = _detached(session)
        return self.copy(session)

    def list_sessions(self, use: Use, *, app_name: str, user_id: str | None = None) -> Any:
        empty = self._library.ListSessionsResponse()
        return use.load("list_sessions", {"app": app_name, "user": user_id}, empty=empty)

    def get_user_state(self, use: Use, *, app_name: str, user_id: str) -> Any:
        return use.load("get_user_state", {"app": app_name, "user": user_id}, empty={})

    def delete_session(self, use: Use, *, app_name: str, user_id: str, session_id: str) -> None:
        self._sessions[app_name, user_id, session_id] = None

    def append_event(self, use: Use, session: Any, event: Any) -> Any:
        if use.answers:
            return self._append(session, event)
        self._keep(session, event)
        return event

    def append_events(self, use: Use, session: Any, events: list[Any]) -> Any:
        async def append_all() -> list[Any]:
            return [await self._append(session, event) for event in events]

        return append_all() if use.answers else [self.append_event(use, session, e) for e in events]

    async def _append(self, session: Any, event: Any) -> Any:
        """The base class adds it to the session in hand, and stores nothing."""
        append = inspect.unwrap(self._library.BaseSessionService.append_event)
        event = await append(self.store, session, event)
        session.last_update_time = event.timestamp
        self._keep(session, event)
        return event

    def _keep(self, session: Any, event: Any) -> None:
        kept = self._sessions.get((session.app_name, session.user_id, session.id))
        if kept and not event.partial:
            kept.events.append(self.copy(event))
            kept.state.update(self.copy(_lasting(event.actions.state_delta)))


class _Memories(Shadow):
    """Nothing here can search, so what a replay or trial adds is dropped."""

    NAME = "memories"
    SAVES = ("add_session_to_memory", "add_events_to_memory", "add_memory", "delete_memory")
    METHODS = {name: name for name in ("search_memory", *SAVES)}
    IN_TOOLS = True

    def __init__(self, store: Any, *, answers: bool) -> None:
        super().__init__(store, answers=answers)
        self._found: dict[tuple[str, str, str], Any] = {}

    def search_memory(self, use: Use, *, app_name: str, user_id: str, query: str) -> Any:
        key = {"app": app_name, "user": user_id, "query": query}
        empty = sys.modules["google.adk.memory.base_memory_service"].SearchMemoryResponse()
        expected = self._found.get((app_name, user_id, query), UNKNOWN)
        found = self._found[app_name, user_id, query] = use.load(
            "search", key, expected, empty=empty
        )
        return self.copy(found)

    add_session_to_memory = add_events_to_memory = add_memory = delete_memory = Shadow.setup

"""The guard's checks on files and SQLite databases."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from dejarun.boundary.guard import denials
from dejarun.boundary.guard.policy import resolved

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOGGERS = ("logging", "loguru", "structlog")


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def _changing(
    file: Any, folder: int | None = None, *, follow: bool = True, only_adds: bool = False
) -> None:
    if (code := denials.held()) is None or (path := _path(file, folder, follow)) is None:
        return
    if code.policy.may_write(path, only_adds=only_adds):
        return
    is_logged = any(module.partition(".")[0] in _LOGGERS for module in denials.callers())
    if not (is_logged or denials.is_ours() or denials.is_called_by("coverage")):
        denials.refuse(code, denials.of_write(path, denials.place()))
    denials.permit("write", path)


def _path(file: Any, folder: int | None, follow: bool) -> str | None:
    try:
        if isinstance(file, int):
            return path_of(file)
        start = "" if folder is None or folder < 0 else path_of(folder)
        return resolved(os.path.join(start, os.fsdecode(file)), follow=follow)
    except (OSError, TypeError, ValueError):  # the call itself will refuse it
        return None


def _opening(file: Any, mode: Any, flags: int) -> None:
    if flags & _WRITING and not isinstance(file, int):
        _changing(file, only_adds=True)


def _making_folder(file: Any, mode: int, folder: int) -> None:
    if denials.held() and (path := _path(file, folder, False)) and not os.path.lexists(path):
        _changing(path, follow=False, only_adds=True)


def _removing(file: Any, folder: int) -> None:
    if denials.held() and (path := _path(file, folder, False)) and os.path.lexists(path):
        _changing(path, follow=False)


def _moving(old: Any, new: Any, old_folder: int, new_folder: int) -> None:
    _changing(new, new_folder, follow=False)
    _changing(old, old_folder, follow=False)


def _connecting(database: Any) -> None:
    """Connecting creates a database that is not there."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        parts = urlsplit(name)
        name = "" if re.search("mode=(memory|r[ow])(?!c)", parts.query) else unquote(parts.path)
    if name not in ("", ":memory:") and not os.path.exists(name):
        _changing(name)


def _connected(connection: Any) -> None:
    """The event comes before the connection can be used, so a profiler waits one step for it."""
    profiler: Any = sys.getprofile()

    def once(*event: object) -> None:
        sys.setprofile(profiler if callable(profiler) else None)
        if hasattr(profiler, "enable"):  # cProfile's is written in C
            profiler.enable()
        guard_database(connection)

    sys.setprofile(once)


def guard_database(connection: Any) -> None:
    """SQLite writes from C, so each statement is checked as it is compiled."""
    import sqlite3

    with suppress(sqlite3.Error):  # closed, or bound to another thread
        cursor = sqlite3.Cursor(connection)
        file = cursor.execute("pragma database_list").fetchall()[0][2]
        sqlite3.Connection.set_authorizer(connection, _Authorizer(os.fsdecode(file)))


class _Authorizer:
    """Denies the statements that would change a connection's databases."""

    def __init__(self, path: str) -> None:
        self._main = self._attached = path  # empty for one in memory
        self._is_creating = False

    def __call__(self, action: int, first: Any, second: Any, database: Any, trigger: Any) -> int:
        import sqlite3

        if action == sqlite3.SQLITE_ATTACH and first != "":
            self._attached = "" if first == ":memory:" else first or "an attached database"
        path = self._main if database in ("main", None) else self._attached
        if path and database != "temp" and self._is_write(sqlite3, action, first or "", second):
            try:
                _changing(path)
            except BaseException:  # SQLite raises an error of its own
                return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    def _is_write(self, sql: Any, action: int, first: str, second: Any) -> bool:
        # CREATE … IF NOT EXISTS is a write only if it goes on to update the schema.
        if action in (sql.SQLITE_CREATE_TABLE, sql.SQLITE_CREATE_VIEW, sql.SQLITE_CREATE_VTABLE):
            self._is_creating = True
        elif action == sql.SQLITE_SELECT:
            self._is_creating = False
        elif action in (sql.SQLITE_INSERT, sql.SQLITE_UPDATE):
            is_update = action == sql.SQLITE_UPDATE
            return first != "sqlite_master" or (is_update and self._is_creating)
        elif action == sql.SQLITE_PRAGMA:
            return second is not None and first.lower() in ("user_version", "application_id")
        return action in (
            sql.SQLITE_DELETE,
            sql.SQLITE_ALTER_TABLE,
            sql.SQLITE_CREATE_INDEX,
            sql.SQLITE_CREATE_TRIGGER,
        )


HANDLERS: dict[str, Callable[..., None]] = {
    "open": _opening,
    "os.mkdir": _making_folder,
    "os.remove": _removing,
    "os.rmdir": _removing,
    "os.rename": _moving,
    "os.link": _moving,
    "os.symlink": lambda old, new, folder: _changing(new, folder, follow=False),
    "os.truncate": lambda file, length: _changing(file),
    "os.chmod": lambda file, mode, folder: _changing(file, folder),
    "os.chown": lambda file, user, group, folder: _changing(file, folder),
    "os.utime": lambda file, times, ns, folder: _changing(file, folder),
    "os.chflags": lambda file, flags: _changing(file),
    "os.setxattr": lambda file, *rest: _changing(file),
    "os.removexattr": lambda file, *rest: _changing(file),
    "sqlite3.connect": _connecting,
    "sqlite3.connect/handle": _connected,
}

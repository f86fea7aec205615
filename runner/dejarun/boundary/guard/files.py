"""The guard's checks on files and SQLite databases, and the copies of logs and caches."""

import atexit
import builtins
import dbm
import hashlib
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import update_wrapper
from threading import RLock, local
from typing import Any, ClassVar
from urllib.parse import quote, unquote, urlsplit

from dejarun.boundary.guard import denials
from dejarun.boundary.guard.denials import Held, Process
from dejarun.boundary.guard.policy import WRITING, is_within, resolved

_LOGGERS = ("logging", "loguru", "structlog")
_READERS = ("stat", "lstat", "access", "listdir", "scandir", "readlink", "listxattr", "getxattr")
_OF_CONTENT = ("chmod", "chown", "utime", "truncate", "setxattr")
_OF_ENTRIES = ("mkdir", "rmdir", "remove", "unlink", "rename", "replace", "link", "symlink")
_PATHS = {"rename": (0, 1), "replace": (0, 1), "link": (0, 1), "symlink": (1,)}
_MODES = {"w": os.O_TRUNC, "a": os.O_APPEND, "x": os.O_CREAT}
_LARGEST_APPENDED = 2**24  # bytes; if a larger file is appended to, its copy starts empty
_inside = local()
_lock = RLock()
# The open files that `descriptors.py` need not search for again, by path. A path is dropped when
# Python opens it to write, or compiles a statement that writes it.
searched: dict[str, object] = {}


class Copies:
    """Throw-away copies of logs and caches, which take the writes that a run makes to them.

    A copy begins as a link to the real file or folder. A write replaces the links on its path: a
    folder by a folder of links, and the file by its content. A large cache is never copied whole.
    """

    current: ClassVar["Copies | None"] = None  # a worker shares its folder with its supervisor

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.roots: dict[str, str] = {}  # the copy of each log or cache that has been written

    def root_of(self, path: str) -> str | None:
        return next((root for root in list(self.roots) if is_within(path, root)), None)

    def to_read(self, path: str) -> str | None:
        """The copy of `path`, if it has been changed."""
        if (root := self.root_of(path)) is None:
            return None
        copy = self.roots[root] + path[len(root) :]
        return None if os.path.realpath(copy) == path else copy

    def to_write(self, path: str, root: str, flags: int = os.O_RDWR) -> str:
        """Return a writable copy of `path`, which is inside the log or cache `root`."""
        if root not in self.roots:
            holder = os.path.join(self._folder, hashlib.sha256(os.fsencode(root)).hexdigest()[:16])
            copy = os.path.join(holder, os.path.basename(root))
            with suppress(FileExistsError):
                os.mkdir(holder)
                if os.path.exists(root):
                    os.symlink(root, copy)
            self.roots[root] = copy
        real, copy = root, self.roots[root]
        for name in path[len(root) :].split(os.sep)[1:]:
            _detach(real, copy, flags)
            real, copy = os.path.join(real, name), os.path.join(copy, name)
        _detach(real, copy, flags)
        return copy


def _copy_beside(real: str, copy: str, endings: tuple[str, ...]) -> None:
    """Copy a database's side files too, since its C library opens them directly."""
    for source, target in ((real + ending, copy + ending) for ending in endings):
        if os.path.islink(target):
            os.unlink(target)
        if os.path.exists(source) and not os.path.exists(target):
            shutil.copy2(source, target)


def _detach(real: str, copy: str, flags: int) -> None:
    """Replace a link to the real thing by a copy of it."""
    if not (os.path.islink(copy) and os.readlink(copy) == real):
        return
    with suppress(FileNotFoundError, FileExistsError):  # another process is doing the same
        os.unlink(copy)
        if os.path.isdir(real):
            os.mkdir(copy)
            for name in os.listdir(real):
                os.symlink(os.path.join(real, name), os.path.join(copy, name))
            return
        is_appended = flags & os.O_APPEND and flags & os.O_WRONLY
        is_long = is_appended and os.path.getsize(real) > _LARGEST_APPENDED
        if flags & os.O_TRUNC or is_long or not os.path.isfile(real):
            open(copy, "xb").close()
            return
        shutil.copy2(real, copy)
        _copy_beside(real, copy, ("-wal", "-shm", "-journal"))


def prepare() -> None:
    """Wrap the file functions, so that their paths can be changed.

    An audit hook can only refuse a call.
    """
    builtins.open = io.open = Detour(io, "open", "file")
    dbm.open = Detour(dbm, "open", "file")
    for name in ("open", *_READERS, *_OF_CONTENT, *_OF_ENTRIES):
        if function := getattr(os, name, None):
            setattr(os, name, detour := Detour(os, name, "path"))
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                able.update([detour] if function in able else [])
    with suppress(ImportError):
        import sqlite3

        sqlite3.connect = sqlite3.dbapi2.connect = Detour(sqlite3, "connect", "database")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Detour:
    """A wrapper of a file function that redirects a held run to its copy of a log or cache.

    Like the built-in function that it replaces, it does not become a method in a class.
    """

    def __init__(self, module: Any, name: str, keyword: str) -> None:
        self._function: Callable[..., Any] = getattr(module, name)
        self._module, self._name, self._keyword = module.__name__, name, keyword
        update_wrapper(self, self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (f"{self._module}:{self._name}",)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        flags = self._flags(args, kwargs)
        has_copies = Copies.current and Copies.current.roots
        if (flags or has_copies) and not vars(_inside) and (code := denials.held()):
            _inside.busy = True  # finding the copy calls these functions too
            try:
                args = self._moved(code, flags, args, kwargs)
            finally:
                del _inside.busy
        return self._function(*args, **kwargs)

    def _flags(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Return the flags with which the call opens its file, or 0 if it only reads."""
        if self._name != "open" or self._module == "dbm":
            return 0 if self._name in _READERS else os.O_RDWR
        how = args[1] if len(args) > 1 else kwargs.get("mode" if self._module == "io" else "flags")
        if isinstance(how, str):
            flags = sum(_MODES.get(letter, 0) for letter in how)
            return flags | os.O_RDWR if "+" in how else flags and flags | os.O_WRONLY
        return how if isinstance(how, int) and how & WRITING else 0

    def _moved(self, code: Held, flags: int, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        given = list(args or ([kwargs.pop(self._keyword)] if self._keyword in kwargs else []))
        follow = self._name not in (*_OF_ENTRIES, "lstat", "readlink", "mkfifo", "mknod")
        for at in _PATHS.get(self._name, (0,)):
            if at >= len(given) or not isinstance(given[at], str | bytes | os.PathLike):
                continue
            name, spell = os.fsdecode(given[at]), "{}"
            if self._module == "sqlite3" and name.startswith("file:"):
                flags = 0 if "mode=ro" in name else flags
                name, spell = _database_file(name), "file:{}?" + urlsplit(name).query
            folder = kwargs.get("dir_fd", kwargs.get(("src_dir_fd", "dst_dir_fd")[at]))
            if self._name == "open" and folder is not None:  # its audit event leaves that out
                given[at] = name = os.path.join(path_of(folder), name)
            path = _path(name, folder, follow) if name not in ("", ":memory:") else None
            if path and (copy := _copy_of(code, path, flags)):
                if self._module == "dbm":
                    _copy_beside(path, copy, (".db", ".dir", ".pag", ".dat"))
                copy = copy if spell == "{}" else spell.replace("{}", quote(copy), 1)
                given[at] = os.fsencode(copy) if isinstance(given[at], bytes) else copy
        return tuple(given)


def _copy_of(code: Held, path: str, flags: int) -> str | None:
    """The copy that takes the place of a file, if that is a log or a cache."""
    root = Copies.current and Copies.current.root_of(path)
    if not (root or flags) or code.policy.may_write(path) or _is_for_real():
        return None
    if not (root := root or code.policy.log_or_cache(path)):
        if not any(module.partition(".")[0] in _LOGGERS for module in denials.callers()):
            return None
        denials.permit("log", root := path)  # a pool's new process opens it again
    with _lock:
        if Copies.current is None:
            folder, owner = os.path.realpath(tempfile.mkdtemp(prefix="dejarun-")), os.getpid()
            atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None)
            Copies.current = Copies(folder)
        return Copies.current.to_write(path, root, flags) if flags else Copies.current.to_read(path)


def _is_for_real() -> bool:
    """Whether the running code is logging, coverage or dejarun itself, and may write real files.

    A process of the user's own outlives the run, and so do its logging's files.
    """
    is_own_log = Process.policy is None and denials.is_called_by(*_LOGGERS)
    return is_own_log or denials.is_ours() or denials.is_called_by("coverage")


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def _changing(file: Any, folder: int | None = None, *, follow: bool = True) -> None:
    """Refuse a change to a file, unless the running code may make it."""
    code = denials.held()
    if not (code or searched) or (path := _path(file, folder, follow)) is None:
        return
    if code and not code.policy.may_write(path):
        if not _is_for_real():
            denials.refuse(code, denials.denial("write", path, denials.place()))
        denials.permit("write", path)
    searched.pop(path, None)


def _path(file: Any, folder: int | None, follow: bool) -> str | None:
    try:
        if isinstance(file, int):
            return path_of(file)
        start = "" if folder is None or folder < 0 else path_of(folder)
        return resolved(os.path.join(start, os.fsdecode(file)), follow=follow)
    except (OSError, TypeError, ValueError):  # the call itself will refuse it
        return None


def _opening(file: Any, mode: Any, flags: int) -> None:
    if flags & WRITING and not isinstance(file, int):
        _changing(file)
    elif flags & WRITING:
        changing_open_file(file)
        if searched:
            searched.pop(_path(file, None, True) or "", None)


def changing_open_file(number: Any) -> None:
    """Check a write to a descriptor, which may be older than the run.

    A worker needs no such check, since it has been guarded from before its imports.
    """
    if Process.policy or not isinstance(number, int) or not denials.held():
        return
    path = _path(number, None, True)
    if not (path and os.path.exists(path)):  # a pipe, a socket or a deleted file
        return
    for output in (1, 2):
        with suppress(OSError):
            if os.path.sameopenfile(number, output):
                return
    _changing(path)


def _mapping(number: int, length: int, access: int, offset: int) -> None:
    import mmap

    if access in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE) and number >= 0 and is_writable(number):
        changing_open_file(number)


def is_writable(number: int) -> bool:
    with suppress(ImportError, OSError):
        import fcntl

        return bool(fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR))
    return False


def making(file: Any, mode: int, folder: int | None) -> None:
    """Check the making of a folder or a special file."""
    if denials.held() and (path := _path(file, folder, False)) and not os.path.lexists(path):
        _changing(path, follow=False)


def _removing(file: Any, folder: int) -> None:
    if denials.held() and (path := _path(file, folder, False)) and os.path.lexists(path):
        _changing(path, follow=False)


def _moving(old: Any, new: Any, old_folder: int, new_folder: int) -> None:
    _changing(new, new_folder, follow=False)
    _changing(old, old_folder, follow=False)


def _binding(sock: Any, address: Any) -> None:
    """Check the file that a Unix socket makes. A name that starts with a zero byte makes none."""
    if isinstance(address, str | bytes) and address[:1] not in ("", b"", "\0", b"\0"):
        _changing(address, follow=False)


def _database_file(name: str) -> str:
    """The file that an SQLite name refers to, which is empty for a database in memory."""
    if not name.startswith("file:"):
        return name
    parts = urlsplit(name)
    return "" if "mode=memory" in parts.query else unquote(parts.path)


def _connecting(database: Any) -> None:
    """Check a connection to a database that is not there, since connecting would create it."""
    name = _database_file(given := os.fsdecode(database))
    if not (
        name in ("", ":memory:") or re.search("mode=r[ow](?!c)", given) or os.path.exists(name)
    ):
        _changing(name)


def _connected(connection: Any) -> None:
    """Guard a new SQLite connection.

    The event comes before the connection can be used, so a profiler waits one step for it.
    """
    profiler: Any = sys.getprofile()

    def once(*event: object) -> None:
        sys.setprofile(profiler if callable(profiler) else None)
        if hasattr(profiler, "enable"):  # cProfile's is written in C
            profiler.enable()
        guard_database(connection)

    sys.setprofile(once)


def guard_database(connection: Any) -> None:
    """Check each statement of a connection as it is compiled, since SQLite writes from C.

    This also makes the connection compile again the statements that it has kept.
    """
    import sqlite3

    with suppress(sqlite3.Error):  # closed, or bound to another thread
        sqlite3.Connection.set_authorizer(connection, _Authorizer(*_files_of(connection).values()))


def changing_database(connection: Any, name: str) -> None:
    """Check a write to one of a connection's databases that is made without a statement."""
    import sqlite3

    if isinstance(connection, sqlite3.Connection):
        for listed, path in _files_of(connection).items():
            if path and listed.lower() == str(name).lower():
                _changing(path)


def _files_of(connection: Any) -> dict[str, str]:
    """The file of each of a connection's databases, by name. It is empty for one in memory."""
    import sqlite3

    rows = sqlite3.Cursor(connection).execute("pragma database_list")
    return {os.fsdecode(name): os.fsdecode(path) for _, name, path in rows}


class _Authorizer:
    """Denies the statements that would change a connection's databases.

    SQLite does not say which file an attached name stands for, so a write to one counts for all.
    """

    def __init__(self, main: str, *attached: str) -> None:
        self._main, self._attached = main, set(attached)  # a path is empty for one in memory

    def __del__(self, searched: dict[str, object] = searched) -> None:
        searched.pop(self._main, None)  # the connection's owner may have set an authorizer

    def __call__(self, action: int, first: Any, second: Any, database: Any, trigger: Any) -> int:
        import sqlite3

        paths = {"main": [self._main], "temp": []}.get(database or "main", self._attached)
        try:
            if action == sqlite3.SQLITE_ATTACH and first == "":  # VACUUM rebuilds the file in one
                self._attached.add(self._main)
            elif action == sqlite3.SQLITE_ATTACH:
                name = "an attached database" if first is None else first  # a bound parameter
                _connecting(name)
                self._attached.add("" if name == ":memory:" else _database_file(name))
            for path in filter(None, paths):
                if _is_write(sqlite3, path, action, first or "", second):
                    _changing(path)
        except BaseException:  # SQLite raises an error of its own
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK


def _is_write(sql: Any, path: str, action: int, first: str, second: Any) -> bool:
    """Whether a step of a statement would change the database."""
    if action in (sql.SQLITE_INSERT, sql.SQLITE_UPDATE):
        return first != "sqlite_master"  # which is also named by statements that change nothing
    if action in (sql.SQLITE_CREATE_TABLE, sql.SQLITE_CREATE_VIEW, sql.SQLITE_CREATE_VTABLE):
        return not _holds(sql, path, "sqlite_master where name = ? collate nocase", first)
    if action == sql.SQLITE_PRAGMA and second is not None:
        if first.lower() == "journal_mode":  # only whether it is WAL is kept in the file
            is_wal = _holds(sql, path, "pragma_journal_mode where journal_mode = ?", "wal")
            return is_wal != (str(second).lower() == "wal")
        return first.lower() in ("user_version", "schema_version", "application_id")
    return action in (
        sql.SQLITE_DELETE,
        sql.SQLITE_ALTER_TABLE,
        sql.SQLITE_CREATE_INDEX,
        sql.SQLITE_CREATE_TRIGGER,
        sql.SQLITE_REINDEX,
    )


def _holds(sql: Any, path: str, rows: str, value: str) -> bool:
    """Whether a database has such rows. An authorizer may not ask its own connection."""
    code = denials.held()
    if code is None or code.policy.may_write(os.path.realpath(path)):
        return False  # the statement will go ahead either way
    name = f"file:{quote(os.fsencode(path))}?mode=ro"
    with suppress(sql.Error), closing(sql.connect(name, uri=True, timeout=1)) as other:
        return bool(other.execute(f"select 1 from {rows}", [value]).fetchall())
    return False


HANDLERS: dict[str, Callable[..., None]] = {
    "open": _opening,
    "os.mkdir": making,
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
    "mmap.__new__": _mapping,
    "socket.bind": _binding,
    "sqlite3.connect": _connecting,
    "sqlite3.connect/handle": _connected,
}

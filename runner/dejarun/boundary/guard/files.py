"""Files and SQLite databases that are changed outside any tool."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.guard import denials, effects, sandbox
from dejarun.boundary.guard.effects import is_within, shown
from dejarun.boundary.modes.guarded import GuardedRun, is_live

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOGGERS = ("logging", "loguru", "structlog", "coverage")
_CACHE_OR_LOG = re.compile(
    r"(?:^|/)(?:__pycache__|\.?(?:[\w.-]*[_-])?caches?|logs?)(?:/|$)|\.(?:pyc|log|cache)$", re.I
)


def prepare() -> None:
    with suppress(OSError):
        tempfile.gettempdir()  # now, since finding it writes files and holds a lock


def _is_temporary(path: str) -> bool:
    """A project that lies in the temporary folder, as a CI checkout may, is not part of it."""
    folders = [os.path.realpath(each) for each in (tempfile.tempdir, "/tmp") if each]
    folder = next((each for each in folders if is_within(path, each)), None)
    project = _project_of(path)
    return folder is not None and (project is None or is_within(folder, project))


def _project_of(path: str) -> str | None:
    with suppress(OSError):
        for folder in map(os.path.realpath, [".", *sys.path[:1]]):
            if is_within(path, folder):
                return folder
    return None


def is_incidental(path: str) -> bool:
    """A device, a log or a cache. The folders above a project say nothing about its files."""
    if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):
        return True
    if (caches := os.environ.get("XDG_CACHE_HOME")) and is_within(path, caches):
        return True
    return bool(_CACHE_OR_LOG.search(path.removeprefix(_project_of(path) or "")))


def is_lasting(path: str) -> bool:
    return not (_is_temporary(path) or is_incidental(path))


def _changing(file: Any, how: str, folder: int | None = None) -> None:
    scope = current_scope()
    if scope is None or not scope.run.holds_writes or (path := _resolved(file, folder)) is None:
        return
    forbidden = sandbox.forbids_path(path)
    if is_incidental(path) or (not forbidden and (is_live(scope) or _is_temporary(path))):
        return
    packages = (effects.module_of(frame).partition(".")[0] for frame in effects.frames())
    if effects.is_ours() or any(package in _LOGGERS for package in packages):
        return
    if forbidden:
        denials.of_write(scope, path)
    elif not sandbox.lists(path):
        effects.report(scope, path, f"{shown(path)} was {how}")


def _resolved(file: Any, folder: int | None = None) -> str | None:
    try:
        start = "" if folder in (None, -1) else os.readlink(f"/proc/self/fd/{folder}")
        return os.path.realpath(os.path.join(start, os.fsdecode(file)))
    except (OSError, TypeError, ValueError):  # a descriptor, or a path that the call will refuse
        return None


def _opening(file: Any, mode: Any, flags: int) -> None:
    if flags & _WRITING:
        _changing(file, "written")


def _making_folder(file: Any, mode: int, folder: int) -> None:
    if (path := _resolved(file, folder)) and not os.path.exists(path):
        _changing(path, "created")


def _removing(file: Any, folder: int) -> None:
    if (path := _resolved(file, folder)) and os.path.exists(path):
        _changing(path, "removed")


def _renaming(old: Any, new: Any, old_folder: int, new_folder: int) -> None:
    _changing(new, "written", new_folder)
    _changing(old, "moved", old_folder)


def _connecting(database: Any) -> None:
    """SQLite writes from C, so its files are compared when the run ends."""
    scope, name = current_scope(), os.fsdecode(database)
    if name.startswith("file:"):
        parts = urlsplit(name)
        name = "" if re.search("mode=(memory|ro)", parts.query) else unquote(parts.path)
    if scope is None or name in ("", ":memory:") or (path := _resolved(name)) is None:
        return
    denials.note_database(path)
    if not os.path.exists(path) and (sandbox.forbids_path(path) or effects.is_import(scope)):
        _changing(path, "created")
    elif not is_live(scope) and is_lasting(path) and not sandbox.lists(path):
        for run in effects.runs_of(scope):
            run.databases.setdefault(path, (_state(path), effects.place()))


def _state(database: str) -> object:
    """A reader may leave an empty write-ahead log."""
    found = []
    for file in (database, f"{database}-wal"):
        with suppress(OSError):
            if (stat := os.stat(file)).st_size:
                found.append((stat.st_mtime_ns, stat.st_size))
    return found


def report_databases(run: GuardedRun) -> None:
    for path, (state, place) in list(run.databases.items()):
        if _state(path) != state:
            what = f"the SQLite database {shown(path)} was written outside any tool{place}"
            run.notice(path, effects.unrecorded(what))


HANDLERS: dict[str, Callable[..., None]] = {
    "open": _opening,
    "os.mkdir": _making_folder,
    "os.remove": _removing,
    "os.rmdir": _removing,
    "os.rename": _renaming,
    "os.truncate": lambda file, length: _changing(file, "written"),
    "os.link": lambda old, new, old_folder, folder: _changing(new, "created", folder),
    "os.symlink": lambda old, new, folder: _changing(new, "created", folder),
    "sqlite3.connect": _connecting,
}

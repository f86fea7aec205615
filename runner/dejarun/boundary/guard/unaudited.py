"""The guard's checks on the writes for which Python raises no audit event."""

import gc
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from dejarun.boundary.core.patching import replace_everywhere
from dejarun.boundary.guard import denials, files

# The position and name of the descriptor that each function writes to.
_WRITERS = {
    **dict.fromkeys(("write", "writev", "pwrite", "pwritev", "posix_fallocate"), (0, "fd")),
    **dict.fromkeys(("copy_file_range", "splice"), (1, "dst")),
    "sendfile": (0, "out_fd"),
}


def prepare() -> None:
    """Wrap the functions and methods that make such writes."""
    checks = {name: partial(_writing, *place) for name, place in _WRITERS.items()}
    checks |= dict.fromkeys(("mkfifo", "mknod"), partial(_making))
    found = ((name, check) for name, check in checks.items() if hasattr(os, name))
    checked = {getattr(os, name): _Checked(name, check) for name, check in found}
    os.supports_dir_fd.update([new for old, new in checked.items() if old in os.supports_dir_fd])
    replace_everywhere(checked)
    with suppress(ImportError):
        import sqlite3

        _patch_methods(sqlite3.Connection, {"backup": _backing_up, "blobopen": _opening_blob})


class _Checked(files.Detour):
    """A function of `os`, with a check before each call that a held run makes."""

    def __init__(self, name: str, check: Callable[..., None]) -> None:
        super().__init__(os, name, "path")
        self._function = _after(check, self._function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._function if self._name in _WRITERS else super().__call__
        return call(*args, **kwargs)


def _after(check: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if denials.held():
            check(*args, **kwargs)
        return function(*args, **kwargs)

    return checked


def _writing(at: int, keyword: str, /, *args: Any, **kwargs: Any) -> None:
    files.changing_open_file(args[at] if at < len(args) else kwargs.get(keyword))


def _making(path: Any = None, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
    files.making(path, 0, dir_fd)


def _patch_methods(kind: type, checks: dict[str, Callable[..., None]]) -> None:
    """Put checks before the methods of a class that is written in C.

    Such a class refuses `setattr`, and a subclass would not cover the objects that already exist.
    """
    import ctypes

    (methods,) = gc.get_referents(vars(kind))
    methods.update({name: _after(check, methods[name]) for name, check in checks.items()})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _backing_up(source: Any, target: Any = None, *args: Any, **kwargs: Any) -> None:
    files.changing_database(target, "main")


def _opening_blob(
    connection: Any, *args: Any, readonly: bool = False, name: str = "main", **kwargs: Any
) -> None:
    if not readonly:
        files.changing_database(connection, name)

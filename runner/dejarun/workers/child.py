"""A worker's side of its socket, and how it imports the user's code."""

import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from importlib import machinery
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any

import msgspec
from msgspec import Struct

from dejarun.boundary import harness
from dejarun.errors import ConfigError
from dejarun.workers import interface
from dejarun.workers.interface import types_of

_SETTLED_SECONDS = 2
VARIABLE = "DEJARUN_COMMIT"  # names a file that holds a `Copy`
_resolve = cache(pkgutil.resolve_name)


def serve(job: int, import_path: str, unconfined: str | None) -> None:
    """Answer tasks until the job's socket closes. `unconfined` says why there is no sandbox."""
    _keep_from_children(job)
    _distrust_fresh_caches()
    sys.path.insert(0, import_path)
    del sys.argv[1:]
    worker, finder = os.getpid(), None
    if manifest := os.environ.pop(VARIABLE, None):
        sys.meta_path.insert(0, finder := _CommitFinder(manifest))
    with open(job, "rb") as incoming, open(job, "wb", closefd=False) as outgoing:
        for line in incoming:
            function, payload = interface.decode(line)
            reply = _answer(function, payload, unconfined or "")
            if finder and (problem := finder.foreign_code()):
                reply = interface.encode({"failure": "unavailable", "message": problem})
            if os.getpid() != worker:  # the task forked, and this is the copy
                os._exit(0)
            outgoing.write(reply)
            outgoing.flush()


def _answer(function: str, payload: Any, unconfined: str) -> bytes:
    """Call a function and encode its outcome. With no payload, the function is only imported."""
    try:
        target = _resolve(function)
        if payload is None:
            return interface.encode({"unconfined": unconfined})
        return interface.encode({"value": target(msgspec.convert(payload, types_of(target)[0]))})
    except SystemExit as error:
        message = f"the code called sys.exit({error.code!r})"
        return interface.encode({"failure": "crashed", "message": message})
    except BaseException as error:
        return interface.encode({"failure": "raised", "message": describe(error)})


def describe(error: BaseException) -> str:
    """An error's text, with the innermost file and line outside the import machinery."""
    what = "".join(traceback.format_exception_only(error)).strip()
    ours = (__file__, harness.__file__, importlib.__file__, pkgutil.__file__, "<")
    frames = traceback.extract_tb(error.__traceback__)
    inner = [frame for frame in frames if not frame.filename.startswith(ours)]
    return f"{what} (at {inner[-1].filename}:{inner[-1].lineno})" if inner else what


def _keep_from_children(job: int) -> None:
    """Close the job's socket in child processes. Left open, it makes a crash look like a hang."""

    def disconnect() -> None:
        with open(os.devnull, "rb") as nowhere:
            os.dup2(nowhere.fileno(), job, inheritable=False)

    os.set_inheritable(job, False)
    os.register_at_fork(after_in_child=disconnect)


def import_problem(reference: str) -> str | None:
    """Why this function cannot be imported and how to fix that, or None if it can be."""
    harness.prepare_worker()
    module, _, name = reference.partition(":")
    try:
        return None if callable(harness.load(reference)) else "it is not a function. Name one."
    except harness.Denied as denied:
        return denied.denial.describe()
    except ConfigError as failure:
        error = failure.__cause__ or failure
    if isinstance(error, SystemExit):
        raise error
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        return (
            f'there is no module "{error.name}". '
            "Put it beside config.yaml, or install it in dejarun's environment."
        )
    if isinstance(error, AttributeError) and module in sys.modules:
        close = get_close_matches(name, dir(sys.modules[module]), n=1)
        remedy = f'Did you mean "{close[0]}"?' if close else "Check the name."
        return f'{module} has no "{name}". {remedy}'
    return f"{describe(error)}. Fix that, or set the variables that the import needs."


def file_of(reference: str) -> str:
    """The file of this name's module, or "" if it cannot be imported."""
    import_problem(reference)  # imports it; a failure is reported when the function is called
    return getattr(sys.modules.get(reference.partition(":")[0]), "__file__", None) or ""


class _Loader(machinery.SourceFileLoader):
    """Distrusts bytecode that was compiled just after its source changed.

    Python compares only a source's size and whole second, so it misses an edit in that second.
    """

    def get_data(self, path: str) -> bytes:
        if str(path).endswith(".pyc"):
            age = os.stat(path).st_mtime - os.stat(self.path).st_mtime
            if age < _SETTLED_SECONDS:
                raise FileNotFoundError(path)  # so the source is compiled, and cached again
        return super().get_data(path)


_find_in = machinery.FileFinder.path_hook(
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (_Loader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def _distrust_fresh_caches() -> None:
    standard_library = os.path.dirname(os.__file__)

    def hook(folder: str) -> machinery.FileFinder:
        # Installers compile at once, and often to a disk that is then read-only.
        if folder.startswith(standard_library) or "-packages" in folder:
            raise ImportError("left to the usual finder")
        return _find_in(folder)  # type: ignore[return-value]

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


class Copy(Struct):
    """The location of a commit's temporary copy, and of the user's current code."""

    top: str
    checkout: str
    todays: set[str]  # the checkout's tracked modules, and those installed from it


class _CommitFinder:
    """Redirects imports from the user's checkout, as in an editable install, to the copy."""

    def __init__(self, manifest: str) -> None:
        with open(manifest, "rb") as file:
            self._copy = msgspec.json.decode(file.read(), type=Copy)
        self._checked: set[str] = set()
        self._foreign: str | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if not (spec and spec.origin and spec.has_location) or _is_ours(name):
            return spec
        file, checkout = os.path.realpath(spec.origin), os.path.join(self._copy.checkout, "")
        twin = os.path.join(self._copy.top, file.removeprefix(checkout))
        if file.startswith(checkout) and os.path.isfile(twin):
            return spec_from_file_location(name, twin)
        return spec

    def foreign_code(self) -> str | None:
        """A message if any module was imported from today's code and not the commit's."""
        for name in sys.modules.keys() - self._checked:
            self._checked.add(name)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            is_todays = isinstance(file, str) and os.path.realpath(file) in self._copy.todays
            if is_todays and not _is_ours(name):
                self._foreign = self._foreign or file
        return self._foreign and not_the_commits(self._foreign)


def not_the_commits(file: str) -> str:
    return (
        f"{file} was imported, which is not that commit's code. Commit it, and name its "
        "folder in the suite, as in env: {PYTHONPATH: src}"
    )


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("dejarun", "__main__", "__mp_main__")

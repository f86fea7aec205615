"""How a worker imports the user's code: as it is now, or as it was at a commit."""

import os
import sys
from collections.abc import Sequence
from importlib import machinery
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any

import msgspec
from msgspec import Struct

_SETTLED_SECONDS = 2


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


def distrust_fresh_caches() -> None:
    standard_library = os.path.dirname(os.__file__)

    def hook(folder: str) -> machinery.FileFinder:
        # Installers compile at once, and often to a disk that is then read-only.
        if folder.startswith(standard_library) or "-packages" in folder:
            raise ImportError("left to the usual finder")
        return _find_in(folder)  # type: ignore[return-value]

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


VARIABLE = "DEJARUN_COMMIT"  # names a file that holds a `Copy`


class Copy(Struct):
    """A commit's files, and the places where today's version of them can be found."""

    top: str
    checkout: str
    todays: set[str]  # the checkout's tracked modules, and those installed from it


class CommitFinder:
    """Sends an import that leads into the checkout, as an editable install's does, to the copy."""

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
        """What is wrong, once a module has been imported that is today's all the same."""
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

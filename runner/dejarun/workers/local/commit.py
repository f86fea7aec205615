"""Keeps a worker that runs another commit from importing today's code, whenever it imports."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any

import msgspec
from msgspec import Struct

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

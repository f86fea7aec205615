"""Import the code as it is now.

Python trusts a .pyc file whose source has the same size and whole second of change, so it misses
an edit made within the second in which the file was compiled.
"""

import os
import sys
from importlib import machinery

_SETTLED_SECONDS = 2


class _Loader(machinery.SourceFileLoader):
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

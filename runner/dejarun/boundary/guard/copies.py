"""Throw-away copies of logs and caches, which take the writes that a run makes to them.

A copy begins as a link to the real file or folder. A write replaces the links on its path: a
folder by a folder of links, and the file by its content. So a large cache is never copied whole.
"""

import hashlib
import os
import shutil
from contextlib import suppress

from dejarun.boundary.guard.policy import is_within

_LARGEST_APPENDED = 2**24  # a longer file that is only added to begins empty


class Copies:
    """The copies in one temporary folder, which a worker shares with its supervisor."""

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
        """The copy of `path`, which lies in the log or cache `root` and is opened with `flags`."""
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


def copy_beside(real: str, copy: str, endings: tuple[str, ...]) -> None:
    """Bring along the other files of a database, which its C library opens by itself."""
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
        copy_beside(real, copy, ("-wal", "-shm", "-journal"))

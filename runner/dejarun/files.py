"""Replacing a file in one step."""

import os
import stat
from contextlib import suppress


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int = 0o600) -> None:
    """No reader or crash meets half of the file. One that exists keeps its mode and its links."""
    target = os.path.realpath(path)
    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError, PermissionError):  # some mounted volumes have no modes
            os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise

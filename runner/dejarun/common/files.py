"""Helpers that write a file atomically, and lock one."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int = 0o600) -> None:
    """Write a file so that no reader or crash finds half of it.

    A file that exists keeps its mode, and a symbolic link to it stays a link.
    """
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


def try_lock(descriptor: int, *, shared: bool = False, wait: bool = False) -> bool:
    """Lock an open file until it is closed. Without `wait`, return False if the lock is taken."""
    import fcntl  # Windows lacks it, and must still be able to import this module

    how = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, how if wait else how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(
    path: str | os.PathLike[str], flags: int = os.O_RDONLY, *, wait: bool = False
) -> Iterator[int | None]:
    """Open and lock a file for a block. It yields the descriptor, or None if the lock is taken."""
    import fcntl

    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor if try_lock(descriptor, wait=wait) else None
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if the process has forked
        os.close(descriptor)


def is_locked(path: str | os.PathLike[str]) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return not try_lock(file.fileno(), shared=True)
    return False

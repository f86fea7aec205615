"""Where a trace's bytes go while it is written."""

import errno
import math
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from threading import RLock
from typing import Protocol
from weakref import WeakSet

_SIZE = re.compile(r"\s*(\d[\d_]{0,24}(?:\.\d+)?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?\s*")
_MOST_RESERVED, _RESERVED_FILES = 256 * 2**20, 100


def parse_size(value: object) -> int:
    """Parse a size into bytes, or raise ValueError. A GB is 10**9 bytes, and a GiB 2**30."""
    found = _SIZE.fullmatch(str(value).lower())
    if not found:
        raise ValueError(f'"{value}" is not a size. Give a number of bytes, or as in 500MB or 2GB.')
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    size = round(float(found[1].replace("_", "")) * (1024 if found[3] else 1000) ** power)
    if size < 1000:
        raise ValueError(f'"{value}" would hold no trace. Give a unit, as in 500MB or 2GB.')
    return int(size)


def room(folder: str) -> float:
    """The bytes that are free above a reserve for the agent: 5% of the disk, up to 256 MiB."""
    disk = os.statvfs(folder) if hasattr(os, "statvfs") else None
    if disk is None or not disk.f_blocks:  # some mounted volumes give no figures
        return math.inf
    if disk.f_files and disk.f_favail < min(disk.f_files // 20, _RESERVED_FILES):
        return 0
    reserve = min(disk.f_blocks * disk.f_frsize // 20, _MOST_RESERVED)
    return disk.f_bavail * disk.f_frsize - reserve


MOST_DESCRIPTORS = 8
_FLAGS = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
_LAST_LINE = 4096  # bytes that an end line may take from the disk's reserve

_lock = RLock()
_holders: "WeakSet[FileSink]" = WeakSet()


class Sink(Protocol):
    """A trace that is being written."""

    def append(self, data: bytes) -> None: ...
    def read(self) -> bytes: ...
    def replace(self, data: bytes) -> None: ...
    def close(self) -> None: ...


class MemorySink:
    """A trace in memory, as a trial keeps its own."""

    def __init__(self) -> None:
        self._data = bytearray()

    def append(self, data: bytes) -> None:
        self._data += data

    def read(self) -> bytes:
        return bytes(self._data)

    def replace(self, data: bytes) -> None:
        self._data[:] = data

    def close(self) -> None:
        pass


class NullSink(MemorySink):
    """Keeps nothing."""

    def append(self, data: bytes) -> None:
        pass


class FileSink:
    """A trace in a file. It is unbuffered, so that a killed run leaves all that it had done.

    Only the first few open sinks keep a descriptor. The others reopen their file for each write.
    """

    def __init__(self, path: str) -> None:
        self.path, self.size = path, 0
        self._file: FileIO | None = None
        self._allowance = 0.0
        self._was_refused = False
        self._ask_for_room(1)
        with _lock:
            file = FileIO(os.open(path, _FLAGS | os.O_CREAT | os.O_TRUNC, 0o600), "r+")
            mode = os.fstat(file.fileno()).st_mode
            self._is_regular = stat.S_ISREG(mode)
            if len(_holders) < MOST_DESCRIPTORS or not self._is_regular:
                self._file = file
                _holders.add(self)
            else:
                file.close()
        if self._is_regular and stat.S_IMODE(mode) != 0o600:
            with suppress(PermissionError):  # some mounted volumes have no modes
                os.chmod(path, 0o600)

    def append(self, data: bytes) -> None:
        self._allowance -= len(data)
        try:
            if self._allowance < 0:
                self._ask_for_room(len(data))
            if self._file:
                _write(self._file, data)
            else:
                with self._opened() as file:
                    _write(file, data)
        except OSError:
            if not self.size and self._is_regular:  # with no header, it would be no trace
                self._release()
                with suppress(OSError):
                    os.unlink(self.path)
            raise
        self.size += len(data)

    def _ask_for_room(self, size: int) -> None:
        if self._was_refused and self.size and size <= _LAST_LINE:
            return
        left = room(os.path.dirname(self.path)) - size
        # Claim only a small part of the free space, as others write too.
        self._allowance, self._was_refused = min(left / 256, 2**20), left < 0
        if self._was_refused:
            raise OSError(errno.ENOSPC, "the disk is nearly full")

    def read(self) -> bytes:
        with self._opened() as file:
            file.seek(0)
            return file.read(os.fstat(file.fileno()).st_size)

    def replace(self, data: bytes) -> None:
        """Replace the file's contents.

        It is never refused for lack of room, since it takes a secret off the disk.
        """
        with self._opened() as file:
            file.truncate(0)
        self.size, self._allowance = 0, max(self._allowance, len(data))
        self.append(data)

    def close(self) -> None:
        self._release()

    def was_marked(self) -> bool:
        """Whether something else has added a line."""
        with suppress(OSError):
            return os.path.getsize(self.path) > self.size
        return False

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
        self.size = 0
        self.close()

    def _release(self) -> None:
        with _lock:
            file, self._file = self._file, None
            _holders.discard(self)
        if file:
            file.close()

    @contextmanager
    def _opened(self) -> Iterator[FileIO]:
        if self._file:
            yield self._file
            return
        with _lock, FileIO(os.open(self.path, _FLAGS), "r+") as file:
            yield file


def _write(file: FileIO, data: bytes) -> None:
    done = file.write(data)
    try:
        while done < len(data):
            done += file.write(data[done:])
    except OSError:
        with suppress(OSError):  # half a line would spoil the end line after it
            file.truncate(file.tell() - done)
        raise


def _after_fork() -> None:
    global _lock
    _lock = RLock()
    _holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""Where a trace's bytes go while it is written."""

import os
import stat
from contextlib import suppress
from io import FileIO
from typing import Protocol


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


class FileSink:
    """A trace in a file. It is unbuffered, so that a killed run leaves all that it had done."""

    def __init__(self, path: str) -> None:
        self.path = path
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND | getattr(os, "O_BINARY", 0)
        self._file = FileIO(os.open(path, flags, 0o600), "r+")
        mode = os.fstat(self._file.fileno()).st_mode
        if stat.S_ISREG(mode) and stat.S_IMODE(mode) != 0o600:
            with suppress(PermissionError):  # some mounted volumes have no modes
                os.chmod(path, 0o600)

    def append(self, data: bytes) -> None:
        while (written := self._file.write(data)) < len(data):
            data = data[written:]

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read(os.fstat(self._file.fileno()).st_size)

    def replace(self, data: bytes) -> None:
        self._file.truncate(0)
        self.append(data)

    def close(self) -> None:
        self._file.close()

"""The private folder where traces wait for their upload, shared by the processes of one user.

A file is named STAMP.ID.STATE. While the state is `live`, its recorder locks one byte of the file
`live.lock` for it, so one descriptor serves all runs. A `live` file with no lock is a killed run's.
Earlier releases named the state `open`, and locked the file itself.
"""

import fcntl
import hashlib
import os
import re
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from dejarun.common.files import try_lock, write_atomically
from dejarun.trace.events import FORMAT
from dejarun.trace.sinks import FileSink

_NAME = re.compile(r"\d{8}T\d{9}Z\.[\w-]+\.(live|open|ok|other|unreadable)")
_DROP_ORDER = {".unreadable": 0, ".ok": 1, ".other": 2}
_BLOCK = 4096
_UNFINISHED = (".live", ".open")

_lock = threading.RLock()
# Never closed: closing any descriptor of a file gives up all of a process's locks on it.
_lock_files: dict[tuple[Path, int], int] = {}
_own: set[str] = set()  # the live files of this process, whose locks do not bar it


class SpoolSink(FileSink):
    """A trace on its way into the spool, locked until its run ends."""

    def __init__(self, path: Path) -> None:
        _own.add(path.name)
        try:
            _lock_byte(path, fcntl.LOCK_EX)  # before the file exists
            super().__init__(str(path))
        except OSError:
            _unlock(path)
            raise
        self._ended_well = False

    def append(self, data: bytes) -> None:
        super().append(data)
        self._ended_well = data.startswith(b'{"type":"end","status":"ok"')

    def close(self) -> None:
        path = Path(self.path)
        if path.name not in _own:  # in a forked child
            return
        try:
            if self.size:
                path.rename(path.with_suffix(".ok" if self._ended_well else ".other"))
        finally:
            super().close()
            _unlock(path)


class Spool:
    """The spool of one URL."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, url: str) -> "Spool":
        """The spool for a URL. Its folder is not created."""
        name = f"{FORMAT}-{hashlib.sha256(os.fsencode(url)).hexdigest()[:16]}"
        return cls(_home() / name)

    def create(self, stamp: str, run_id: str) -> SpoolSink:
        try:
            if not self.folder.exists():
                self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.folder.mkdir(mode=0o700, exist_ok=True)
            if not self._is_ours():
                raise PermissionError(0, "it is another user's")
            return SpoolSink(self.folder / f"{stamp}.{run_id}.live")
        except OSError as error:
            reason = f"{self.folder}: {error.strerror}; point DEJARUN_SPOOL at another folder"
            raise OSError(error.errno, reason) from None

    def _is_ours(self) -> bool:
        owner = os.geteuid()
        return self.folder.lstat().st_uid == owner and (
            self.folder.parent.lstat().st_uid in (owner, 0) or "DEJARUN_SPOOL" in os.environ
        )

    def names(self) -> list[str]:
        """The names of the files in the spool, oldest first."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if self._is_ours():
                return sorted(filter(_NAME.fullmatch, os.listdir(self.folder)))
        return []

    def waiting(self) -> list[str]:
        """The traces that are ready to go, among them those of killed runs."""
        self._take_older()
        ready = []
        for name in self.names():
            if name.endswith((".ok", ".other")):
                ready.append(name)
            elif name.endswith(_UNFINISHED):
                path = self.folder / name
                with suppress(FileNotFoundError):
                    if _is_abandoned(path):
                        ready.append(path.rename(path.with_suffix(".other")).name)
        return ready

    def _take_older(self) -> None:
        """Move in the traces that wait in older spools.

        Each trace format has a spool of its own, as an older uploader cannot read a newer.
        """
        number, _, name = self.folder.name.partition("-")
        for each in range(1, int(number)):
            older = Spool(self.folder.with_name(f"{each}-{name}"))
            for left in older.waiting():
                with suppress(FileNotFoundError):
                    (older.folder / left).rename(self.folder / left)

    def is_empty(self) -> bool:
        return all(name.endswith(".unreadable") for name in self.names())

    def ids(self) -> set[str]:
        return {name.split(".")[1] for name in self.names()}

    def read(self, run_id: str) -> bytes | None:
        for _ in range(2):  # its run may end, and rename it, meanwhile
            for name in self.names():
                if name.split(".")[1] == run_id:
                    with suppress(FileNotFoundError):
                        return (self.folder / name).read_bytes()
        return None

    def trim(self, max_bytes: int) -> int:
        """Drop traces until the rest fit, old successes first. Returns how many."""
        sizes = {}
        for name in self.names():
            with suppress(FileNotFoundError):
                sizes[name] = max(_BLOCK, os.stat(f"{self.folder}/{name}").st_size)
        excess, dropped = sum(sizes.values()) - max_bytes, 0
        if excess <= 0:
            return 0
        closed = (self.folder / name for name in sizes if not name.endswith(_UNFINISHED))
        for path in sorted(closed, key=lambda path: _DROP_ORDER[path.suffix]):
            if excess <= 0:
                break
            excess -= sizes[path.name]
            with suppress(FileNotFoundError):
                path.unlink()
                dropped += 1
        return dropped

    def report(self, problem: str | None) -> None:
        """Pass the uploader's problem to the recorders, which can log it. None clears it."""
        with suppress(OSError):
            if problem is None:
                (self.folder / "problem").unlink()
            else:
                write_atomically(self.folder / "problem", problem.encode())

    def problem(self) -> str | None:
        with suppress(OSError):
            return (self.folder / "problem").read_text("utf-8")
        return None


def _home() -> Path:
    if chosen := os.environ.get("DEJARUN_SPOOL"):
        return Path(chosen).absolute()
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    home = state / "dejarun" / "spool"
    if home.is_absolute() and os.access(next(filter(os.path.exists, home.parents)), os.W_OK):
        return home
    return Path(tempfile.gettempdir(), f"dejarun-spool-{os.geteuid()}")


def _lock_byte(path: Path, how: int) -> None:
    with _lock:
        lock_file = path.with_name("live.lock")
        key = lock_file, lock_file.stat().st_ino if lock_file.exists() else 0
        if (descriptor := _lock_files.get(key)) is None:  # or the spool was removed meanwhile
            descriptor = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
            _lock_files[lock_file, os.fstat(descriptor).st_ino] = descriptor
    byte = int.from_bytes(hashlib.sha256(path.name.encode()).digest()[:7])
    fcntl.lockf(descriptor, how, 1, byte)


def _unlock(path: Path) -> None:
    _own.discard(path.name)
    with suppress(OSError):
        _lock_byte(path, fcntl.LOCK_UN)


def _is_abandoned(path: Path) -> bool:
    if path.name in _own:
        return False
    try:
        if path.suffix == ".open":
            with path.open("rb") as file:
                return try_lock(file.fileno(), shared=True)
        _lock_byte(path, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _unlock(path)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _own.clear()


os.register_at_fork(after_in_child=_after_fork)

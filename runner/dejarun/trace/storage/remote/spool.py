"""The private folder where traces wait for their upload, shared by the processes of one user.

A file is named STAMP.ID.STATE. Its recorder holds a lock on it while the state is `open`, and
renames it at the end. So an `open` file that nobody locks is that of a killed run.
"""

import fcntl
import hashlib
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from dejarun.files import write_atomically
from dejarun.trace.events import FORMAT
from dejarun.trace.sinks import FileSink

_NAME = re.compile(r"\d{8}T\d{9}Z\.[\w-]+\.(open|ok|other|unreadable)")
_DROP_ORDER = {".unreadable": 0, ".ok": 1, ".other": 2}
_BLOCK = 4096
_open_sinks: "WeakSet[SpoolSink]" = WeakSet()


class SpoolSink(FileSink):
    """A trace on its way into the spool, locked until its run ends."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        _open_sinks.add(self)
        fcntl.flock(self._file, fcntl.LOCK_EX)  # before the first byte: see _is_abandoned
        self._ended_well = False

    def append(self, data: bytes) -> None:
        super().append(data)
        self._ended_well = data.startswith(b'{"type":"end","status":"ok"')

    def close(self) -> None:
        if self._file.closed:  # in a forked child
            return
        path = Path(self.path)
        try:
            path.rename(path.with_suffix(".ok" if self._ended_well else ".other"))
        finally:
            super().close()


class Spool:
    """The spool of one URL."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, url: str) -> "Spool":
        """Creates nothing."""
        name = f"{FORMAT}-{hashlib.sha256(os.fsencode(url)).hexdigest()[:16]}"
        return cls(_home() / name)

    def create(self, stamp: str, run_id: str) -> SpoolSink:
        try:
            if not self.folder.exists():
                self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.folder.mkdir(mode=0o700, exist_ok=True)
            if not self._is_ours():
                raise PermissionError(0, "it is another user's")
            return SpoolSink(self.folder / f"{stamp}.{run_id}.open")
        except OSError as error:
            reason = f"{self.folder}: {error.strerror}; point DEJARUN_SPOOL at another folder"
            raise OSError(error.errno, reason) from None

    def _is_ours(self) -> bool:
        owner = os.geteuid()
        return self.folder.lstat().st_uid == owner and (
            self.folder.parent.lstat().st_uid in (owner, 0) or "DEJARUN_SPOOL" in os.environ
        )

    def names(self) -> list[str]:
        """Oldest first."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if self._is_ours():
                return sorted(filter(_NAME.fullmatch, os.listdir(self.folder)))
        return []

    def waiting(self) -> list[str]:
        """The traces that are ready to go, among them those of killed runs."""
        ready = []
        for name in self.names():
            if name.endswith((".ok", ".other")):
                ready.append(name)
            elif name.endswith(".open"):
                path = self.folder / name
                with suppress(FileNotFoundError):
                    if _is_abandoned(path):
                        ready.append(path.rename(path.with_suffix(".other")).name)
        return ready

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
        closed = (self.folder / name for name in sizes if not name.endswith(".open"))
        for path in sorted(closed, key=lambda path: _DROP_ORDER[path.suffix]):
            if excess <= 0:
                break
            excess -= sizes[path.name]
            with suppress(FileNotFoundError):
                path.unlink()
                dropped += 1
        return dropped

    def report(self, problem: str | None) -> None:
        """From the uploader, to the recorders, which have the logs."""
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


def _is_abandoned(path: Path) -> bool:
    status = path.stat()
    if not status.st_size and status.st_mtime > time.time() - 3600:
        return False  # just created, and about to be locked
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _after_fork() -> None:
    """Else the child would hold its parent's locks, and a killed run would seem alive."""
    for sink in list(_open_sinks):
        FileSink.close(sink)


os.register_at_fork(after_in_child=_after_fork)

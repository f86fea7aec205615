"""The private folder where traces wait for their upload, shared by the processes of one user.

A file is named STAMP.ID.STATE. While the state is `live`, its recorder locks one byte of the file
`live.lock` for it, so one descriptor serves all runs. A `live` file with no lock is a killed run's.
Earlier releases named the state `open`, and locked the file itself.

The uploader is a process of its own. In the agent's, the store's client would compete for the
interpreter, be seen by the hooks and the guard, break at a fork, and be unable to connect at exit.
"""

import atexit
import fcntl
import hashlib
import logging
import math
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from contextvars import Context
from datetime import timedelta
from pathlib import Path

from dejarun.common.files import is_locked, try_lock, write_atomically
from dejarun.common.text import plural
from dejarun.trace.events import FORMAT
from dejarun.trace.sinks import FileSink

_NAME = re.compile(r"\d{8}T\d{9}Z\.[\w-]+\.(live|open|ok|other|unreadable)")
_DROP_ORDER = ("unreadable", "ok", "other")
_BLOCK = 4096
_UNFINISHED = (".live", ".open")
FLUSH_SECONDS = 10
MAX_MEGABYTES = 1024
NO_DRIVER = 3  # the uploader's exit status
_TICK = 0.25
_PAUSE_AFTER_CRASH = 30.0
_WARN_EVERY = 60.0

log = logging.getLogger("dejarun")
_lock = threading.RLock()
# Never closed: closing any descriptor of a file gives up all of a process's locks on it.
_lock_files: dict[tuple[Path, int], int] = {}
_own: set[str] = set()  # this process's live files, since it cannot detect its own locks
_shippers: dict[tuple[str, str], "Shipper"] = {}
_starting = threading.RLock()  # held while an uploader is started or stopped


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
        self._last = b""

    def append(self, data: bytes) -> None:
        super().append(data)
        self._last = data

    def close(self) -> None:
        path = Path(self.path)
        if path.name not in _own:  # in a forked child
            return
        try:
            if self.size:
                line = self._last[self._last.rfind(b"\n", 0, -1) + 1 :]
                ended_well = line.startswith(b'{"type":"end","status":"ok"')
                path.rename(path.with_suffix(".ok" if ended_well else ".other"))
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
        """The names of the traces that are ready to upload, including those of killed runs."""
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

        Each trace format has a spool of its own, as an old uploader cannot read a new format.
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

    def trim(self, max_bytes: float) -> list[str]:
        """Drop traces until the rest fit, old successes first, and return their files' names.

        No failure is dropped to make room for an open run, which may succeed and then be dropped.
        """
        sizes = {}
        for name in self.names():
            with suppress(FileNotFoundError):
                sizes[name] = max(_BLOCK, os.stat(f"{self.folder}/{name}").st_size)
        excess, dropped = sum(sizes.values()) - max_bytes, []
        still_open = sum(size for name, size in sizes.items() if name.endswith(_UNFINISHED))
        closed = (name for name in sizes if excess > 0 and not name.endswith(_UNFINISHED))
        for name in sorted(closed, key=lambda name: _DROP_ORDER.index(name.split(".")[2])):
            if excess <= (still_open if name.endswith(".other") else 0):
                break
            excess -= sizes[name]
            with suppress(FileNotFoundError):
                (self.folder / name).unlink()
                dropped.append(name)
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
            return not is_locked(path)
        _lock_byte(path, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _unlock(path)
    except (BlockingIOError, PermissionError):
        return False
    return True


class Shipper:
    """A thread in the recorder that limits one spool's size and keeps its uploader running."""

    def __init__(self, url: str, spool: Spool) -> None:
        self.url, self.spool = url, spool
        self.retention: timedelta | None = None
        self.max_disk: int | None = None
        self._max_bytes = _setting("DEJARUN_SPOOL_MB", MAX_MEGABYTES) * 2**20
        self._recorded = threading.Event()
        self._uploader: int | None = None
        self._next_start = 0.0
        self._stopped = False
        self._dropped = Counter[str]()  # by the state of the file, since the last warning
        self._set_aside: set[str] = set()
        self._warned: dict[str, float] = {}

    def start(self) -> None:
        thread = threading.Thread(target=self._watch, name="dejarun-spool", daemon=True)
        with suppress(RuntimeError):  # no new threads while the interpreter shuts down
            Context().run(thread.start)  # so that it does not belong to the current run

    def wake(self) -> None:
        self._recorded.set()

    def _watch(self) -> None:
        while self._recorded.wait() and not self._stopped:
            self._recorded.clear()
            began = time.monotonic()
            try:
                self._tidy()
                if not self.spool.is_empty():
                    self._recorded.set()
                    self._keep_uploading()
                if problem := self.spool.problem():
                    self._warn("problem", f"traces wait in {self.spool.folder}. {problem}")
            except Exception as error:
                self._warn("problem", f"{self.spool.folder} cannot be used: {error}")
            # A long backlog is looked at less often, to leave the interpreter to the agent.
            time.sleep(min(10, max(_TICK, 50 * (time.monotonic() - began))))

    def _tidy(self) -> None:
        """Keep the spool within its limit, and warn of each trace that will never be uploaded."""
        limit = min(self._max_bytes, self.max_disk or math.inf)
        self._dropped.update(name.split(".")[2] for name in self.spool.trim(limit))
        if self._dropped and self._warn(
            "dropped",
            f"{self.spool.folder} is full, and lost {plural(self._dropped.total(), 'trace')}, of "
            f"which {self._dropped['other']:,} did not end well. Bring {self.url} back, or raise "
            f"{'DEJARUN_SPOOL_MB' if limit == self._max_bytes else 'max_disk'}.",
        ):
            self._dropped.clear()
        names = {name for name in self.spool.names() if name.endswith(".unreadable")}
        if names - self._set_aside:
            log.warning(
                "%s holds %s that cannot be read, and will not be uploaded. "
                "Look at the *.unreadable files there, then remove them.",
                self.spool.folder,
                plural(len(names), "trace"),
            )
        self._set_aside = names

    def _warn(self, topic: str, message: str) -> bool:
        if is_due := time.monotonic() >= self._warned.get(topic, 0):
            self._warned[topic] = time.monotonic() + _WARN_EVERY
            log.warning("%s", message)
        return is_due

    def _keep_uploading(self) -> bool:
        """Start an uploader if none serves the spool. Returns False if none can run."""
        with _starting:
            if self._stopped or self._uploader_runs():
                return not self._stopped
            if time.monotonic() < self._next_start:
                return False
            lock = os.open(self.spool.folder / "uploader.lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                if try_lock(lock):  # otherwise another process's uploader serves this spool
                    self.spool.report(None)
                    self._uploader = self._spawn(lock)
            except OSError as error:
                self._failed(f"The uploader cannot be started ({error}).")
            finally:
                os.close(lock)
            return True

    def _spawn(self, lock: int) -> int:
        """Start the uploader, and return its process id.

        The lock file is its standard input, so the lock is held until the uploader exits.
        """
        python = sys.executable
        if not os.path.basename(python or "").startswith(("python", "pypy")):  # as under uWSGI
            python = os.path.join(sys.exec_prefix, "bin", "python3")
        seconds = self.retention.total_seconds() if self.retention else 0
        arguments = [self.url, str(self.spool.folder), str(os.getpid()), str(seconds)]
        return os.posix_spawn(
            python,
            [python, "-P", "-m", "dejarun.trace.storage.uploader", *arguments],
            {**os.environ, "PYTHONPATH": os.pathsep.join(str(each) for each in sys.path if each)},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, lock, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setpgroup=0,  # Ctrl-C is for the agent, whose last trace has yet to be sent
        )

    def _uploader_runs(self) -> bool:
        if self._uploader is None:
            return False
        with suppress(ChildProcessError):  # the agent reaps children itself
            ended, status = os.waitpid(self._uploader, os.WNOHANG)
            if not ended:
                return True
            if (code := os.waitstatus_to_exitcode(status)) == NO_DRIVER:
                self._next_start = float("inf")
            elif code > 0:
                self._failed(f"The uploader ended with status {code}.")
        self._uploader = None
        return False

    def _failed(self, problem: str) -> None:
        self._next_start = time.monotonic() + _PAUSE_AFTER_CRASH
        self.spool.report(self.spool.problem() or problem)

    def flush(self, deadline: float) -> None:
        """Wait for the traces that are finished now; other processes may go on adding more."""
        left = set(self.spool.waiting())
        while left and self._keep_uploading() and time.monotonic() < deadline:
            time.sleep(0.05)
            left &= set(self.spool.names())
        self._warned.clear()
        self._tidy()
        if left := left & set(self.spool.names()):
            log.warning(
                "%s not uploaded, and will go from %s with the next recording. %s",
                plural(len(left), "trace was", "traces were"),
                self.spool.folder,
                self.spool.problem() or "To wait longer, raise DEJARUN_FLUSH_SECONDS.",
            )

    def stop(self) -> None:
        with _starting:
            self._stopped = True
            self.wake()
            if self._uploader_runs() and self._uploader:
                with suppress(ChildProcessError, ProcessLookupError):
                    os.kill(self._uploader, signal.SIGKILL)  # an upload can always be repeated
                    os.waitpid(self._uploader, 0)


def ship(url: str, spool: Spool, retention: timedelta | None, max_disk: int | None) -> None:
    """Tell the spool's shipper that there is a new trace to upload, starting it if needed."""
    key = url, str(spool.folder)
    if (shipper := _shippers.get(key)) is None:
        fresh = Shipper(url, spool)
        if (shipper := _shippers.setdefault(key, fresh)) is fresh:
            shipper.start()
            # A multiprocessing child skips atexit, and runs only multiprocessing's finalizers.
            if util := sys.modules.get("multiprocessing.util"):
                util.Finalize(None, finish, exitpriority=0)
    shipper.retention, shipper.max_disk = retention, max_disk
    shipper.wake()


def finish() -> None:
    """Flush each spool, within one time limit for all, and leave no process behind."""
    if not _shippers:
        return
    deadline = time.monotonic() + _setting("DEJARUN_FLUSH_SECONDS", FLUSH_SECONDS)
    while _shippers:
        _, shipper = _shippers.popitem()
        try:
            shipper.flush(deadline)
        except OSError as error:
            log.warning("%s was not flushed: %s", shipper.spool.folder, error)
        finally:
            shipper.stop()


def _setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    with suppress(ValueError):
        if 0 <= float(text) < 1e9:
            return float(text)
    log.warning('%s is "%s", so %s is used. Give a number.', name, text, default)
    return default


def _after_fork() -> None:
    global _lock, _starting
    _lock, _starting = threading.RLock(), threading.RLock()
    _own.clear()
    _shippers.clear()


atexit.register(finish)
# No fork while the uploader's lock is open here: the child would hold it for good.
os.register_at_fork(
    before=lambda: _starting.acquire(),
    after_in_parent=lambda: _starting.release(),
    after_in_child=_after_fork,
)

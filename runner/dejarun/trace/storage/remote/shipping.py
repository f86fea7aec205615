"""The recorder's side of uploading: keep the spool bounded, and an uploader at work on it.

The uploader is a process. In the agent's own, the store's client would compete for the
interpreter, be seen by the hooks and the guard, break at a fork, and be unable to connect at exit.
"""

import atexit
import logging
import math
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from contextvars import Context
from datetime import timedelta

from dejarun.common.files import try_lock
from dejarun.common.text import plural
from dejarun.trace.storage.remote.spool import Spool

FLUSH_SECONDS = 10
MAX_MEGABYTES = 1024
NO_DRIVER = 3  # the uploader's exit status
_TICK = 0.25
_PAUSE_AFTER_CRASH = 30.0
_WARN_EVERY = 60.0

log = logging.getLogger("dejarun")
_shippers: dict[tuple[str, str], "Shipper"] = {}
_lock = threading.RLock()


class Shipper:
    """Watches one spool from inside the recording process."""

    def __init__(self, url: str, spool: Spool) -> None:
        self.url, self.spool = url, spool
        self.retention: timedelta | None = None
        self.max_disk: int | None = None
        self._max_bytes = _setting("DEJARUN_SPOOL_MB", MAX_MEGABYTES) * 2**20
        self._recorded = threading.Event()
        self._uploader: int | None = None
        self._next_start = 0.0
        self._stopped = False
        self._dropped = 0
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
                self._trim()
                self._warn_of_unreadable()
                if not self.spool.is_empty():
                    self._recorded.set()
                    self._keep_uploading()
                if problem := self.spool.problem():
                    self._warn("problem", f"traces wait in {self.spool.folder}. {problem}")
            except Exception as error:
                self._warn("problem", f"{self.spool.folder} cannot be used: {error}")
            # A long backlog is looked at less often, to leave the interpreter to the agent.
            time.sleep(min(10, max(_TICK, 50 * (time.monotonic() - began))))

    def _trim(self) -> None:
        self._dropped += self.spool.trim(int(min(self._max_bytes, self.max_disk or math.inf)))
        if self._dropped and self._warn(
            "dropped",
            f"{self.spool.folder} is full, and lost {plural(self._dropped, 'trace')}. "
            f"Bring {self.url} back, or raise DEJARUN_SPOOL_MB.",
        ):
            self._dropped = 0

    def _warn_of_unreadable(self) -> None:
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
        with _lock:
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

        The lock is its standard input, and so is held for just as long as it lives.
        """
        python = sys.executable
        if not os.path.basename(python or "").startswith(("python", "pypy")):  # as under uWSGI
            python = os.path.join(sys.exec_prefix, "bin", "python3")
        seconds = self.retention.total_seconds() if self.retention else 0
        arguments = [self.url, str(self.spool.folder), str(os.getpid()), str(seconds)]
        return os.posix_spawn(
            python,
            [python, "-P", "-m", "dejarun.trace.storage.remote.uploader", *arguments],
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
        self._trim()
        self._warn_of_unreadable()
        if left := left & set(self.spool.names()):
            log.warning(
                "%s not uploaded, and will go from %s with the next recording. %s",
                plural(len(left), "trace was", "traces were"),
                self.spool.folder,
                self.spool.problem() or "To wait longer, raise DEJARUN_FLUSH_SECONDS.",
            )

    def stop(self) -> None:
        with _lock:
            self._stopped = True
            self.wake()
            if self._uploader_runs() and self._uploader:
                with suppress(ChildProcessError, ProcessLookupError):
                    os.kill(self._uploader, signal.SIGKILL)  # an upload can always be repeated
                    os.waitpid(self._uploader, 0)


def ship(url: str, spool: Spool, retention: timedelta | None, max_disk: int | None) -> None:
    """Have a new trace in the spool uploaded."""
    key = url, str(spool.folder)
    if (shipper := _shippers.get(key)) is None:
        fresh = Shipper(url, spool)
        if (shipper := _shippers.setdefault(key, fresh)) is fresh:
            shipper.start()
            # A child of multiprocessing leaves by os._exit, which runs only these.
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
    global _lock
    _lock = threading.RLock()
    _shippers.clear()


atexit.register(finish)
# No fork while the uploader's lock is open here: the child would hold it for good.
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_after_fork,
)

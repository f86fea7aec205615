"""Whether a daemon may schedule, and how it is told to reload or to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from threading import Lock

from dejarun import config
from dejarun.config import Deployment
from dejarun.config.loading import job_files
from dejarun.errors import ConfigError
from dejarun.store import Store, StoreError

_FIXED_AT_START = ("state", "database", "broker", "web.listen")

_Stamps = dict[Path, tuple[int, int, int]]


class Configuration:
    """The deployment in use, and whether its files have been edited."""

    def __init__(self, path: Path | None) -> None:
        self.current = config.load(path)
        # Nothing counts as seen yet, so an edit made during the first load is not missed.
        self._loaded: _Stamps = {}
        self._seen = self._stamps()

    def edited(self) -> bool:
        """Whether the files have changed and then held still. An editor may be halfway through."""
        before, self._seen = self._seen, self._stamps()
        return self._seen == before != self._loaded

    def read(self) -> Deployment:
        """Load the configuration again.

        Raises ConfigError if it is faulty, or changes a setting that is fixed at the start.
        """
        self._loaded = self._stamps()
        deployment = config.load(self.current.file)
        for key in _FIXED_AT_START:
            if attrgetter(key)(deployment.settings) != attrgetter(key)(self.current.settings):
                raise ConfigError(
                    f'{deployment.file.name}: "{key}" cannot change while the daemon runs. '
                    "Restart it, or put the old value back."
                )
        return deployment

    def _stamps(self) -> _Stamps:
        files, stamps = [self.current.file], {}
        for folder in (self.current.settings.suites, self.current.settings.canaries):
            with suppress(OSError):
                files += job_files(folder)
        for file in files:
            with suppress(OSError):
                stat = file.stat()
                stamps[file] = stat.st_ino, stat.st_ctime_ns, stat.st_size
        return stamps


@dataclass
class SignalRequests:
    """What signals have asked for.

    Plain attributes: a handler that took a lock could deadlock with the code it interrupts.
    """

    reload: bool = False
    stops: int = 0

    def take(self, number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stops += 1

    def wait_while(self, busy: Callable[[], object], seconds: float) -> None:
        """Wait until the work is done, the time is up or another stop signal arrives."""
        deadline, stops = time.monotonic() + seconds, self.stops
        while busy() and time.monotonic() < deadline and self.stops == stops:
            time.sleep(0.02)


@contextmanager
def requests_by_signal() -> Iterator[SignalRequests]:
    requests = SignalRequests()
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
                restore.callback(signal.signal, number, signal.signal(number, requests.take))
        yield requests


_NAME = "daemon"
# This is shorter than PostgreSQL waits before it frees the lock of a silent host.
_TRUSTED_SECONDS = 10


class Leadership:
    """This daemon's claim to be the one that runs jobs.

    The lock ends with its process, so a killed daemon leaves nothing to clean up.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._asking = Lock()
        self._held = store.hold(_NAME)
        self._confirmed = time.monotonic()
        self._closed = False

    def is_ours(self) -> bool:
        """Whether it led at the last check. This never waits for the database."""
        recent = time.monotonic() - self._confirmed < _TRUSTED_SECONDS
        return self._held is not None and (recent or not self._store.shared)

    def confirm(self) -> bool:
        with self._asking:
            asked = time.monotonic()
            if self._held and self._held.lasts():
                self._confirmed = asked
            else:
                self._let_go()
            return self._held is not None

    def seek(self) -> None:
        with self._asking, suppress(StoreError):  # the daemon's probe reports that
            if not (self._held or self._closed):
                self._confirmed = time.monotonic()
                self._held = self._store.hold(_NAME)

    def close(self) -> None:
        self._closed = True
        if self._asking.acquire(timeout=5):  # else the database hangs, and exiting frees the lock
            self._let_go()
            self._asking.release()

    def _let_go(self) -> None:
        held, self._held = self._held, None
        if held:
            held.release()


@contextmanager
def lead(deployment: Deployment, store: Store) -> Iterator[Leadership]:
    """Try to become the leader.

    A second daemon stands by on PostgreSQL, and is refused on SQLite.
    """
    with closing(Leadership(store)) as leadership:
        if not (leadership.is_ours() or store.shared):
            shared = "this database" if deployment.settings.database else deployment.settings.state
            raise ConfigError(
                f"Another dejarun daemon is already running on {shared}. Stop it first."
            )
        yield leadership

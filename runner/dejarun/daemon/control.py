"""Config reloads, signals and leader election for a long-running process."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from operator import attrgetter
from pathlib import Path
from threading import Lock

from dejarun import config
from dejarun.config import Deployment
from dejarun.config.loading import job_files
from dejarun.daemon.health import Health, Secrets, structured_logs
from dejarun.errors import ConfigError
from dejarun.store import Store, StoreError

_FIXED_AT_START = ("state", "database", "broker", "web.listen")

_NAME = "daemon"
# Shorter than the time after which PostgreSQL frees the lock of a silent host.
_TRUSTED_SECONDS = 10

_Stamps = dict[Path, tuple[int, int, int]]


class Process:
    """What a daemon and a cluster worker share: the configuration, signals, health and logs."""

    def __init__(self, path: Path | None) -> None:
        # Plain attributes, since a signal handler that took a lock could deadlock.
        self.stops, self._reload_asked = 0, False
        with ExitStack() as held:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
                    held.callback(signal.signal, number, signal.signal(number, self._take_signal))
            self.deployment = config.load(path)
            self.secrets = Secrets(self.deployment)
            self.health = Health(self.secrets.hide)
            held.enter_context(structured_logs(self.secrets))
            self.close = held.pop_all().close
        # Nothing counts as loaded yet, so an edit made during the first load is not missed.
        self._loaded: _Stamps = {}
        self._seen = self._stamps()

    def must_reload(self) -> bool:
        """Whether SIGHUP came, or the files changed and have since stayed the same."""
        before, self._seen = self._seen, self._stamps()
        return self._reload_asked or self._seen == before != self._loaded

    def reload(self, adopt: Callable[[Deployment, bool], None]) -> None:
        """Reload the configuration. If it is faulty, keep the old one and report a problem.

        `adopt` is given the new deployment, and whether it differs or was asked for.
        """
        asked, self._reload_asked, self._loaded = self._reload_asked, False, self._stamps()
        with self.health.watching("config_refused", "The old configuration stays in use"):
            old, new = self.deployment, config.load(self.deployment.file)
            for key in _FIXED_AT_START:
                if attrgetter(key)(new.settings) != attrgetter(key)(old.settings):
                    raise ConfigError(
                        f'{new.file.name}: "{key}" cannot change while the daemon runs. '
                        "Restart it, or put the old value back."
                    )
            self.secrets.learn(new)
            adopt(new, asked or new != old)

    def wait_while(self, busy: Callable[[], object], seconds: float) -> None:
        """Wait until the work is done, the time is up or another stop signal arrives."""
        deadline, stops = time.monotonic() + seconds, self.stops
        while busy() and time.monotonic() < deadline and self.stops == stops:
            time.sleep(0.02)

    def _take_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            self._reload_asked = True
        else:
            self.stops += 1

    def _stamps(self) -> _Stamps:
        files, stamps = [self.deployment.file], {}
        for folder in (self.deployment.settings.suites, self.deployment.settings.canaries):
            with suppress(OSError):
                files += job_files(folder)
        for file in files:
            with suppress(OSError):
                stat = file.stat()
                stamps[file] = stat.st_ino, stat.st_ctime_ns, stat.st_size
        return stamps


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
        """Whether this daemon was the leader at the last check. It never waits for the database."""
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

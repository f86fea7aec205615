"""How a running daemon is told to reload or to stop: by an edited file, or by a signal."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from dejarun import config
from dejarun.config import Deployment
from dejarun.config.loading import job_files
from dejarun.errors import ConfigError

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

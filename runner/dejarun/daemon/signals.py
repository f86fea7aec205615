"""SIGHUP, SIGTERM and SIGINT, turned into requests for the main loop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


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
        """One stage of a drain, which a further signal ends."""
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

"""SIGHUP, SIGTERM and SIGINT, turned into requests for the main loop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass
class Requests:
    """Plain attributes: a handler that took a lock could deadlock with the code it interrupts."""

    reload: bool = False
    stops: int = 0

    def take(self, number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stops += 1


@contextmanager
def requests_by_signal() -> Iterator[Requests]:
    requests = Requests()
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
                restore.callback(signal.signal, number, signal.signal(number, requests.take))
        yield requests

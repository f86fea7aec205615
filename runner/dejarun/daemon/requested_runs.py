"""Runs that a person or a program asks the daemon for."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Event, Lock, Thread
from typing import NamedTuple

from dejarun.errors import DejarunError
from dejarun.results import JobResult

_MOST = 16

Run = Callable[[str, Event, Callable[[int], object]], JobResult | None]


class Busy(DejarunError):
    """The job cannot be started now."""


class StartedRun(NamedTuple):
    """A run that is under way."""

    id: int
    ended: Future[None]


class RequestedRuns:
    """Starts each on a thread of its own, on a standby too, as `dejarun run` there would."""

    def __init__(self, run: Run) -> None:
        self._run, self._lock = run, Lock()
        self._running: list[str] = []
        self.stopping, self.is_open = Event(), True

    def running(self) -> list[str]:
        return list(self._running)

    def start(self, name: str) -> StartedRun:
        """Returns once the run has an id. Raises Busy, or what kept it from starting."""
        started, ended = Future[int](), Future[None]()
        ended.set_running_or_notify_cancel()  # a caller that stops waiting cancels nothing

        def work() -> None:
            problem: BaseException = Busy(
                f"{name} is already running. Ask again once it has ended."
            )
            try:
                self._run(name, self.stopping, started.set_result)
            except BaseException as error:
                problem = error
            self._running.remove(name)
            ended.set_result(None)
            if not started.done():
                started.set_exception(problem)

        with self._lock:
            if not self.is_open or len(self._running) >= _MOST:
                why = f"{_MOST} requested runs are under way" if self.is_open else "it is stopping"
                raise Busy(f"The daemon takes no run now: {why}. Ask again later.")
            self._running.append(name)
        Thread(target=work, name=f"dejarun {name}", daemon=True).start()
        return StartedRun(started.result(), ended)

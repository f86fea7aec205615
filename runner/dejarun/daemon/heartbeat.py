"""Tell a dead man's switch that jobs are running on time. Silence is the alarm."""

from collections.abc import Callable
from datetime import timedelta

from dejarun.context import Clock
from dejarun.daemon.health import Health
from dejarun.net.client import HttpClient

_INTERVAL = timedelta(minutes=1)


class Heartbeat:
    """The pings of the `heartbeat` URL."""

    def __init__(
        self,
        url: Callable[[], str | None],
        has_run_a_job: Callable[[], bool],
        health: Health,
        clock: Clock,
    ) -> None:
        self._url, self._has_run_a_job = url, has_run_a_job
        self._health, self._clock = health, clock
        self._last = clock()
        self._first = True

    def beat(self) -> None:
        if (url := self._url()) is None:
            self._health.clear("heartbeat_failed")
            return
        now = self._clock()
        # Not at once on starting: a daemon that keeps crashing would look alive.
        due = abs(now - self._last) >= _INTERVAL or (self._first and self._has_run_a_job())
        idle = any(problem.code == "nothing_scheduled" for problem in self._health.problems())
        if due and not idle and self._health.state() != "failing":
            self._last, self._first = now, False
            if trouble := _ping(url):
                self._health.report("heartbeat_failed", "", f"The heartbeat URL {trouble}.")
            else:
                self._health.clear("heartbeat_failed")


def _ping(url: str) -> str | None:
    """What went wrong, in words that leave the URL out."""
    try:
        with HttpClient() as client:
            status = client.send("GET", url, timeout=10, limit=0).status
        return None if 200 <= status < 300 else f"answered {status}"
    except Exception as error:
        return f"could not be reached ({type(error).__name__})"

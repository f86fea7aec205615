"""How the daemon tells the outside that it is alive, or that it is failing.

Neither way needs the database, which may be what has failed.
"""

import logging
import re
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec.structs import replace

from dejarun.alerts.announcing import alert_about, message_to
from dejarun.alerts.incidents import new_id
from dejarun.alerts.routing import routes_to
from dejarun.common.files import try_lock
from dejarun.common.results import Finding
from dejarun.config.specs.fields import AlertPolicy
from dejarun.daemon.health import Health
from dejarun.daemon.logs import log
from dejarun.jobs import Runner
from dejarun.net.client import HttpClient
from dejarun.runtime.context import Clock
from dejarun.store import Alert, Incident
from dejarun.store.records import Reason

_INTERVAL = timedelta(minutes=1)
_CALM = timedelta(seconds=5)  # how long health must stay good before a recovery is announced
_RETRY = timedelta(seconds=10)
_MOST_PROBLEMS = 5
_MOST_WAITING = 10
_MARKER = re.compile(r"failing-([0-9a-f]+)-(\d{1,10})")  # the incident, and its start
_REMEDY = "Until this ends, jobs may not run and their alerts may not come. See the daemon's log."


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


class Distress:
    """One message to every receiver when the daemon starts failing, and one when it recovers.

    The recovery may come after a restart. So an empty file, which a full disk still takes, names
    the incident. It is locked, since two daemons may share the state folder.
    """

    def __init__(self, runner: Runner, health: Health, clock: Clock) -> None:
        self._runner, self._health, self._clock = runner, health, clock
        self._state, self._markers = Path(runner.deployment.settings.state), ExitStack()
        self._open, self._is_told = self._left_open(), False
        self._last_failing = clock()
        self._waiting: dict[str, deque[tuple[Alert, str]]] = {}  # with its thread, by receiver
        self._last_failure: dict[str, datetime] = {}

    def watch(self) -> None:
        now = self._clock()
        if problems := self._health.failures():
            self._last_failing = now
            if not self._is_told:
                if self._open is None:
                    self._open = _incident(new_id(), now)
                    self._hold(self._state / f"failing-{self._open.id}-{now.timestamp():.0f}")
                findings = [_finding(each.message, each.code) for each in problems[:_MOST_PROBLEMS]]
                self._open, self._is_told = replace(self._open, findings=findings), True
                self._queue(self._open, "opened", now)
        elif self._open and abs(now - self._last_failing) >= _CALM:
            self._queue(self._open, "recovered", now)
            self._open, self._is_told = None, False
        if any(self._waiting.values()):
            self._send(now)
        if not (self._open or any(self._waiting.values())):
            with suppress(OSError):
                self._markers.close()

    def _left_open(self) -> Incident | None:
        for path in self._state.glob("failing-*"):
            if (named := _MARKER.fullmatch(path.name)) and self._hold(path):
                return _incident(named[1], datetime.fromtimestamp(int(named[2]), UTC))
        return None

    def _hold(self, marker: Path) -> bool:
        with suppress(OSError), ExitStack() as held:
            if try_lock(held.enter_context(marker.open("ab")).fileno()):
                held.callback(marker.unlink)
                self._markers.push(held.pop_all())
                return True
        return False

    def _queue(self, incident: Incident, reason: Reason, now: datetime) -> None:
        news = alert_about(incident, reason, AlertPolicy(), now), incident.id
        for name in routes_to(self._runner.deployment.receivers):
            self._waiting.setdefault(name, deque(maxlen=_MOST_WAITING)).append(news)

    def _send(self, now: datetime) -> None:
        for name, route in routes_to(self._runner.deployment.receivers).items():
            waiting, failed = self._waiting.get(name), self._last_failure.get(name)
            while waiting and not (failed and abs(now - failed) < _RETRY):
                alert, thread = waiting[0]
                failure = self._runner.sender.attempt(
                    route, message_to(route, [alert], now, thread)
                )
                if failure:
                    self._last_failure[name] = failed = now
                    message = f"{name} was not told of the daemon's state: {failure.error}"
                    log("delivery_failed", message, logging.ERROR, subject=name)
                else:
                    waiting.popleft()


def _finding(message: str, cause: str | None = None) -> Finding:
    return Finding("daemon_failing", "breaking", message, cause=cause, remedy=_REMEDY)


def _incident(name: str, since: datetime) -> Incident:
    findings = [_finding("the daemon was failing before it was restarted")]
    return Incident(
        name, "dejarun", "daemon", "job", None, "firing", "fail", since, findings, revision=1
    )

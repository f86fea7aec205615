"""Tell the receivers that the daemon itself is failing, past the store that may be the cause."""

import logging
from collections import deque
from datetime import datetime, timedelta

from dejarun.alerts.announcing import alert_about, message_to
from dejarun.alerts.incidents import new_id
from dejarun.alerts.routing import routes_to
from dejarun.config.specs.fields import AlertPolicy
from dejarun.context import Clock
from dejarun.daemon.health import Health
from dejarun.daemon.logs import log
from dejarun.jobs import Runner
from dejarun.results import Finding
from dejarun.store import Alert, Incident
from dejarun.store.records import Reason

_CALM = timedelta(seconds=5)  # of good health, before a recovery is told
_RETRY = timedelta(seconds=10)
_MOST_PROBLEMS = 5
_MOST_WAITING = 10
_REMEDY = "Until this ends, jobs may not run and their alerts may not come. See the daemon's log."


class Distress:
    """One message to every receiver when the daemon starts failing, and one when it recovers."""

    def __init__(self, runner: Runner, health: Health, clock: Clock) -> None:
        self._runner, self._health, self._clock = runner, health, clock
        self._open: Incident | None = None
        self._last_failing = clock()
        self._waiting: dict[str, deque[tuple[Alert, str]]] = {}  # with its thread, by receiver
        self._last_failure: dict[str, datetime] = {}

    def watch(self) -> None:
        now = self._clock()
        if problems := self._health.failures():
            self._last_failing = now
            if self._open is None:
                findings = [
                    Finding(
                        "daemon_failing", "breaking", each.message, cause=each.code, remedy=_REMEDY
                    )
                    for each in problems[:_MOST_PROBLEMS]
                ]
                self._open = Incident(
                    new_id(),
                    "dejarun",
                    "daemon",
                    "job",
                    None,
                    "firing",
                    "fail",
                    now,
                    findings,
                    revision=1,
                )
                self._queue(self._open, "opened", now)
        elif self._open and abs(now - self._last_failing) >= _CALM:
            self._queue(self._open, "recovered", now)
            self._open = None
        if any(self._waiting.values()):
            self._send(now)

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

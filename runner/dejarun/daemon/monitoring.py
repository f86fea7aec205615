"""How the daemon tells the outside that it is alive or failing: pings, alerts and two routes.

Only the metrics need the database, which may be what has failed.
"""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dejarun.alerts.incidents import new_id
from dejarun.alerts.routing import alert_about, message_to, routes_to
from dejarun.common.files import try_lock
from dejarun.common.results import WORST_FIRST, Finding
from dejarun.config import Deployment
from dejarun.config.specs.fields import AlertPolicy
from dejarun.daemon.health import Health, log
from dejarun.daemon.scheduler import Scheduler
from dejarun.daemon.tasks import Tasks
from dejarun.jobs import Runner
from dejarun.net.client import HttpClient
from dejarun.runtime.context import Clock
from dejarun.store import Alert, Incident, Store, StoreError
from dejarun.store.records import Reason

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
# "name", because Prometheus keeps the label "job" for itself.
_JOB = ["name", "kind"]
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
        # Wait before the first ping, or a daemon that keeps crashing would look alive.
        due = abs(now - self._last) >= _INTERVAL or (self._first and self._has_run_a_job())
        idle = any(problem.code == "nothing_scheduled" for problem in self._health.problems())
        if due and not idle and self._health.state() != "failing":
            self._last, self._first = now, False
            if trouble := _ping(url):
                self._health.report("heartbeat_failed", "", f"The heartbeat URL {trouble}.")
            else:
                self._health.clear("heartbeat_failed")


def _ping(url: str) -> str | None:
    """Ping a URL, and say what went wrong in words that leave the URL out."""
    try:
        with HttpClient() as client:
            status = client.send("GET", url, timeout=10, limit=0).status
        return None if 200 <= status < 300 else f"answered {status}"
    except Exception as error:
        return f"could not be reached ({type(error).__name__})"


class Distress:
    """Alerts every receiver once when the daemon starts failing, and once when it recovers.

    The recovery may come after a restart. So an empty file, which a full disk still takes, names
    the incident. It is locked, since two daemons may share the state folder.
    """

    def __init__(self, runner: Runner, health: Health, clock: Clock) -> None:
        self._runner, self._health, self._clock = runner, health, clock
        self._state, self._markers = Path(runner.deployment.settings.state), ExitStack()
        self._open, self._is_told = self._left_open(), False
        self._last_failing = clock()
        self._waiting: dict[str, deque[tuple[Alert, str]]] = {}  # (alert, thread), by receiver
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
                news = message_to(route, [alert], now, thread)
                if failure := self._runner.sender.attempt(route, news):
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


def health_route(health: Health, leading: Callable[[], bool]) -> Route:
    """The /healthz route. It is open to anyone, so it gives codes and no names or messages."""

    async def healthz(request: object) -> Response:
        state = health.state()
        problems = sorted({each.code for each in health.problems()})
        body = {"status": state, "role": "leader" if leading() else "standby", "problems": problems}
        return JSONResponse(body, 503 if state == "failing" else 200)

    return Route("/healthz", healthz)


@dataclass(eq=False)
class Metrics(Collector):
    """The daemon's Prometheus metrics.

    They are read from the store at each scrape, so a restart or a run by hand changes nothing.
    """

    deployment: Callable[[], Deployment]
    store: Store
    health: Health
    scheduler: Scheduler
    tasks: Tasks

    def route(self) -> Route:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return Route("/metrics", lambda _: Response(generate_latest(registry), media_type=_TEXT))

    def collect(self) -> Iterator[Metric]:
        jobs = {name: [name, job.kind] for name, job in self.deployment().jobs.items()}
        healthy = self.health.state() != "failing"
        try:
            stored = [*self._results(jobs), *self._alerts(jobs)]
        except StoreError:
            stored, healthy = [], False
        yield GaugeMetricFamily("dejarun_healthy", "1 while jobs run and are stored.", int(healthy))
        problems = GaugeMetricFamily("dejarun_problems", "The daemon's problems.", labels=["code"])
        for code, count in Counter(each.code for each in self.health.problems()).items():
            problems.add_metric([code], count)
        yield from [problems, *self._schedule(jobs), *stored]

    def _schedule(self, jobs: dict[str, list[str]]) -> list[Metric]:
        next_runs, counts = self.scheduler.next_runs(), self.tasks.runs()
        upcoming = _job_gauge("next_run_timestamp_seconds", "When the job is next due.")
        runs = CounterMetricFamily(
            "dejarun_job_runs", "Runs since the daemon started.", labels=[*_JOB, "status"]
        )
        for name, labels in jobs.items():
            if name in next_runs:
                upcoming.add_metric(labels, next_runs[name].timestamp())
            for status in WORST_FIRST:
                runs.add_metric([*labels, status], counts.get((name, status), 0))
        return [upcoming, runs]

    def _results(self, jobs: dict[str, list[str]]) -> list[Metric]:
        statuses = _job_gauge("status", "1 for the status of the last finished run.", "status")
        ended = _job_gauge("last_run_timestamp_seconds", "When the last finished run ended.")
        took = _job_gauge("last_run_duration_seconds", "How long the last finished run took.")
        passed = _job_gauge("pass_ratio", "The share of an eval's judged trials that passed.")
        for name, labels in jobs.items():
            light = labels[1] != "eval"
            for run in self.store.history(name, limit=1, finished=True, light=light):
                for status in WORST_FIRST:
                    statuses.add_metric([*labels, status], int(status == run.status))
                if run.finished:
                    ended.add_metric(labels, run.finished.timestamp())
                    took.add_metric(labels, (run.finished - run.started).total_seconds())
                if run.result and run.result.summary and run.result.summary.pass_rate is not None:
                    passed.add_metric(labels, run.result.summary.pass_rate)
        return [statuses, ended, took, passed]

    def _alerts(self, jobs: dict[str, list[str]]) -> list[Metric]:
        firing = _job_gauge("alerts_firing", "Open incidents.")
        incidents = Counter(incident.job for incident in self.store.open_incidents())
        for name, labels in jobs.items():
            firing.add_metric(labels, incidents[name])
        waiting = len(self.store.waiting_messages())
        given_up = len(self.store.undeliverable_messages())
        return [
            firing,
            GaugeMetricFamily("dejarun_messages_waiting", "Not yet delivered.", waiting),
            GaugeMetricFamily("dejarun_messages_undeliverable", "Rejected or orphaned.", given_up),
        ]


def _job_gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"dejarun_job_{name}", meaning, labels=[*_JOB, *labels])

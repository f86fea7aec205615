"""/healthz and /metrics."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dejarun.common.results import WORST_FIRST
from dejarun.config import Deployment
from dejarun.daemon.health import Health
from dejarun.daemon.scheduler import Scheduler
from dejarun.daemon.tasks import Tasks
from dejarun.store import Store, StoreError

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
# "name", because Prometheus keeps the label "job" for itself.
_JOB = ["name", "kind"]


def health_route(health: Health, leading: Callable[[], bool]) -> Route:
    """The /healthz route. It is open to anyone, so it gives codes and no names or messages."""

    async def healthz(request: object) -> Response:
        state = health.state()
        problems = sorted({each.code for each in health.problems()})
        body = {"status": state, "role": "leader" if leading() else "standby", "problems": problems}
        return JSONResponse(body, 503 if state == "failing" else 200)

    return Route("/healthz", healthz)


class Metrics(Collector):
    """The daemon's Prometheus metrics.

    Read from the store at each scrape, so a restart or a run by hand changes nothing.
    """

    def __init__(
        self,
        deployment: Callable[[], Deployment],
        store: Store,
        health: Health,
        scheduler: Scheduler,
        tasks: Tasks,
    ) -> None:
        self._deployment, self._store, self._health = deployment, store, health
        self._scheduler, self._tasks = scheduler, tasks

    def route(self) -> Route:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def metrics(request: object) -> Response:
            return Response(generate_latest(registry), media_type=_TEXT_FORMAT)

        return Route("/metrics", metrics)

    def collect(self) -> Iterator[Metric]:
        jobs = {name: [name, job.kind] for name, job in self._deployment().jobs.items()}
        healthy = self._health.state() != "failing"
        try:
            stored = [*self._results(jobs), *self._alerts(jobs)]
        except StoreError:
            stored, healthy = [], False
        yield GaugeMetricFamily("dejarun_healthy", "1 while jobs run and are stored.", int(healthy))
        problems = GaugeMetricFamily("dejarun_problems", "The daemon's problems.", labels=["code"])
        for code, count in Counter(each.code for each in self._health.problems()).items():
            problems.add_metric([code], count)
        yield from [problems, *self._schedule(jobs), *stored]

    def _schedule(self, jobs: dict[str, list[str]]) -> list[Metric]:
        next_runs, counts = self._scheduler.next_runs(), self._tasks.runs()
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
            for run in self._store.history(name, limit=1, finished=True, light=light):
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
        incidents = Counter(incident.job for incident in self._store.open_incidents())
        for name, labels in jobs.items():
            firing.add_metric(labels, incidents[name])
        waiting = len(self._store.waiting_messages())
        given_up = len(self._store.undeliverable_messages())
        return [
            firing,
            GaugeMetricFamily("dejarun_messages_waiting", "Not yet delivered.", waiting),
            GaugeMetricFamily("dejarun_messages_undeliverable", "Rejected or orphaned.", given_up),
        ]


def _job_gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"dejarun_job_{name}", meaning, labels=[*_JOB, *labels])

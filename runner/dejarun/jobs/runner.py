"""The runner. Threads may share one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from threading import Event
from typing import TYPE_CHECKING, Any, Self

from dejarun.alerts import Courier, Desk, Undelivered
from dejarun.codes import Code
from dejarun.config import Deployment, Job
from dejarun.context import Clock, JobContext, Progress, Selection, system_clock
from dejarun.errors import ConfigError
from dejarun.jobs import kinds, retention
from dejarun.jobs.scrubbing import Scrubber
from dejarun.results import JobResult
from dejarun.store import Ledger, Store, StoreError, open_store, private_folder
from dejarun.workers.cluster.extra import require_cluster
from dejarun.workers.interface import OpenWorkers
from dejarun.workers.local.pool import LocalWorkers

if TYPE_CHECKING:
    from dejarun.report import Report

ALREADY_RUNNING: Code = "already_running"


def open_history(deployment: Deployment) -> Store:
    settings = deployment.settings
    try:
        private_folder(settings.state)
    except OSError as error:
        raise StoreError(
            f"The state folder {settings.state} cannot be made: {error.strerror}. "
            'Set "state" to a folder that can be written.'
        ) from None
    return open_store(settings.database or settings.state / "dejarun.db")


def _workers_for(deployment: Deployment, job: Job[Any]) -> OpenWorkers:
    # A canary's tool returns what a third party said, unredacted. That stays out of the broker.
    if not (url := deployment.settings.broker) or job.kind == "canary":
        return LocalWorkers(deployment.root)
    from dejarun.jobs.secret_references import Concealer, env_digest
    from dejarun.workers.cluster.remote import RemoteWorkers

    return RemoteWorkers(
        url, job.name, env_digest(job), Concealer(deployment, job, in_worker=False)
    )


@dataclass(frozen=True)
class _Setup:
    """All that a reload replaces, in one step."""

    deployment: Deployment
    desk: Desk
    courier: Courier


class Runner:
    def __init__(
        self,
        deployment: Deployment,
        clock: Clock = system_clock,
        workers: OpenWorkers | None = None,
    ) -> None:
        if deployment.settings.broker:
            require_cluster()
        self.store = open_history(deployment)
        self._clock, self._workers = clock, workers
        self.reconfigure(deployment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.store.close()

    @property
    def deployment(self) -> Deployment:
        return self._setup.deployment

    @property
    def courier(self) -> Courier:
        return self._setup.courier

    def reconfigure(self, deployment: Deployment) -> None:
        """The database stays as it was opened, and a run in progress keeps its own job."""
        desk = Desk(deployment)

        def scrub(text: str) -> str:
            return Scrubber(deployment).text(text)

        courier = Courier(self.store, desk, deployment.zone, self._clock, scrub)
        self._setup = _Setup(deployment, desk, courier)

    def check(self, name: str, selection: Selection | None = None) -> None:
        """Raises ConfigError for a job or a case that does not exist."""
        job = self.deployment.job(name)
        if selection:
            kinds.check_selection(job, selection)

    def run(
        self,
        name: str,
        selection: Selection | None = None,
        progress: Progress | None = None,
        stopping: Event | None = None,
    ) -> JobResult:
        """While the job is running anywhere, a second caller gets an error that is not stored."""
        deployment = self.deployment
        self.check(name, selection)
        job = deployment.job(name)
        with self.store.lock(f"job {name}") as mine:
            if not mine:
                message = f"{name} is already running. Run it again once that run has ended."
                return kinds.not_run(job, ALREADY_RUNNING, message)
            retention.declare(deployment)
            scrubber = Scrubber(deployment)
            run_id = self.store.start_run(
                name, job.kind, self._clock(), ad_hoc=bool(selection), scrub=scrubber.trial
            )
            context = JobContext(
                deployment,
                self.store,
                self._workers or _workers_for(deployment, job),
                run_id,
                self._clock,
                selection,
                progress or (lambda done, total: None),
                stopping or Event(),
            )
            try:
                return self._run(job, context, scrubber)
            except ConfigError as error:
                self.store.discard_run(run_id)
                raise ConfigError(scrubber.text(str(error))) from None
            finally:
                self.store.abandon_run(run_id)

    def due(self) -> dict[str, datetime]:
        """Queue what has become due, and say when to try each receiver that has mail."""
        self._setup.desk.review(self.store, self._clock())
        return self.courier.due()

    def deliver(
        self, receiver: str | None = None, force: bool = True, stopping: Event | None = None
    ) -> list[Undelivered]:
        """Try one receiver, or all side by side. `force` disregards the backoff."""
        self._setup.desk.review(self.store, self._clock())
        return self.courier.deliver(receiver, force, stopping or Event())

    def report(self, label: str | None = None, troubles: Sequence[str] = ()) -> "Report":
        """Write the drift report and queue its summary. `troubles` are the daemon's own."""
        from dejarun.report import write_report

        setup, now = self._setup, self._clock()
        setup.desk.review(self.store, now)
        report = write_report(setup.deployment, self.store, now, label, troubles)
        setup.desk.queue_summary(self.store, Scrubber(setup.deployment).text(report.summary), now)
        return report

    def prune(self) -> retention.Pruned:
        return retention.prune(self.deployment, self.store, self._clock())

    def _run(self, job: Job[Any], context: JobContext, scrubber: Scrubber) -> JobResult:
        result = scrubber.result(kinds.result_of(job, context))
        # A run that has lost its locks is being made up for, and must not count as well.
        if cut_short := context.stopping.is_set() or not self.store.run_lasts(context.run_id):
            result = kinds.as_interrupted(result)
        now = self._clock()

        def alerts(ledger: Ledger) -> None:
            if context.selection is None:
                self._setup.desk.record(ledger, result, now, cut_short=cut_short)

        self.store.finish_run(context.run_id, result, now, interrupted=cut_short, alerts=alerts)
        return result

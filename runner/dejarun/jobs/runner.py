"""Running a job: its lock, its stored result and its alerts."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec.structs import replace

from dejarun.alerts.incidents import IncidentTracker
from dejarun.alerts.outbox import Sender, Undelivered
from dejarun.alerts.routing import fits
from dejarun.alerts.schedules import ScheduleHistory
from dejarun.common.codes import Code
from dejarun.common.results import KINDS, Finding, JobResult, worst
from dejarun.config import Deployment, Job
from dejarun.config.deployment import DeploymentRedactor, trace_cases
from dejarun.config.document import shown
from dejarun.config.names import did_you_mean
from dejarun.errors import ConfigError, DejarunError
from dejarun.jobs import retention
from dejarun.runtime.context import Clock, JobContext, Progress, Selection, system_clock
from dejarun.store import Store, StoreError, open_store, private_folder
from dejarun.store.history import AlertTables
from dejarun.workers.interface import OpenWorkers, require_cluster
from dejarun.workers.local import LocalWorkers

if TYPE_CHECKING:
    from dejarun.report import WrittenReport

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


def catch_up(deployment: Deployment, store: Store, job: str) -> None:
    """Apply to this host's baseline files the accepted changes that it does not have yet.

    Each is noted in the state folder, so a baseline that is later reverted in git stays reverted.
    """
    folder = deployment.settings.state / "accepted"
    edits = sorted(
        (one.undone or one.at, one.id + "-undone" * bool(one.undone), one.edit)
        for one in store.acceptances(job)
        if one.kind == "canary"
    )
    for _, name, edit in edits:
        if not (folder / name).exists():
            from dejarun.canary import accepting

            make = accepting.undo if name.endswith("-undone") else accepting.apply
            with suppress(OSError):  # the run then fails on the old baseline, which is safe
                with suppress(ConfigError):  # the file has been edited in another way
                    make(deployment, msgspec.convert(edit, accepting.Acceptance))
                folder.mkdir(mode=0o700, exist_ok=True)
                (folder / name).touch()


def _workers_for(deployment: Deployment, job: Job[Any]) -> OpenWorkers:
    # A canary's tool returns what a third party said, unredacted. That stays out of the broker.
    if not (url := deployment.settings.broker) or not job.is_suite:
        return LocalWorkers(deployment.root)
    from dejarun.jobs.admission import SecretReferences, env_digest
    from dejarun.workers.cluster import RemoteWorkers

    return RemoteWorkers(
        url, job.name, env_digest(job), SecretReferences(deployment, job, in_worker=False)
    )


class Runner:
    """Runs a deployment's jobs, and delivers their alerts. Threads may share one.

    With `keep=False` it neither reads nor writes the deployment's history, and alerts nobody.
    """

    def __init__(
        self,
        deployment: Deployment,
        clock: Clock = system_clock,
        workers: OpenWorkers | None = None,
        *,
        keep: bool = True,
    ) -> None:
        if deployment.settings.broker:
            require_cluster()
        self._clock, self._workers = clock, workers
        self._declared: Deployment | None = None
        self._scheduled: Deployment | None = None
        with ExitStack() as held:
            self._scratch = (
                None if keep else Path(held.enter_context(TemporaryDirectory(prefix="dejarun-")))
            )
            self.store = held.enter_context(open_history(self._in_use(deployment)))
            self.reconfigure(deployment)
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    def reconfigure(self, deployment: Deployment) -> None:
        """Switch to a new configuration.

        The database stays as it was opened, and a run in progress keeps its own job.
        """
        deployment = self._in_use(deployment)
        self._tracker = IncidentTracker(deployment)
        self.sender = Sender(self.store, self._tracker, self._clock)
        self.deployment = deployment

    def check(self, name: str, selection: Selection | None = None) -> None:
        """Raise ConfigError if the job or a selected case does not exist."""
        job = self.deployment.job(name)
        if not selection:
            return
        if selection.repeat is not None and not job.has_trials:
            raise ConfigError(f'--repeat is for evals, and "{job.name}" is a {job.kind} job.')
        if not job.is_suite:
            from dejarun.canary.cases import cases_of

            cases_of(job, selection.cases)
        elif not (job.has_trials and job.spec.seed):  # seeded cases are known only once it runs
            names = [name for name, _, _ in trace_cases(job)]
            for wanted in selection.cases:
                by_glob = job.has_trials and any(fits(name, wanted) for name in names)
                if wanted not in names and not by_glob:
                    remedy = did_you_mean(wanted, names) if names else "It has none."
                    raise ConfigError(f'"{job.name}" has no case "{wanted}". {remedy}')

    def run(
        self,
        name: str,
        selection: Selection | None = None,
        progress: Progress | None = None,
        stopping: Event | None = None,
        started: Callable[[int], object] | None = None,
    ) -> JobResult:
        """Run a job and store its result.

        While the job is running anywhere, a second caller gets an error that is not stored.
        `started` is given the run's id.
        """
        deployment = self.deployment
        self.check(name, selection)
        job = deployment.job(name)
        with self.store.job_lock(name) as mine:
            if not mine:
                message = f"{name} is already running. Run it again once that run has ended."
                return _not_run(job, ALREADY_RUNNING, message)
            # Declare retention at each run of a suite, whose globs may match new files.
            if not self._scratch and (job.is_suite or self._declared is not deployment):
                self._declared = deployment
                retention.declare(deployment, self.store)
            self.note_schedules()
            catch_up(deployment, self.store, name)
            redactor = DeploymentRedactor(deployment)
            run_id = self.store.start_run(
                name, job.kind, self._clock(), ad_hoc=bool(selection), scrub=redactor.trial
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
                keep=not self._scratch,
            )
            try:
                if started:
                    started(run_id)
                return self._run(job, context, redactor)
            except ConfigError as error:
                self.store.discard_run(run_id)
                raise ConfigError(redactor.text(str(error))) from None
            finally:
                self.store.abandon_run(run_id)

    def note_schedules(self) -> None:
        """Store the current schedules, by which the report judges whether a run was late."""
        if self._scheduled is not (deployment := self.deployment):
            ScheduleHistory(self.store, deployment, self._clock()).save()
            self._scheduled = deployment

    def due(self) -> dict[str, datetime]:
        """Queue what has become due, and say when to try each receiver with waiting messages."""
        self._tracker.review(self.store, self._clock())
        return self.sender.due()

    def deliver(
        self, receiver: str | None = None, force: bool = True, stopping: Event | None = None
    ) -> list[Undelivered]:
        """Try one receiver, or all side by side. `force` disregards the backoff."""
        self._tracker.review(self.store, self._clock())
        return self.sender.deliver(receiver, force, stopping or Event())

    def report(self, label: str | None = None, troubles: Sequence[str] = ()) -> "WrittenReport":
        """Write the drift report and queue its summary. `troubles` are the daemon's own."""
        from dejarun.report import write_report

        tracker, now = self._tracker, self._clock()
        tracker.review(self.store, now)
        report = write_report(tracker.deployment, self.store, now, label, troubles)
        tracker.queue_summary(
            self.store, DeploymentRedactor(tracker.deployment).text(report.summary), now
        )
        return report

    def prune(self) -> retention.Pruned:
        return retention.prune(self.deployment, self.store, self._clock())

    def _in_use(self, deployment: Deployment) -> Deployment:
        """Return the deployment, or with `keep=False` a copy with no history and no receivers."""
        if not self._scratch:
            return deployment
        settings = deployment.settings.model_copy(update={"state": self._scratch, "database": None})
        return dataclasses.replace(deployment, settings=settings, receivers=[])

    def _run(self, job: Job[Any], context: JobContext, redactor: DeploymentRedactor) -> JobResult:
        result = redactor.result(_result_of(job, context))
        # A run that has lost its locks will be run again, and must not count twice.
        if cut_short := context.stopping.is_set() or not self.store.run_lasts(context.run_id):
            result = _as_interrupted(result)
        now = self._clock()

        def alerts(tables: AlertTables) -> None:
            if context.selection is None:
                self._tracker.record(tables, result, now, cut_short=cut_short, run=context.run_id)

        self.store.finish_run(context.run_id, result, now, interrupted=cut_short, alerts=alerts)
        if job.has_trials and not self._scratch:  # it may have chosen other reference runs
            retention.declare(context.deployment, self.store)
        return result


def _result_of(job: Job[Any], context: JobContext) -> JobResult:
    """Run a job and return its result, even if the job is faulty.

    It raises ConfigError only when cases were selected, since someone is then there to correct it.
    """
    if job.unset:
        return _not_run(job, "variable_unset", *job.unset)
    try:
        result: JobResult = import_module(KINDS[job.kind].module).run(job, context)
    except DejarunError as error:
        if isinstance(error, ConfigError) and context.selection:
            raise
        code: Code = "job_misconfigured" if isinstance(error, ConfigError) else "job_error"
        first, _, rest = str(error).partition("\n")
        return JobResult.not_run(
            job.name, job.kind, Finding(code, "notice", first, detail=rest or None)
        )
    except Exception as error:
        return JobResult.not_run(job.name, job.kind, _crash(error))
    return result if result.cases or context.stopping.is_set() else _without_cases(job, result)


def _not_run(job: Job[Any], code: Code, *messages: str) -> JobResult:
    findings = (Finding(code, "notice", message) for message in messages)
    return JobResult.not_run(job.name, job.kind, *findings)


def _as_interrupted(result: JobResult) -> JobResult:
    """Mark a result as interrupted, so that the job does not pass even if its cases did."""
    findings = result.findings
    if not any(finding.code == "interrupted" for finding in findings):
        message = "the run was told to stop, and may have left cases unchecked"
        findings = [*findings, Finding("interrupted", "notice", message)]
    return replace(result, status=worst([result.status, "inconclusive"]), findings=findings)


def _without_cases(job: Job[Any], result: JobResult) -> JobResult:
    if result.findings or result.status == "error":
        return result
    remedy = f"Add a case to {shown(job.file)}, or delete that file."
    empty = Finding(
        "empty_job", "notice", "the job has no case, so it checks nothing", remedy=remedy
    )
    return replace(result, status="inconclusive", findings=[empty])


def _crash(error: Exception) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)[-8:]
    places = (f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames)
    said = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")
    return Finding("job_crashed", "notice", f"the job raised {said}", detail="\n".join(places))

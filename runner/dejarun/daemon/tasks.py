"""The daemon's work: scheduled jobs, the report, retention, requested runs and delivery."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from threading import Event, Lock, Thread
from typing import NamedTuple

from dejarun.common.results import JobResult, Status
from dejarun.config import Deployment
from dejarun.config.schedules import next_run
from dejarun.daemon.health import Health, log
from dejarun.daemon.scheduler import ScheduledTask
from dejarun.errors import DejarunError
from dejarun.jobs import ALREADY_RUNNING, Runner
from dejarun.runtime.context import Clock

# No job can have these names, since a file name cannot hold a slash.
REPORT, RETENTION = "dejarun/report", "dejarun/retention"

_COVERED = "daemon.covered"  # a note that holds the time up to which no run was missed
# These problems are not passed to a report. It finds undelivered messages and late jobs itself,
# and once it is written, an earlier failure to write one is over.
_NOT_REPORTED = ("delivery_failed", "job_late", "report_failed")
_MOST = 16

Run = Callable[[str, Event, Callable[[int], object]], JobResult | None]


class Tasks:
    """Makes a deployment's scheduled tasks, and counts their runs."""

    def __init__(
        self,
        runner: Runner,
        health: Health,
        clock: Clock,
        leading: Callable[[], bool] = lambda: True,
        trusts_clock: Callable[[], bool] = lambda: True,
    ) -> None:
        self._health, self._leading, self._trusts_clock = health, leading, trusts_clock
        self._runner, self._store, self._clock = runner, runner.store, clock
        self._lock = Lock()
        self._runs: Counter[tuple[str, Status]] = Counter()
        self.stopping = Event()

    def of(self, deployment: Deployment) -> list[ScheduledTask]:
        zone, tasks = deployment.zone, []
        for name, job in deployment.jobs.items():
            if schedule := job.spec.schedule:
                missed = partial(self._missed, name, schedule, deployment)
                run = partial(self._run_job, name)
                tasks.append(
                    ScheduledTask(name, schedule, zone, run, missed, "job_failed", job.kind)
                )
        if schedule := deployment.settings.report.schedule:
            missed = partial(self._missed, "", schedule, deployment)
            tasks.append(
                ScheduledTask(REPORT, schedule, zone, self._report, missed, "report_failed")
            )
        pruning = ScheduledTask(
            RETENTION, "every 1h", zone, self._prune, lambda: True, "retention_failed"
        )
        return [*tasks, pruning]

    def limits(self, deployment: Deployment) -> dict[str, int]:
        """How many jobs of each kind may run at once. On PostgreSQL each takes two connections."""
        most = deployment.settings.max_jobs
        return most.model_dump() | {"canary": most.canary or (16 if self._store.shared else 64)}

    def runs(self) -> dict[tuple[str, Status], int]:
        """The number of runs since the daemon started, by job and status."""
        with self._lock:
            return dict(self._runs)

    def _missed(self, job: str, schedule: str, deployment: Deployment) -> bool:
        return next_run(schedule, self._covered_until(job), deployment.zone) <= self._clock()

    def _covered_until(self, job: str) -> datetime:
        recent = self._store.history(job, limit=3, light=True)
        # Repeat an interrupted run, but at most three times: it may be what kills the daemon.
        if len(recent) == 3 and all(run.state == "interrupted" for run in recent):
            return recent[0].started
        if finished := self._store.history(job, limit=1, finished=True, light=True):
            return finished[0].started
        if noted := self._store.note(job, _COVERED):
            return datetime.fromisoformat(noted)
        now = self._clock()
        self._store.set_note(job, _COVERED, now.isoformat())
        return now

    def _run_job(self, name: str) -> bool:
        if not self._leading():
            return False
        if self.run(name, self.stopping) is None:
            # A manual run of the whole job replaces this one. A run of a few cases does not.
            newest = self._store.history(name, limit=1, light=True)
            return any(run.state == "running" and self._replaces_due_run(run.id) for run in newest)
        return True

    def run(
        self, name: str, stopping: Event, started: Callable[[int], object] | None = None
    ) -> JobResult | None:
        """Run a job, and log and count its result. Returns None if it is running already."""
        began = time.monotonic()
        log("run_started", f"{name} started.", job=name)
        result = self._runner.run(name, stopping=stopping, started=started)
        if any(finding.code == ALREADY_RUNNING for finding in result.findings):
            log("run_skipped", f"{name} is being run by another process.", job=name)
            return None
        with self._lock:
            self._runs[name, result.status] += 1
        _log_result(result, time.monotonic() - began)
        return result

    def _replaces_due_run(self, run_id: int) -> bool:
        """Whether a run that is already under way can take the place of the one that is due.

        On a shared database it may be the last leader's, and about to be interrupted.
        """
        if not self._store.shared:
            return True
        while (run := self._store.run(run_id)) and run.state == "running":
            if self.stopping.wait(1):
                return True
        return run is not None and run.state != "interrupted"

    def _report(self) -> bool:
        if not self._leading():
            return False
        started = self._clock()
        troubles = [one.message for one in self._health.problems() if one.code not in _NOT_REPORTED]
        report = self._runner.report(troubles=troubles)
        self._store.set_note("", _COVERED, started.isoformat())
        log("report_written", f"Report: {report.headline}", path=str(report.html))
        return True

    def _prune(self) -> bool:
        if not self._trusts_clock():
            return True
        pruned = self._runner.prune()
        if pruned.problems:
            raise DejarunError(str(pruned))
        log("pruned", str(pruned))
        return True


def _log_result(result: JobResult, seconds: float) -> None:
    failed = (case for case in result.cases if case.status != "pass")
    findings = [*result.findings, *(each for case in failed for each in case.findings)]
    findings.sort(key=lambda each: (each.code != "no_verdict", each.severity != "breaking"))
    why = f" {findings[0].message}" if findings and result.status != "pass" else ""
    log(
        "run_finished",
        f"{result.job}: {result.status}.{why}",
        logging.INFO if result.status == "pass" else logging.WARNING,
        job=result.job,
        kind=result.kind,
        status=result.status,
        cases=dict(Counter(case.status for case in result.cases)),
        seconds=round(seconds, 3),
    )


class Busy(DejarunError):
    """Raised when a job cannot be started now."""


class StartedRun(NamedTuple):
    """A run that is under way."""

    id: int
    ended: Future[None]


class RequestedRuns:
    """The runs that people ask for. Each has its own thread, and a standby daemon runs them too."""

    def __init__(self, run: Run) -> None:
        self._run, self._lock = run, Lock()
        self._running: list[str] = []
        self.stopping, self.is_open = Event(), True

    def running(self) -> list[str]:
        return list(self._running)

    def start(self, name: str) -> StartedRun:
        """Start a run, and return once it has an id. Raises Busy, or the error that stopped it."""
        started, ended = Future[int](), Future[None]()
        ended.set_running_or_notify_cancel()  # a caller that stops waiting cancels nothing

        def work() -> None:
            problem: BaseException = Busy(f"{name} is already running. Ask once it has ended.")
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


class DeliveryThreads:
    """Starts a thread for each receiver that has a message due."""

    def __init__(self, runner: Runner, health: Health, clock: Clock) -> None:
        self._runner, self._health, self._clock = runner, health, clock
        self._threads: dict[str, Thread] = {}
        self._lock = Lock()
        self.stopping = Event()

    def dispatch(self) -> None:
        with self._lock, self._health.watching("delivery_failed", "Alerts could not be read"):
            self._threads = {name: each for name, each in self._threads.items() if each.is_alive()}
            due = self._runner.due()
            for receiver, when in due.items():
                if when <= self._clock() and receiver not in self._threads:
                    thread = Thread(target=self._deliver, args=[receiver], daemon=True)
                    thread.start()
                    self._threads[receiver] = thread
            for problem in self._health.problems():  # removed, or sent to by `dejarun run`
                if problem.code == "delivery_failed" and problem.subject not in {"", *due}:
                    self._health.clear(problem.code, problem.subject)

    def finish(self) -> None:
        """Deliver what the last runs queued, and wait for the deliveries to end."""
        self.dispatch()
        for thread in list(self._threads.values()):
            thread.join()

    def _deliver(self, receiver: str) -> None:
        try:
            left = self._runner.deliver(receiver, force=False, stopping=self.stopping)
        except Exception as error:
            self._health.blame("delivery_failed", receiver, f"Sending to {receiver} failed", error)
            return
        if failed := [str(each) for each in left if each.tried]:
            self._health.report("delivery_failed", receiver, " ".join(failed))
        elif not left:
            self._health.clear("delivery_failed", receiver)
            log("delivered", f"{receiver} has been sent all its messages.", receiver=receiver)

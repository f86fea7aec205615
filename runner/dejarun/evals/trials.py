"""One trial, from the job's side: send it to a worker, judge it, keep its trace."""

import time
from dataclasses import dataclass

from dejarun.boundary.core.signature import digest
from dejarun.config import Job
from dejarun.config.secrets import DeploymentRedactor
from dejarun.config.specs.evals import EvalSuite
from dejarun.context import JobContext
from dejarun.evals import task
from dejarun.evals.cases import PreparedCase
from dejarun.evals.dispatch import FinishedTrial
from dejarun.evals.protocol import SuiteCode, TrialReport, TrialTask
from dejarun.expect.judge import Judge
from dejarun.results import Finding, TrialResult
from dejarun.trace.storage.folder import TraceFolder
from dejarun.workers.interface import WorkerFailure, Workers


@dataclass(frozen=True)
class TrialRunner:
    """Runs the trials of one run of an eval."""

    job: Job[EvalSuite]
    context: JobContext
    workers: Workers
    judge: Judge
    folder: TraceFolder

    def agent_name(self) -> str | Finding:
        """The name that the agent records under, or why it cannot be run."""
        suite = self.job.spec
        checks = [each.check for case in suite.cases for each in case.expect if each.check]
        code = SuiteCode(self.job.name, suite.agent, suite.setup, checks)
        loaded = self.workers.call(task.agent_name, code, suite.timeout.total_seconds())
        if isinstance(loaded, WorkerFailure):
            loaded.message = f"{self.job.place('agent')}: {loaded.message}"
            return loaded.finding("notice")
        if not loaded.problem:
            return loaded.name
        key = {suite.setup: "setup", suite.agent: "agent"}.get(loaded.reference, "cases")
        return Finding("agent_not_run", "notice", f"{self.job.place(key)}: {loaded.problem}")

    def __call__(self, case: PreparedCase, number: int) -> FinishedTrial:
        began, timeout = time.monotonic(), self.job.spec.timeout.total_seconds()
        report = self.workers.call(task.run_trial, self._task(case), timeout)
        if isinstance(report, WorkerFailure):
            lost, fatal = report.finding("notice"), report.kind == "unavailable"
            report = TrialReport("error", [lost], fatal=fatal, seconds=time.monotonic() - began)
        if report.rubrics:
            usage = self.judge.settle(report)
            report.fatal = report.status == "error" and self.judge.refusal is not None
            report.input_tokens += usage.input_tokens
            report.output_tokens += usage.output_tokens
        self._hide_secrets(report)
        result = TrialResult(
            case.name,
            number,
            report.status,
            report.findings,
            self._keep(report),
            report.input_tokens,
            report.output_tokens,
            round(report.seconds, 4),
        )
        report.trace, report.transcript = None, {}
        return FinishedTrial(result, report)

    def _task(self, case: PreparedCase) -> TrialTask:
        suite = self.job.spec
        assert case.plan is not None
        return TrialTask(
            job=self.job.name,
            agent=suite.agent,
            setup=suite.setup,
            checks=[each["check"] for each in case.plan.expect if "check" in each],
            plan=case.plan,
            dry_run=suite.dry_run,
            on_miss=suite.on_miss,
            max_misses=suite.max_misses,
            real_clock=suite.clock == "real",
            redact=self.context.deployment.settings.redact.model_dump(),
        )

    def _keep(self, report: TrialReport) -> str | None:
        if report.trace is None:
            return None
        try:
            return self.folder.save(report.trace, at=self.context.clock())
        except OSError as error:
            message = f"the trial's trace could not be kept in {self.folder.location}: "
            message += error.strerror or type(error).__name__
            report.findings.insert(0, Finding("trace_not_kept", "notice", message))
            return None

    def _hide_secrets(self, report: TrialReport) -> None:
        """Workers are not told which of the configuration's values are secret."""
        deployment = self.context.deployment
        report.trace = report.trace and DeploymentRedactor(deployment).trace(report.trace)
        for name, value in report.versions.items():
            # A stand-in would be the same for any model; a digest still shows a change.
            if any(secret in value for secret in deployment.secrets):
                report.versions[name] = digest(value)

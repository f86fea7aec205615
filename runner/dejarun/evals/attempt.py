"""One trial, from the job's side: send it to a worker, judge it, keep its trace."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from dejarun.boundary.core.signature import digest
from dejarun.config import Deployment, Job
from dejarun.config.specs.evals import EvalSuite
from dejarun.context import JobContext
from dejarun.evals.cases import Case
from dejarun.evals.dispatch import Trial
from dejarun.evals.protocol import Order, Report
from dejarun.expect.judge import Judge
from dejarun.redaction import streams
from dejarun.redaction.redactor import Redactor
from dejarun.results import Finding, TrialResult
from dejarun.text import map_strings
from dejarun.trace.storage.folder import TraceFolder
from dejarun.workers.interface import Outcome, Task, Workers, failure_finding

_OWN_WORDS = {"type", "id", "started", "kind", "effect", "source", "stream", "status", "origin"}


@dataclass(frozen=True)
class Attempts:
    job: Job[EvalSuite]
    context: JobContext
    workers: Workers
    judge: Judge
    folder: TraceFolder

    def agent_name(self) -> str | Finding:
        """The name that the agent records under, or why it cannot be run."""
        suite = self.job.spec
        checks = [each.check for case in suite.cases for each in case.expect if each.check]
        payload = {"job": self.job.name, "agent": suite.agent, "setup": suite.setup}
        outcome = self._call("agent_name", payload | {"checks": checks})
        if outcome.failure is None and "name" in outcome.value:
            return str(outcome.value["name"])
        problem = outcome.message if outcome.failure else outcome.value["problem"]
        culprit = None if outcome.failure else outcome.value.get("reference")
        key = "agent" if culprit in (None, suite.agent) else "setup"
        place = self.job.place("cases" if culprit in checks else key)
        outcome.message = f"{place}: {problem}"
        return _lost(outcome).findings[0]

    def __call__(self, case: Case, number: int) -> Trial:
        began = time.monotonic()
        outcome = self._call("run_trial", msgspec.to_builtins(self._order(case)))
        report = _lost(outcome) if outcome.failure else msgspec.convert(outcome.value, Report)
        seconds = time.monotonic() - began if outcome.failure else report.seconds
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
            round(seconds, 4),
        )
        report.trace, report.transcript = None, {}
        return Trial(result, report)

    def _call(self, function: str, payload: dict[str, Any]) -> Outcome:
        timeout = self.job.spec.timeout.total_seconds()
        return self.workers.run(Task(f"dejarun.evals.task:{function}", payload, timeout))

    def _order(self, case: Case) -> Order:
        suite = self.job.spec
        assert case.plan is not None
        return Order(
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

    def _keep(self, report: Report) -> str | None:
        if report.trace is None:
            return None
        try:
            return self.folder.save(report.trace, at=self.context.clock())
        except OSError as error:
            message = f"the trial's trace could not be kept in {self.folder.location}: "
            message += error.strerror or type(error).__name__
            report.findings.insert(0, Finding("trace_not_kept", "notice", message))
            return None

    def _hide_secrets(self, report: Report) -> None:
        """Workers are not told which of the configuration's values are secret."""
        deployment, trace = self.context.deployment, report.trace or ""
        split = streams.may_hold_stream(trace.encode())
        leaked = [each for each in deployment.secrets if split or _plainest_part(each) in trace]
        if not leaked:
            return
        report.trace = _redacted_trace(trace, leaked, deployment)
        for name, value in report.versions.items():
            # A stand-in would be the same for any model; a digest still shows a change.
            if any(secret in value for secret in leaked):
                report.versions[name] = digest(value)


def less_streamed_secrets(trace: str, deployment: Deployment) -> str:
    """For a cluster worker, as no search of the text finds a secret that deltas have split."""
    if deployment.secrets and streams.may_hold_stream(trace.encode()):
        return _redacted_trace(trace, deployment.secrets, deployment)
    return trace


def _lost(outcome: Outcome) -> Report:
    finding = failure_finding(outcome, "notice")
    return Report("error", [finding], fatal=outcome.failure == "unavailable")


def _plainest_part(secret: str) -> str:
    """Found in a trace wherever the secret is, however that is escaped."""
    return max(re.findall(r"[A-Za-z0-9]+", secret), key=len, default=secret)


def _redacted_trace(text: str, secrets: Iterable[str], deployment: Deployment) -> str:
    """Only values from the run: a secret such as "model" must not break the trace's own words."""
    redactor = Redactor(deployment.settings.redact.model_dump())
    redactor.reserve(text.encode())
    for secret in secrets:
        redactor.learn(secret)
    lines = []
    for line in filter(None, text.split("\n")):
        event = msgspec.json.decode(line)
        if event.get("stream") and isinstance(event.get("result"), list):
            event["result"] = streams.redact_chunks(event["result"], redactor)
        for key in event.keys() - _OWN_WORDS:
            event[key] = _redacted_strings(event[key], redactor)
        lines.append(msgspec.json.encode(event).decode())
    return "\n".join(lines) + "\n"


def _redacted_strings(value: Any, redactor: Redactor) -> Any:
    return map_strings(value, lambda text: redactor.text(streams.redact_body(text, redactor)))

"""Run a replay suite."""

import shlex
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import msgspec

from dejarun.config import Job
from dejarun.config.cases import require_trace, trace_cases
from dejarun.config.specs.replay import ReplayCase, ReplaySuite
from dejarun.context import JobContext
from dejarun.errors import TraceError
from dejarun.regression.case import Order, Verdict
from dejarun.regression.window import submitted_ahead
from dejarun.results import CaseResult, Finding, JobResult
from dejarun.trace.reader import read_text
from dejarun.workers.interface import Outcome, Task, Workers, failure_finding

Case = tuple[str, Path, ReplayCase]

_REFRESHABLE = (
    "unrecorded_call",
    "extra_call",
    "call_not_made",
    "out_of_order",
    "outcome_changed",
    "declaration_changed",
)


def run(job: Job[ReplaySuite], context: JobContext) -> JobResult:
    cases: list[Case] = trace_cases(job)
    if context.selection and context.selection.cases:
        cases = [case for case in cases if case[0] in context.selection.cases]
    if not cases:
        remedy = f"Add one: dejarun promote TRACE --suite {shlex.quote(job.name)}"
        empty = Finding("empty_job", "notice", f"{job.place()}: no case to run", remedy=remedy)
        return JobResult.of(job.name, "replay", [], [empty])
    results = []
    with context.workers(concurrency=job.spec.concurrency, env=job.spec.env) as workers:
        for (name, path, _), verdict in _verdicts(job, cases, workers, context):
            _ask_judge(job, verdict)
            findings = [_with_remedy(each, job.name, name) for each in verdict.findings]
            results.append(CaseResult(name, verdict.status, findings, trace=str(path)))
            context.progress(len(results), len(cases))
    return JobResult.of(job.name, "replay", results)


def _verdicts(
    job: Job[ReplaySuite], cases: list[Case], workers: Workers, context: JobContext
) -> Iterator[tuple[Case, Verdict]]:
    submit = partial(_submit, job, workers=workers, context=context)
    for case, pending in submitted_ahead(cases, submit, 8 * job.spec.concurrency):
        yield _settle(case, pending, context)


def _submit(
    job: Job[ReplaySuite], case: Case, workers: Workers, context: JobContext
) -> Future[Outcome] | Verdict:
    (name, path, spec), suite = case, job.spec
    if context.stopping.is_set():
        return _stopped()
    root = context.deployment.root
    try:
        require_trace(job, spec, path)
        text = read_text(path)
    except TraceError as error:
        return Verdict("error", [Finding("trace_unreadable", "breaking", str(error))])
    order = Order(
        job=job.name,
        case=name,
        agent=suite.agent,
        trace=text,
        source=str(path.relative_to(root) if path.is_relative_to(root) else path),
        setup=suite.setup,
        places={key: job.place(key) for key in ("agent", "setup")},
        checks=[each.check for each in spec.expect if each.check],
        expect=[each.plain() for each in spec.expect],
        dry_run=suite.dry_run,
        max_misses=spec.max_misses,
        any_prompt=suite.prompt_change == "notice",
        real_clock=suite.clock == "real",
        redact=context.deployment.settings.redact.model_dump(),
    )
    payload, timeout = msgspec.to_builtins(order), suite.timeout.total_seconds()
    return workers.submit(Task("dejarun.regression.case:in_worker", payload, timeout))


def _settle(
    case: Case, pending: Future[Outcome] | Verdict, context: JobContext
) -> tuple[Case, Verdict]:
    if isinstance(pending, Verdict):
        return case, pending
    if context.stopping.is_set() and pending.cancel():
        return case, _stopped()
    outcome = pending.result()
    if outcome.failure is None:
        return case, msgspec.convert(outcome.value, Verdict)
    return case, Verdict("error", [failure_finding(outcome, "breaking")])


def _stopped() -> Verdict:
    message = "the job was stopped before this case ran"
    return Verdict("inconclusive", [Finding("stopped", "notice", message)])


def _ask_judge(job: Job[ReplaySuite], verdict: Verdict) -> None:
    if not verdict.rubrics:
        return
    from dejarun.expect.judge import Judge

    spec = job.spec.judge
    if spec is None:
        message = f"{job.place()}: a case expects `judge:`, and the suite has no judge"
        verdict.status = "error"
        verdict.findings.append(Finding("judge_error", "breaking", message))
        return
    with Judge(**spec.options()) as judge:
        ruling = judge.rule(verdict.rubrics, verdict.transcript)
    verdict.status = ruling.status
    verdict.findings += ruling.findings


def _with_remedy(finding: Finding, job: str, case: str) -> Finding:
    if finding.code not in _REFRESHABLE or finding.remedy:
        return finding
    command = shlex.join(["dejarun", "refresh", job, case])
    return msgspec.structs.replace(finding, remedy=f"If this is the change you meant: {command}")

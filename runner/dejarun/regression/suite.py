"""Run a replay suite."""

import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from dejarun.common.results import CaseResult, Finding, JobResult
from dejarun.config import Deployment, Job
from dejarun.config.deployment import require_trace, trace_cases
from dejarun.config.specs.suites import ReplaySuite
from dejarun.errors import TraceError
from dejarun.expect import Assessment
from dejarun.expect.judge import SuiteJudge
from dejarun.regression.case import ReplayTask, replay_case
from dejarun.runtime.context import JobContext
from dejarun.trace.reader import read_text
from dejarun.workers.interface import WorkerFailure

C = TypeVar("C")
R = TypeVar("R")

_REFRESHABLE = (
    "unrecorded_call",
    "extra_call",
    "call_not_made",
    "out_of_order",
    "outcome_changed",
    "declaration_changed",
)


class SuiteCase(NamedTuple):
    """One trace of a suite, and the entry that names it."""

    name: str
    path: Path
    spec: Any


def run(job: Job[ReplaySuite], context: JobContext) -> JobResult:
    cases = [SuiteCase(*each) for each in trace_cases(job)]
    if context.selection and context.selection.cases:
        cases = [case for case in cases if case.name in context.selection.cases]
    if not cases:
        remedy = f"Add one: dejarun promote TRACE --suite {shlex.quote(job.name)}"
        empty = Finding("empty_job", "notice", f"{job.place()}: no case to run", remedy=remedy)
        return JobResult.of(job.name, "replay", [], [empty])
    suite, results = job.spec, []

    def stopped() -> Assessment | None:
        finding = Finding("stopped", "notice", "the job was stopped before this case ran")
        return Assessment("inconclusive", [finding]) if context.stopping.is_set() else None

    with ExitStack() as stack:
        judge = stack.enter_context(SuiteJudge(suite.judge, context.stopping.wait))
        workers = stack.enter_context(
            context.workers(
                concurrency=suite.concurrency, env=suite.env, sandbox=suite.confinement()
            )
        )

        def start(case: SuiteCase) -> Future[Assessment | WorkerFailure]:
            task = task_for(context.deployment, job, case)
            return workers.start(replay_case, task, suite.timeout.total_seconds())

        for case, result in in_order(
            cases,
            start,
            ahead=8 * suite.concurrency,
            stopped=stopped,
            failed=lambda finding: Assessment("error", [finding]),
        ):
            judge.settle(result)
            findings = [_with_remedy(each, job.name, case.name) for each in result.findings]
            results.append(CaseResult(case.name, result.status, findings, trace=str(case.path)))
            context.progress(len(results), len(cases))
    return JobResult.of(job.name, "replay", results, workers.notices)


def task_for(deployment: Deployment, job: Job[Any], case: SuiteCase) -> ReplayTask:
    """Make the task that replays a case. An eval's is a strict dry run. Raises TraceError."""
    suite, path, root = job.spec, case.path, deployment.root
    require_trace(job, case.spec, path)
    task = ReplayTask(
        job=job.name,
        case=case.name,
        agent=suite.agent,
        trace=read_text(path),
        source=str(path.relative_to(root) if path.is_relative_to(root) else path),
        setup=suite.setup,
        places={key: job.place(key) for key in ("agent", "setup")},
        dry_run=True,
        allow_commands=suite.allow_commands,
        real_clock=suite.clock == "real",
        redact=deployment.settings.redact.model_dump(),
    )
    if not job.has_trials:
        task.checks = [each.check for each in case.spec.expect if each.check]
        task.expect = [each.plain() for each in case.spec.expect]
        task.dry_run, task.max_misses = suite.dry_run, case.spec.max_misses
        task.any_prompt = suite.prompt_change == "notice"
    return task


def _with_remedy(finding: Finding, job: str, case: str) -> Finding:
    if finding.code not in _REFRESHABLE or finding.remedy:
        return finding
    command = shlex.join(["dejarun", "refresh", job, case])
    return replace(finding, remedy=f"If this is the change you meant: {command}", accept=command)


def in_order(
    cases: Iterable[C],
    start: Callable[[C], Future[R | WorkerFailure]],
    *,
    ahead: int,
    stopped: Callable[[], R | None],
    failed: Callable[[Finding], R],
) -> Iterator[tuple[C, R]]:
    """Yield each case with its result. At most `ahead` later ones are started, to save memory.

    Once `stopped` returns a result, every case that has not started gets that result.
    """

    def begin(case: C) -> Future[R | WorkerFailure] | R:
        try:
            return stopped() or start(case)
        except TraceError as error:
            return failed(Finding("trace_unreadable", "breaking", str(error)))

    def finish(case: C, pending: Future[R | WorkerFailure] | R) -> tuple[C, R]:
        if not isinstance(pending, Future):
            return case, pending
        result = stop if (stop := stopped()) and pending.cancel() else pending.result()
        if isinstance(result, WorkerFailure):
            return case, failed(result.finding("breaking"))
        return case, result

    waiting: deque[tuple[C, Future[R | WorkerFailure] | R]] = deque()
    for case in cases:
        waiting.append((case, begin(case)))
        if len(waiting) > ahead:
            yield finish(*waiting.popleft())
    while waiting:
        yield finish(*waiting.popleft())

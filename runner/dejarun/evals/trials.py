"""Run, judge and store an eval's trials, within its budget."""

import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from threading import Lock

from msgspec.structs import replace

from dejarun.boundary.core.signature import digest
from dejarun.boundary.modes.live_model import ModelSwap
from dejarun.common.durations import format_duration
from dejarun.common.results import Finding, TrialResult
from dejarun.common.text import plural
from dejarun.config import Job
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.specs.suites import EvalSuite
from dejarun.drift.watch import FRESH_ROUNDS
from dejarun.evals import task
from dejarun.evals.cases import PreparedCase
from dejarun.evals.direct import DirectTrial
from dejarun.evals.protocol import (
    OWN_FAILURE,
    SentTrial,
    SuiteCode,
    TrialReport,
    TrialTask,
    recorded_run,
)
from dejarun.expect import Assessment
from dejarun.expect.judge import SuiteJudge
from dejarun.providers.client import ModelClient
from dejarun.runtime.context import JobContext
from dejarun.runtime.lending import Lender
from dejarun.trace.storage.folder import TraceFolder
from dejarun.workers.interface import WorkerFailure, Workers

_GATHER_SECONDS = 0.1
_CHECKERS = 2  # a direct eval's workers only run its checks
# This lock is held during CPU-bound work, which is slower when threads compete for the GIL.
_working = Lock()

_Turn = tuple[PreparedCase, int]  # a case, and the number of its trial


@dataclass
class FinishedTrial:
    """A trial's result, with its worker's report."""

    result: TrialResult
    report: TrialReport  # without its trace and transcript

    @property
    def is_judged(self) -> bool:
        return self.result.status in ("pass", "fail")

    def erred_with(self, codes: Collection[str]) -> bool:
        result = self.result
        return result.status == "error" and any(each.code in codes for each in result.findings)


class Dispatcher:
    """Starts one run's trials and collects them. None is queued, so a stop acts at once."""

    def __init__(
        self,
        suite: EvalSuite,
        context: JobContext,
        threads: Executor,
        attempt: Callable[[PreparedCase, int], FinishedTrial],
    ) -> None:
        self.trials: dict[str, list[FinishedTrial]] = {}  # by case
        self.fresh: dict[str, list[FinishedTrial]] = {}  # those that were run to settle a doubt
        self.stopped: Finding | None = None  # why some trials were never started
        self._suite, self._context, self._threads, self._attempt = suite, context, threads, attempt
        self._repeat = (context.selection and context.selection.repeat) or suite.repeat
        self._began, self._tokens, self._finished, self._total = time.monotonic(), 0, 0, 0
        self._spent: str | None = None  # the limit of the budget that kept a trial from starting
        self._lock, self._unsaved = Lock(), list[TrialResult]()

    def run(self, cases: list[PreparedCase]) -> None:
        self._rounds(cases, range(1, self._repeat + 1), self.trials)
        if self._spent and not self.stopped:
            message = f"the budget of {self._spent} ran out after {self._finished:,} of "
            message += plural(self._total, "trial")
            remedy = "Raise the budget, or lower repeat or seed.max_cases."
            self.stopped = Finding("budget_spent", "notice", message, remedy=remedy)

    def run_fresh(self, cases: list[PreparedCase]) -> None:
        """Run more trials of the cases in doubt, with what is left of the budget."""
        numbers = range(self._repeat + 1, self._repeat * (FRESH_ROUNDS + 1) + 1)
        self._rounds(cases, numbers, self.fresh)

    def _rounds(
        self, cases: list[PreparedCase], numbers: range, done: dict[str, list[FinishedTrial]]
    ) -> None:
        done |= {case.name: [] for case in cases}
        cases = [case for case in cases if case.plan]
        waiting = _in_turn(cases, numbers, self._context.run_id)
        self._total += len(numbers) * len(cases)

        def work() -> None:
            while turn := self._next(waiting):
                self._count(turn[0], self._attempt(*turn), done)

        running = {self._threads.submit(work) for _ in range(self._suite.concurrency)}
        try:
            while running:
                ended, running = wait(running, _GATHER_SECONDS, FIRST_EXCEPTION)
                with self._lock:
                    results, self._unsaved = self._unsaved, []
                if results:  # saved in batches, since each transaction is slow
                    self._context.store.add_trials(self._context.run_id, *results)
                for each in ended:
                    each.result()
        finally:
            with self._lock:
                waiting.close()

    def _next(self, waiting: Iterator[_Turn]) -> _Turn | None:
        with self._lock:
            if self.stopped or not (turn := next(waiting, None)):
                return None
            if self._context.stopping.is_set():
                self.stopped = Finding("interrupted", "notice", "the run was stopped")
            self._spent = budget_spent(self._suite, self._tokens, time.monotonic() - self._began)
            return None if self.stopped or self._spent else turn

    def _count(
        self, case: PreparedCase, trial: FinishedTrial, done: dict[str, list[FinishedTrial]]
    ) -> None:
        result, report = trial.result, trial.report
        result.fresh = result.number > self._repeat
        with self._lock:
            self._tokens += result.input_tokens + result.output_tokens + sum(report.fake_tokens)
            self._finished += 1
            if report.fatal:
                self.stopped = result.findings[-1]
            if result.status == "stale":
                case.obstacle = "stale", result.findings[0]
            else:
                done[case.name].append(trial)
                self._unsaved.append(result)
            self._context.progress(self._finished, self._total)


def _in_turn(
    cases: list[PreparedCase], numbers: range, run_id: int
) -> Generator[_Turn, None, None]:
    """Yield trials so that every case has one before any has a second.

    Each run starts from a different case.
    """
    first = int(run_id * 0.618033988749895 % 1 * len(cases))  # spreads any run of ids evenly
    for number in numbers:
        for case in cases[first:] + cases[:first]:
            if case.obstacle is None:
                yield case, number


def budget_spent(suite: EvalSuite, tokens: int, seconds: float) -> str | None:
    """The budget's limit that these tokens or seconds have reached, in words, if any."""
    budget = suite.budget
    if budget.tokens and tokens >= budget.tokens:
        return plural(budget.tokens, "token")
    if budget.time and seconds >= budget.time.total_seconds():
        return format_duration(budget.time)
    return None


@dataclass(frozen=True)
class TrialRunner:
    """A callable that runs one trial of a case, has it judged, and keeps its trace."""

    job: Job[EvalSuite]
    context: JobContext
    workers: Workers
    judge: SuiteJudge
    folder: TraceFolder
    lender: Lender
    provider: ModelClient | None = None  # set only in a direct eval
    model: ModelSwap | None = None
    prompt: str | None = None  # replaces the system text of direct trials
    with_seen: bool = False  # whether a report gives what the case's checks saw

    def agent_name(self) -> str | Finding:
        """The name that the agent records under, or why it cannot be run. "" if it has none."""
        suite = self.job.spec
        checks = [each.check for case in suite.cases for each in case.expect if each.check]
        if not (suite.agent or checks):
            return ""
        code = SuiteCode(self.job.name, suite.agent, suite.setup, checks, suite.fakes)
        loaded = self.workers.call(task.agent_name, code, suite.timeout.total_seconds())
        if isinstance(loaded, WorkerFailure):
            loaded.message = f"{self.job.place('agent')}: {loaded.message}"
            return loaded.finding("notice")
        if not loaded.problem:
            return loaded.name
        keys = {suite.fakes: "fakes", suite.setup: "setup", suite.agent: "agent"}
        key = keys.get(loaded.reference, "cases")
        return Finding("agent_not_run", "notice", f"{self.job.place(key)}: {loaded.problem}")

    def __call__(self, case: PreparedCase, number: int) -> FinishedTrial:
        began, timeout = time.monotonic(), self.job.spec.timeout.total_seconds()
        assert case.trace is not None
        asked = self._task(case, number)
        asked.sent = self._send(asked, case, self.provider) if self.provider else None
        report: TrialReport | WorkerFailure
        if asked.sent and not case.checks:
            with _working:
                report = task.conclude_direct(asked, case.trace)
        else:
            report = self.workers.call(task.run_trial, asked, timeout)
        if isinstance(report, WorkerFailure):
            lost, fatal = report.finding("notice"), report.kind in ("unavailable", "no_sandbox")
            report = TrialReport("error", [lost], fatal=fatal, seconds=time.monotonic() - began)
        case.controls = report.controls or case.controls
        if report.rubrics:
            report.add_tokens(self.judge.settle(report))
            if report.status == "pass" and asked.plan.turns:
                self._judge_own_failure(case, report)
            report.fatal = report.status == "error" and self.judge.refusal is not None
        proves_nothing = case.unjudged is OWN_FAILURE or not case.reference
        if case.unjudged and proves_nothing and report.status == "pass":
            report.status, report.findings = "inconclusive", [case.unjudged]
        self.lender.pin(case.trace, report.trace)
        with _working:
            self._hide_secrets(report)
            kept = self._keep(report)
        result = TrialResult(
            case.name,
            number,
            report.status,
            report.findings,
            kept,
            report.input_tokens,
            report.output_tokens,
            round(report.seconds, 4),
            report.action,
        )
        report.trace, report.transcript = None, {}
        return FinishedTrial(result, report)

    def _judge_own_failure(self, case: PreparedCase, passed: TrialReport) -> None:
        """Show the judge the same turns of the recorded failure, once in a run.

        If the judge passes those too, the failure is in other turns, so a pass proves nothing.
        """
        assert case.plan is not None and case.trace is not None
        with case.lock:
            if case.trace.status != "failed" or case.controls.own_failure:
                return
            transcript = recorded_run(case.plan, case.trace).transcript()
            control = Assessment("pass", [], passed.rubrics, transcript)
            passed.add_tokens(self.judge.settle(control))
            if control.status == "error":
                passed.status, passed.findings = "error", control.findings
                return
            case.controls.own_failure = control.status
            if control.status == "pass" and case.plan.implied:
                case.unjudged, case.reference = OWN_FAILURE, case.plan.is_direct

    def _send(self, asked: TrialTask, case: PreparedCase, provider: ModelClient) -> SentTrial:
        request, origin = case.request, case.trace
        assert request is not None and origin is not None
        if self.model:  # a comparison leaves out the cases that ask another one
            request = replace(request, body=request.body | {"model": self.model.new})
        request = request.with_prompt(self.prompt) if self.prompt else request
        with _working:
            trial = DirectTrial(asked, origin, provider, self.context.clock)
        return trial.send(request)

    def _task(self, case: PreparedCase, number: int) -> TrialTask:
        suite = self.job.spec
        assert case.plan is not None and case.trace is not None
        return TrialTask(
            job=self.job.name,
            agent=suite.agent,
            setup=suite.setup,
            checks=case.checks,
            plan=case.plan,
            dry_run=suite.dry_run,
            on_miss=suite.on_miss,
            max_misses=suite.max_misses,
            real_clock=suite.clock == "real",
            redact=self.context.deployment.settings.redact.model_dump(),
            allow_commands=suite.allow_commands,
            allow_hosted_tools=suite.allow_hosted_tools,
            fakes=suite.fakes,
            fallbacks=self.lender.fallbacks(case.trace),
            model=self.model,
            with_controls=number == 1 and bool(case.checks),
            with_seen=self.with_seen and bool(case.checks),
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
        """Hide the deployment's secrets in a worker's report.

        Workers are not told which of the configuration's values are secret.
        """
        if not (deployment := self.context.deployment).secrets:
            return
        redactor = DeploymentRedactor(deployment)
        report.trace = report.trace and redactor.trace(report.trace)
        report.action = report.action and redactor.text(report.action)
        if report.ended_at:
            report.ended_at = report.ended_at[0], redactor.text(report.ended_at[1])
        for name, value in report.versions.items():
            # A stand-in would be the same for any model; a digest still shows a change.
            if any(secret in value for secret in deployment.secrets):
                report.versions[name] = digest(value)


@contextmanager
def open_trial_runner(
    job: Job[EvalSuite],
    context: JobContext,
    env: Mapping[str, str] | None = None,
) -> Iterator[TrialRunner]:
    """A runner with the suite's workers, judge and provider. `env` adds to the suite's own."""
    suite, folder = job.spec, context.trial_folder()
    lender = Lender(context.deployment, job, context.clock(), context.store)
    sandbox = suite.confinement()
    env = {**suite.env, **(env or {})}
    pause, provider = context.stopping.wait, suite.provider
    processes = min(suite.concurrency, _CHECKERS) if provider else suite.concurrency
    with (
        SuiteJudge(suite.judge, pause) as judge,
        closing(ModelClient(provider, pause)) if provider else nullcontext() as client,
        context.workers(concurrency=processes, env=env, sandbox=sandbox) as workers,
    ):
        yield TrialRunner(job, context, workers, judge, folder, lender, client)

"""Run the trials of every case, within the budget."""

import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from dejarun.common.durations import format_duration
from dejarun.common.results import Finding, TrialResult
from dejarun.common.text import plural
from dejarun.config.specs.evals import EvalSuite
from dejarun.drift.watch import FRESH_ROUNDS
from dejarun.evals.cases.prepare import PreparedCase
from dejarun.evals.protocol import TrialReport
from dejarun.runtime.context import JobContext

_GATHER_SECONDS = 0.1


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


Ended = tuple[PreparedCase, Future[FinishedTrial]]


@dataclass
class Dispatched:
    """The trials that one run of an eval made."""

    trials: dict[str, list[FinishedTrial]] = field(default_factory=dict)  # by case
    fresh: dict[str, list[FinishedTrial]] = field(default_factory=dict)  # to settle a doubt
    stopped: Finding | None = None  # why some trials were never started


class _TrialWriter:
    """Stores trials as they end. Those of one moment share a transaction, which costs the most."""

    def __init__(self, context: JobContext) -> None:
        self._context, self._due = context, 0.0
        self._unsaved: list[TrialResult] = []

    def add(self, result: TrialResult) -> None:
        self._unsaved.append(result)
        if time.monotonic() >= self._due:
            self._save()

    def next_of(self, ended: SimpleQueue[Ended]) -> Ended:
        if self._unsaved:
            with suppress(Empty):
                return ended.get(timeout=max(0, self._due - time.monotonic()))
            self._save()
        return ended.get()

    def close(self) -> None:
        if self._unsaved:
            self._save()

    def _save(self) -> None:
        results, self._unsaved = self._unsaved, []
        self._context.store.add_trials(self._context.run_id, *results)
        self._due = time.monotonic() + _GATHER_SECONDS


class Dispatcher:
    """Runs the trials of one run. None waits in a queue, so a stop takes effect at once."""

    def __init__(
        self,
        suite: EvalSuite,
        context: JobContext,
        threads: Executor,
        attempt: Callable[[PreparedCase, int], FinishedTrial],
    ) -> None:
        self._suite, self._context, self._threads, self._attempt = suite, context, threads, attempt
        self._repeat = (context.selection and context.selection.repeat) or suite.repeat
        self._began, self._tokens, self._finished, self._total = time.monotonic(), 0, 0, 0
        self.done = Dispatched()

    def run(self, cases: list[PreparedCase]) -> None:
        self.done.trials, spent = self._rounds(cases, range(1, self._repeat + 1))
        if spent and not self.done.stopped:
            message = f"the budget of {spent} ran out after {self._finished:,} of "
            message += plural(self._total, "trial")
            remedy = "Raise the budget, or lower repeat or seed.max_cases."
            self.done.stopped = Finding("budget_spent", "notice", message, remedy=remedy)

    def run_fresh(self, cases: list[PreparedCase]) -> None:
        """Run more trials of the cases in doubt, with what is left of the budget."""
        numbers = range(self._repeat + 1, self._repeat * (FRESH_ROUNDS + 1) + 1)
        self.done.fresh, _ = self._rounds(cases, numbers)

    def _rounds(
        self, cases: list[PreparedCase], numbers: range
    ) -> tuple[dict[str, list[FinishedTrial]], str | None]:
        """The trials by case, and the limit of the budget that cut them short, if one did."""
        suite, context, done = self._suite, self._context, self.done
        trials: dict[str, list[FinishedTrial]] = {case.name: [] for case in cases}
        cases = [case for case in cases if case.plan]
        waiting, ended = _in_turn(cases, numbers, context.run_id), SimpleQueue[Ended]()
        running, spent = 0, None
        self._total += len(numbers) * len(cases)

        def start(case: PreparedCase, number: int) -> None:
            future = self._threads.submit(self._attempt, case, number)
            future.add_done_callback(lambda _: ended.put((case, future)))

        with closing(_TrialWriter(context)) as writer:
            while True:
                while running < suite.concurrency and not (done.stopped or spent):
                    if (turn := next(waiting, None)) is None:
                        break
                    if context.stopping.is_set():
                        done.stopped = Finding("interrupted", "notice", "the run was stopped")
                    elif not (spent := self._spent()):
                        start(*turn)
                        running += 1
                if not running:
                    return trials, spent
                case, future = writer.next_of(ended)
                trial, running = future.result(), running - 1
                self._count(trial)
                if trial.result.status == "stale":
                    case.obstacle = "stale", trial.result.findings[0]
                else:
                    trials[case.name].append(trial)
                    writer.add(trial.result)

    def _spent(self) -> str | None:
        return budget_spent(self._suite, self._tokens, time.monotonic() - self._began)

    def _count(self, trial: FinishedTrial) -> None:
        result = trial.result
        result.fresh = result.number > self._repeat
        self._tokens += result.input_tokens + result.output_tokens + sum(trial.report.fake_tokens)
        self._finished += 1
        if trial.report.fatal:
            self.done.stopped = result.findings[-1]
        self._context.progress(self._finished, self._total)


def _in_turn(
    cases: list[PreparedCase], numbers: range, run_id: int
) -> Iterator[tuple[PreparedCase, int]]:
    """Yield trials so that every case has one before any has a second.

    Each run starts from a different case.
    """
    first = int(run_id * 0.618033988749895 % 1 * len(cases))  # spreads any run of ids evenly
    for number in numbers:
        for case in cases[first:] + cases[:first]:
            if case.obstacle is None:
                yield case, number


def budget_spent(suite: EvalSuite, tokens: int, seconds: float) -> str | None:
    """The limit that this much has reached, if any."""
    budget = suite.budget
    if budget.tokens and tokens >= budget.tokens:
        return plural(budget.tokens, "token")
    if budget.time and seconds >= budget.time.total_seconds():
        return format_duration(budget.time)
    return None

"""Run the trials of every case, within the budget."""

import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from dejarun.config.specs.evals import EvalSuite
from dejarun.context import JobContext
from dejarun.durations import format_duration
from dejarun.evals.cases.prepare import PreparedCase
from dejarun.evals.protocol import TrialReport
from dejarun.results import Finding, TrialResult
from dejarun.text import plural

_GATHER_SECONDS = 0.1


@dataclass
class FinishedTrial:
    """A trial's result, with its worker's report."""

    result: TrialResult
    report: TrialReport  # less its trace and transcript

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


def dispatch(
    cases: list[PreparedCase],
    suite: EvalSuite,
    context: JobContext,
    threads: Executor,
    attempt: Callable[[PreparedCase, int], FinishedTrial],
) -> Dispatched:
    """No trial waits in a queue, so a stop takes effect at once."""
    repeat = (context.selection and context.selection.repeat) or suite.repeat
    done = Dispatched({case.name: [] for case in cases})
    waiting = _rounds([case for case in cases if case.plan], repeat, context.run_id)
    total = repeat * sum(case.plan is not None for case in cases)
    ended = SimpleQueue[Ended]()
    began, running, finished, tokens = time.monotonic(), 0, 0, 0

    def start(case: PreparedCase, number: int) -> None:
        threads.submit(attempt, case, number).add_done_callback(lambda f: ended.put((case, f)))

    with closing(_TrialWriter(context)) as writer:
        while True:
            while running < suite.concurrency and not done.stopped:
                if (turn := next(waiting, None)) is None:
                    break
                if context.stopping.is_set():
                    done.stopped = Finding("interrupted", "notice", "the run was stopped")
                elif spent := budget_spent(suite, tokens, time.monotonic() - began):
                    message = f"the budget of {spent} ran out after {finished + running:,} of "
                    remedy = "Raise the budget, or lower repeat or seed.max_cases."
                    message += plural(total, "trial")
                    done.stopped = Finding("budget_spent", "notice", message, remedy=remedy)
                else:
                    start(*turn)
                    running += 1
            if not running:
                return done
            case, future = writer.next_of(ended)
            trial = future.result()
            running, finished = running - 1, finished + 1
            tokens += trial.result.input_tokens + trial.result.output_tokens
            tokens += sum(trial.report.fake_tokens)
            if trial.result.status == "stale":
                case.obstacle = "stale", trial.result.findings[0]
            else:
                done.trials[case.name].append(trial)
                writer.add(trial.result)
            if trial.report.fatal:
                done.stopped = trial.result.findings[-1]
            context.progress(finished, total)


def _rounds(
    cases: list[PreparedCase], repeat: int, run_id: int
) -> Iterator[tuple[PreparedCase, int]]:
    """Every case before a second trial of any, from another start in each run."""
    first = int(run_id * 0.618033988749895 % 1 * len(cases))  # spreads any run of ids evenly
    for number in range(1, repeat + 1):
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

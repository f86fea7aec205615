"""Running pairs of trials until the test is settled, or something else ends it."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import count, islice

from dejarun.config.specs.evals import EvalSuite
from dejarun.context import Progress
from dejarun.drift.sequential import SequentialTest
from dejarun.evals.cases.prepare import PreparedCase
from dejarun.evals.dispatch import FinishedTrial, budget_spent
from dejarun.operations.compare.result import TrialPair, passed
from dejarun.results import Finding

Attempt = Callable[[PreparedCase, int], FinishedTrial]

_PATIENCE = 20  # pairs in a row without two verdicts


@dataclass
class PairedRun:
    """The pairs that the test has read, and every trial that was paid for."""

    test: SequentialTest
    pairs: list[TrialPair] = field(default_factory=list)
    trials: tuple[list[FinishedTrial], ...] = field(default_factory=lambda: ([], []))
    stopped: Finding | None = None


def run_pairs(
    cases: list[PreparedCase],
    sides: tuple[Attempt, Attempt],
    suite: EvalSuite,
    threads: Executor,
    *,
    margin: float,
    most_pairs: int,
    dice: random.Random,
    progress: Progress,
) -> PairedRun:
    """Run pairs of trials until the test is settled or a limit is reached.

    Pairs are read in the order of their start: those that end first are no fair sample.
    """
    run, began = PairedRun(SequentialTest(margin)), time.monotonic()
    waiting = islice(_shuffled_rounds(cases, dice), most_pairs)
    running = deque[dict[int, Future[FinishedTrial]]]()
    tokens = unjudged = 0
    while True:
        is_open = not (run.stopped or run.test.is_settled)
        while is_open and len(running) * 2 <= suite.concurrency and (turn := next(waiting, None)):
            running.append({n: threads.submit(sides[n], *turn) for n in dice.sample((0, 1), 2)})
        if not running:
            return run
        started = running.popleft()
        ended = {n: each.result() for n, each in started.items() if is_open or not each.cancel()}
        for n, trial in ended.items():
            run.trials[n].append(trial)
            tokens += trial.result.input_tokens + trial.result.output_tokens
            tokens += sum(trial.report.fake_tokens)
        if not is_open:
            continue
        run.pairs.append(pair := TrialPair(ended[0], ended[1]))
        run.test.add(passed(pair.a), passed(pair.b))
        progress(len(run.pairs), most_pairs)
        unjudged = 0 if pair.is_complete else unjudged + 1
        if fatal := [trial for trial in ended.values() if trial.report.fatal]:
            run.stopped = fatal[0].result.findings[-1]
        elif unjudged >= max(_PATIENCE, 2 * len(cases) * bool(run.test.pairs.complete)):
            message = f"{unjudged} pairs in a row lacked a verdict on one side or both"
            run.stopped = Finding("no_verdict", "notice", message)
        elif spent := budget_spent(suite, tokens, time.monotonic() - began):
            message = f"the suite's budget of {spent} ran out"
            run.stopped = Finding("budget_spent", "notice", message, remedy="Raise the budget.")


def _shuffled_rounds(
    cases: list[PreparedCase], dice: random.Random
) -> Iterator[tuple[PreparedCase, int]]:
    for number in count(1):
        yield from ((case, number) for case in dice.sample(cases, len(cases)))

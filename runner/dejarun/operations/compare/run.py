"""One comparison, from its sides to its result. It alerts nobody, and enters no history."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import count, islice

from dejarun.boundary.modes.live_model import ModelSwap
from dejarun.common.results import Finding
from dejarun.common.text import plural
from dejarun.config import Deployment, Job
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.specs.evals import EvalSuite
from dejarun.drift.sequential import SequentialTest
from dejarun.errors import ConfigError
from dejarun.evals import notes, sent
from dejarun.evals.cases import PreparedCase
from dejarun.evals.protocol import TrialReport
from dejarun.evals.suite import cases_of
from dejarun.evals.trials import FinishedTrial, TrialRunner, budget_spent, open_trial_runner
from dejarun.jobs.runner import open_history
from dejarun.operations.compare.result import Comparison, TrialPair, changed_cases, passed, totals
from dejarun.operations.compare.sides import Side, live_requests, model_swap
from dejarun.operations.worktree import Repository
from dejarun.runtime.context import JobContext, Progress, Selection
from dejarun.store import Store
from dejarun.workers.local import LocalWorkers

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


@dataclass(frozen=True)
class _OpenSide:
    side: Side
    runner: TrialRunner
    agent: str
    commit: str | None


def compare(
    deployment: Deployment,
    name: str,
    sides: tuple[Side, Side],
    *,
    margin: float,
    max_trials: int,
    seed: int,
    only: tuple[str, ...] = (),
    progress: Progress = lambda done, total: None,
) -> Comparison:
    job = _eval_named(deployment, name)
    # The workers stop first, which frees the threads that wait for them.
    with ThreadPoolExecutor(job.spec.concurrency) as threads, ExitStack() as stack:
        store = stack.enter_context(closing(open_history(deployment)))
        a, b = (
            _open(stack, deployment, job, store, Selection(only), side, option)
            for side, option in zip(sides, ("--a", "--b"), strict=True)
        )
        offered, findings = cases_of(job, a.runner.context, a.agent, notes.load(store, job.name))
        cases = [case for case in offered if case.plan and not case.watch_only]
        findings += _left_out(job, offered, cases)
        swaps = [_swap(side, job.spec, cases) for side in sides]
        for swap in filter(None, swaps):
            cases = [case for case in cases if _asks(case, swap)]
            findings += _other_models(swap)
        if not cases:
            raise ConfigError("No case asks both of the models to replace. Give one model=OLD:NEW.")
        run = run_pairs(
            cases,
            (
                replace(a.runner, model=swaps[0], prompt=a.side.prompt),
                replace(b.runner, model=swaps[1], prompt=b.side.prompt),
            ),
            job.spec,
            threads,
            margin=margin,
            most_pairs=max_trials // 2,
            dice=random.Random(seed),
            progress=progress,
        )
    findings += [*_doubts(run, cases, sides, job.spec), *b.runner.workers.notices]
    if run.stopped and not run.test.is_settled:
        findings.insert(0, run.stopped)
    return _result(DeploymentRedactor(deployment), job, (a, b), run, len(cases), seed, findings)


def _eval_named(deployment: Deployment, name: str) -> Job[EvalSuite]:
    job = deployment.job(name)
    if not job.has_trials:
        raise ConfigError(f'"{name}" is a {job.kind} job, which asks no model. Name an eval.')
    if job.unset:
        raise ConfigError("\n".join(job.unset))
    return job


def _open(
    stack: ExitStack,
    deployment: Deployment,
    job: Job[EvalSuite],
    store: Store,
    selection: Selection,
    side: Side,
    option: str,
) -> _OpenSide:
    if side.prompt and job.spec.agent:
        raise ConfigError(
            f"{option}: prompt= is for a direct eval, and an agent sends its own prompt. "
            "Choose that with env.KEY=VALUE or git=REF."
        )
    if (side.git or side.env) and job.spec.provider:
        raise ConfigError(f"{option}: a direct eval runs no agent. Give model= or prompt=.")
    commit = tree = None
    if side.git:
        repository = Repository(deployment.root)
        commit = repository.commit(side.git)
        tree = stack.enter_context(repository.worktree(commit))
    workers = tree or LocalWorkers(deployment.root)
    context = JobContext(deployment, store, workers, run_id=0, selection=selection)
    runner = stack.enter_context(open_trial_runner(job, context, side.env))
    stack.callback(context.stopping.set)
    if isinstance(agent := runner.agent_name(), Finding):
        raise ConfigError(f"{option}: {agent.message}")
    if tree and job.spec.agent and (problem := tree.foreign_code(runner.workers, job.spec.agent)):
        raise ConfigError(f"{option} git={side.git}: {problem}")
    return _OpenSide(side, runner, agent, commit)


def _swap(side: Side, suite: EvalSuite, cases: list[PreparedCase]) -> ModelSwap | None:
    if side.model and suite.provider and (only := suite.provider.model):
        return ModelSwap(side.model.removeprefix(f"{only}:"))
    return model_swap(side.model, cases) if side.model else None


def _asks(case: PreparedCase, swap: ModelSwap) -> bool:
    """Whether a case asks the model that is swapped.

    A case that asks only other models would be the same on both sides.
    """
    fits = [swap.applies_to(c.args["url"], c.args.get("body")) for c in live_requests(case)]
    return any(fits) or not fits


def _other_models(swap: ModelSwap) -> list[Finding]:
    message = f"{swap.new} replaced {swap.old or 'the main model'}, and not {', '.join(swap.kept)}"
    remedy = "To replace another, write model=OLD:NEW."
    return [Finding("model_not_replaced", "notice", message, remedy=remedy)] if swap.kept else []


def _left_out(
    job: Job[EvalSuite], offered: list[PreparedCase], cases: list[PreparedCase]
) -> list[Finding]:
    remedy = f"To see why: dejarun run {job.name}"
    if not cases:
        raise ConfigError(f'"{job.name}" has no case that can pass or fail. {remedy}')
    names = [c.name for c in offered if not c.reference and (c.watch_only or not c.plan)]
    message = f"{plural(len(names), 'case')} can neither pass nor fail, and took no part: "
    message += ", ".join(names[:5]) + ", …" * (len(names) > 5)
    return [Finding("not_run", "notice", message, remedy=remedy)] if names else []


def _doubts(
    run: PairedRun, cases: list[PreparedCase], sides: tuple[Side, Side], suite: EvalSuite
) -> Iterator[Finding]:
    """What a reader must know before acting on the verdict."""
    if idle := sum(case.controls.doing_nothing == "pass" for case in cases):
        message = f"{idle} of {plural(len(cases), 'case')} would pass a model that does nothing, "
        message += "so a side that does less can look better"
        remedy = "Say what is right, as in: dejarun traces mark ID --expect 'calls: TOOL'"
        yield Finding("passes_by_doing_nothing", "notice", message, remedy=remedy)
    a, b = sides
    complete = [pair for pair in run.pairs if pair.is_complete]
    if complete and run.test.pairs.none_passed:
        message = "both sides failed every trial, so neither is shown to work"
        yield Finding("no_verdict", "notice", message, remedy="Look at the cases' expectations.")
    if complete and all(_sent_alike(pair.a.report, pair.b.report) for pair in complete):
        message = "both sides first sent the same model, prompt and tools"
        remedy = "If one of those should differ, check the side's spelling."
        yield Finding("sides_alike", "notice", message, remedy=remedy)
    if suite.prices and a.model != b.model and not (a.prices or b.prices):
        message = "the cost of both models is at the suite's prices"
        yield Finding(
            "usage_unknown", "notice", message, remedy="Add prices=INPUT/OUTPUT to a side."
        )
    if uncounted := sum(trial.report.uncounted for side in run.trials for trial in side):
        message = f"tokens and cost leave out {plural(uncounted, 'model call')} with no count"
        yield Finding("usage_unknown", "notice", message)


def _sent_alike(a: TrialReport, b: TrialReport) -> bool:
    """Whether two trials sent the same requests.

    A second model is asked later, so the requests after equal answers count too.
    """
    changed, _ = sent.compare(*(sent.case_digests([each.requests]) for each in (a, b)))
    return a.versions == b.versions and "model" not in changed


def _result(
    redactor: DeploymentRedactor,
    job: Job[EvalSuite],
    sides: tuple[_OpenSide, _OpenSide],
    run: PairedRun,
    cases: int,
    seed: int,
    findings: list[Finding],
) -> Comparison:
    test, complete = run.test, [pair for pair in run.pairs if pair.is_complete]
    paired = [pair.a for pair in complete], [pair.b for pair in complete]
    a, b = (
        totals(s.side.label(redactor), s.commit, ran, own, s.side.prices or job.spec.prices)
        for s, ran, own in zip(sides, run.trials, paired, strict=True)
    )
    for side in (a, b):
        side.without_verdict = redactor.findings(side.without_verdict)
    needed = test.pairs_needed() if test.verdict == "undecided" else None
    fixed, broke = changed_cases(complete)
    return Comparison(
        job=job.name,
        verdict=test.verdict,
        difference=test.pairs.difference,
        interval=test.pairs.interval(),
        margin=test.margin,
        pairs=test.pairs.complete,
        one_sided=test.pairs.one_sided,
        no_verdict=test.pairs.no_verdict,
        trials=sum(map(len, run.trials)),
        more_trials=needed and 2 * needed,
        cases=cases,
        cases_tried=len({pair.a.result.case for pair in complete}),
        seed=seed,
        a=a,
        b=b,
        fixed=fixed,
        broke=broke,
        findings=redactor.findings(findings),
    )

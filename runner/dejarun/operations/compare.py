"""Compare two models, settings or commits on the cases of one eval.

A comparison alerts nobody, and enters no history.
"""

import random
import re
import shlex
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from msgspec import Struct

from dejarun.boundary.modes.live_model import ModelSwap
from dejarun.common.results import Finding, TrialCounts
from dejarun.common.text import plural
from dejarun.config import Deployment, Job
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.document import decode, read_bytes, shown_location
from dejarun.config.specs.suites import EvalSuite, Prices
from dejarun.drift.sequential import SequentialTest, Verdict
from dejarun.errors import ConfigError, TraceError
from dejarun.evals import notes, sent
from dejarun.evals.cases import PreparedCase
from dejarun.evals.protocol import TrialReport
from dejarun.evals.suite import cases_of
from dejarun.evals.task import run_check
from dejarun.evals.trials import FinishedTrial, TrialRunner, budget_spent, open_trial_runner
from dejarun.jobs.runner import open_history
from dejarun.operations.worktree import Repository, code_of
from dejarun.providers import split_request
from dejarun.redaction.redactor import Redactor
from dejarun.runtime.context import JobContext, Progress, Selection
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Call
from dejarun.trace.turns import by_fakes
from dejarun.workers.local import LocalWorkers

_KEY = r"(?:model|prompt|git|prices|env\.[^\s=,]*)\s*="
_FORMS = "model=NAME, prompt=FILE, env.NAME=VALUE, git=REF or prices=INPUT/OUTPUT"
_MOST_REASONS = 3
_PATIENCE = 20  # stop after this many pairs in a row that lack a verdict


@dataclass
class Side:
    """The changes that one side makes to the suite. With none, it is the suite as it stands."""

    model: str | None = None
    git: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    prices: Prices | None = None
    prompt_file: str | None = None
    prompt: str | None = None  # that file's text, which a direct eval sends as all system text

    def label(self, redactor: Redactor) -> str:
        parts = [f"model={self.model}"] * bool(self.model) + [f"git={self.git}"] * bool(self.git)
        parts += [f"prompt={self.prompt_file}"] * bool(self.prompt_file)
        parts += [f"env.{key}={value}" for key, value in redactor.value(self.env).items()]
        return redactor.text(" ".join(parts)) or "the suite as it stands"


def parse_side(option: str, given: Sequence[str]) -> Side:
    """Parse the options for one side.

    Parts come in options of their own, or in one, after a comma or a space.
    """
    found: dict[str, str] = {}
    for part in (part for text in given for part in re.split(rf"[,\s]+(?={_KEY})", text.strip())):
        key, _, value = (each.strip() for each in part.partition("="))
        if not re.match(_KEY, part):
            # The value is left out, as it may be a key.
            raise ConfigError(f'{option}: "{key}" is no part of a side. Write {_FORMS}.')
        if key in found:
            raise ConfigError(f'{option}: "{key}" is given twice. Give each side one.')
        if key == "env." or not (value or key.startswith("env.")):
            raise ConfigError(f'{option}: "{key}=" is not complete. Write {_FORMS}.')
        if not key.startswith("env.") and (stray := re.search(r"[,\s]+([\w.]+)=", value)):
            raise ConfigError(f'{option}: "{stray[1]}" is no part of a side. Write {_FORMS}.')
        found[key] = value
    model, git, prices, file = (found.pop(k, None) for k in ("model", "git", "prices", "prompt"))
    env = {key.removeprefix("env."): value for key, value in found.items()}
    prompt = _prompt(option, file) if file else None
    return Side(model, git, env, _prices(option, prices) if prices else None, file, prompt)


def _prompt(option: str, file: str) -> str:
    path = Path(file).expanduser()
    text = decode(read_bytes(path), path).strip()
    if not text:
        raise ConfigError(f"{option}: {file} is empty. Write the system text in it.")
    return text


def _prices(option: str, text: str) -> Prices:
    try:
        sent, received = map(float, text.split("/"))
        return Prices(input=sent, output=received, cached_input=None)
    except ValueError:
        raise ConfigError(
            f"{option}: write what a million tokens cost, in and out, as in prices=2.5/10."
        ) from None


class SideTotals(Struct):
    """The totals of one side. Its pass rate counts only pairs with a verdict on both sides."""

    side: str
    commit: str | None
    pass_rate: float | None
    trials: TrialCounts
    input_tokens: int
    output_tokens: int
    cost: float | None
    seconds_per_trial: float | None
    model_seconds_per_trial: float | None
    without_verdict: list[Finding]  # the commonest reasons


class ChangedCase(Struct):
    """A case that one side passed more often. Only pairs with a verdict on both sides count."""

    case: str
    pairs: int
    a_passed: int
    b_passed: int
    command: str | None  # the command that shows a pair that differed


class Comparison(Struct):
    """The answer to whether B can replace A, on these cases."""

    job: str
    verdict: Verdict
    difference: float | None  # B's pass rate minus A's
    interval: tuple[float, float]  # a 95% interval, valid however early the test stopped
    margin: float
    pairs: int  # pairs with a verdict on both sides
    one_sided: int  # pairs with a verdict on only one side
    no_verdict: int
    trials: int
    more_trials: int | None  # how many more a verdict would take, if undecided
    cases: int
    cases_tried: int
    seed: int
    a: SideTotals
    b: SideTotals
    fixed: list[ChangedCase]
    broke: list[ChangedCase]
    findings: list[Finding]


class _Pair(NamedTuple):
    """A trial of one case on each side."""

    a: FinishedTrial
    b: FinishedTrial

    @property
    def is_complete(self) -> bool:
        return self.a.is_judged and self.b.is_judged


@dataclass
class _OpenSide:
    """A side whose workers are open, and every trial that it has paid for."""

    side: Side
    runner: TrialRunner
    agent: str
    commit: str | None
    trials: list[FinishedTrial] = field(default_factory=list)
    replaced: dict[str, str] = field(default_factory=dict)  # each model's replacement

    def add(self, trial: FinishedTrial) -> None:
        """Count a trial. Raises ConfigError once `model=NAME` has replaced a second model.

        The models to leave alone are taken from the traces, but today's agent may use others.
        """
        self.trials.append(trial)
        if (swap := self.runner.model) and trial.result.trace:
            with suppress(TraceError):
                self.replaced |= dict.fromkeys(_replaced(swap, trial.result.trace), swap.new)
        if len(self.replaced) > 1:
            raise ConfigError(
                f"model={self.side.model} would replace {' and '.join(sorted(self.replaced))}, "
                "as the traces do not show which is the main model. "
                "Write model=OLD:NEW, where OLD is a model that they used, or refresh them."
            )


def _replaced(swap: ModelSwap, location: str) -> Iterator[str]:
    """Yield the models that the swap replaced in a trial. Its trace holds the original names."""
    trace = storage.read(location)
    faked = by_fakes(trace)
    for call in trace.calls:
        if _is_request(call) and call.source == "live" and call.n not in faked:
            url, body = call.args["url"], call.args.get("body")
            name = split_request(url, body).model
            if name and name != swap.new and swap.applies_to(url, body):
                yield name


def _is_request(call: Call) -> bool:
    return call.effect == "model" and call.kind == "http"


def _passed(trial: FinishedTrial) -> bool | None:
    return trial.result.status == "pass" if trial.is_judged else None


def _totals(
    one: _OpenSide, paired: list[FinishedTrial], redactor: DeploymentRedactor
) -> SideTotals:
    trials, prices = one.trials, one.side.prices or one.runner.job.spec.prices
    seen = Counter(trial.result.status for trial in trials)
    reports = [trial.report for trial in trials]
    sent = sum(report.input_tokens for report in reports)
    received = sum(report.output_tokens for report in reports)
    cached = sum(report.cached_tokens for report in reports)
    reasons = [f for trial in trials if not trial.is_judged for f in trial.result.findings[:1]]
    example = {finding.code: finding for finding in reversed(reasons)}
    commonest = Counter(finding.code for finding in reasons).most_common(_MOST_REASONS)
    return SideTotals(
        one.side.label(redactor),
        one.commit,
        fmean(bool(_passed(trial)) for trial in paired) if paired else None,
        TrialCounts(
            seen["pass"], seen["fail"], seen["inconclusive"] + seen["stale"], seen["error"]
        ),
        sent,
        received,
        prices.cost(sent, received, cached) if prices else None,
        fmean(report.seconds for report in reports) if reports else None,
        fmean(report.model_seconds for report in reports) if reports else None,
        redactor.findings([example[code] for code, _ in commonest]),
    )


def _changed_cases(pairs: Iterable[_Pair]) -> tuple[list[ChangedCase], list[ChangedCase]]:
    """The cases that B fixed and the cases that it broke, each with the largest change first."""
    by_case: dict[str, list[_Pair]] = {}
    for pair in pairs:
        by_case.setdefault(pair.a.result.case, []).append(pair)
    cases = [_changed(name, each) for name, each in by_case.items()]
    cases.sort(key=lambda case: (-abs(case.b_passed - case.a_passed), case.case))
    return (
        [case for case in cases if case.b_passed > case.a_passed],
        [case for case in cases if case.b_passed < case.a_passed],
    )


def _changed(name: str, pairs: list[_Pair]) -> ChangedCase:
    a, b = sum(bool(_passed(p.a)) for p in pairs), sum(bool(_passed(p.b)) for p in pairs)
    commands = (
        shlex.join(["dejarun", "traces", "diff", shown_location(one), shown_location(other)])
        for pair in pairs
        if (_passed(pair.a), _passed(pair.b)) == (a > b, b > a)
        and (one := pair.a.result.trace)
        and (other := pair.b.result.trace)
    )
    return ChangedCase(name, len(pairs), a, b, next(commands, None))


@dataclass
class _PairedRun:
    """The pairs given to the sequential test so far, and why the run stopped early."""

    test: SequentialTest
    pairs: list[_Pair] = field(default_factory=list)
    stopped: Finding | None = None


def _trial(
    sides: tuple[_OpenSide, _OpenSide], n: int, case: PreparedCase, number: int
) -> FinishedTrial:
    """Run a trial on one side. Raises ConfigError if the other side's checks judge it otherwise.

    A check's own code does not show what it calls or reads, but its verdicts do.
    """
    trial = sides[n].runner(case, number)
    seen, trial.report.seen = trial.report.seen, None
    for check in case.checks if seen else ():
        _require_same(check, sides, run_check, (check, seen))
    return trial


def _run_pairs(
    cases: list[PreparedCase],
    sides: tuple[_OpenSide, _OpenSide],
    suite: EvalSuite,
    threads: Executor,
    *,
    margin: float,
    most_pairs: int,
    dice: random.Random,
    progress: Progress,
) -> _PairedRun:
    """Run pairs of trials until the test is settled or a limit is reached.

    Pairs are counted in the order they started, since the quickest ones are a biased sample.
    """
    run, began = _PairedRun(SequentialTest(margin)), time.monotonic()
    rounds = ((case, number) for number in count(1) for case in dice.sample(cases, len(cases)))
    waiting = islice(rounds, most_pairs)
    running = deque[dict[int, Future[FinishedTrial]]]()
    tokens = unjudged = 0
    while True:
        is_open = not (run.stopped or run.test.is_settled)
        while is_open and len(running) * 2 <= suite.concurrency and (turn := next(waiting, None)):
            order = dice.sample((0, 1), 2)
            running.append({n: threads.submit(_trial, sides, n, *turn) for n in order})
        if not running:
            return run
        started = running.popleft()
        ended = {n: each.result() for n, each in started.items() if is_open or not each.cancel()}
        for n, trial in ended.items():
            sides[n].add(trial)
            tokens += trial.result.input_tokens + trial.result.output_tokens
            tokens += sum(trial.report.fake_tokens)
        if not is_open:
            continue
        run.pairs.append(pair := _Pair(ended[0], ended[1]))
        run.test.add(_passed(pair.a), _passed(pair.b))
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
    """Run an eval's cases on two sides until the verdict is known. Raises ConfigError."""
    if not (job := deployment.job(name)).has_trials:
        raise ConfigError(f'"{name}" is a {job.kind} job, which asks no model. Name an eval.')
    if job.unset:
        raise ConfigError("\n".join(job.unset))
    # The workers stop first, which frees the threads that wait for them.
    with ThreadPoolExecutor(job.spec.concurrency) as threads, ExitStack() as stack:
        store = stack.enter_context(open_history(deployment))
        a, b = (
            _open(stack, deployment, job, store, Selection(only), side, option)
            for side, option in zip(sides, ("--a", "--b"), strict=True)
        )
        offered, findings = cases_of(job, a.runner.context, a.agent, notes.load(store, job.name))
        cases = [case for case in offered if case.plan and not case.watch_only]
        findings += _left_out(job, offered, cases)
        if a.commit != b.commit:
            for check in sorted({check for case in cases for check in case.checks}):
                _require_same(check, (a, b), code_of, check)
        swaps = [_swap(side.model, job.spec, cases) if side.model else None for side in sides]
        for one, swap in zip((a, b), swaps, strict=True):
            one.runner = replace(
                one.runner, model=swap, prompt=one.side.prompt, with_seen=a.commit != b.commit
            )
            if swap:
                cases = [case for case in cases if _asks(case, swap)]
                findings += _other_models(swap)
        if not cases:
            raise ConfigError("No case asks both of the models to replace. Give one model=OLD:NEW.")
        run = _run_pairs(
            cases,
            (a, b),
            job.spec,
            threads,
            margin=margin,
            most_pairs=max_trials // 2,
            dice=random.Random(seed),
            progress=progress,
        )
    findings += [*_caveats(run, cases, (a, b), job.spec), *b.runner.workers.notices]
    if run.stopped and not run.test.is_settled:
        findings.insert(0, run.stopped)
    return _result(DeploymentRedactor(deployment), job, (a, b), run, len(cases), seed, findings)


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
            "Choose that with env.NAME=VALUE or git=REF."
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


def _require_same(
    check: str, sides: tuple[_OpenSide, _OpenSide], ask: Callable[[Any], object], about: object
) -> None:
    """Refuse to judge two commits by different rules. Each side imports its own `check`."""
    timeout = sides[0].runner.job.spec.timeout.total_seconds()
    a, b = (side.runner.workers.call(ask, about, timeout) for side in sides)
    if a != b:
        raise ConfigError(
            f"The check {check} differs between the sides, in its code or in what it uses, so "
            "their pass rates cannot be compared. Give both commits the same check, whose verdict "
            "follows from its argument alone, or choose other cases with --case."
        )


def _swap(given: str, suite: EvalSuite, cases: Iterable[PreparedCase]) -> ModelSwap:
    """Work out what `model=NEW` or `model=OLD:NEW` replaces. A model's name may hold a colon."""
    if suite.provider and (only := suite.provider.model):
        return ModelSwap(given.removeprefix(f"{only}:"))
    declared, with_tools, size = Counter[str](), Counter[str](), Counter[str]()
    for case in cases:
        for call in _live_requests(case):
            parts = split_request(call.args["url"], call.args.get("body"))
            if name := parts.model:
                declared[name] += bool(case.trace and case.trace.header.model == name)
                with_tools[name] += bool(parts.tools)
                size[name] += len(repr(call.args))
    named = [old for old in size if given.startswith(f"{old}:") and given not in size]
    if old := max(named, key=len, default=None):
        if not (new := given.removeprefix(f"{old}:").strip()):
            raise ConfigError(f'"model={given}" names no new model. Write model={old}:NEW.')
        return ModelSwap(new, old, tuple(sorted(size.keys() - {old})))
    # The main model is the one that the agent declares, else the one that chooses its tools.
    ranked = sorted(size, key=lambda name: (declared[name], with_tools[name], size[name]))
    return ModelSwap(given, kept=tuple(sorted(ranked[:-1])))


def _live_requests(case: PreparedCase) -> Iterator[Call]:
    """The recorded model requests of the turns that are live in a trial."""
    assert case.trace is not None and case.plan is not None
    first, turns = case.plan.from_turn, case.plan.turns
    for call in case.trace.calls:
        is_live = call.turn >= first and (turns is None or call.turn < first + turns)
        if is_live and _is_request(call):
            yield call


def _asks(case: PreparedCase, swap: ModelSwap) -> bool:
    """Whether a case asks the model that is swapped.

    A case that asks only other models would be the same on both sides.
    """
    fits = [swap.applies_to(c.args["url"], c.args.get("body")) for c in _live_requests(case)]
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


def _caveats(
    run: _PairedRun, cases: list[PreparedCase], sides: tuple[_OpenSide, _OpenSide], suite: EvalSuite
) -> Iterator[Finding]:
    """Yield the notices that a reader needs before acting on the verdict."""
    if idle := sum(case.controls.doing_nothing == "pass" for case in cases):
        message = f"{idle} of {plural(len(cases), 'case')} would pass a model that does nothing, "
        message += "so a side that does less can look better"
        remedy = "Say what is right, as in: dejarun traces mark ID --expect 'calls: TOOL'"
        yield Finding("passes_by_doing_nothing", "notice", message, remedy=remedy)
    a, b = (each.side for each in sides)
    complete = [pair for pair in run.pairs if pair.is_complete]
    if complete and run.test.pairs.none_passed:
        message = "both sides failed every trial, so neither is shown to work"
        yield Finding("no_verdict", "notice", message, remedy="Look at the cases' expectations.")
    alike = (_sent_alike(pair.a.report, pair.b.report) for pair in complete)
    if complete and sides[0].replaced == sides[1].replaced and all(alike):
        message = "both sides sent the same model, prompt and tools"
        remedy = "If one of those should differ, check the side's spelling."
        yield Finding("sides_alike", "notice", message, remedy=remedy)
    if suite.prices and a.model != b.model and not (a.prices or b.prices):
        message = "the cost of both models is at the suite's prices"
        yield Finding(
            "usage_unknown", "notice", message, remedy="Add prices=INPUT/OUTPUT to a side."
        )
    if uncounted := sum(trial.report.uncounted for side in sides for trial in side.trials):
        message = f"tokens and cost leave out {plural(uncounted, 'model call')} with no count"
        yield Finding("usage_unknown", "notice", message)


def _sent_alike(a: TrialReport, b: TrialReport) -> bool:
    """Whether two trials' agents asked for the same model, with the same prompt and tools.

    Later requests are compared too, since an agent may call a second model later on.
    """
    changed, _ = sent.compare(*(sent.case_digests([each.requests]) for each in (a, b)))
    return a.versions == b.versions and changed.isdisjoint(("model", "prompt", "tool_schema"))


def _result(
    redactor: DeploymentRedactor,
    job: Job[EvalSuite],
    sides: tuple[_OpenSide, _OpenSide],
    run: _PairedRun,
    cases: int,
    seed: int,
    findings: list[Finding],
) -> Comparison:
    test, complete = run.test, [pair for pair in run.pairs if pair.is_complete]
    needed = test.pairs_needed() if test.verdict == "undecided" else None
    fixed, broke = _changed_cases(complete)
    return Comparison(
        job=job.name,
        verdict=test.verdict,
        difference=test.pairs.difference,
        interval=test.pairs.interval(),
        margin=test.margin,
        pairs=test.pairs.complete,
        one_sided=test.pairs.one_sided,
        no_verdict=test.pairs.no_verdict,
        trials=sum(len(side.trials) for side in sides),
        more_trials=needed and 2 * needed,
        cases=cases,
        cases_tried=len({pair.a.result.case for pair in complete}),
        seed=seed,
        a=_totals(sides[0], [pair.a for pair in complete], redactor),
        b=_totals(sides[1], [pair.b for pair in complete], redactor),
        fixed=fixed,
        broke=broke,
        findings=redactor.findings(findings),
    )

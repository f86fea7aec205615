"""The cases of one run: those in the file, and those seeded from failed traces."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from dejarun.boundary.core.signature import digest
from dejarun.config import Job
from dejarun.config.cases import require_trace, trace_cases
from dejarun.config.specs.evals import EvalCase, EvalSuite, Seed
from dejarun.config.yaml.complaints import did_you_mean
from dejarun.context import JobContext
from dejarun.errors import ConfigError, TraceError
from dejarun.evals import seeding
from dejarun.evals.marks import blame, rubric_for
from dejarun.evals.protocol import CasePlan
from dejarun.results import NOTHING_TO_SEED, Finding, Status
from dejarun.text import plural
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.trace.reader import parse_trace, read_text
from dejarun.trace.storage.folder import TraceFolder


@dataclass
class PreparedCase:
    """A case of one run, with its plan or what keeps it from running."""

    name: str
    location: str
    trace: Trace | None = None
    plan: CasePlan | None = None  # None when no trial can be run
    obstacle: tuple[Status, Finding] | None = None
    definition: str | None = None
    copies: int | None = None
    known_failing: bool = False


def listed_cases(job: Job[EvalSuite]) -> list[PreparedCase]:
    return [_listed(job, *entry) for entry in trace_cases(job)]


def seeded_cases(
    job: Job[EvalSuite],
    context: JobContext,
    seed: Seed,
    agent: str,
    listed: list[PreparedCase],
    pinned: list[str],
) -> tuple[list[PreparedCase], list[Finding]]:
    folder = storage.open(context.deployment.settings.traces.dir)
    found = seeding.seed(
        folder,
        agent,
        since=context.clock() - seed.failed_within,
        limit=seed.max_cases,
        pinned=set(pinned),
        covered=[case.trace for case in listed if case.trace],
    )
    cases = []
    for failure in found.chosen:
        case = PreparedCase(failure.name, failure.location, failure.trace, copies=failure.copies)
        try:
            _prepare(case, failure.trace, storage.text(failure.location), job.spec, None)
        except TraceError as error:
            found.unreadable.append(str(error))
        else:
            cases.append(case)
    notices = _seeding_notices(found)
    if not (cases or listed):
        notices.append(_why_empty(found, folder, agent))
    return cases, notices


def select(cases: list[PreparedCase], patterns: tuple[str, ...], job: str) -> list[PreparedCase]:
    def fits(case: PreparedCase, pattern: str) -> bool:
        return case.name == pattern or fnmatchcase(case.name, pattern)

    for pattern in patterns:
        if not any(fits(case, pattern) for case in cases):
            remedy = (
                did_you_mean(pattern, [case.name for case in cases]) if cases else "It has none."
            )
            raise ConfigError(f'{job} has no case named "{pattern}". {remedy}')
    return [case for case in cases if not patterns or any(fits(case, each) for each in patterns)]


def _listed(job: Job[EvalSuite], name: str, path: Path, spec: EvalCase) -> PreparedCase:
    case = PreparedCase(name, str(path), known_failing=spec.known_failing)
    try:
        require_trace(job, spec, path)
        text = read_text(path)
        case.trace = parse_trace(text, str(path))
    except TraceError as error:
        case.obstacle = "error", Finding("trace_unreadable", "notice", str(error))
    else:
        _prepare(case, case.trace, text, job.spec, spec)
    return case


def _prepare(
    case: PreparedCase, trace: Trace, text: str, suite: EvalSuite, spec: EvalCase | None
) -> None:
    blamed = blame(trace)
    plan = CasePlan(text, case.location, blamed.from_turn)
    if spec:
        plan.from_turn, plan.turns = spec.from_turn or plan.from_turn, spec.turns
        plan.stubs = [stub.model_dump(mode="json") for stub in spec.stubs]
        plan.expect = [expectation.plain() for expectation in spec.expect]
    if not plan.expect:
        plan.implied = True
        plan.expect = [{"never_calls": pattern} for pattern in blamed.calls]
        if suite.judge:
            plan.expect += [{"judge": rubric_for(reason)} for reason in blamed.reasons]
    case.definition = _definition(trace, plan, suite)
    case.obstacle = _obstacle(trace, plan)
    case.plan = None if case.obstacle else plan


def _obstacle(trace: Trace, plan: CasePlan) -> tuple[Status, Finding] | None:
    if problem := trace.problem:
        message = f"the trace is not whole: {problem}"
        remedy = "Record the run again."
        return "inconclusive", Finding("trace_incomplete", "notice", message, remedy=remedy)
    if trace.input is None:
        message = "the trace holds no input to call the agent with"
        remedy = "Put @dejarun.agent on the entry point and record the run again."
        return "error", Finding("trace_unreadable", "notice", message, remedy=remedy)
    recorded = max((call.turn for call in trace.calls), default=0)
    if plan.from_turn > recorded + 1:
        message = f"from_turn is {plan.from_turn}, and the trace has {plural(recorded, 'turn')}"
        return "error", Finding("no_live_turn", "notice", message, remedy="Lower from_turn.")
    if trace.marks and not plan.expect and not (trace.end and trace.end.status == "failed"):
        message = f'only a reason says what went wrong: "{trace.reason}"'
        remedy = (
            f"Name the wrong call (dejarun traces mark {trace.header.id} --call N), "
            'give the case "expect", or give the suite a judge.'
        )
        return "inconclusive", Finding("needs_expectation", "notice", message, remedy=remedy)
    return None


def _definition(trace: Trace, plan: CasePlan, suite: EvalSuite) -> str:
    """Of all that decides a trial's verdict, other than the agent and its model."""
    judged = suite.judge and any("judge" in each for each in plan.expect) and suite.judge.model
    rules = [suite.dry_run, suite.on_miss, suite.max_misses, judged or None]
    parts = [trace.header.id, plan.from_turn, plan.turns, plan.stubs, plan.expect, rules]
    return digest(parts)


def _why_empty(found: seeding.Seeding, folder: TraceFolder, agent: str) -> Finding:
    """An agent that runs and does not fail is healthy. One with no trace may be misnamed."""
    held = f"the suite has no cases: {folder.location} holds no recent"
    if found.any_recent:
        remedy = "Mark a run that went wrong: dejarun traces mark ID --call N --reason TEXT"
        message = f'{held} failed trace of the agent "{agent}"'
        return Finding(NOTHING_TO_SEED, "notice", message, remedy=remedy)
    remedy = "Point traces.dir at where the agent records."
    return Finding("empty_job", "notice", f'{held} trace of the agent "{agent}"', remedy=remedy)


def _seeding_notices(found: seeding.Seeding) -> list[Finding]:
    notices = []
    if found.left_out:
        message = f"max_cases left out {plural(found.left_out, 'failed trace')}"
        notices.append(Finding("seeds_left_out", "notice", message, remedy="Raise seed.max_cases."))
    if found.unreadable:
        message = f"{plural(len(found.unreadable), 'trace')} could not be read for seeding"
        detail = "\n".join(found.unreadable[:5])
        notices.append(Finding("trace_unreadable", "notice", message, detail=detail))
    return notices

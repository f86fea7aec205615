"""The cases of an eval: those in its file, and those seeded from the agent's traces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

from msgspec.structs import replace

from dejarun.boundary.core.signature import digest
from dejarun.common.results import NOTHING_TO_SEED, Finding, JobResult, Status
from dejarun.common.text import plural
from dejarun.config import Job
from dejarun.config.deployment import numbered_cases, require_trace, trace_cases
from dejarun.config.names import did_you_mean
from dejarun.config.specs.suites import EvalCase, EvalSuite, Expectation, Seed
from dejarun.errors import ConfigError, TraceError
from dejarun.evals import direct, protocol, seeding
from dejarun.evals.marks import Blame, blame
from dejarun.evals.notes import EvalNotes
from dejarun.evals.protocol import OWN_FAILURE, CasePlan, Controls, recorded_run, try_controls
from dejarun.evals.seeding import failure_name
from dejarun.evals.verdict import first_action
from dejarun.expect.repeats import as_pattern
from dejarun.providers.isolation import Refusal
from dejarun.runtime.context import JobContext
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.trace.reader import parse_trace, read_text
from dejarun.trace.storage.folder import TraceFolder
from dejarun.trace.upgrade import with_model_calls

_CONVERSATION_GAPS = ("content", "messages", "media")  # prefixes in an import's `missing` list


@dataclass
class PreparedCase:
    """A case of one run, with its plan or what keeps it from running."""

    name: str
    location: str
    trace: Trace | None = None
    plan: CasePlan | None = None  # None when no trial can be run
    request: direct.ModelRequest | None = None  # what a direct trial sends first
    obstacle: tuple[Status, Finding] | None = None
    definition: str | None = None
    copies: int | None = None
    known_failing: bool = False
    reference: bool = False
    unjudged: Finding | None = None  # why it is only watched, if it is not a reference
    controls: Controls = field(default_factory=Controls)
    opening: str | None = None  # a digest of what the model is shown in its first live turn
    recorded_action: str | None = None  # what the model did there in the trace
    lock: Lock = field(default_factory=Lock)  # held while the judge reads the recorded failure

    @property
    def watch_only(self) -> bool:
        return self.reference or self.unjudged is not None

    @property
    def would_fail_a_dead_model(self) -> bool:
        """Whether the case would fail a model that does nothing.

        A written rubric is assumed to fail it. A rubric made from a mark only forbids, so does not.
        """
        if self.controls.doing_nothing is None:
            return self.plan is not None and any("judge" in each for each in self.plan.expect)
        return self.controls.doing_nothing == "fail"

    @property
    def checks(self) -> list[str]:
        expect = self.plan.expect if self.plan else ()
        return [each["check"] for each in expect if "check" in each]


def listed_cases(
    job: Job[EvalSuite], wanted: Callable[[Trace], bool] = lambda trace: True
) -> list[PreparedCase]:
    """The cases that the job lists.

    Only those whose trace is `wanted` get a plan, which takes time.
    """
    return [_listed(job, *entry, wanted) for entry in trace_cases(job)]


def seeded_case(job: Job[EvalSuite], trace: Trace, location: str) -> PreparedCase:
    """The case that seeding would make of one failed run."""
    case = PreparedCase(seeding.failure_name(trace), location, trace, copies=1)
    _prepare(case, trace, storage.text(location), job.spec, None)
    return case


def seeded_cases(
    job: Job[EvalSuite],
    context: JobContext,
    seed: Seed,
    agent: str | None,
    listed: list[PreparedCase],
    notes: EvalNotes,
) -> tuple[list[PreparedCase], list[Finding]]:
    """Seed failures, and then reference runs in the room that is left. Pin both in `notes`."""
    folder = storage.open(context.deployment.settings.traces.dir)
    agent = seed.agent or agent or None
    covered = [case.trace for case in listed if case.trace]
    since, pinned = context.clock() - seed.failed_within, set(notes.seeds)
    found = seeding.seed(
        folder, agent, since=since, limit=seed.max_cases, pinned=pinned, covered=covered
    )
    wanted = [PreparedCase(f.name, f.location, f.trace, copies=f.copies) for f in found.chosen]

    def fits(trace: Trace) -> bool:
        return not job.spec.provider or direct.can_send(trace, job.spec)

    if room := min(seed.reference, seed.max_cases - sum(fits(f.trace) for f in found.chosen)):
        passed_over = {*notes.unfit, *(trace.header.id for trace in covered)}
        choose = partial(seeding.choose, folder, agent, found.others, room, notes.references)
        runs = choose(passed_over, fits)
        if not runs and job.spec.provider:  # keep unsendable runs, so their cases report why
            runs = choose(passed_over, lambda trace: True)
        wanted += [PreparedCase(r.name, r.location, r.trace, reference=True) for r in runs]
    cases, notes.seeds, notes.references = [], [], []
    for case in wanted:
        assert case.trace is not None
        pins = notes.references if case.reference else notes.seeds
        try:
            _prepare(case, case.trace, storage.text(case.location), job.spec, None)
        except TraceError as error:
            found.unreadable.append(str(error))
        else:
            cases.append(case)
            pins.append(case.trace.header.id)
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


def _listed(
    job: Job[EvalSuite], name: str, path: Path, spec: EvalCase, wanted: Callable[[Trace], bool]
) -> PreparedCase:
    case = PreparedCase(name, str(path), known_failing=spec.known_failing)
    try:
        require_trace(job, spec, path)
        text = read_text(path)
        case.trace = parse_trace(text, str(path))
    except TraceError as error:
        case.obstacle = "error", Finding("trace_unreadable", "notice", str(error))
    else:
        if wanted(case.trace):
            _prepare(case, case.trace, text, job.spec, spec)
    return case


def _prepare(
    case: PreparedCase, trace: Trace, text: str, suite: EvalSuite, spec: EvalCase | None
) -> None:
    trace = with_model_calls(trace)
    blamed = blame(trace)
    plan = replace(_stated_plan(trace, blamed, suite, spec), trace=text, source=case.location)
    case.definition = _definition(trace, plan, suite)
    case.obstacle = _obstacle(case, trace, plan, suite)
    if case.obstacle:
        case.reference |= bool(suite.provider and not spec)  # a seed must not fail the job
        return
    case.plan = plan
    if not (case.reference or case.checks):
        case.controls = try_controls(plan, trace)
    case.unjudged = _why_unjudged(trace, blamed, plan, suite) if plan.implied else None
    if not (spec or case.unjudged) and case.controls.own_failure == "pass":
        case.unjudged = OWN_FAILURE
    if suite.provider and not case.reference:
        case.unjudged = _why_not_judged_directly(trace, plan, case.unjudged)
        case.reference = case.unjudged is not None
    if case.watch_only:
        placed = suite.provider or (spec and spec.from_turn) or any(m.call for m in trace.marks)
        turn = plan.from_turn if placed else seeding.main_call(trace)[0]
        case.plan = plan = CasePlan(text, case.location, turn, 1, plan.stubs, watch_only=True)
        case.controls = Controls()
    case.opening = digest([trace.header.id, plan.from_turn, plan.stubs])
    case.recorded_action = first_action(trace, plan.from_turn)


def definition_of(trace: Trace, suite: EvalSuite, spec: EvalCase | None) -> str:
    """The definition that a run would give to the case of this trace."""
    trace = with_model_calls(trace)
    return _definition(trace, _stated_plan(trace, blame(trace), suite, spec), suite)


def _stated_plan(trace: Trace, blamed: Blame, suite: EvalSuite, spec: EvalCase | None) -> CasePlan:
    """The plan that a case's entry states, with the marks' expectations if it has none."""
    plan = _plan(trace, blamed, suite)
    if spec:
        plan.from_turn, plan.turns = spec.from_turn or plan.from_turn, spec.turns or plan.turns
        plan.stubs = [stub.plain() for stub in spec.stubs]
        plan.expect = [expectation.plain() for expectation in spec.expect]
    if not plan.expect:
        plan.implied, plan.expect = True, blamed.expectations(judged=suite.judge is not None)
    return plan


def _plan(trace: Trace, blamed: Blame, suite: EvalSuite) -> CasePlan:
    """The plan of a case that states nothing of its own, as yet without expectations."""
    if suite.provider:
        first, turns = direct.deciding_turn(trace), suite.turns or 1
        return CasePlan("", "", first, turns, marked=blamed.mistakes, is_direct=True)
    return CasePlan("", "", blamed.from_turn, suite.turns, marked=blamed.mistakes)


def _obstacle(
    case: PreparedCase, trace: Trace, plan: CasePlan, suite: EvalSuite
) -> tuple[Status, Finding] | None:
    """What keeps the case from running, if anything. A direct case is given its request."""
    if problem := trace.problem:
        message = f"the trace is not whole: {problem}"
        remedy = "Record the run again."
        return "inconclusive", Finding("trace_incomplete", "notice", message, remedy=remedy)
    if suite.provider:
        try:
            case.request = direct.first_request(trace, plan.from_turn, suite)
        except Refusal as refusal:
            finding = Finding(refusal.code, "notice", str(refusal), remedy=refusal.remedy)
            return "inconclusive", finding
        return None
    if trace.input is None:
        message = "the trace holds no input to call the agent with"
        remedy = "Put @dejarun.agent on the entry point and record the run again."
        return "error", Finding("trace_unreadable", "notice", message, remedy=remedy)
    recorded = max((call.turn for call in trace.calls), default=0)
    if plan.from_turn > recorded + 1:
        message = f"from_turn is {plan.from_turn}, and the trace has {plural(recorded, 'turn')}"
        return "error", Finding("no_live_turn", "notice", message, remedy="Lower from_turn.")
    return None


def _why_unjudged(trace: Trace, blamed: Blame, plan: CasePlan, suite: EvalSuite) -> Finding | None:
    """Why the marks are not enough to judge a trial by."""
    command = f"dejarun traces mark {trace.header.id}"
    if blamed.problem:
        message = f"a mark cannot be used: {blamed.problem}"
        remedy = f"Take it back (dejarun traces unmark {trace.header.id}), and mark the run again."
    elif not suite.judge and any("judge" in each for each in plan.expect):
        message, remedy = 'a mark expects "judge"', "Give the suite a judge."
    elif trace.marks and not plan.expect and not (trace.end and trace.end.status == "failed"):
        message = f'only a reason says what went wrong: "{trace.reason}"'
        remedy = (
            f"Name the wrong call ({command} --call N), say what is right ({command} --expect "
            "'calls: TOOL'), or give the suite a judge."
        )
    else:
        return None
    return Finding("needs_expectation", "notice", message, remedy=remedy)


def _why_not_judged_directly(trace: Trace, plan: CasePlan, known: Finding | None) -> Finding | None:
    """Why a direct eval cannot judge a case, if it cannot.

    A direct trial runs only the model, so it cannot reproduce a failure of the agent's code.
    """
    if lost := direct.tools_without_schema(trace, plan.from_turn):
        message = f"the export lacks the schema of {', '.join(lost)}, so the model cannot call it"
        remedy = "Export with an instrumentation that records tool definitions."
        return Finding("trace_incomplete", "notice", message, remedy=remedy)
    cut = [what for what in direct.lacks(trace) if what.startswith(_CONVERSATION_GAPS)]
    if plan.implied and cut:
        message = f"the export lacks {cut[0]}, so the model is not asked what it was then"
        return Finding("trace_incomplete", "notice", message)
    # If the recorded request got no answer, a mark's reason cannot be about the model.
    is_moot = direct.was_refused(trace, plan.from_turn) and all(
        "never_fails_as" in each for each in plan.expect
    )
    if not is_moot and (plan.expect or (known and known is not OWN_FAILURE)):
        return known
    message = "nothing says what the model should have done"
    message += f', only that the run failed: "{trace.reason}"' if trace.reason else ""
    remedy = f"Say what is right: dejarun traces mark {trace.header.id} --expect 'calls: TOOL'"
    return Finding("needs_expectation", "notice", message, remedy=remedy)


def _definition(trace: Trace, plan: CasePlan, suite: EvalSuite) -> str:
    """A hash of everything that decides a trial's verdict, except the agent and its model."""
    kinds = {kind for each in plan.expect for kind in each}
    may_ask = not kinds.isdisjoint({"judge", "never_repeats", "never_fails_as"})
    judged = suite.judge and may_ask and suite.judge.model
    rules: list[object] = [suite.dry_run, suite.on_miss, suite.max_misses, judged or None]
    if suite.fakes or suite.borrow:
        rules += [suite.fakes, suite.borrow and suite.borrow.model_dump(mode="json")]
    parts = [trace.header.id, plan.from_turn, plan.turns, plan.stubs, plan.expect, rules]
    return digest(parts)


def _why_empty(found: seeding.Seeding, folder: TraceFolder, agent: str | None) -> Finding:
    """The notice for a suite with no cases.

    An agent that runs and does not fail is healthy. One with no trace may be misnamed.
    """
    held = f"the suite has no cases: {folder.location} holds no recent"
    whose = f' of the agent "{agent}"' if agent else ""
    if found.others:
        remedy = "Mark a run that went wrong: dejarun traces mark ID --call N --reason TEXT"
        message = f"{held} failed trace{whose}"
        return Finding(NOTHING_TO_SEED, "notice", message, remedy=remedy)
    remedy = "Point traces.dir at where the agent records."
    return Finding("empty_job", "notice", f"{held} trace{whose}", remedy=remedy)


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


def covering_cases(job: Job[EvalSuite], last: JobResult | None) -> dict[str, str]:
    """Map each covered failure's trace id and `failure_name` to the case that covers it.

    The seeded cases are taken from `last`, the job's last result.
    """
    names = {}
    if last and job.spec.seed:
        blind = {"needs_expectation", "own_failure_passes", "stale_trace", "trace_incomplete"}
        for result in last.cases:
            if result.copies and blind.isdisjoint(finding.code for finding in result.findings):
                names[result.name] = result.name
    for case in listed_cases(job):
        if case.trace and case.plan and not case.unjudged and case.controls.own_failure != "pass":
            names[case.trace.header.id] = names[failure_name(case.trace)] = case.name
    return names


def control_notices(job: Job[EvalSuite]) -> list[str]:
    """A line for each entry in the file that fails a control. One with a `check` is not tried."""
    lines = (
        f"{job.place('cases', index)}: {notice.message}. {notice.remedy}"
        for (index, *_), case in zip(numbered_cases(job), listed_cases(job), strict=True)
        for notice in protocol.notices(case.controls)
    )
    return list(dict.fromkeys(lines))


def draft_case(trace: Trace, suite: EvalSuite) -> tuple[dict[str, Any], list[str]]:
    """Draft a case's YAML keys, except `name` and `trace`, with warnings for its reviewer."""
    blamed, warnings = blame(trace), []
    case: dict[str, Any] = {"from_turn": blamed.from_turn} if blamed.from_turn > 1 else {}
    plan = _plan(trace, blamed, suite)
    calls = [call for call in recorded_run(plan, trace).calls if call.turn or not suite.provider]
    patterns = [as_pattern(mistake) for mistake in blamed.mistakes]
    expect = blamed.expect + [{"never_calls": pattern} for pattern in patterns]
    if None in patterns:
        expect = []
        warnings.append(
            'The marked call holds free text, which "never_calls" would match only word for word. '
            'So the draft has no "expect", and the marks in its trace judge it.'
        )
    elif trace.status != "failed" and (tools := [call.tool for call in calls]):
        expect = [{"calls_in_order": tools}]
    stated = [Expectation.model_validate(each).plain() for each in expect]
    implied = blamed.expectations(judged=suite.judge is not None)
    plan.expect, plan.implied = stated or implied, not stated
    controls = try_controls(plan, trace)
    if controls.own_failure == "pass":
        warnings.append(
            "The original failure would satisfy this case, so it cannot show a recurrence. "
            "Add an expectation that it breaks, or a judge to read the mark's reason."
        )
    elif controls.doing_nothing == "pass" and plan.expect:
        warnings.append(
            "The draft says only what the agent must not do, and an agent that does nothing "
            'meets that. Add "calls" or "says" for what it should do.'
        )
    return case | ({"expect": expect} if expect else {}), warnings

"""A trial's status, from what it did and how it ended."""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import asdict, replace

from dejarun.boundary.core import declarations
from dejarun.boundary.modes.fallbacks import policy_for
from dejarun.boundary.modes.trial import EarlyEnd
from dejarun.codes import Code
from dejarun.diff import brief
from dejarun.evals.answers import ModelAnswer, answers_in, refusals_in
from dejarun.evals.protocol import CasePlan, TrialReport, TrialTask
from dejarun.evals.sent import trial_digests
from dejarun.expect import Assessment, HowEnded, Observation, observe, vocabulary
from dejarun.expect.assessment import PROHIBITIONS
from dejarun.providers import Problem
from dejarun.redaction.redactor import Redactor
from dejarun.results import Finding, Status
from dejarun.trace.events import Trace

_NO_EVIDENCE: dict[str, tuple[Code, str, str]] = {
    "empty": (
        "empty_answer",
        "the model's answer was empty",
        "Look at the trial's trace. A reasoning model may have spent its token limit on thinking.",
    ),
    "pending": (
        "answer_not_read",
        "the trial ended before the model's answer had arrived",
        "Have the agent wait for it before it returns.",
    ),
    "foreign": (
        "answer_not_read",
        "the model answered in a format that dejarun cannot read, and the agent showed none of it",
        'Make the request in a function under @dejarun.tool(effect="model") that returns the text.',
    ),
}


@dataclass
class EndedTrial:
    """A trial that has ended, with or without an agent, and is yet to be judged."""

    origin: Trace
    text: str  # its own trace
    halt: EarlyEnd | None
    redactor: Redactor
    raised: BaseException | None = None


def verdict(task: TrialTask, trial: EndedTrial, trace: Trace) -> TrialReport:
    """Judge a finished trial. The report's findings are not yet redacted."""
    halt, raised = trial.halt, trial.raised
    if halt and halt.why in ("stale", "provider", "fatal"):
        status: Status = "stale" if halt.why == "stale" else "error"
        return TrialReport(status, [halt.finding], fatal=halt.why == "fatal")
    if halt and halt.why == "unfit":
        return TrialReport("inconclusive", [halt.finding])
    if isinstance(raised, SystemExit) and not halt:
        message = f"the agent called sys.exit({raised.code!r})"
        return TrialReport("error", [Finding("worker_crashed", "notice", message)])
    if trace.problem:
        message = f"the trial's own trace is not whole: {trace.problem}"
        return TrialReport("error", [Finding("trace_incomplete", "notice", message)])
    if halt:
        trace = replace(trace, calls=[call for call in trace.calls if call.n <= halt.calls])
    seen = observe(trace, task.plan.from_turn, _stopped(task.plan, halt))
    answers = answers_in(trace, seen)
    report = _judged(task, trial, trace, seen, answers)
    if refusal := _refusal(trace, trial.origin, answers, report.status):
        return TrialReport("error", [Finding("provider_error", "notice", refusal.describe())])
    report.requests = trial_digests(trace, report.status)
    report.action = answers[0].action if answers else None
    if halt and halt.tool and (halt.why == "miss" or halt.why == "write"):
        report.ended_at = (halt.why, halt.tool) if seen.ending != "turns" else None
    return report


def _refusal(
    trace: Trace, recorded: Trace, answers: list[ModelAnswer], status: Status
) -> Problem | None:
    """What the provider did that leaves the model untested, whatever the agent made of it.

    The exception is a request that the recorded run was refused too. Coping with that is the
    agent's job, and is the fix where the recorded run failed by it.
    """
    known = [each for each in refusals_in(recorded, recorded) if each.kind == "request"]
    if answers and answers[-1].state == "refused":
        has_coped = recorded.status == "failed" and status == "pass"
        if not (has_coped and answers[-1].problem in known):
            return answers[-1].problem
    return next((each for each in refusals_in(trace, recorded) if each not in known), None)


def _judged(
    task: TrialTask, trial: EndedTrial, trace: Trace, seen: Observation, answers: list[ModelAnswer]
) -> TrialReport:
    plan, halt = task.plan, trial.halt
    if plan.from_turn > 1 and not seen.turns and not halt and seen.ending != "raised":
        message = f"the agent ended before turn {plan.from_turn}, so no model was tried"
        finding = Finding("no_live_turn", "notice", message, remedy="Lower from_turn.")
        return TrialReport("inconclusive", [finding])
    known = None
    if not plan.implied and any(kind in PROHIBITIONS for each in plan.expect for kind in each):
        known = vocabulary(declarations.argument_names(), trial.origin, trace)
    assess = partial(plan.assess, redactor=trial.redactor, known=known)
    assessment = Assessment("pass", []) if plan.watch_only else assess(seen)
    if seen.ending == "raised" and assessment.status != "error" and _is_new(trace, trial.origin):
        others = [each for each in assessment.findings if each.code != "agent_raised"]
        crash = Finding("agent_raised", "breaking", f"the agent raised {seen.error}")
        assessment = Assessment("fail", [*others, crash])
    if answers and answers[-1].state == "malformed" and (problem := answers[-1].problem):
        malformed = Finding("malformed_answer", "breaking", problem.describe())
        assessment = Assessment("fail", [malformed, *assessment.findings])
    report = TrialReport(**asdict(assessment))
    # A reference run's main call is often a write, and nothing rests on its answer.
    is_harmless = halt and plan.watch_only and halt.finding.code == "write_blocked"
    if halt and halt.why == "blocked" and report.status != "fail" and not is_harmless:
        return TrialReport("error", [halt.finding])
    lacking = _lacking_evidence(trial.origin, seen, answers)
    ends_in_silence = len(answers) > 1 and answers[-1].state == "empty"
    if lacking and ends_in_silence and any(each.state == "read" for each in answers):
        # What the earlier answers met stands. Silence keeps a prohibition for nothing.
        lacking = None if assess(replace(seen, ending="early")).status == "pass" else lacking
    if lacking and (report.status == "pass" or (report.status != "fail" and report.rubrics)):
        return lacking if answers or not halt else TrialReport("inconclusive", [halt.finding])
    if lacking and (answers or not halt):
        report.findings += lacking.findings
    is_fatal_miss = halt and halt.why == "miss" and policy_for(task.on_miss, halt.tool) == "fail"
    if halt and is_fatal_miss and assessment.cut_short:
        report.status, report.rubrics = "fail", []
        report.findings.insert(0, replace(halt.finding, severity="breaking"))
    elif halt and seen.ending != "turns" and report.status != "pass":
        report.findings.append(halt.finding)
    return report


def _is_new(trace: Trace, recorded: Trace) -> bool:
    """Whether the trial raised something that the recorded run did not."""
    now, then = (each.end and each.end.error and each.end.error.type for each in (trace, recorded))
    return now != then


def _lacking_evidence(
    recorded: Trace, seen: Observation, answers: list[ModelAnswer]
) -> TrialReport | None:
    """An inconclusive report if the model gave no answer to judge.

    An agent that falls back on an apology keeps every prohibition, with no model tested.
    """
    if not answers:
        return TrialReport("inconclusive", [_not_asked(recorded, seen)])
    last = next((each for each in answers if each.state == "pending"), answers[-1])
    if last.state not in _NO_EVIDENCE:
        return None
    code, message, remedy = _NO_EVIDENCE[last.state]
    return TrialReport("inconclusive", [Finding(code, "notice", message, remedy=remedy)])


def _not_asked(recorded: Trace, seen: Observation) -> Finding:
    message = "the agent sent no request to a model, so none was tried"
    detail = f"it returned {brief(seen.result, 300)}" if seen.ending == "returned" else None
    remedy = "Look for a cache, or an error that the agent hides, such as a missing API key."
    if not any(call.effect == "model" for call in recorded.calls):
        remedy = (
            "The trace holds no model call either. If the agent has a model, name its endpoint in "
            'dejarun.configure(model_endpoints=[...]), or use @dejarun.tool(effect="model").'
        )
    return Finding("no_live_turn", "notice", message, detail=detail, remedy=remedy)


def _stopped(plan: CasePlan, halt: EarlyEnd | None) -> HowEnded | None:
    if halt is None:
        return None
    # In the last turn, all that the model asked for is known, answered or not.
    is_last = plan.turns and halt.turn == plan.from_turn + plan.turns - 1
    if halt.why == "turns" or (halt.why != "blocked" and is_last):
        return "turns"
    return "write" if halt.why == "write" and halt.turn >= plan.from_turn else "early"

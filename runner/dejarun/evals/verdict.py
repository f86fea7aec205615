"""A trial's status, from what it did and how it ended."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from dejarun.boundary.core import declarations
from dejarun.boundary.modes.fallbacks import policy_for
from dejarun.boundary.modes.trial import EarlyEnd
from dejarun.common.codes import Code
from dejarun.common.diff import brief
from dejarun.common.results import Finding, Status
from dejarun.common.text import shorten
from dejarun.drift.watch import CALL, NOTHING, TEXT
from dejarun.evals.protocol import CasePlan, TrialReport, TrialTask
from dejarun.evals.sent import trial_digests
from dejarun.expect import Assessment, HowEnded, Observation, observe, vocabulary
from dejarun.expect.assessment import PROHIBITIONS
from dejarun.expect.observation import texts_in
from dejarun.providers import Problem, problem_in
from dejarun.providers.wire import events
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Call, Trace, response_text
from dejarun.trace.turns import polls_of, reply_to

_problem_in = lru_cache(maxsize=32)(problem_in)  # a verdict asks several times about each answer
_NOT_AN_ANSWER = re.compile(r'\s*(<|(\{\s*("choices":\s*\[\s*\]\s*)?\})?\s*$)')
_TELLING = 12  # characters; a shorter text is found inside another by chance


class ModelAnswer(Struct):
    """What came of one request to a model."""

    # "foreign": it is in a format that nothing here reads, and the agent showed none of it.
    state: Literal["read", "empty", "pending", "foreign", "refused", "malformed"]
    tools: list[str] = []
    problem: Problem | None = None  # set when the state is "refused" or "malformed"

    @property
    def action(self) -> str | None:
        if self.state != "read":
            return NOTHING if self.state in ("empty", "malformed") else None
        names = ", ".join(sorted({" ".join(name.split()) for name in self.tools}))
        return CALL + shorten(names, 200) if names else TEXT


def answers_in(trace: Trace, seen: Observation) -> list[ModelAnswer]:
    """The model's answer in each turn that `seen` covers, taken from the turn's last attempt."""
    numbers = {turn.number for turn in seen.turns}
    # A model tool's own requests come after it, and say more than its result does.
    last = {
        call.turn: call
        for call in trace.calls
        if call.effect == "model" and call.turn in numbers and call.source != "blocked"
    }
    calls = (c for c in last.values() if c.kind != "http" or not reply_to(c, trace).is_compaction)
    return [_answer(call, trace, seen) for call in calls]


def refusals_in(trace: Trace, recorded: Trace) -> list[Problem]:
    """What the provider refused or failed at, and no retry of the same request made good."""
    asked = [
        c for c in trace.calls if c.effect == "model" and c.kind == "http" and c.source == "live"
    ]
    found = ((c, _problem(c, trace) or _in_place_of_answer(c, trace, recorded)) for c in asked)
    return [
        problem
        for call, problem in found
        if problem and problem.kind != "output"
        if not any(later.n > call.n and later.args == call.args for later in asked)
    ]


def _in_place_of_answer(call: Call, trace: Trace, recorded: Trace) -> Problem | None:
    """A gateway's own error, under HTTP 200, from an endpoint that gave the recording an answer."""
    if not isinstance(call.result, dict) or call.error or call.stream == "closed":
        return None
    if reply_to(call, trace).known:
        return None
    before = (c for c in recorded.calls if c.kind == "http" and c.name == call.name)
    if not any(reply_to(each, recorded).known for each in before):
        return None
    return Problem("retry", call.result["status"], " ".join(response_text(call).split()))


def _problem(call: Call, trace: Trace) -> Problem | None:
    last = (polls_of(call, trace) or [call])[-1]
    if not isinstance(last.result, dict):
        return None
    status, body = last.result["status"], response_text(last)
    problem = _problem_in(status, body, read_to_end=last.stream != "closed" and not last.error)
    is_text = isinstance(last.result.get("body"), str | None) and not last.error
    if not problem and is_text and _NOT_AN_ANSWER.match(body):
        return Problem("retry", status, "it held no answer")
    return problem


def _answer(call: Call, trace: Trace, seen: Observation) -> ModelAnswer:
    made = [each.tool for each in seen.calls if each.turn == call.turn]
    if call.kind != "http":
        said = any(turn.said.strip() for turn in seen.turns if turn.number == call.turn)
        if said or made or isinstance(call.result, bool):
            return ModelAnswer("read", made)
        return ModelAnswer("pending" if call.error else "empty")
    if not isinstance(call.result, dict):
        return ModelAnswer("pending")
    reply = reply_to(call, trace)
    if problem := _problem(call, trace):
        return ModelAnswer("malformed" if problem.kind == "output" else "refused", problem=problem)
    if reply.pending:
        return ModelAnswer("pending")
    if reply.tool_calls or reply.text.strip():
        return ModelAnswer("read", [each.name for each in reply.tool_calls])
    if call.error:
        return ModelAnswer("pending")
    if reply.known:
        return ModelAnswer("empty")
    return (
        ModelAnswer("read", made)
        if _is_echoed(response_text(call), seen)
        else ModelAnswer("foreign")
    )


def _is_echoed(body: str, seen: Observation) -> bool:
    """Whether the agent returned some text of this body, or made a call with one."""
    used = {
        text.strip() for text in texts_in([seen.result, [[c.tool, c.args] for c in seen.calls]])
    }
    if isinstance(seen.result, list):
        used.add("".join(texts_in(seen.result)).strip())
    parts = events(body)
    streamed = defaultdict[str, list[Any]](list)
    for part in parts:
        for key, value in part.items():
            streamed[key].append(value)
    joined = ("".join(texts_in(values)) for values in streamed.values())
    texts = {text.strip() for text in (*texts_in(parts or body), *joined)} - {""}
    return any(
        text in used or (len(text) >= _TELLING and any(text in each for each in used))
        for text in texts
    )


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

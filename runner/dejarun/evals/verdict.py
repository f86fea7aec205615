"""A trial's status, from what it did and how it ended."""

import re

from msgspec.structs import replace

from dejarun.boundary.core import declarations
from dejarun.boundary.modes.trial import TrialRun
from dejarun.diff import brief
from dejarun.evals.protocol import TrialReport, TrialTask
from dejarun.expect import Assessment, HowEnded, Observation, assess, observe, vocabulary
from dejarun.expect.observation import reply_to
from dejarun.providers import Reply
from dejarun.results import Finding, Status
from dejarun.text import shorten
from dejarun.trace.events import Call, Trace

_NOT_AN_ANSWER = re.compile(r'\s*(<|(\{\s*("choices":\s*\[\s*\]\s*)?\})?\s*$)')


def verdict(
    task: TrialTask, trial: TrialRun, trace: Trace, raised: BaseException | None
) -> TrialReport:
    """Its findings are not yet redacted."""
    halt = trial.halt
    if halt and halt.why in ("stale", "provider", "fatal"):
        status: Status = "stale" if halt.why == "stale" else "error"
        return TrialReport(status, [halt.finding], fatal=halt.why == "fatal")
    if isinstance(raised, SystemExit) and not halt:
        message = f"the agent called sys.exit({raised.code!r})"
        return TrialReport("error", [Finding("worker_crashed", "notice", message)])
    if trace.problem:
        message = f"the trial's own trace is not whole: {trace.problem}"
        return TrialReport("error", [Finding("trace_incomplete", "notice", message)])
    if halt:
        trace = replace(trace, calls=[call for call in trace.calls if call.n <= halt.calls])
    seen = observe(trace, task.plan.from_turn, _stopped(trial))
    if task.plan.from_turn > 1 and not seen.turns and not halt and seen.ending != "raised":
        message = f"the agent ended before turn {task.plan.from_turn}, so no model was tried"
        finding = Finding("no_live_turn", "notice", message, remedy="Lower from_turn.")
        return TrialReport("inconclusive", [finding])
    assessment = _assessment(task, trial, trace, seen)
    report = TrialReport(
        assessment.status, assessment.findings, assessment.rubrics, assessment.transcript
    )
    if halt and halt.why == "blocked" and report.status != "fail":
        return TrialReport("error", [halt.finding])
    if untried := _untried(trial.trace, trace, seen):
        if report.status == "pass":
            return untried
        report.findings += untried.findings if untried.status == "error" else []
    if halt and halt.why == "miss" and assessment.cut_short and task.on_miss == "fail":
        report.status = "fail"
        report.findings.insert(0, replace(halt.finding, severity="breaking"))
    elif halt and seen.ending != "turns" and report.status != "pass":
        report.findings.append(halt.finding)
    return report


def _untried(recorded: Trace, trace: Trace, seen: Observation) -> TrialReport | None:
    """An agent that falls back on an apology keeps every prohibition, with no model tested."""
    live = [call for call in trace.calls if call.effect == "model" and call.source == "live"]
    earlier = [call for call in recorded.calls if call.effect == "model"]
    if live and (problem := _no_answer(live[-1])):
        # Where the recorded failure was that very refusal, coping with it is the fix.
        if recorded.status == "failed" and earlier and _refusal(earlier[-1]) == _refusal(live[-1]):
            return None
        return TrialReport("error", [Finding("provider_error", "notice", problem)])
    if live or not earlier:
        return None
    message = "the agent sent no request to a model, so none was tried"
    detail = f"it returned {brief(seen.result, 300)}" if seen.ending == "returned" else None
    remedy = "Look for a cache, or an error that the agent hides, such as a missing API key."
    finding = Finding("no_live_turn", "notice", message, detail=detail, remedy=remedy)
    return TrialReport("inconclusive", [finding])


def _refusal(call: Call) -> tuple[int, str | None] | None:
    if not _no_answer(call):
        return None
    return call.result["status"], reply_to(call).error


def _no_answer(call: Call) -> str | None:
    if call.kind != "http" or call.error or not isinstance(call.result, dict):
        return None
    status, body = call.result["status"], call.result.get("body") or ""
    reply = reply_to(call)
    if status >= 300:
        said = f": {shorten(reply.error, 2000)}" if reply.error else ""
        return f"the model answered HTTP {status}{said}"
    # Some providers' formats are unknown here, so only what is no format's answer counts.
    if isinstance(body, str) and reply == Reply() and _NOT_AN_ANSWER.match(body):
        return f"the model's endpoint answered HTTP {status} with no answer in it: {brief(body)}"
    return None


def _stopped(trial: TrialRun) -> HowEnded | None:
    halt = trial.halt
    if halt is None:
        return None
    # In the last turn, all that the model asked for is known, answered or not.
    if halt.why == "turns" or (halt.why != "blocked" and halt.turn == trial.last_turn):
        return "turns"
    return "write" if halt.why == "write" and halt.turn >= trial.first_live_turn else "early"


def _assessment(task: TrialTask, trial: TrialRun, trace: Trace, seen: Observation) -> Assessment:
    plan = task.plan
    known = None if plan.implied else vocabulary(declarations.argument_names(), trial.trace, trace)
    assessment = assess(plan.expect, seen, trial.bindings.redactor, known)
    if plan.implied and assessment.status != "fail" and (seen.error or seen.failure):
        return assess([], seen)
    return assessment

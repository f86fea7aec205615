"""A trial's status, from what it did and how it ended."""

import re

from msgspec.structs import replace

from dejarun.boundary.core import declarations
from dejarun.boundary.modes.trial import TrialRun
from dejarun.diff import brief
from dejarun.evals.protocol import Order, Report
from dejarun.expect import Assessment, Ending, Observation, assess, observe, vocabulary
from dejarun.providers import Reply, read_reply
from dejarun.results import Finding, Status
from dejarun.text import shorten
from dejarun.trace.events import Call, Trace

_NOT_AN_ANSWER = re.compile(r'\s*(<|(\{\s*("choices":\s*\[\s*\]\s*)?\})?\s*$)')


def verdict(order: Order, trial: TrialRun, trace: Trace, raised: BaseException | None) -> Report:
    report = _report(order, trial, trace, raised)
    redact = trial.bindings.redactor.text  # it alone knows the keys that the agent sent
    report.findings = [
        replace(each, message=redact(each.message), detail=each.detail and redact(each.detail))
        for each in report.findings
    ]
    return report


def _report(order: Order, trial: TrialRun, trace: Trace, raised: BaseException | None) -> Report:
    halt = trial.halt
    if halt and halt.why in ("stale", "provider", "fatal"):
        status: Status = "stale" if halt.why == "stale" else "error"
        return Report(status, [halt.finding], fatal=halt.why == "fatal")
    if isinstance(raised, SystemExit) and not halt:
        message = f"the agent called sys.exit({raised.code!r})"
        return Report("error", [Finding("worker_crashed", "notice", message)])
    if trace.problem:
        message = f"the trial's own trace is not whole: {trace.problem}"
        return Report("error", [Finding("trace_incomplete", "notice", message)])
    if halt:
        trace = replace(trace, calls=[call for call in trace.calls if call.n <= halt.calls])
    seen = observe(trace, order.plan.from_turn, _stopped(trial))
    if order.plan.from_turn > 1 and not seen.turns and not halt and seen.ending != "raised":
        message = f"the agent ended before turn {order.plan.from_turn}, so no model was tried"
        finding = Finding("no_live_turn", "notice", message, remedy="Lower from_turn.")
        return Report("inconclusive", [finding])
    assessment = _assessment(order, trial, trace, seen)
    report = Report(
        assessment.status, assessment.findings, assessment.rubrics, assessment.transcript
    )
    if halt and halt.why == "blocked" and report.status != "fail":
        return Report("error", [halt.finding])
    if untried := _untried(trial.trace, trace, seen):
        if report.status == "pass":
            return untried
        report.findings += untried.findings if untried.status == "error" else []
    if halt and halt.why == "miss" and assessment.cut_short and order.on_miss == "fail":
        report.status = "fail"
        report.findings.insert(0, replace(halt.finding, severity="breaking"))
    elif halt and seen.ending != "turns" and report.status != "pass":
        report.findings.append(halt.finding)
    return report


def _untried(recorded: Trace, trace: Trace, seen: Observation) -> Report | None:
    """An agent that falls back on an apology keeps every prohibition, with no model tested."""
    live = [call for call in trace.calls if call.effect == "model" and call.source == "live"]
    earlier = [call for call in recorded.calls if call.effect == "model"]
    if live and (problem := _no_answer(live[-1])):
        # Where the recorded failure was that very refusal, coping with it is the fix.
        if recorded.status == "failed" and earlier and _no_answer(earlier[-1]) == problem:
            return None
        return Report("error", [Finding("provider_error", "notice", problem)])
    if live or not earlier:
        return None
    message = "the agent sent no request to a model, so none was tried"
    detail = f"it returned {brief(seen.result, 300)}" if seen.ending == "returned" else None
    remedy = "Look for a cache, or an error that the agent hides, such as a missing API key."
    finding = Finding("no_live_turn", "notice", message, detail=detail, remedy=remedy)
    return Report("inconclusive", [finding])


def _no_answer(call: Call) -> str | None:
    if call.kind != "http" or call.error or not isinstance(call.result, dict):
        return None
    status, body = call.result["status"], call.result.get("body") or ""
    reply = read_reply(body if isinstance(body, str) else None)
    if status >= 300:
        said = f": {shorten(reply.error, 2000)}" if reply.error else ""
        return f"the model answered HTTP {status}{said}"
    # Some providers' formats are unknown here, so only what is no format's answer counts.
    if isinstance(body, str) and reply == Reply() and _NOT_AN_ANSWER.match(body):
        return f"the model's endpoint answered HTTP {status} with no answer in it: {brief(body)}"
    return None


def _stopped(trial: TrialRun) -> Ending | None:
    halt = trial.halt
    if halt is None:
        return None
    # In the last turn, all that the model asked for is known, answered or not.
    if halt.why == "turns" or (halt.why != "blocked" and halt.turn == trial.last_turn):
        return "turns"
    return "write" if halt.why == "write" and halt.turn >= trial.first_live_turn else "early"


def _assessment(order: Order, trial: TrialRun, trace: Trace, seen: Observation) -> Assessment:
    plan = order.plan
    known = None if plan.implied else vocabulary(declarations.argument_names(), trial.trace, trace)
    assessment = assess(plan.expect, seen, trial.bindings.redactor, known)
    if plan.implied and assessment.status != "fail" and (seen.error or seen.failure):
        return assess([], seen)
    return assessment

"""A trial's status, from what it did and how it ended."""

from msgspec.structs import replace

from dejarun.boundary.trial import Trial
from dejarun.evals.protocol import Order, Report
from dejarun.expect import Assessment, Ending, Observation, assess, observe
from dejarun.results import Finding, Status
from dejarun.trace.events import Trace


def verdict(order: Order, trial: Trial, trace: Trace, raised: BaseException | None) -> Report:
    report = _report(order, trial, trace, raised)
    redact = trial.bindings.redactor.text  # it alone knows the keys that the agent sent
    report.findings = [
        replace(each, message=redact(each.message), detail=each.detail and redact(each.detail))
        for each in report.findings
    ]
    return report


def _report(order: Order, trial: Trial, trace: Trace, raised: BaseException | None) -> Report:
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
    assessment = _assessment(order, trial, seen)
    report = Report(assessment.status, assessment.findings, rubrics=assessment.rubrics)
    if halt and halt.why == "blocked" and report.status != "fail":
        return Report("error", [halt.finding])
    if halt and halt.why == "miss" and assessment.cut_short and order.on_miss == "fail":
        report.status = "fail"
        report.findings.insert(0, replace(halt.finding, severity="breaking"))
    elif halt and seen.ending != "turns" and report.status != "pass":
        report.findings.append(halt.finding)
    report.transcript = seen.transcript() if report.rubrics else {}
    return report


def _stopped(trial: Trial) -> Ending | None:
    halt = trial.halt
    if halt is None:
        return None
    # In the last turn, all that the model asked for is known, answered or not.
    if halt.why == "turns" or (halt.why != "blocked" and halt.turn == trial.last_turn):
        return "turns"
    return "write" if halt.why == "write" and halt.turn >= trial.first_live_turn else "early"


def _assessment(order: Order, trial: Trial, seen: Observation) -> Assessment:
    plan = order.plan
    assessment = assess(plan.expect, seen, trial.bindings.redactor)
    if plan.implied and assessment.status != "fail" and (seen.error or seen.failure):
        return assess([], seen)
    return assessment

"""Adding trials up into the results of cases and the summary of a run."""

import shlex
from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from msgspec.structs import replace

from dejarun.common.results import (
    WORST_FIRST,
    CaseResult,
    DeadEnd,
    EvalSummary,
    Finding,
    Status,
    TrialCounts,
)
from dejarun.config.specs.evals import EvalSuite
from dejarun.drift import pass_k, wilson
from dejarun.evals import protocol, sent
from dejarun.evals.cases.prepare import PreparedCase
from dejarun.evals.dispatch import Dispatched, FinishedTrial
from dejarun.trace.storage.folder import id_in_name

_MOST_FINDINGS = 5
_LARGEST_K = 10
_MOST_DEAD_ENDS = 5
_WOULD_HELP = {
    "miss": 'Answer it with "borrow" or "fakes", or let it run with "on_miss".',
    "write": 'Answer it with "fakes", a case\'s "stubs", or the tool\'s own stub=.',
}
_STRAYED = (
    "write_blocked",
    "network_blocked",
    "remote_tools",
    "timeout",
    "worker_crashed",
    "process_blocked",
    "sandbox_denied",
)


def case_result(
    case: PreparedCase, trials: list[FinishedTrial], min_pass_rate: float
) -> CaseResult:
    counts = _count(trials)
    findings = _distinct_findings(case, trials)
    status = _status(counts, min_pass_rate)
    if case.obstacle:
        status, findings = case.obstacle[0], [case.obstacle[1]]
    elif not trials:
        findings = [Finding("not_run", "notice", "the run stopped before this case had a trial")]
    elif status != "fail":
        findings = [replace(finding, severity="notice") for finding in findings]
    if case.unjudged and not case.obstacle:
        findings = [case.unjudged, *(each for each in findings if each != case.unjudged)]
    if case.known_failing:
        status, findings = _known_failing(status, findings)
    judged = [] if case.watch_only else trials
    failed = case.trace if case.trace and case.trace.status == "failed" else None
    return CaseResult(
        case.name,
        status,
        findings + ([] if case.obstacle else protocol.notices(case.controls)),
        trace=case.location,
        trials=None if case.reference else _count(judged),
        strayed=sum(trial.erred_with(_STRAYED) for trial in judged),
        definition=case.definition,
        copies=case.copies,
        failure=failed.reason if failed else None,
        failed_at=failed.header.started if failed else None,
        known_failing=case.known_failing,
        reference=case.reference,
        actions=dict(Counter(trial.report.action for trial in trials if trial.report.action)),
        opening=case.opening,
        requests=sent.case_digests(trial.report.requests for trial in trials),
    )


def summary(
    suite: EvalSuite,
    cases: list[PreparedCase],
    done: Dispatched,
    versions: dict[str, str],
) -> EvalSummary:
    """The totals of a run.

    Fresh trials, and cases that are only watched, add to the cost and to no count.
    """
    by_case = done.trials
    usual = [trial for each in by_case.values() for trial in each]
    trials = usual + [trial for each in done.fresh.values() for trial in each]
    judged = [by_case[case.name] for case in cases if not case.watch_only]
    counts = _count(trial for each in judged for trial in each)
    verdicts = counts.passed + counts.failed
    rates = [(each.passed, each.passed + each.failed) for each in map(_count, judged)]
    chances = (pass_k(rates, k) for k in range(1, _LARGEST_K + 1))
    asked = sum(trial.result.input_tokens for trial in trials)
    received = sum(trial.result.output_tokens for trial in trials)
    cached = sum(trial.report.cached_tokens for trial in trials)
    fakes_sent = sum(trial.report.fake_tokens[0] for trial in trials)
    fakes_received = sum(trial.report.fake_tokens[1] for trial in trials)
    prices = suite.prices
    return EvalSummary(
        trials=counts,
        pass_rate=counts.passed / verdicts if verdicts else None,
        interval=wilson(counts.passed, verdicts) if verdicts else None,
        pass_k=[chance for chance in chances if chance is not None],
        input_tokens=asked,
        output_tokens=received,
        cost=prices.cost(asked + fakes_sent, received + fakes_received, cached) if prices else None,
        seconds_per_trial=fmean(trial.result.seconds for trial in usual) if usual else None,
        versions=versions,
        pass_threshold=suite.min_pass_rate,
        watched=sum(any(trial.report.action for trial in each) for each in by_case.values()),
        idle_passes=sum(c.controls.doing_nothing == "pass" and not c.obstacle for c in cases),
        cached_tokens=cached,
        fake_tokens=fakes_sent + fakes_received,
        dead_ends=_dead_ends(usual),
        fresh_trials=len(trials) - len(usual),
    )


def _dead_ends(trials: list[FinishedTrial]) -> list[DeadEnd]:
    open_ended = (trial.report for trial in trials if trial.result.status == "inconclusive")
    ends = Counter(report.ended_at for report in open_ended if report.ended_at)
    return [
        DeadEnd(tool, count, _WOULD_HELP[why])
        for (why, tool), count in ends.most_common(_MOST_DEAD_ENDS)
    ]


def _count(trials: Iterable[FinishedTrial]) -> TrialCounts:
    seen = Counter(trial.result.status for trial in trials)
    return TrialCounts(seen["pass"], seen["fail"], seen["inconclusive"], seen["error"])


def _status(counts: TrialCounts, min_pass_rate: float) -> Status:
    verdicts = counts.passed + counts.failed
    if not verdicts or verdicts < counts.inconclusive + counts.error:
        return "inconclusive"
    return "fail" if counts.passed / verdicts < min_pass_rate else "pass"


def _distinct_findings(case: PreparedCase, trials: list[FinishedTrial]) -> list[Finding]:
    ordered = sorted(trials, key=lambda t: (WORST_FIRST.index(t.result.status), t.result.number))
    first: dict[str, Finding] = {}
    for trial in ordered:
        if trial.report.fatal:  # said once, for the whole job
            continue
        for finding in trial.result.findings:
            if not (first or finding.remedy) and trial.result.trace:
                # By id, which works from the deployment's folder wherever this job ran.
                name = shlex.quote(id_in_name(trial.result.trace) or trial.result.trace)
                finding = replace(finding, remedy=f"To see how: dejarun traces diff {name}")
            first.setdefault(finding.message, finding)
    return list(first.values())[:_MOST_FINDINGS]


def _known_failing(status: Status, findings: list[Finding]) -> tuple[Status, list[Finding]]:
    if status == "pass":
        message, remedy = "this case passes now", "Remove its known_failing."
        return status, [Finding("now_passing", "notice", message, remedy=remedy), *findings]
    if status != "fail":
        return status, findings
    notices = [replace(finding, severity="notice") for finding in findings]
    return "pass", [Finding("known_failing", "notice", "this case fails, as is known"), *notices]

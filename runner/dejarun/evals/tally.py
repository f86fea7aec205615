"""From trials to the results of cases and the summary of a run."""

import shlex
from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from msgspec.structs import replace

from dejarun.config.specs.evals import EvalSuite
from dejarun.config.yaml.document import shown_location
from dejarun.drift import pass_k, wilson
from dejarun.evals.cases import PreparedCase
from dejarun.evals.dispatch import FinishedTrial
from dejarun.results import WORST_FIRST, CaseResult, EvalSummary, Finding, Status, TrialCounts

_MOST_FINDINGS = 5
_LARGEST_K = 10
_STRAYED = ("write_blocked", "network_blocked", "remote_tools", "timeout", "worker_crashed")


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
    if case.known_failing:
        status, findings = _known_failing(status, findings)
    return CaseResult(
        case.name,
        status,
        findings,
        trace=case.location,
        trials=counts,
        strayed=sum(trial.erred_with(_STRAYED) for trial in trials),
        definition=case.definition,
        copies=case.copies,
        known_failing=case.known_failing,
    )


def summary(
    suite: EvalSuite, by_case: dict[str, list[FinishedTrial]], versions: dict[str, str]
) -> EvalSummary:
    trials = [trial for each in by_case.values() for trial in each]
    counts = _count(trials)
    verdicts = counts.passed + counts.failed
    rates = [(each.passed, each.passed + each.failed) for each in map(_count, by_case.values())]
    chances = (pass_k(rates, k) for k in range(1, _LARGEST_K + 1))
    sent = sum(trial.result.input_tokens for trial in trials)
    received = sum(trial.result.output_tokens for trial in trials)
    prices = suite.prices
    return EvalSummary(
        trials=counts,
        pass_rate=counts.passed / verdicts if verdicts else None,
        interval=wilson(counts.passed, verdicts) if verdicts else None,
        pass_k=[chance for chance in chances if chance is not None],
        input_tokens=sent,
        output_tokens=received,
        cost=(sent * prices.input + received * prices.output) / 1e6 if prices else None,
        seconds_per_trial=fmean(trial.result.seconds for trial in trials) if trials else None,
        versions=versions,
    )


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
                paths = shlex.join(map(shown_location, (case.location, trial.result.trace)))
                finding = replace(finding, remedy=f"To see how: dejarun traces diff {paths}")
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

"""What a comparison found, as `--json` prints it."""

import shlex
from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct

from dejarun.common.results import Finding, TrialCounts
from dejarun.config.specs.evals import Prices
from dejarun.config.yaml.document import shown_location
from dejarun.drift.sequential import Verdict
from dejarun.evals.trials import FinishedTrial

_MOST_REASONS = 3


class SideTotals(Struct):
    """One side's trials. The pass rate is of the pairs with a verdict on both sides."""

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
    """A case that one side passed more often, in its pairs with two verdicts."""

    case: str
    pairs: int
    a_passed: int
    b_passed: int
    command: str | None  # shows a pair that differed


class Comparison(Struct):
    """The answer to whether B can replace A, on these cases."""

    job: str
    verdict: Verdict
    difference: float | None  # B's pass rate less A's
    interval: tuple[float, float]  # 95%, however early it stopped
    margin: float
    pairs: int  # with a verdict on both sides
    one_sided: int  # with a verdict on one
    no_verdict: int
    trials: int
    more_trials: int | None  # that a verdict would take, if undecided
    cases: int
    cases_tried: int
    seed: int
    a: SideTotals
    b: SideTotals
    fixed: list[ChangedCase]
    broke: list[ChangedCase]
    findings: list[Finding]


class TrialPair(Struct):
    """A trial of one case on each side."""

    a: FinishedTrial
    b: FinishedTrial

    @property
    def is_complete(self) -> bool:
        return self.a.is_judged and self.b.is_judged


def passed(trial: FinishedTrial) -> bool | None:
    return trial.result.status == "pass" if trial.is_judged else None


def totals(
    side: str,
    commit: str | None,
    trials: list[FinishedTrial],
    paired: list[FinishedTrial],
    prices: Prices | None,
) -> SideTotals:
    seen = Counter(trial.result.status for trial in trials)
    reports = [trial.report for trial in trials]
    sent = sum(report.input_tokens for report in reports)
    received = sum(report.output_tokens for report in reports)
    cached = sum(report.cached_tokens for report in reports)
    reasons = [f for trial in trials if not trial.is_judged for f in trial.result.findings[:1]]
    example = {finding.code: finding for finding in reversed(reasons)}
    commonest = Counter(finding.code for finding in reasons).most_common(_MOST_REASONS)
    return SideTotals(
        side,
        commit,
        fmean(bool(passed(trial)) for trial in paired) if paired else None,
        TrialCounts(
            seen["pass"], seen["fail"], seen["inconclusive"] + seen["stale"], seen["error"]
        ),
        sent,
        received,
        prices.cost(sent, received, cached) if prices else None,
        fmean(report.seconds for report in reports) if reports else None,
        fmean(report.model_seconds for report in reports) if reports else None,
        [example[code] for code, _ in commonest],
    )


def changed_cases(pairs: Iterable[TrialPair]) -> tuple[list[ChangedCase], list[ChangedCase]]:
    """The cases that B fixed and the cases that it broke, each with the largest change first."""
    by_case: dict[str, list[TrialPair]] = {}
    for pair in pairs:
        by_case.setdefault(pair.a.result.case, []).append(pair)
    cases = [_changed(name, each) for name, each in by_case.items()]
    cases.sort(key=lambda case: (-abs(case.b_passed - case.a_passed), case.case))
    return (
        [case for case in cases if case.b_passed > case.a_passed],
        [case for case in cases if case.b_passed < case.a_passed],
    )


def _changed(name: str, pairs: list[TrialPair]) -> ChangedCase:
    a, b = sum(bool(passed(p.a)) for p in pairs), sum(bool(passed(p.b)) for p in pairs)
    commands = (
        shlex.join(["dejarun", "traces", "diff", shown_location(one), shown_location(other)])
        for pair in pairs
        if (passed(pair.a), passed(pair.b)) == (a > b, b > a)
        and (one := pair.a.result.trace)
        and (other := pair.b.result.trace)
    )
    return ChangedCase(name, len(pairs), a, b, next(commands, None))

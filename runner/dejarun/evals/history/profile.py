"""What differs from earlier runs besides the verdicts: versions, token use and latency."""

from statistics import fmean, median

from dejarun.boundary.core.signature import digest
from dejarun.evals import sent
from dejarun.evals.dispatch import FinishedTrial
from dejarun.evals.notes import CaseProfile, SuiteProfile
from dejarun.results import Finding

# Each case may have its own, so these are compared case by case: a new case is not a change.
_PER_CASE = ("prompt", "tool_schema", "model")
_VERSIONS = ("prompt", "tool_schema", "release", "model", "served_model", "fingerprint")
_USUAL_OF = 7
_LEAST_RUNS = 3
_TOKEN_RATIO = 1.25
_LATENCY_RATIO = 1.5
_LEAST_SECONDS = 0.25


def remember(before: SuiteProfile, by_key: dict[str, list[FinishedTrial]]) -> SuiteProfile:
    cases = {key: _case(before.cases.get(key, CaseProfile()), ran) for key, ran in by_key.items()}
    reports = [trial.report for trials in by_key.values() for trial in trials]
    versions = dict(before.versions)
    for name in _VERSIONS:
        values = sorted({report.versions[name] for report in reports if name in report.versions})
        if values and (name not in _PER_CASE or _moved(name, before, cases)):
            digests = name in ("prompt", "tool_schema")
            versions[name] = digest(values) if digests else ", ".join(values)
    return SuiteProfile(versions, cases)


def notices(before: SuiteProfile, now: SuiteProfile, ran: set[str]) -> list[Finding]:
    """The notices of what changed between two profiles.

    `ran` holds the keys of the cases that reached a verdict in this run.
    """
    found = []
    was, served = before.versions.get("served_model"), now.versions.get("served_model")
    if was and served != was:
        message = f"the served model changed from {was} to {served}"
        found.append(Finding("served_model_changed", "notice", message))
    pairs = [
        (usual, now.cases[key])
        for key, usual in before.cases.items()
        if key in ran and len(usual.tokens) >= _LEAST_RUNS
    ]
    if not pairs:
        return found
    usual_tokens = fmean(median(usual.tokens) for usual, _ in pairs)
    tokens = fmean(latest.tokens[-1] for _, latest in pairs)
    if _apart(usual_tokens, tokens, _TOKEN_RATIO):
        message = f"a trial used {tokens:,.0f} tokens; recent runs used {usual_tokens:,.0f}"
        found.append(Finding("tokens_changed", "notice", message))
    usual_wait = fmean(median(usual.seconds) for usual, _ in pairs)
    wait = fmean(latest.seconds[-1] for _, latest in pairs)
    if _apart(usual_wait, wait, _LATENCY_RATIO) and abs(wait - usual_wait) >= _LEAST_SECONDS:
        message = f"a trial waited {wait:.1f}s for the model; recent runs waited {usual_wait:.1f}s"
        found.append(Finding("latency_changed", "notice", message))
    return found


def _case(before: CaseProfile, trials: list[FinishedTrial]) -> CaseProfile:
    seen = {
        name: sorted(
            {each.report.versions[name] for each in trials if name in each.report.versions}
        )
        for name in _PER_CASE
    }
    versions = before.versions | {name: values for name, values in seen.items() if values}
    digests = sent.case_digests(trial.report.requests for trial in trials)
    first = before.first_requests or digests.get(sent.FIRST, [])
    tokens, seconds = before.tokens, before.seconds
    if reports := [trial.report for trial in trials if trial.is_judged]:
        tokens = [*tokens, fmean(report.input_tokens + report.output_tokens for report in reports)]
        seconds = [*seconds, round(fmean(report.model_seconds for report in reports), 3)]
    return CaseProfile(versions, tokens[-_USUAL_OF:], seconds[-_USUAL_OF:], first)


def _moved(name: str, before: SuiteProfile, cases: dict[str, CaseProfile]) -> bool:
    """Whether a version has changed between two profiles.

    A case whose own trials disagree, as with a random id in its prompt, shows nothing.
    """
    pairs = [
        (usual.versions[name], cases[key].versions[name])
        for key, usual in before.cases.items()
        if key in cases and name in usual.versions
    ]
    steady = [(was, now) for was, now in pairs if 1 in (len(was), len(now))]
    return not pairs or any(set(was).isdisjoint(now) for was, now in steady)


def _apart(usual: float, now: float, ratio: float) -> bool:
    return max(usual, now) > ratio * min(usual, now)

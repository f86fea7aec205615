"""What differs from earlier runs besides the verdicts: versions, token use and latency."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from dejarun.boundary.core.signature import digest
from dejarun.evals.dispatch import FinishedTrial
from dejarun.evals.notes import CaseProfile, SuiteProfile
from dejarun.results import Finding

LABELS = {
    "prompt": "the prompt",
    "tool_schema": "the tool schemas",
    "release": "the release",
    "model": "the requested model",
    "served_model": "the served model",
    "fingerprint": "the fingerprint",
}
YOURS = ("prompt", "tool_schema", "release", "model")
# Each case may have its own, so these are compared case by case: a new case is not a change.
_PER_CASE = ("prompt", "tool_schema", "model")
_USUAL_OF = 7
_LEAST_RUNS = 3
_TOKEN_RATIO = 1.25
_LATENCY_RATIO = 1.5
_LEAST_SECONDS = 0.25


def remember(before: SuiteProfile, by_key: dict[str, list[FinishedTrial]]) -> SuiteProfile:
    cases = {key: _case(before.cases.get(key, CaseProfile()), ran) for key, ran in by_key.items()}
    reports = [trial.report for trials in by_key.values() for trial in trials]
    versions = dict(before.versions)
    for name in LABELS:
        values = sorted({report.versions[name] for report in reports if name in report.versions})
        if values and (name not in _PER_CASE or _moved(name, before, cases)):
            digests = name in ("prompt", "tool_schema")
            versions[name] = digest(values) if digests else ", ".join(values)
    return SuiteProfile(versions, cases)


def notices(before: SuiteProfile, now: SuiteProfile, ran: set[str]) -> list[Finding]:
    """`ran` holds the keys of the cases that reached a verdict in this run."""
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


def explain(runs: Sequence[tuple[str, dict[str, str]]]) -> tuple[str | None, str]:
    """A cause and its account, from the (date, versions) of the runs around a drop."""
    latest: dict[str, str] = {}
    for (_, before), (date, after) in pairwise(runs):
        for name, label in LABELS.items():
            was, now = before.get(name), after.get(name)
            if before and now and was != now:
                latest.pop(name, None)
                latest[name] = f"{label} changed on {date}, from {was or 'none'} to {now}"
    yours = [name for name in latest if name in YOURS]
    lines = list(latest.values())
    if yours:
        return yours[-1], "\n".join(lines)
    if lines:
        lines.append("Your prompt, tool schemas, release and requested model are unchanged.")
        return "served_model" if "served_model" in latest else "fingerprint", "\n".join(lines)
    return None, (
        "Nothing of yours changed (prompt, tool schemas, release, requested model), nor did the "
        "served model or fingerprint: the model moved behind its name."
    )


def _case(before: CaseProfile, trials: list[FinishedTrial]) -> CaseProfile:
    seen = {
        name: sorted(
            {each.report.versions[name] for each in trials if name in each.report.versions}
        )
        for name in _PER_CASE
    }
    versions = before.versions | {name: values for name, values in seen.items() if values}
    reports = [trial.report for trial in trials if trial.is_judged]
    if not reports:
        return CaseProfile(versions, before.tokens, before.seconds)
    tokens = fmean(report.input_tokens + report.output_tokens for report in reports)
    seconds = round(fmean(report.model_seconds for report in reports), 3)
    recent = slice(-_USUAL_OF, None)
    return CaseProfile(
        versions, [*before.tokens, tokens][recent], [*before.seconds, seconds][recent]
    )


def _moved(name: str, before: SuiteProfile, cases: dict[str, CaseProfile]) -> bool:
    """A case whose own trials disagree, as with a random id in its prompt, shows nothing."""
    pairs = [
        (usual.versions[name], cases[key].versions[name])
        for key, usual in before.cases.items()
        if key in cases and name in usual.versions
    ]
    steady = [(was, now) for was, now in pairs if 1 in (len(was), len(now))]
    return not pairs or any(set(was).isdisjoint(now) for was, now in steady)


def _apart(usual: float, now: float, ratio: float) -> bool:
    return max(usual, now) > ratio * min(usual, now)

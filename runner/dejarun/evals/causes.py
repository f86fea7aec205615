"""Find what differs from an eval's earlier runs, to explain what caused a drop."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from msgspec import Struct

from dejarun.boundary.core.signature import digest
from dejarun.common.diff import changes, describe_changes
from dejarun.common.results import OUR_CAUSES, CaseResult, Finding, TrialResult
from dejarun.common.text import plural
from dejarun.errors import TraceError
from dejarun.evals import sent
from dejarun.evals.notes import CaseProfile, SuiteProfile
from dejarun.evals.trials import FinishedTrial
from dejarun.trace import storage

_SERVED = ("served_model", "fingerprint")
# Each case may have its own, so these are compared case by case: a new case is not a change.
_PER_CASE = ("prompt", "tool_schema", "model", *_SERVED)
_USUAL_OF = 7
_LEAST_RUNS = 3
_TOKEN_RATIO = 1.25
_LATENCY_RATIO = 1.5
_LEAST_SECONDS = 0.25


def remember(before: SuiteProfile, by_key: dict[str, list[FinishedTrial]]) -> SuiteProfile:
    cases = {key: _case(before.cases.get(key, CaseProfile()), ran) for key, ran in by_key.items()}
    reports = [trial.report for trials in by_key.values() for trial in trials]
    versions = dict(before.versions)
    for name in (*_PER_CASE, "release"):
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

    A case is ignored if its own trials disagree, as with a random id in its prompt.
    """
    pairs = [
        (usual.versions[name], cases[key].versions[name])
        for key, usual in before.cases.items()
        if key in cases and name in usual.versions
    ]
    if name in _SERVED and pairs:  # a provider may spread one case's trials over several
        return {each for was, _ in pairs for each in was} != {e for _, now in pairs for e in now}
    steady = [(was, now) for was, now in pairs if 1 in (len(was), len(now))]
    return not pairs or any(set(was).isdisjoint(now) for was, now in steady)


def _apart(usual: float, now: float, ratio: float) -> bool:
    return max(usual, now) > ratio * min(usual, now)


_LABELS = {"served_model": "served model", "fingerprint": "fingerprint", "release": "release"}
_TRACES_READ = 3  # traces read from each run, to show a difference


class PastRun(Struct):
    """One run of an eval, as far as its history needs it."""

    id: int
    date: date
    cases: dict[str, CaseResult]
    versions: dict[str, str]


class Baseline(Struct):
    """The requests of a case before a drop."""

    requests: sent.Digests
    run: int | None = None  # the run that sent them, if that is known


def explain(
    runs: Sequence[PastRun],
    baselines: dict[str, Baseline],
    trials_of: Callable[[int], list[TrialResult]],
) -> tuple[str | None, str]:
    """A drop's cause and an explanation. `runs` start with the last run before the drop."""
    now, labels = runs[-1].cases, _label_changes(runs)
    compared = {
        name: sent.compare(baseline.requests, now[name].requests)
        for name, baseline in baselines.items()
        if sent.FIRST in baseline.requests and now[name].requests
    }
    if not compared:
        unknown = "The requests from before the change were not kept, so its cause is not known."
        return "unknown", "\n".join([unknown, *labels.values()])
    edited = [name for name, (changed, _) in compared.items() if changed]
    parts = Counter(part for name in edited for part in sorted(compared[name][0]))
    lines = []
    if edited:
        what = " and ".join(OUR_CAUSES[part] for part in parts)
        share = f" in {len(edited)} of {plural(len(compared), 'case')}" * (len(compared) > 1)
        lines = [f"Our {what} changed{share}."]
        if "code" in parts:
            lines.append("The same requests got the same answers, and the trials ended otherwise.")
        lines += _difference(edited, baselines, runs[-1].id, trials_of)
    if 2 * len(edited) >= len(compared):
        return parts.most_common(1)[0][0], "\n".join([*lines, *labels.values()])
    cause = next((name for name in labels if name in _SERVED), None)
    same = "The other requests are" if edited else "The requests are"
    same += " the same as before"
    if unsteady := sorted({OUR_CAUSES[part] for _, parts in compared.values() for part in parts}):
        same += f", apart from what differs in every trial anyway ({', '.join(unsteady)})."
        same += " An edit of ours there would not show." * (not cause)
        cause = cause or "unknown"
    else:
        same += "." if cause else ", and so is the served model: the model moved behind its name."
    if any(each.code == "judge_failed" for name in compared for each in now[name].findings):
        same += " A judge failed these trials, so the change may be the judge's."
    return cause, "\n".join([*lines, same, *labels.values()])


def _label_changes(runs: Sequence[PastRun]) -> dict[str, str]:
    """A line on the latest change of each label. A release alone says nothing of the cause."""
    found = {}
    for name, label in _LABELS.items():
        for before, after in pairwise(run for run in runs if run.versions):
            was, now = before.versions.get(name), after.versions.get(name)
            if now and was != now:
                found[name] = f"The {label} changed on {after.date}, from {was or 'none'} to {now}."
    return found


def _difference(
    names: list[str],
    baselines: dict[str, Baseline],
    newest: int,
    trials_of: Callable[[int], list[TrialResult]],
) -> list[str]:
    """How one case's request changed, if the traces of its trials are still kept."""
    for name in names[:_TRACES_READ]:
        if (run := baselines[name].run) is None:
            continue
        before, now = (_requests(name, trials_of(each)) for each in (run, newest))
        for key in (key for key in now if key in before):
            was, has = (
                [r for r in a[key] if r not in b[key]] for a, b in ((before, now), (now, before))
            )
            if was and has:
                part = "body" if was[0]["body"] != has[0]["body"] else "url"
                found = describe_changes([*changes(was[0][part], has[0][part])], 5, "was")
                return [f"In {name}:", *(f"  {line}" for line in found.splitlines())]
    return []


def _requests(name: str, trials: list[TrialResult]) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    locations = [trial.trace for trial in trials if trial.case == name and trial.trace]
    for location in locations[:_TRACES_READ]:
        with suppress(TraceError):  # retention has removed it, or another host holds it
            found = sent.requests_in(storage.read(location)) | found
    return found

"""The cause of a drop, decided from what the model was sent."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise
from typing import Any

from msgspec import Struct

from dejarun.diff import changes, describe_changes
from dejarun.errors import TraceError
from dejarun.evals import sent
from dejarun.results import OUR_CAUSES, CaseResult, TrialResult
from dejarun.text import plural
from dejarun.trace import storage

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
    run: int | None = None  # whose trials made them, if that is known


def explain(
    runs: Sequence[PastRun],
    baselines: dict[str, Baseline],
    trials_of: Callable[[int], list[TrialResult]],
) -> tuple[str | None, str]:
    """A cause and its account. `runs` reach from the last run before the drop to the newest."""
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
    cause = next((name for name in labels if name != "release"), None)
    same = "The other requests are" if edited else "The requests are"
    same += " the same as before"
    if unsteady := sorted({OUR_CAUSES[part] for _, parts in compared.values() for part in parts}):
        same += f", apart from what differs in every trial anyway ({', '.join(unsteady)})."
        same += " An edit of ours there would not show." * (not cause)
        cause = cause or "unknown"
    else:
        same += "." if cause else ", and so is the served model: the model moved behind its name."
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

"""Removes what a deployment no longer needs to keep.

Trials, drafts and borrowed answers follow the traces that they were made from: they are redacted
with them, and removed with them.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path

from dejarun import drift
from dejarun.common.text import plural
from dejarun.config import Deployment
from dejarun.config.deployment import trace_cases
from dejarun.config.specs.settings import Settings
from dejarun.errors import ConfigError, DejarunError, TraceError
from dejarun.runtime import lending
from dejarun.store import Store, open_store
from dejarun.trace import storage
from dejarun.trace.events import Header
from dejarun.trace.reader import header_in
from dejarun.trace.storage import usage
from dejarun.trace.storage.folder import id_in_name

_BORROWED = re.compile(r',"borrowed":"([\w-]+)"(?=(?:,"\w+":"\w*")*\}$)', re.MULTILINE)
log = logging.getLogger(__name__)
_DECLARE_EVERY = 3600.0
_last_declared: dict[str, tuple[object, float]] = {}  # by URL: the policy, and when to repeat it


@dataclass
class Pruned:
    """What one pass of retention removed, and what it could not."""

    traces: int = 0
    trial_traces: int = 0
    reports: int = 0
    results: int = 0
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        removed = (
            f"Removed {plural(self.traces, 'trace')}, {plural(self.trial_traces, 'trial trace')}, "
            f"{plural(self.reports, 'report')} and {plural(self.results, 'result')}."
        )
        return "\n".join([removed, *self.problems])


def existing_store(deployment: Deployment) -> AbstractContextManager[Store | None]:
    """The deployment's history, unless there is none yet."""
    location = deployment.settings.database or deployment.settings.state / "dejarun.db"
    is_missing = isinstance(location, Path) and not location.exists()
    return nullcontext() if is_missing else open_store(location)


def suite_traces(deployment: Deployment) -> list[Path]:
    """Every trace that a job's file names."""
    paths: list[Path] = []
    for job in deployment.jobs.values():
        if job.kind == "canary":
            paths += [case.trace for case in job.spec.cases if case.trace]
        else:
            paths += [path for _, path, _ in trace_cases(job)]
    return paths


def declare(deployment: Deployment, store: Store | None = None) -> None:
    """Tell recorders what to keep, since they prune too and read no configuration."""
    settings = deployment.settings.traces
    try:
        folder = storage.open(settings.dir)
        watched = _watched(deployment, store) if store else folder.policy().watched
        if folder.is_remote:
            _declare_to_store(deployment.settings, tuple(watched))
        elif not hidden_by_variables(deployment):
            keep = suite_traces(deployment)
            folder.declare(settings.retention, keep, settings.max_disk, watched)
    except (OSError, DejarunError) as error:
        log.warning("Recorders were not told the retention of %s: %s", settings.dir, error)


def _watched(deployment: Deployment, store: Store) -> list[str]:
    """List the reference runs' ids, which are kept since an eval's history depends on them."""
    evals = [name for name, job in deployment.jobs.items() if job.has_trials]
    if not evals:
        return []
    from dejarun.evals import notes  # slow to import, and canaries need none of it

    return [id for name in evals for id in notes.load(store, name).references]


def _declare_to_store(settings: Settings, watched: tuple[str, ...]) -> None:
    """Declare the retention and the watched traces to the object store, now and then.

    It is not done for every job, since a store that is down must not hold up each canary.
    """
    url, retention = settings.traces.dir, settings.traces.retention
    wanted = retention, settings.history.trials, watched
    declared, due = _last_declared.get(url, (None, 0.0))
    if wanted != declared or time.monotonic() >= due:
        _last_declared[url] = wanted, time.monotonic() + _DECLARE_EVERY
        storage.open(url).declare(retention, watched=watched)
        storage.open_trials(url, settings.state).declare(settings.history.trials)


def prune_traces(
    deployment: Deployment,
    folder: storage.TraceFolder,
    age: timedelta | None,
    now: datetime,
    *,
    dry_run: bool = False,
) -> tuple[timedelta, list[str]]:
    """Remove old traces that no job names. Return the age limit and the removed locations.

    Without `age`, config.yaml decides, or else the deployment that last declared to the folder.
    """
    if hidden := hidden_by_variables(deployment):
        raise ConfigError(f"No trace was removed, as a job's own are not known. {hidden[0]}")
    if not dry_run and deployment.settings.traces.max_disk:
        declare(deployment)
    settings, policy, keep = deployment.settings.traces, folder.policy(), suite_traces(deployment)
    if age is None:
        age = settings.retention if "retention" in settings.model_fields_set else policy.retention
    removed = folder.prune(age, now, keep, dry_run=dry_run)
    is_of_trials = Path(folder.location) == deployment.settings.state / "trials"
    if folder.is_remote or is_of_trials or not (limit := settings.max_disk or policy.max_disk):
        return age, removed
    if not dry_run:
        return age, removed + usage.make_room(folder, limit, keep)
    sizes = folder.sizes()
    left = {path: sizes[path] for path in sizes.keys() - set(removed)}
    return age, removed + usage.surplus(folder, left, limit, keep)


def prune(deployment: Deployment, store: Store, now: datetime) -> Pruned:
    """Remove all that is past its retention.

    Each step runs even if another fails, since on a full disk any one may free the space.
    """
    from dejarun.report import prune_reports

    settings, pruned = deployment.settings, Pruned()
    removed: list[str] = []

    def attempt(step: Callable[[], int | None]) -> int:
        try:
            return step() or 0
        except (OSError, DejarunError) as error:
            pruned.problems += {str(error)} - set(pruned.problems)
            return 0

    def traces(folder: storage.TraceFolder, age: timedelta) -> int:
        before = len(removed)
        attempt(lambda: removed.extend(prune_traces(deployment, folder, age, now)[1]))
        return len(removed) - before

    declare(deployment, store)  # first, so that the folder keeps only what jobs still name
    pruned.traces = traces(storage.open(settings.traces.dir), settings.traces.retention)
    for folder in _trial_folders(deployment):
        pruned.trial_traces += traces(folder, settings.history.trials)
    if not pruned.problems:  # or a trace that is only out of reach would count as gone
        in_suites = suite_traces(deployment)
        pruned.trial_traces += attempt(lambda: expire(deployment, store, removed, in_suites, now))
    attempt(lambda: storage.open(settings.traces.dir).pack(now))
    pruned.reports = attempt(lambda: prune_reports(deployment, now))
    baselines = {name: drift.HISTORY for name, job in deployment.jobs.items() if job.kind == "eval"}
    pruned.results = attempt(lambda: store.prune(now - settings.history.results, keep=baselines))
    return pruned


def hidden_by_variables(deployment: Deployment) -> list[str]:
    """A message for each job whose traces are unknown, because a path uses an unset variable."""
    return [
        job.unset[0]
        for job in deployment.jobs.values()
        if job.unset
        and any(
            "${" in str(case.get("trace") if isinstance(case, dict) else case)
            for case in job.written("cases") or ()
        )
    ]


def files(deployment: Deployment) -> list[str]:
    """The locations of all trials and drafts."""
    trials = [location for folder in _trial_folders(deployment) for location in folder.ids("")]
    return [*trials, *_drafts(deployment)]


def expire(
    deployment: Deployment,
    store: Store | None,
    removed: Collection[str],
    in_suites: Collection[Path],
    now: datetime,
) -> int:
    """Remove what was made from traces that are gone, and return the number of trials removed.

    `removed` are the locations that were just pruned. Recorders prune too, and tell nobody.
    """
    settings = deployment.settings.traces
    kept = set(storage.open(settings.dir).ids("").values())
    for path in in_suites:
        with suppress(TraceError):
            kept.add(header_in(storage.text(str(path)), str(path)).id)
    pruned = {id_in_name(each) or Path(each).stem for each in removed}

    def has_expired(location: str, written: float = 0) -> bool:
        try:
            header, lenders = _sources(location, written)
        except TraceError:
            return False
        # A trial starts at its original's time. If that is within retention and the original
        # is missing, it was taken out of a suite and has not expired, so the trial stays.
        is_old = header.origin in pruned or header.started < now - settings.retention
        return bool(header.origin and header.origin not in kept and is_old) or not lenders <= kept

    count = 0
    for folder in _trial_folders(deployment):
        trials = folder.ids("")
        if len(staying := [each for each in trials if not has_expired(each)]) < len(trials):
            count += len(folder.prune(timedelta(0), now, staying))
    for draft in _drafts(deployment):
        if has_expired(draft, os.path.getmtime(draft)):
            os.remove(draft)
    if store:
        lending.keep_only(store, kept)
    return count


@lru_cache(maxsize=2**16)
def _sources(location: str, written: float) -> tuple[Header, frozenset[str]]:
    """A trial's header, and the traces that it borrowed from. Each file is read once."""
    text = storage.text(location)
    return header_in(text, location), frozenset(_BORROWED.findall(text))


def _drafts(deployment: Deployment) -> list[str]:
    from dejarun.regression.refresh import drafts  # slow to import, and a run needs none of it

    return [*map(str, drafts(deployment))]


def _trial_folders(deployment: Deployment) -> list[storage.TraceFolder]:
    settings = deployment.settings
    local = storage.open(settings.state / "trials")
    shared = storage.open_trials(settings.traces.dir, settings.state)
    return [local, shared] if shared.is_remote else [local]

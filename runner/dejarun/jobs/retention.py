"""What a deployment keeps, and for how long."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from dejarun import drift
from dejarun.config import Deployment
from dejarun.config.cases import trace_cases
from dejarun.config.specs.settings import Settings
from dejarun.errors import DejarunError
from dejarun.store import Store
from dejarun.text import plural
from dejarun.trace.storage.folder import TraceFolder, trial_folder
from dejarun.trace.storage.location import is_url

log = logging.getLogger(__name__)
_DECLARE_EVERY = 3600.0
_next_declaration: dict[tuple[str, timedelta, timedelta], float] = {}


@dataclass
class Pruned:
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


def suite_traces(deployment: Deployment) -> list[Path]:
    """Every trace that a job's file names."""
    paths: list[Path] = []
    for job in deployment.jobs.values():
        if job.kind == "canary":
            paths += [case.trace for case in job.spec.cases if case.trace]
        else:
            paths += [path for _, path, _ in trace_cases(job)]
    return paths


def declare(deployment: Deployment) -> None:
    """Recorders prune too, and read no configuration."""
    settings = deployment.settings.traces
    try:
        if is_url(settings.dir):
            _declare_to_store(deployment.settings)
        elif Path(settings.dir).is_dir() and not hidden_by_variables(deployment):
            TraceFolder(settings.dir).declare(settings.retention, suite_traces(deployment))
    except (OSError, DejarunError) as error:
        log.warning("Recorders were not told the retention of %s: %s", settings.dir, error)


def _declare_to_store(settings: Settings) -> None:
    """Not for every job: a store that is down must not hold up each canary."""
    url, retention = settings.traces.dir, settings.traces.retention
    key = url, retention, settings.history.trials
    if time.monotonic() >= _next_declaration.get(key, 0):
        _next_declaration[key] = time.monotonic() + _DECLARE_EVERY
        TraceFolder(url).declare(retention)
        trial_folder(url, settings.state).declare(settings.history.trials)


def prune(deployment: Deployment, store: Store, now: datetime) -> Pruned:
    """Each step runs though another fails: on a full disk, any one may free the space."""
    from dejarun.report import prune_reports

    settings, pruned = deployment.settings, Pruned()

    def attempt(step: Callable[[], int]) -> int:
        try:
            return step()
        except (OSError, DejarunError) as error:
            pruned.problems.append(str(error))
            return 0

    def traces(folder: str | Path, retention: timedelta) -> int:
        return attempt(lambda: len(TraceFolder(str(folder)).prune(retention, now, keep)))

    if hidden := hidden_by_variables(deployment):
        pruned.problems.append(f"No trace was removed, as a job's own are not known. {hidden[0]}")
    else:
        keep = suite_traces(deployment)
        pruned.traces = traces(settings.traces.dir, settings.traces.retention)
        pruned.trial_traces = traces(settings.state / "trials", settings.history.trials)
        if is_url(settings.traces.dir):
            trials = trial_folder(settings.traces.dir, settings.state)
            pruned.trial_traces += traces(trials.location, settings.history.trials)
    pruned.reports = attempt(lambda: prune_reports(deployment, now))
    baselines = {name: drift.HISTORY for name, job in deployment.jobs.items() if job.kind == "eval"}
    pruned.results = attempt(lambda: store.prune(now - settings.history.results, keep=baselines))
    declare(deployment)
    return pruned


def hidden_by_variables(deployment: Deployment) -> list[str]:
    """The complaints of jobs that may name a trace through an unset variable."""
    return [
        job.unset[0]
        for job in deployment.jobs.values()
        if job.unset
        and any(
            "${" in str(case.get("trace") if isinstance(case, dict) else case)
            for case in job.written("cases") or ()
        )
    ]

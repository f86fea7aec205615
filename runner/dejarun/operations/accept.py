"""Make the present state of an eval or a canary the new normal."""

import shlex
from datetime import datetime
from typing import Any

from dejarun.alerts import oncall
from dejarun.alerts.incidents import IncidentTracker
from dejarun.alerts.routing import fits
from dejarun.canary.authoring import record
from dejarun.canary.cases import cases_of
from dejarun.config import Deployment, Job
from dejarun.errors import ConfigError
from dejarun.evals.history import review
from dejarun.store import Store


def accept(store: Store, deployment: Deployment, target: str, now: datetime) -> list[str]:
    """`target` is an alert's id, JOB or JOB/CASE. Gives what was done. Raises ConfigError."""
    pattern, case = oncall.scope(store, target)
    jobs = [job for name, job in deployment.jobs.items() if fits(name, pattern)]
    jobs = jobs or [deployment.job(pattern)]  # which raises, and suggests a name
    if not (acceptable := [job for job in jobs if job.kind != "replay"]):
        command = shlex.join(["dejarun", "refresh", jobs[0].name, *filter(None, [case])])
        raise ConfigError(f'"{jobs[0].name}" is a replay suite. To accept a change: {command}')
    done: list[str] = []
    tracker = IncidentTracker(deployment)
    try:
        for job in acceptable:
            with store.lock(f"job {job.name}") as mine:
                if not mine:
                    raise ConfigError(f"{job.name} is running. Accept it once that run has ended.")
                if job.has_trials and case is not None:
                    raise ConfigError(f'An eval is accepted whole. Name "{job.name}" alone.')
                if job.has_trials:
                    done.append(review.accept(job.name, store))
                    tracker.close_accepted(store, job.name, None, now)
                for name in () if job.has_trials else _changed_cases(store, job, case):
                    record.accept(deployment, job.name, name)
                    done.append(f"Recorded the baseline of {job.name}/{name}. Commit it.")
                    tracker.close_accepted(store, job.name, name, now)
    except ConfigError as error:
        raise ConfigError("\n".join([*done, str(error)])) from None
    if not done:
        raise ConfigError(f'The last run found no change in "{target}", so none was accepted.')
    return done


def _changed_cases(store: Store, job: Job[Any], pattern: str | None) -> list[str]:
    """The case that is named, or else those in which a change was seen."""
    names = [case.name for case in cases_of(job)]
    if pattern in names:
        return [pattern]
    last = store.history(job.name, limit=1, finished=True)
    results = last[0].result.cases if last and last[0].result else []
    changed = {case.name for case in results if any(each.accept for each in case.findings)}
    changed |= {one.case or "" for one in store.open_incidents(job.name) if one.status == "fail"}
    return [name for name in names if name in changed and fits(name, pattern or "*")]

"""Replay cases that stay green on recordings of something that has since changed."""

from collections.abc import Iterator
from contextlib import suppress

from dejarun.canary.cases import ProbeCase
from dejarun.canary.endpoints import is_call_of, recorded_endpoint, watches
from dejarun.config import Deployment
from dejarun.config.cases import trace_cases
from dejarun.errors import TraceError
from dejarun.trace.events import Call
from dejarun.trace.reader import read_trace


def old_evidence(deployment: Deployment, failing: list[ProbeCase]) -> dict[str, list[str]]:
    """For each failing case, the "job/case" of every replay case that rests on what it watches."""
    found: dict[str, list[str]] = {case.name: [] for case in failing}
    for name, calls in _replay_cases(deployment) if failing else ():
        endpoints = set(filter(None, map(recorded_endpoint, calls)))
        for case in failing:
            if tool := case.spec.tool:
                rests_on_it = any(is_call_of(tool, call) for call in calls)
            else:
                rests_on_it = any(watches(case, endpoint) for endpoint in endpoints)
            if rests_on_it:
                found[case.name].append(name)
    return found


def _replay_cases(deployment: Deployment) -> Iterator[tuple[str, list[Call]]]:
    for job in deployment.suite_jobs:
        for name, path, _ in trace_cases(job) if not job.has_trials else ():
            with suppress(TraceError):  # its own suite reports it
                yield f"{job.name}/{name}", read_trace(path).calls

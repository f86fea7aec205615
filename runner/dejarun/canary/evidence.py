"""Replay cases that stay green on recordings of something that has since changed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dejarun.canary.cases import ProbeCase
from dejarun.canary.endpoints import is_call_of, recorded_endpoint, watches, watches_server
from dejarun.config import Deployment, Job
from dejarun.config.cases import trace_cases
from dejarun.errors import TraceError
from dejarun.regression.suite import SuiteCase
from dejarun.trace.events import Call
from dejarun.trace.reader import read_trace


class RestingCase(NamedTuple):
    """A replay case whose trace holds what a canary watches."""

    job: Job[Any]
    case: SuiteCase
    watched: list[Call]
    calls: list[Call]

    @property
    def name(self) -> str:
        return f"{self.job.name}/{self.case.name}"


def old_evidence(deployment: Deployment, failing: list[ProbeCase]) -> dict[str, list[RestingCase]]:
    """For each failing case, every replay case that rests on what it watches."""
    found: dict[str, list[RestingCase]] = {case.name: [] for case in failing}
    for job, replayed, calls in _replay_cases(deployment) if failing else ():
        for case in failing:
            if watched := [call for call in calls if _is_watched(call, case)]:
                found[case.name].append(RestingCase(job, replayed, watched, calls))
    return found


def _is_watched(call: Call, case: ProbeCase) -> bool:
    if case.spec.tool:
        return is_call_of(case.spec.tool, call)
    if case.spec.mcp:
        return watches_server(case, call)
    return bool((endpoint := recorded_endpoint(call)) and watches(case, endpoint))


def _replay_cases(deployment: Deployment) -> Iterator[tuple[Job[Any], SuiteCase, list[Call]]]:
    for job in deployment.suite_jobs:
        for each in trace_cases(job) if not job.has_trials else ():
            with suppress(TraceError):  # its own suite reports it
                yield job, SuiteCase(*each), read_trace(each[1]).calls

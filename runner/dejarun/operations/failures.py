"""Failed runs, grouped by what went wrong."""

from collections import defaultdict
from datetime import datetime
from hashlib import sha256

from msgspec import Struct

from dejarun.errors import TraceError
from dejarun.evals.cases.coverage import covering_cases
from dejarun.evals.cases.marks import blame
from dejarun.evals.cases.seeding import general
from dejarun.operations.lookup import TraceLookup
from dejarun.results import JobResult
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.trace.storage.summary import Summary

_MOST_READ = 200  # traces with one reason; older ones count with the commonest group among those


class FailureGroup(Struct):
    """Runs of one agent that failed in the same way, but for ids, amounts and dates."""

    id: str  # stays the same as runs come and go
    agent: str | None
    reason: str  # the example's
    error: str | None  # the type of the exception
    tool: str | None  # of the marked call
    count: int
    first_seen: datetime
    last_seen: datetime
    example: str  # the id of the newest
    covered_by: list[str]  # "job/case"


Grouped = list[tuple[FailureGroup, list[Summary]]]  # with each group's runs, newest first


def failures(
    traces: TraceLookup,
    store: Store | None,
    agent: str | None = None,
    since: datetime | None = None,
    *,
    inputs: bool = False,
) -> Grouped:
    """The largest group first. What cannot be read is added to `traces.folder.unreadable`."""
    by_reason: dict[tuple[str | None, str], list[Summary]] = defaultdict(list)
    for summary in traces.folder.list(agent, "failed", since, inputs=inputs):
        by_reason[summary.agent, general(summary.reason or "")].append(summary)
    last = {name: run.result for name, run in store.latest(finished=True).items()} if store else {}
    groups = [group for alike in by_reason.values() for group in _groups(traces, alike, last)]
    return sorted(groups, key=lambda pair: (-pair[0].count, -pair[0].last_seen.timestamp()))


def _groups(
    traces: TraceLookup, alike: list[Summary], last: dict[str, JobResult | None]
) -> Grouped:
    members: dict[tuple[str | None, str | None], list[Summary]] = defaultdict(list)
    read: dict[str, Trace] = {}
    for summary in alike[:_MOST_READ]:
        try:
            trace = read[summary.id] = storage.read(summary.location)
        except TraceError as problem:
            traces.folder.unreadable.append(str(problem))
            continue
        raised = trace.end.error.type if trace.end and trace.end.error else None
        tools = ", ".join(dict.fromkeys(each.tool for each in blame(trace).mistakes))
        members[raised, tools or None].append(summary)
    max(members.values(), key=len, default=[]).extend(alike[_MOST_READ:])
    cases = {
        job.name: covering_cases(job, read.values(), last.get(job.name))
        for job in traces.deployment.suite_jobs
        if job.has_trials
    }
    groups: Grouped = []
    for (error, tool), found in members.items():
        agent, reason, newest = found[0].agent, found[0].reason or "", found[0]
        key = sha256(repr([agent, general(reason), error, tool]).encode()).hexdigest()[:12]
        covering = {
            f"{job}/{cases[job][s.id]}" for job in cases for s in found if s.id in cases[job]
        }
        seen = len(found), found[-1].started, newest.started
        groups.append(
            (
                FailureGroup(key, agent, reason, error, tool, *seen, newest.id, sorted(covering)),
                found,
            )
        )
    return groups

"""Failed runs, grouped by what went wrong."""

from collections import defaultdict
from datetime import datetime
from hashlib import sha256

from msgspec import Struct

from dejarun.errors import TraceError
from dejarun.evals.cases.coverage import covering_cases
from dejarun.evals.cases.marks import blame
from dejarun.evals.cases.seeding import failure_name, general
from dejarun.operations.lookup import TraceLookup
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.storage.summary import Summary

_MOST_READ = 200  # traces with one reason; older ones count with the commonest group among those


class FailureGroup(Struct):
    """Runs of one agent that failed in the same way, but for ids, amounts and dates."""

    id: str  # stays the same as runs come and go
    agent: str | None
    reason: str  # the example's
    error: str | None  # the type of the exception
    tool: str | None  # the tool of the marked call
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
    evals = [job for job in traces.deployment.suite_jobs if job.has_trials and by_reason]
    cases = {job.name: covering_cases(job, last.get(job.name)) for job in evals}
    groups = [group for alike in by_reason.values() for group in _groups(traces, alike, cases)]
    return sorted(groups, key=lambda pair: (-pair[0].count, -pair[0].last_seen.timestamp()))


def _groups(traces: TraceLookup, alike: list[Summary], cases: dict[str, dict[str, str]]) -> Grouped:
    members: dict[tuple[str | None, str | None], list[Summary]] = defaultdict(list)
    covered: dict[str, list[str]] = defaultdict(list)
    for summary in alike[:_MOST_READ]:
        try:
            trace = storage.read(summary.location)
        except TraceError as problem:
            traces.folder.unreadable.append(str(problem))
            continue
        raised = trace.end.error.type if trace.end and trace.end.error else None
        tools = ", ".join(dict.fromkeys(each.tool for each in blame(trace).mistakes))
        members[raised, tools or None].append(summary)
        name = failure_name(trace)
        for job, named in cases.items():
            if case := named.get(summary.id) or named.get(name):
                covered[summary.id].append(f"{job}/{case}")
    max(members.values(), key=len, default=[]).extend(alike[_MOST_READ:])
    groups: Grouped = []
    for (error, tool), found in members.items():
        agent, reason, newest = found[0].agent, found[0].reason or "", found[0]
        key = sha256(repr([agent, general(reason), error, tool]).encode()).hexdigest()[:12]
        covering = {case for summary in found for case in covered.get(summary.id, ())}
        seen = len(found), found[-1].started, newest.started
        groups.append(
            (
                FailureGroup(key, agent, reason, error, tool, *seen, newest.id, sorted(covering)),
                found,
            )
        )
    return groups

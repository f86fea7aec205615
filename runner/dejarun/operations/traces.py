"""Find, describe and group traces, for the commands and the API alike."""

import os
from collections import defaultdict
from datetime import datetime
from hashlib import sha256
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import asdict

from dejarun.config import Deployment
from dejarun.config.deployment import trace_cases
from dejarun.config.document import shown_location
from dejarun.errors import TraceError
from dejarun.evals.cases import covering_cases
from dejarun.evals.marks import blame
from dejarun.evals.seeding import failure_name, general
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Mark, RunStatus, Trace
from dejarun.trace.storage.folder import copies
from dejarun.trace.storage.summary import Summary
from dejarun.trace.timeline import Step, timeline
from dejarun.trace.turns import unanswered_tools

_MOST_READ = 200  # traces read per failure reason; older ones join that reason's largest group


class TraceLookup:
    """Finds a deployment's traces: production's, and after them those of trials and suites."""

    def __init__(self, deployment: Deployment, location: str | None = None) -> None:
        self.deployment = deployment
        self.folder = storage.open(location or deployment.settings.traces.dir)
        self.trials = storage.open_trials(self.folder.location, deployment.settings.state)

    def read(self, given: str) -> Trace:
        trace = storage.read(location := self.copies(given)[0])
        trace.source = shown_location(location)
        return trace

    def copies(self, given: str) -> list[str]:
        """The locations of the trace with this path or id. Raises TraceError if there is none."""
        if os.path.isfile(given) or "/" in given or os.sep in given or given.endswith(".jsonl"):
            return [given]
        return self.with_id(given)

    def with_id(self, given: str) -> list[str]:
        """The locations of the trace with this id. The id is never read as a path."""
        return copies(given, [self.folder, self.trials], self.suite_files())

    def suite_files(self) -> list[Path]:
        suites = self.deployment.suite_jobs
        return list(dict.fromkeys(path for job in suites for _, path, _ in trace_cases(job)))


class MarkView(Mark, tag="mark"):
    """A mark, with the id by which it is taken back."""

    mark_id: str = field(default="", name="id")


class TraceDetail(Struct):
    """One run, with its steps."""

    id: str
    agent: str | None
    started: datetime
    status: RunStatus
    reason: str | None
    tags: dict[str, str]
    location: str
    release: str | None
    origin: str | None
    incomplete: str | None
    marks: list[MarkView]
    unrecorded_tools: list[str]
    steps: list[Step]


def trace_json(trace: Trace) -> TraceDetail:
    header = trace.header
    return TraceDetail(
        id=header.id,
        agent=header.agent,
        started=header.started,
        status=trace.status,
        reason=trace.reason,
        tags=trace.tags,
        location=trace.source,
        release=header.release,
        origin=header.origin,
        incomplete=trace.problem,
        marks=[MarkView(**asdict(mark), mark_id=mark.id) for mark in trace.marks],
        unrecorded_tools=unanswered_tools(trace),
        steps=timeline(trace),
    )


def unrecorded_warning(trace: Trace) -> str | None:
    if not (names := unanswered_tools(trace)):
        return None
    return (
        f"The model asked for {', '.join(names)}, and no recorded call answered. Such a tool runs "
        "for real in a replay. Use @dejarun.tool or @dejarun.agent(tools=...), and record again."
    )


class FailureGroup(Struct):
    """Runs of one agent that failed in the same way, apart from ids, amounts and dates."""

    id: str  # stays the same as runs come and go
    agent: str | None
    reason: str  # the newest run's reason
    error: str | None  # the type of the exception
    tool: str | None  # the tool of the marked call
    count: int
    first_seen: datetime
    last_seen: datetime
    example: str  # the newest run's id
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
    """Group the failed runs, largest group first.

    What cannot be read is added to `traces.folder.unreadable`.
    """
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
        covering = sorted({case for summary in found for case in covered.get(summary.id, ())})
        seen = len(found), found[-1].started, newest.started
        group = FailureGroup(key, agent, reason, error, tool, *seen, newest.id, covering)
        groups.append((group, found))
    return groups

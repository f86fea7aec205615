"""An `observe:` case, which watches the results that an agent's tools gave in production.

It sends no request. Its note in the store lists each tool's newest runs, so a run of the job reads
those and the traces that came since, and stops once every tool has enough.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from heapq import heappush, heappushpop
from itertools import accumulate, islice
from math import comb
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from dejarun.canary.accepting import Change, Outcome, reshaped, shape_at
from dejarun.canary.baseline.compare import at_source, without_echoes
from dejarun.canary.baseline.file import (
    NewerFormat,
    ObservedBaseline,
    RunStamp,
    Watched,
    as_text,
    read_observed,
    write_baseline,
)
from dejarun.canary.baseline.shape import Shape, compare_shape, learn, read_shape, type_of
from dejarun.canary.cases import ProbeCase
from dejarun.canary.endpoints import recorded_endpoint, split_source
from dejarun.canary.findings import MAX_DEPTH, CaseAborted, breaking, no_verdict, notice
from dejarun.canary.http.robots_policy import interrupted
from dejarun.canary.impact.edits import edit_for
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response.signals import failures_in
from dejarun.config import Deployment
from dejarun.context import JobContext, system_clock
from dejarun.errors import TraceError
from dejarun.paths import JsonPath, parse_path, select
from dejarun.redaction.redactor import holds_stand_in
from dejarun.results import Finding
from dejarun.text import plural, shorten
from dejarun.trace import storage
from dejarun.trace.events import Call, Trace, is_mcp_upkeep, response_text
from dejarun.trace.reader import parse_header
from dejarun.trace.view.plain import plain

ENOUGH = 20  # results, to learn a shape from
STREAK = 5  # runs in a row that must show a change
_LEARNED_FROM = 200  # a tool's newest runs
_JUDGED = 50
_LEAST_READ = 1000  # new traces, in which to meet a tool that is not known yet
_MOST_READ = 250_000
_LATE = timedelta(hours=6)  # a run may end, or be uploaded, this long after it began
_NOTE = "observed.1 "  # with the case's name; the number is the note's format
_TOOL_NAME = re.compile(rb'"kind": ?"(?:tool|mcp)", ?"name": ?("[^"\\]*(?:\\.[^"\\]*)*")')
_ERROR_TEXT = re.compile(r"\s*(?:\w*(?:error|exception)\b|an error occurred|traceback)", re.I)


class _Result(NamedTuple):
    """What one call gave."""

    value: Any
    failure: str | None


class _Run(NamedTuple):
    """What one run got from one source: a tool, or an endpoint inside a tool."""

    stamp: RunStamp
    results: list[_Result]


class _Note(msgspec.Struct):
    """What a case remembers between runs. It holds no value from a trace."""

    agent: str
    globs: list[str]
    read_until: datetime | None = None
    newest: dict[str, list[tuple[datetime, str]]] = {}  # by tool: starts and locations
    learned: dict[str, Watched] = {}  # the sources that the baseline file lacks
    onsets: dict[str, tuple[RunStamp, RunStamp]] = {}  # for each finding: a run before, one after


class _Traces:
    """The agent's runs in production, each read only when it is needed."""

    def __init__(self, deployment: Deployment, note: _Note) -> None:
        self._folder = storage.open(deployment.settings.traces.dir)
        self.note = note
        self._agent = note.agent.rpartition(":")[2]  # a suite names it as module:name
        self._parsed: dict[str, dict[str, _Run]] = {}
        self._started: dict[str, datetime] = {}
        self.fresh: set[str] = set()  # the ids of the runs that no earlier run of the job saw
        self._known = {location for runs in note.newest.values() for _, location in runs}

    def catch_up(self, now: datetime, watched: Collection[str], stop: Callable[[], bool]) -> None:
        """Adds the traces that came since to the note, newest first. Raises CaseAborted."""
        note = self.note
        heaps = {tool: sorted(runs) for tool, runs in note.newest.items()}
        heaps |= {tool: [] for tool in watched if tool not in heaps}
        try:
            arrivals = self._folder.arrivals(
                self._agent, note.read_until and note.read_until - _LATE
            )
        except TraceError as error:
            raise no_verdict("error", "bad_case", str(error)) from None
        for count, (arrived, location) in enumerate(arrivals):
            if count % _LEAST_READ == 0 and count:
                if stop():
                    raise interrupted()
                # A run began no later than it arrived.
                if count >= _MOST_READ or all(
                    sum(started > arrived for started, _ in heap) >= _needed(tool, watched)
                    for tool, heap in heaps.items()
                ):
                    break
            for tool in self._tools_in(location):
                heap, entry = heaps.setdefault(tool, []), (self._started[location], location)
                if location not in self._known or entry not in heap:
                    (heappushpop if len(heap) == _LEARNED_FROM else heappush)(heap, entry)
        note.newest = {tool: sorted(heap, reverse=True) for tool, heap in heaps.items() if heap}
        note.read_until = min(arrivals[0][0], now) if arrivals else note.read_until

    def _tools_in(self, location: str) -> set[str]:
        """Found without parsing the trace, which would cost twenty times as much."""
        try:
            if self._folder.is_remote:
                data = storage.text(location).encode()
            else:
                with open(location, "rb", buffering=0) as file:
                    data = file.read()
            if not data.startswith(b'{"'):  # saved by an editor
                data = storage.text(location).lstrip().encode()
            header = parse_header(data[: data.find(b"\n")], location)
            self._started[location] = header.started
            if header.agent not in (self._agent, self.note.agent) or header.origin:
                return set()
            return set(filter(self.is_chosen, map(json.loads, set(_TOOL_NAME.findall(data)))))
        except (TraceError, OSError, ValueError):  # pruned meanwhile, or damaged
            return set()

    def is_chosen(self, tool: str) -> bool:
        globs = self.note.globs
        return not globs or any(glob == tool or fnmatchcase(tool, glob) for glob in globs)

    def _sources_in(self, location: str) -> dict[str, _Run]:
        if location not in self._parsed:
            self._parsed[location] = {}
            with suppress(TraceError):
                self._parsed[location] = _sources(trace := storage.read(location))
                self.fresh |= set() if location in self._known else {trace.header.id}
        return self._parsed[location]

    def newest(self, tool: str, most: int) -> dict[str, list[_Run]]:
        """The newest runs that called a tool, newest first, for it and each endpoint in it."""
        found: dict[str, list[_Run]] = defaultdict(list)
        for _, location in self.note.newest.get(tool, [])[:most]:
            for source, run in self._sources_in(location).items():
                if split_source(source)[0] == tool:
                    found[source].append(run)
        return dict(sorted(found.items()))

    @cached_property
    def _timeline(self) -> list[tuple[datetime, str]]:
        return sorted(
            (self._started.get(at, time), at)
            for time, at in self._folder.arrivals(self._agent, None)
        )

    def onset(
        self, source: str, good: RunStamp, bad: RunStamp, shows: Callable[[_Run], bool | None]
    ) -> tuple[RunStamp, RunStamp]:
        """The last run without a change and the first with it, found by bisection."""
        tool = split_source(source)[0]
        between = [at for time, at in self._timeline if good.started < time <= _end_of(bad)]
        low, high = 0, len(between)
        while low < high:
            middle = (low + high) // 2
            for index in range(middle, high):
                at = between[index]
                run = self._sources_in(at).get(source) if tool in self._tools_in(at) else None
                if run and (verdict := shows(run)) is not None:
                    if verdict:
                        bad, high = min(bad, run.stamp, key=_start), middle
                    else:
                        good, low = max(good, run.stamp, key=_start), index + 1
                    break
            else:
                high = middle
        return good, bad


def _needed(tool: str, watched: Collection[str]) -> int:
    """How many of a tool's newest runs are read."""
    return _JUDGED if tool in watched else _LEARNED_FROM


def _start(stamp: RunStamp) -> datetime:
    return stamp.started


def _end_of(stamp: RunStamp) -> datetime:
    """A file's name gives its time to the second, rounded up."""
    return stamp.started + timedelta(seconds=1)


def _sources(trace: Trace) -> dict[str, _Run]:
    header, found = trace.header, dict[str, _Run]()
    tools: dict[int, Call] = {}  # for each call, the nearest tool that it is or lies in
    for call in trace.calls:
        is_tool = call.kind in ("tool", "mcp") and not is_mcp_upkeep(call.kind, call.name)
        if (tool := call if is_tool else tools.get(call.parent)) is None:
            continue
        tools[call.n], endpoint = tool, recorded_endpoint(call)
        is_unknown = header.imported and call.result is None and not (call.error or call.failure)
        if call.source != "live" or is_unknown or not (is_tool or endpoint):
            continue
        if result := _result_of(call):
            source = f"{tool.name}: {endpoint.method} {endpoint.path}" if endpoint else tool.name
            stamp = RunStamp(header.id, header.started, header.release, trace.schema_of(tool))
            found.setdefault(source, _Run(stamp, [])).results.append(result)
    return found


def _result_of(call: Call) -> _Result | None:
    """None if it says nothing of the service, as when our own side gave up on it."""
    if call.error:
        is_ours = call.error.type in ("CancelledError", "Unfinished", "GeneratorExit")
        return None if is_ours else _Result(None, call.error.summary)
    if call.kind == "http":
        status = (call.result or {}).get("status", 300)
        if status >= 300:
            return _Result(None, f"status {status}") if status >= 400 else None
    value = _as_json(response_text(call) if call.kind == "http" else plain(call.result))
    said = call.failure or next(iter(failures_in(value).values()), None)
    if isinstance(value, str) and _ERROR_TEXT.match(value):
        said = value
    elif isinstance(value, dict) and True in (value.get("isError"), value.get("is_error")):
        said = "the MCP server reports an error"
    return _Result(value, said)


def _as_json(value: Any, depth: int = 0) -> Any:
    """JSON inside text counts as JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict | list) and depth == MAX_DEPTH:
        return "…"
    if isinstance(value, dict):
        return {key: _as_json(item, depth + 1) for key, item in value.items()}
    return [_as_json(item, depth + 1) for item in value] if isinstance(value, list) else value


def _learned(runs: list[_Run]) -> Watched | None:
    """None while there are too few results."""
    results = [result for run in runs for result in run.results]
    values = [result.value for result in results if not result.failure]
    filled = [value for value in values if value and isinstance(value, dict | list)]
    if len(filled) < ENOUGH:
        plain_values = sum(not isinstance(value, dict | list) for value in values)
        if plain_values < max(ENOUGH, 10 * len(filled)):
            return None
        filled = []  # it answers in text or numbers, so it has no fields to watch
    shape = _always_there(learn(filled, holds_stand_in), [[value] for value in filled])
    shape.types = set(map(type_of, values))
    return Watched(
        shape=shape.written(),
        may_be_empty={} in values,
        calls=len(results),
        failed=len(results) - len(values),
        last_run=runs[0].stamp,
    )


def _always_there(shape: Shape, results: list[list[Any]]) -> Shape:
    """Keeps the paths that every result has. `results` holds each one's values at this path."""

    def kept(part: Shape | None, step: JsonPath) -> Shape | None:
        below = [[value for _, value in select(each, (..., *step))] for each in results]
        return _always_there(part, below) if part and not part.optional and all(below) else None

    fields = {name: kept(part, (name,)) for name, part in shape.fields.items()}
    return Shape(
        shape.types,
        fields={name: part for name, part in fields.items() if part},
        each=None if shape.fields and "object" in shape.types else kept(shape.each, (...,)),
    )


class _Judge:
    """Compares the newest runs of one source with what was learned of it."""

    def __init__(self, source: str, watched: Watched, runs: list[_Run], ignore: list[JsonPath]):
        self.source, self._watched, self._ignore = source, watched, ignore
        self._shape = read_shape(watched.shape)
        self.runs = [run for run in runs if run.stamp.started > watched.last_run.started]
        self._found: dict[str, dict[tuple[str, str | None], Finding]] = {}

    def values(self, runs: Iterable[_Run]) -> list[Any]:
        values = [each.value for run in runs for each in run.results if not each.failure]
        return [value for value in values if value != {} or not self._watched.may_be_empty]

    def _breaks(self, run: _Run) -> dict[tuple[str, str | None], Finding]:
        if run.stamp.id not in self._found:
            found = compare_shape(self._shape, self.values([run]), self._ignore)
            breaks = {(x.code, x.path): x for x in found if x.severity == "breaking"}
            self._found[run.stamp.id] = breaks
        return self._found[run.stamp.id]

    def shows(self, finding: Finding, run: _Run) -> bool | None:
        """Whether a run shows the finding. None if it cannot tell, as from an empty list."""
        if finding.path is None:
            return bool(run.results[-1].failure)  # a retry that works is no failure
        if any(path == finding.path for _, path in self._breaks(run)):
            return True
        there = select(self.values([run]), (..., *parse_path(finding.path)))
        return False if any(there) else None

    def findings(self) -> Iterator[tuple[Finding, list[_Run]]]:
        """Each change that lasts until now, with the runs since it began, newest first."""
        seen = {key: x for run in self.runs[::-1] for key, x in self._breaks(run).items()}
        for key, finding in seen.items():
            verdicts = ((run, self.shows(finding, run)) for run in self.runs)
            streak = []
            for run, verdict in verdicts:
                if verdict is False:
                    break
                streak += [run] if verdict else []
            is_current = any(key in self._breaks(run) for run in streak[:STREAK])
            if len(streak) >= STREAK and is_current:
                yield finding, streak
        yield from self._failures()

    def _failures(self) -> Iterator[tuple[Finding, list[_Run]]]:
        failed = [bool(run.results[-1].failure) for run in self.runs]
        if 2 * sum(failed[:STREAK]) < STREAK:
            return
        # They began where failures lead successes by the most.
        leads = list(accumulate(1 if each else -1 for each in failed))
        runs = leads.index(max(leads)) + 1
        count, was = sum(failed[:runs]), self._watched
        # The usual rate is only an estimate, so a tool that often fails needs stronger evidence.
        limit = 1e-4 if 20 * was.failed <= was.calls else 1e-6
        if runs >= STREAK and _chance(count, runs, was.failed, was.calls) < limit:
            last = self.runs[failed.index(True)].results[-1].failure or ""
            message = (
                f"it failed in {count} of its last {runs} runs, "
                f"against {was.failed} of {was.calls} calls before ({shorten(last, 200)})"
            )
            is_http = split_source(self.source)[1]
            code: Literal["status_changed", "tool_raised"] = (
                "status_changed" if is_http else "tool_raised"
            )
            yield breaking(code, message, "Check the service behind it."), self.runs[:runs]


def _chance(failed: int, runs: int, failed_before: int, calls: int) -> float:
    """Fisher's exact test: the chance of this many failures or more, had nothing changed."""
    total, all_failed = runs + calls, failed + failed_before
    ways = (
        comb(all_failed, n) * comb(total - all_failed, runs - n) for n in range(failed, runs + 1)
    )
    return sum(ways) / comb(total, runs)


def _dated(finding: Finding, before: RunStamp, after: RunStamp, deployment: Deployment) -> Finding:
    message = (
        f"{finding.message}, since {after.started.astimezone(deployment.zone):%Y-%m-%d %H:%M %Z}"
    )
    cause = None
    if before.schema and after.schema and before.schema != after.schema:
        cause, message = "tool_schema", f"{message}; the tool's schema changed at that moment"
    if before.release != after.release:
        releases = f"from {before.release or 'none'} to {after.release or 'none'}"
        cause, message = cause or "release", f"{message}; our release changed then, {releases}"
    return replace(
        finding,
        message=message,
        cause=cause,
        detail=f"before: dejarun traces show {before.id}\nafter: dejarun traces show {after.id}",
        traces=(before.id, after.id),
    )


def _new_note(case: ProbeCase) -> _Note:
    assert case.spec.observe
    return _Note(case.spec.observe.agent, [*case.spec.observe.tools, *case.spec.tools])


def _recall(case: ProbeCase, context: JobContext) -> _Note:
    new = _new_note(case)
    with suppress(msgspec.ValidationError):
        old = msgspec.convert(context.store.note(case.job.name, _NOTE + case.name), _Note)
        if old.agent == new.agent:
            return old if old.globs == new.globs else replace(new, learned=old.learned)
    return new


def _learn_new(
    traces: _Traces, watched: dict[str, Watched]
) -> tuple[dict[str, Watched], list[Finding]]:
    """The sources that now have enough results, and a notice of the tools that do not."""
    learned, waiting = {}, []
    for tool in sorted(traces.note.newest):
        sources = traces.newest(tool, _needed(tool, watched))
        for source, runs in sources.items():
            if source not in watched and (found := _learned(runs)):
                learned[source] = found
            elif source not in watched and source == tool:
                usable = sum(not each.failure for run in runs for each in run.results)
                waiting.append(f"{tool} ({plural(usable, 'result')})")
    message = f"not watched yet: {', '.join(waiting)}"
    remedy = f"A tool is learned once it has {ENOUGH} results that are neither errors nor empty."
    return learned, [notice("not_watched", message, remedy)] if waiting else []


def check_observed(case: ProbeCase, context: JobContext, redactor: CaseRedactor) -> Outcome:
    """Raises CaseAborted."""
    baseline, note = read_observed(case), _recall(case, context)
    traces = _Traces(context.deployment, note)
    watched = {
        source: each
        for source, each in (note.learned | baseline.tools).items()
        if traces.is_chosen(split_source(source)[0])
    }
    tools = sorted({split_source(source)[0] for source in watched})
    traces.catch_up(context.clock(), tools, context.stopping.is_set)
    outcome, accepted = Outcome("pass", []), replace(baseline, tools=dict(baseline.tools))
    onsets, note.onsets, is_fresh = note.onsets, {}, False
    for tool in tools:
        found: dict[Finding, list[Any]] = {}
        for source, runs in traces.newest(tool, _JUDGED).items():
            if source not in watched:
                continue
            judge = _Judge(source, watched[source], runs, case.ignore)
            is_fresh |= any(run.stamp.id in traces.fresh for run in judge.runs)
            for finding, streak in judge.findings():
                key = f"{source} {finding.code} {finding.path}"
                note.onsets[key] = _onset(
                    traces, judge, finding, streak, watched[source], onsets.get(key)
                )
                finding = _dated(at_source(finding, source), *note.onsets[key], context.deployment)
                found[finding] = values = judge.values(streak[:STREAK])
                if finding.path:
                    old = accepted.tools.get(source, watched[source])
                    now = _always_there(shape_at(finding, values, redactor), _at(finding, values))
                    accepted.tools[source] = replace(old, shape=reshaped(old.shape, finding, now))
        for finding in without_echoes(list(found), tool):
            endpoint = split_source(finding.source or "")[1]
            outcome.findings.append(finding)
            outcome.edits.append(edit_for(finding, found[finding], redactor, endpoint, tool))
    if fields := [finding for finding in outcome.findings if finding.path]:
        outcome.changes = [Change.of(fields, baseline, accepted)]
    learned, waiting = _learn_new(traces, watched)
    note.learned |= learned
    if context.selection is None:
        context.store.set_note(case.job.name, _NOTE + case.name, msgspec.to_builtins(note))
    if outcome.findings:
        outcome.status = "fail"
    elif not is_fresh:
        outcome.status, outcome.findings = "inconclusive", [_nothing_new(note, watched, learned)]
    outcome.findings += waiting
    return outcome


def _at(finding: Finding, values: list[Any]) -> list[list[Any]]:
    path = parse_path(finding.path or "$")
    return [there for value in values if (there := [each for _, each in select(value, path)])]


def _onset(
    traces: _Traces,
    judge: _Judge,
    finding: Finding,
    streak: list[_Run],
    watched: Watched,
    known: tuple[RunStamp, RunStamp] | None,
) -> tuple[RunStamp, RunStamp]:
    first = streak[-1].stamp
    for run in islice(judge.runs, judge.runs.index(streak[-1]) + 1, None):
        if judge.shows(finding, run) is False:
            return run.stamp, first
    return known or traces.onset(
        judge.source, watched.last_run, first, lambda run: judge.shows(finding, run)
    )


def _nothing_new(note: _Note, watched: dict[str, Watched], learned: dict[str, Watched]) -> Finding:
    if learned and not watched:
        tools = plural(len({split_source(source)[0] for source in learned}), "tool")
        return notice(
            "nothing_observed", f"it learned {tools}, and will compare their next results"
        )
    if note.newest:
        return notice("nothing_observed", f"no new run of {note.agent} called a watched tool")
    chosen = f" that fits {', '.join(note.globs)}" if note.globs else ""
    remedy = "Compare the agent's name with those in: dejarun traces list"
    return notice("nothing_observed", f"no trace of {note.agent} calls a tool{chosen}", remedy)


def record_observed(
    case: ProbeCase, deployment: Deployment
) -> tuple[Literal["recorded", "changed", "unchanged", "refused"], list[Finding], list[Finding]]:
    """Learns from the traces so far. Gives what it did, the changes that it took in, and remarks.

    Raises CaseAborted.
    """
    traces = _Traces(deployment, _new_note(case))
    try:
        old = read_observed(case).tools
    except NewerFormat:
        raise
    except CaseAborted:
        old = {}
    traces.catch_up(system_clock(), (), lambda: False)
    learned, remarks = _learn_new(traces, {})
    accepted = [
        at_source(finding, source)
        for tool in traces.note.newest
        for source, runs in traces.newest(tool, _JUDGED).items()
        if source in old and source in learned
        for finding, _ in _Judge(source, old[source], runs, case.ignore).findings()
    ]
    if not traces.note.newest:
        remarks.append(_nothing_new(traces.note, {}, {}))
    if old and not accepted and all(s in old and old[s].shape == learned[s].shape for s in learned):
        return "unchanged", [], remarks
    tools = dict(sorted((old | learned).items()))
    write_baseline(case.file, as_text(ObservedBaseline(agent=traces.note.agent, tools=tools)))
    return "changed" if old else "recorded", accepted, remarks

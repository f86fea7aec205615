"""Run or record an `observe:` case."""

from contextlib import suppress
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from dejarun.canary.accepting import Change, Outcome, reshaped, shape_at
from dejarun.canary.baseline import (
    NewerFormat,
    ObservedBaseline,
    RunStamp,
    Watched,
    as_text,
    read_observed,
    write_baseline,
)
from dejarun.canary.cases import ProbeCase
from dejarun.canary.compare import at_source, without_echoes
from dejarun.canary.endpoints import split_source
from dejarun.canary.findings import CaseAborted, notice, path_of
from dejarun.canary.impact import edit_for
from dejarun.canary.observed.judging import (
    ENOUGH,
    JUDGED,
    STREAK,
    SourceJudge,
    SourceRun,
    always_there,
    learned_from,
)
from dejarun.canary.observed.traces import Note, ProductionTraces, runs_needed
from dejarun.canary.redaction import CaseRedactor
from dejarun.common.paths import select
from dejarun.common.results import Finding
from dejarun.common.text import plural
from dejarun.config import Deployment
from dejarun.runtime.context import JobContext, system_clock

_NOTE = "observed.1 "  # followed by the case's name; the number is the note's format


def _dated(
    finding: Finding, before: RunStamp, after: RunStamp, end: RunStamp | None, zone: tzinfo
) -> Finding:
    def when(run: RunStamp) -> str:
        return f"{run.started.astimezone(zone):%Y-%m-%d %H:%M %Z}"

    period = f"from {when(after)}, and had passed by {when(end)}" if end else f"since {when(after)}"
    message = f"{finding.message}, {period}"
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


def _new_note(case: ProbeCase) -> Note:
    assert case.spec.observe
    return Note(case.spec.observe.agent, [*case.spec.observe.tools, *case.spec.tools])


def _recall(case: ProbeCase, context: JobContext) -> Note:
    new = _new_note(case)
    with suppress(msgspec.ValidationError):
        old = msgspec.convert(context.store.note(case.job.name, _NOTE + case.name), Note)
        if old.agent == new.agent:
            return old if old.globs == new.globs else replace(new, learned=old.learned)
    return new


def _learn_new(
    traces: ProductionTraces, watched: dict[str, Watched]
) -> tuple[dict[str, Watched], list[Finding]]:
    """Learn the sources that now have enough results, with a notice of tools that do not."""
    learned, waiting = {}, []
    for tool in sorted(traces.note.newest):
        sources = traces.newest(tool, runs_needed(tool, watched))
        for source, runs in sources.items():
            if source not in watched and (found := learned_from(runs)):
                learned[source] = found
            elif source not in watched and source == tool:
                usable = sum(not each.failure for run in runs for each in run.results)
                waiting.append(f"{tool} ({plural(usable, 'result')})")
    message = f"not watched yet: {', '.join(waiting)}"
    remedy = f"A tool is learned once it has {ENOUGH} results that are neither errors nor empty."
    return learned, [notice("not_watched", message, remedy)] if waiting else []


class _Check:
    """One run of an observed case. It raises CaseAborted."""

    def __init__(self, case: ProbeCase, context: JobContext, redactor: CaseRedactor) -> None:
        self._case, self._context, self._redactor = case, context, redactor
        self._baseline, self._note = read_observed(case), _recall(case, context)
        self._traces = ProductionTraces(context.deployment, self._note)
        self._watched = {
            source: each
            for source, each in (self._note.learned | self._baseline.tools).items()
            if self._traces.is_chosen(split_source(source)[0])
        }
        self._known_onsets, self._note.onsets = self._note.onsets, {}
        self._accepted = dict(self._baseline.tools)  # the baseline if every change were accepted
        self._acceptable: list[Finding] = []
        self._outcome = Outcome("inconclusive", [])

    def run(self) -> Outcome:
        case, context, note, outcome = self._case, self._context, self._note, self._outcome
        tools = sorted({split_source(source)[0] for source in self._watched})
        self._traces.catch_up(context.clock(), tools, context.stopping.is_set)
        learned_at = [each.last_run.started for each in self._watched.values()]
        sample = self._traces.sample(min(learned_at)) if tools else {}
        for tool in tools:
            self._judge(tool, sample.get(tool, []))
        if outcome.status == "inconclusive":
            self._traces.check_readable()
        if fields := [x for x in outcome.findings if x in self._acceptable]:
            accepted = replace(self._baseline, tools=self._accepted)
            outcome.changes = [Change.of(fields, self._baseline, accepted)]
        learned, waiting = _learn_new(self._traces, self._watched)
        note.learned |= learned
        if context.selection is None:
            context.store.set_note(case.job.name, _NOTE + case.name, msgspec.to_builtins(note))
        if any(finding.severity == "breaking" for finding in outcome.findings):
            outcome.status = "fail"
        elif outcome.status == "inconclusive":
            outcome.findings.insert(0, _nothing_new(note, self._watched, learned))
        outcome.findings += waiting
        return outcome

    def _judge(self, tool: str, sample: list[tuple[datetime, str]]) -> None:
        outcome, zone = self._outcome, self._context.deployment.zone
        found: dict[Finding, list[Any]] = {}  # with the results that show each
        for source, runs in self._traces.newest(tool, JUDGED, sample).items():
            if source not in self._watched:
                continue
            judge = SourceJudge(source, self._watched[source], runs, self._case.ignore)
            if any(run.stamp.id in self._traces.fresh for run in judge.runs):
                outcome.status = "pass"
            told = []
            for finding, streak, end in [
                *((finding, streak, None) for finding, streak in judge.findings()),
                *judge.episodes(self._traces.fresh),
            ]:
                key = f"{source} {finding.code} {finding.path}"
                if end and (key in self._known_onsets or key in self._note.onsets):
                    continue  # its alert is open
                before, after = self._onset(key, judge, finding, streak[-1])
                dated = _dated(at_source(finding, source), before, after, end, zone)
                found[dated] = judge.values(streak[:STREAK])
                told.append(finding)
                if not end:
                    self._note.onsets[key] = before, after
                if finding.path and not end:
                    self._take(source, finding, found[dated], before)
                    self._acceptable.append(dated)
            outcome.findings += (at_source(finding, source) for finding in judge.lapses(told))
        for finding in without_echoes(list(found), tool):
            endpoint = split_source(finding.source or "")[1]
            outcome.findings.append(finding)
            outcome.edits.append(edit_for(finding, found[finding], self._redactor, endpoint, tool))

    def _take(self, source: str, finding: Finding, values: list[Any], before: RunStamp) -> None:
        path = path_of(finding)
        there = [found for value in values if (found := [x for _, x in select(value, path)])]
        now = always_there(shape_at(finding, values, self._redactor), there)
        old = self._accepted.get(source, self._watched[source])
        # Earlier runs have the old type, and must not be judged by the new one.
        last_run = before if finding.code == "type_changed" else old.last_run
        shape = reshaped(old.shape, finding, now)
        self._accepted[source] = replace(old, shape=shape, last_run=last_run)

    def _onset(
        self, key: str, judge: SourceJudge, finding: Finding, first: SourceRun
    ) -> tuple[RunStamp, RunStamp]:
        """The last run without the change, and the first with it."""
        shows, known = partial(judge.shows, finding), self._known_onsets.get(key)
        earlier = judge.runs[judge.runs.index(first) + 1 :]
        learned = self._watched[judge.source].last_run
        good = next((run.stamp for run in earlier if shows(run) is False), learned)
        if known and known[0].started >= good.started:
            return known
        return self._traces.onset(judge.source, good, first.stamp, shows)


def check_observed(case: ProbeCase, context: JobContext, redactor: CaseRedactor) -> Outcome:
    return _Check(case, context, redactor).run()


def _nothing_new(note: Note, watched: dict[str, Watched], learned: dict[str, Watched]) -> Finding:
    if learned and not watched:
        tools = plural(len({split_source(source)[0] for source in learned}), "tool")
        message = f"it learned {tools}, and will compare their next results"
        return notice("nothing_observed", message)
    if note.newest:
        return notice("nothing_observed", f"no new run of {note.agent} called a watched tool")
    chosen = f" that fits {', '.join(note.globs)}" if note.globs else ""
    remedy = "Compare the agent's name with those in: dejarun traces list"
    return notice("nothing_observed", f"no trace of {note.agent} calls a tool{chosen}", remedy)


def record_observed(
    case: ProbeCase, deployment: Deployment
) -> tuple[Literal["recorded", "changed", "unchanged"], list[Finding], list[Finding]]:
    """Learn from the traces so far.

    Returns what was done, the changes that it took in, and remarks. Raises CaseAborted.
    """
    traces = ProductionTraces(deployment, _new_note(case))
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
        for source, runs in traces.newest(tool, JUDGED).items()
        if source in old and source in learned
        for finding, _ in SourceJudge(source, old[source], runs, case.ignore).findings()
    ]
    if not traces.note.newest:
        remarks.append(_nothing_new(traces.note, {}, {}))
    if old and not accepted and all(s in old and old[s].shape == learned[s].shape for s in learned):
        return "unchanged", [], remarks
    tools = dict(sorted((old | learned).items()))
    write_baseline(case.file, as_text(ObservedBaseline(agent=traces.note.agent, tools=tools)))
    return "changed" if old else "recorded", accepted, remarks

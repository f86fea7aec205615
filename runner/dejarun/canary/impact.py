"""Tests whether a change breaks the agent, by applying it to recordings and replaying them."""

import hashlib
import json
import os
import sys
import sysconfig
import time
import traceback
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.boundary import harness
from dejarun.boundary.activate import activate
from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.harness import clock_at
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.canary.cases import ProbeCase
from dejarun.canary.endpoints import (
    is_call_of,
    recorded_endpoint,
    split_source,
    watches,
    watches_server,
)
from dejarun.canary.redaction import CaseRedactor
from dejarun.common.diff import describe_changes
from dejarun.common.paths import JsonPath, parse_path, select, without
from dejarun.common.results import CaseResult, Finding, Impact
from dejarun.common.text import plural, printable, shorten
from dejarun.config import Deployment, Job
from dejarun.config.deployment import trace_cases
from dejarun.errors import DejarunError, TraceError
from dejarun.regression.case import ReplayTask, load_code
from dejarun.regression.suite import SuiteCase, task_for
from dejarun.runtime.context import JobContext
from dejarun.trace.events import Call, Trace, response_text
from dejarun.trace.reader import parse_trace, read_trace
from dejarun.workers.interface import WorkerFailure, Workers

SECONDS = 6.0  # the time limit for all of a job's cases, since an alert is waiting
_SECONDS_IF_TOLD = 120.0
_MOST_CASES = 10
_NOTE = "impact.1"  # the number is the note's format
_WORST_FIRST = ("breaks", "changes", "unknown", "none")
_DENIALS = ("sandbox_denied", "process_blocked", "network_blocked")
_NOT_THE_AGENT = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(harness.__file__),
    os.path.dirname(__file__),
    "<",
)
_APPLICABLE = ("field_removed", "now_null", "type_changed")
_NO_VALUE: Any = object()


class RestingCase(NamedTuple):
    """A replay case that depends on what a canary watches, since its trace calls it."""

    job: Job[Any]
    case: SuiteCase
    watched: list[Call]
    calls: list[Call]

    @property
    def name(self) -> str:
        return f"{self.job.name}/{self.case.name}"


def _is_watched(call: Call, case: ProbeCase, findings: list[Finding]) -> bool:
    """Whether a recorded call is to what a failing case watches."""
    if case.spec.observe:
        changed = (x.source or "" for x in findings if x.severity == "breaking")
        return any(call.name == split_source(source)[0] for source in changed)
    if case.spec.tool:
        return is_call_of(case.spec.tool, call)
    if case.spec.mcp:
        return watches_server(case, call)
    return bool((endpoint := recorded_endpoint(call)) and watches(case, endpoint))


class Edit(Struct):
    """A change to apply to recorded results: one field removed, nulled or retyped."""

    code: str
    path: str
    endpoint: str | None  # for a tool case: the request that changed, or None for the result
    examples: list[Any]  # a live value of each type that is there now, redacted
    tool: str | None = None  # for an observed case: the tool whose results changed

    @property
    def key(self) -> str:
        kinds = sorted(f"{_kind(each)} {_kind(_parsed(each))}" for each in self.examples)
        return f"{self.code} {self.tool or ''}{self.endpoint} {self.path} {kinds}"

    def applied(self, value: Any, path: JsonPath | None = None) -> Any:
        """Return an edited copy. JSON inside a string is edited too, and stays a string."""
        path = parse_path(self.path) if path is None else path
        if isinstance(value, str) and isinstance(inner := _parsed(value), dict | list):
            new = json.dumps(self.applied(inner, path), ensure_ascii=False)
            return value if new == json.dumps(inner, ensure_ascii=False) else new
        if not path:
            return None if self.code == "now_null" else self._retyped(value)
        if len(path) == 1 and self.code == "field_removed":
            return without(value, path)
        value = copy(value)
        for (key,), item in list(select(value, path[:1])):
            value[key] = self.applied(item, path[1:])
        return value

    def _retyped(self, old: Any) -> Any:
        """Convert the recorded value to the new type if possible, or else use a live example."""
        live = next((each for each in self.examples if _kind(each) is not _kind(old)), _NO_VALUE)
        if live is _NO_VALUE or old is None:
            return old
        if isinstance(live, list) and live and _kind(live[0]) is _kind(old):
            return [old]
        if isinstance(live, str) and _kind(_parsed(live)) is _kind(old):
            return json.dumps(old)
        return _parsed(old) if _kind(_parsed(old)) is _kind(live) else live


def edit_for(
    finding: Finding,
    values: list[Any],
    redactor: CaseRedactor,
    endpoint: str | None,
    tool: str | None = None,
) -> Edit | None:
    """Build the edit that reproduces a finding, or None unless it is about a changed field."""
    if finding.code not in _APPLICABLE or not (values and finding.path):
        return None
    is_retyped = finding.code == "type_changed"
    there = redactor.anonymous_at(values, parse_path(finding.path)) if is_retyped else []
    examples = {_kind(value): value for value in there}
    return Edit(finding.code, finding.path, endpoint, [*examples.values()], tool)


def edited_results(resting: RestingCase, edits: list[Edit]) -> dict[int, Any]:
    """The new results of the calls that the edits change, by call number."""
    results: dict[int, Any] = {}
    for edit in edits:
        watched = [call for call in resting.watched if edit.tool in (None, call.name)]
        for call in _inside(resting, watched, edit.endpoint) if edit.endpoint else watched:
            old = results.get(call.n, call.result)
            if call.kind != "http":
                new = edit.applied(old)
            elif old and old["status"] < 300 and response_text(call).lstrip()[:1] in ("{", "["):
                new = old | {"body": edit.applied(old["body"])}
            else:
                continue
            if json.dumps(new) != json.dumps(old):
                results[call.n] = new
    return results


def _inside(resting: RestingCase, watched: list[Call], endpoint: str) -> list[Call]:
    """The requests to an endpoint that the watched calls made, at any depth."""
    family, found = {call.n for call in watched}, []
    for call in resting.calls:
        if call.parent in family:
            family.add(call.n)
            asked = recorded_endpoint(call)
            found += [call] if asked and f"{asked.method} {asked.path}" == endpoint else []
    return found


def _parsed(text: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)
    return _NO_VALUE


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)


class ImpactTask(Struct):
    """The task that has a worker replay one case with edited results."""

    replay: ReplayTask
    rerun: list[int]  # the tool calls whose bodies run, against their recorded HTTP
    results: dict[str, Any] = {}  # by call number; empty for the unedited control replay


class Effect(Struct):
    """What the edit did to one replay. It is not redacted yet."""

    impact: Impact
    detail: str = ""


class _EditedMode(ReplayMode):
    """A replay that goes on past a tool's changed result, to see what the agent does with it."""

    def __init__(self, trace: Trace, task: ImpactTask) -> None:
        super().__init__(trace, dry_run=True, any_prompt=True, redact=task.replay.redact)
        self._rerun = set(task.rerun)
        self.effects: list[Effect] = []

    def _reruns(self, call: OpenCall, recorded: Call) -> bool:
        return recorded.n in self._rerun or super()._reruns(call, recorded)

    def on_call_end(self, call: OpenCall) -> None:
        recorded = call.answer.recorded if call.answer else None
        if recorded is None or recorded.n not in self._rerun:
            super().on_call_end(call)
        elif recorded.parent not in self._rerun and not self.findings:
            differences = self._ending_differences(recorded, call, nested=True)
            if differences and call.error and (error := sys.exception()):
                self.effects.append(_raised(recorded.name, error))
            elif differences:
                said = f"{recorded.name} returns something else\n{describe_changes(differences)}"
                self.effects.append(Effect("changes", said))


@placeholder_keys(strict=True)
def try_edit(task: ImpactTask) -> Effect:
    """Replay one trace, edited or not, in a worker."""
    harness.prepare_worker()
    replay = task.replay
    try:
        trace = parse_trace(replay.trace, replay.source)
        agent, setup = load_code(replay)
        run = _EditedMode(trace, task)
        for call in run.trace.calls:  # the run's copy of the trace, which it may have upgraded
            call.result = task.results.get(str(call.n), call.result)
        with nullcontext() if replay.real_clock else clock_at(trace.header):
            error = harness.call_agent(run, agent, setup, activate(run, replay.allow_commands))
    except DejarunError as problem:
        return Effect("unknown", str(problem))
    if denied := [each for each in run.findings if each.code in _DENIALS]:
        return Effect("unknown", denied[0].describe())
    had_diverged, was_raised = bool(run.findings), trace.end and trace.end.error
    is_new = not was_raised or was_raised.type != type(error).__name__
    if error and is_new and not (had_diverged or isinstance(error, DejarunError)):
        run.effects.append(_raised("the agent", error))
    if run.effects:
        return min(run.effects, key=lambda effect: effect.impact != "breaks")
    if (verdict := run.verdict()) is None:
        return Effect("none")
    if not run.findings:
        return Effect("unknown", str(verdict))
    first = run.findings[0]
    what = first.message.partition("): ")[2] or first.message
    return Effect("changes", f"{what}\n{first.detail or ''}".strip())


def _raised(who: str, error: BaseException) -> Effect:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_AGENT)]
    # An installed agent has no frame outside the libraries, so fall back to any frame.
    last = (own or frames)[-1]
    root = next((x + os.sep for x in sys.path if x and last.filename.startswith(x + os.sep)), "")
    file = last.filename.removeprefix(root)
    return Effect("breaks", f"{who} raises {type(error).__name__}: {error} ({file}:{last.lineno})")


class _Known(Struct):
    """The stored impact of a case's current change, kept so that it is not tried again."""

    change: str
    impact: Impact
    detail: str | None
    is_final: bool


@dataclass
class FailingCase:
    """A case that failed, its edits, and the replay cases to try them on."""

    case: ProbeCase
    result: CaseResult
    findings: list[Finding]  # not redacted
    edits: list[Edit | None]
    redactor: CaseRedactor
    resting: list[RestingCase] = field(default_factory=list)

    @cached_property
    def key(self) -> str:
        parts = [sorted(str(each and each.key) for each in self.edits), self.result.old_evidence]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def assess_impact(
    job: str, failing: list[FailingCase], results: list[CaseResult], context: JobContext
) -> None:
    """Add to each failing case's result its impact, and the replay cases that depend on it.

    A change is tried once and within a bounded time, but a run by hand tries it afresh.
    """
    _find_resting(context.deployment, failing)
    store, before = context.store, {}
    if context.selection is None:
        with suppress(msgspec.ValidationError):
            before = msgspec.convert(store.note(job, _NOTE, {}), dict[str, _Known])
    keys = {each.case.name: each.key for each in failing}
    same = {name: known for name, known in before.items() if known.change == keys.get(name)}
    unwell = {each.name for each in results if each.status != "pass"}
    told = {each.case for each in store.open_incidents(job) if each.topic == "case"} if same else ()
    no_alert_waits = bool(context.selection) or unwell == told == same.keys()
    now: dict[str, _Known] = {}
    with _Replays(context, _SECONDS_IF_TOLD if no_alert_waits else SECONDS) as replays:
        for each in failing:
            known = same.get(each.case.name)
            if known is None or not known.is_final:
                known = _assess(each, replays, may_wait=no_alert_waits)
            now[each.case.name] = known
            each.result.impact, each.result.impact_detail = known.impact, known.detail
    if context.selection is None and now != before:
        store.set_note(job, _NOTE, msgspec.to_builtins(now) or None)


def _find_resting(deployment: Deployment, failing: list[FailingCase]) -> None:
    for job in deployment.suite_jobs if failing else ():
        for case in starmap(SuiteCase, () if job.has_trials else trace_cases(job)):
            with suppress(TraceError):  # its own suite reports it
                calls = read_trace(case.path).calls
                for each in failing:
                    if watched := [x for x in calls if _is_watched(x, each.case, each.findings)]:
                        each.resting.append(RestingCase(job, case, watched, calls))
    for each in failing:
        each.result.old_evidence = [resting.name for resting in each.resting]


def _assess(change: FailingCase, replays: "_Replays", *, may_wait: bool) -> _Known:
    edits, is_final = [edit for edit in change.edits if edit], True
    if not edits:
        return _Known(change.key, "unknown", None, True)
    effects: list[Effect] = []
    tasks = _tasks(change.resting, edits)
    try:
        for resting, rerun, results in tasks:
            effect = replays.effect(resting, rerun, results)
            given = (
                x for x in resting.calls if x.n in results and x.kind != "http" and not x.parent
            )
            if effect.impact == "none" and (tool := next(given, None)):
                effect = Effect("changes", f"{tool.name} returns something else")
            first, _, rest = effect.detail.partition("\n")
            effects.append(Effect(effect.impact, f"{first}, in {resting.name}\n{rest}".strip()))
            if effect.impact == "breaks":
                break
    except TimeoutError:
        is_final = may_wait
        again = "" if is_final else "; the next run gives it longer"
        effects.append(Effect("unknown", f"the replays did not end in time{again}"))
    if not change.resting:
        effects.append(Effect("unknown", "no replay case rests on it"))
    elif not tasks:
        effects.append(Effect("unknown", "no recorded answer to a read has that field"))
    elif None in change.edits:
        effects.append(Effect("unknown", "part of the change cannot be made to a recording"))
    # The impact is "none" only if it is so for every case that was tried.
    worst = min(effects, key=lambda each: _WORST_FIRST.index(each.impact))
    if worst.impact == "none":
        worst.detail = f"nothing differs in {plural(len(effects), 'replay case')}"
    worst.detail += "".join(f"\n{message}" for message in replays.notices())
    detail = shorten(printable(change.redactor.text(worst.detail)), 2000)
    return _Known(change.key, worst.impact, detail, is_final)


def _tasks(
    resting: list[RestingCase], edits: list[Edit]
) -> list[tuple[RestingCase, list[Call], dict[int, object]]]:
    """Pick a few cases to replay, covering each set of tools before repeating any."""
    found, seen = [], Counter[frozenset[str]]()
    for each in resting:
        if results := edited_results(each, edits):
            tools = _enclosing(each.calls, set(results))
            seen[kind := frozenset(call.name for call in tools)] += 1
            found.append((seen[kind], (each, tools, results)))
    return [task for _, task in sorted(found, key=lambda pair: pair[0])[:_MOST_CASES]]


def _enclosing(calls: list[Call], edited: set[int]) -> list[Call]:
    """The calls inside which the edited ones were made."""
    found, parents = [], set()
    for call in reversed(calls):
        if call.n in parents:
            found.append(call)
        if call.n in parents or call.n in edited:
            parents.add(call.parent)
    return found


class _Replays(ExitStack):
    """Replays a case with and without the edit at once, in processes that share no cache."""

    def __init__(self, context: JobContext, seconds: float) -> None:
        super().__init__()
        self._context, self._deadline = context, time.monotonic() + seconds
        self._pools: dict[tuple[str, int], Workers] = {}

    def effect(self, resting: RestingCase, tools: list[Call], results: dict[int, object]) -> Effect:
        """What the changed tool results do to the replay of one case. Raises TimeoutError."""
        job = resting.job
        if other := next((c for c in tools if (c.kind, c.effect) != ("tool", "read")), None):
            return Effect("unknown", f"it is read inside {other.name}, whose body must not run")
        try:
            if job.unset:
                raise TraceError(job.unset[0])
            control = ImpactTask(
                task_for(self._context.deployment, job, resting.case), [c.n for c in tools]
            )
        except TraceError as error:
            return Effect("unknown", str(error))
        if time.monotonic() >= self._deadline or self._context.stopping.is_set():
            raise TimeoutError
        edited = replace(control, results={str(n): result for n, result in results.items()})
        started = [
            self._workers(resting, side).start(try_edit, task, _SECONDS_IF_TOLD)
            for side, task in enumerate((control, edited))
        ]
        before, after = (each.result(max(0, self._deadline - time.monotonic())) for each in started)
        if isinstance(before, WorkerFailure) or before.impact != "none":
            why = before.message if isinstance(before, WorkerFailure) else before.detail
            return Effect("unknown", f"the unedited recording does not replay\n{why}")
        return Effect("unknown", after.message) if isinstance(after, WorkerFailure) else after

    def notices(self) -> set[str]:
        """The workers' notices, such as that the replays ran without the sandbox."""
        return {notice.message for pool in self._pools.values() for notice in pool.notices}

    def _workers(self, resting: RestingCase, side: int) -> Workers:
        key, suite = (resting.job.name, side), resting.job.spec
        if key not in self._pools:
            pool = self._context.workers(concurrency=1, env=suite.env, sandbox=suite.confinement())
            self._pools[key] = self.enter_context(pool)
        return self._pools[key]

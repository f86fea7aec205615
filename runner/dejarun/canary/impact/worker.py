"""Replay one trace, edited or not, with the bodies of some read tools run. This is in a worker."""

import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from copy import copy
from typing import Any, NamedTuple

from msgspec import Struct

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
from dejarun.common.results import Finding, Impact
from dejarun.config import Deployment, Job
from dejarun.config.deployment import trace_cases
from dejarun.errors import DejarunError, TraceError
from dejarun.regression.case import ReplayTask, load_code
from dejarun.regression.suite import SuiteCase
from dejarun.trace.events import Call, Trace, response_text
from dejarun.trace.reader import parse_trace, read_trace

_APPLICABLE = ("field_removed", "now_null", "type_changed")
_NO_VALUE: Any = object()


class RestingCase(NamedTuple):
    """A replay case whose trace holds what a canary watches."""

    job: Job[Any]
    case: SuiteCase
    watched: list[Call]
    calls: list[Call]

    @property
    def name(self) -> str:
        return f"{self.job.name}/{self.case.name}"


def old_evidence(
    deployment: Deployment, failing: list[tuple[ProbeCase, list[Finding]]]
) -> dict[str, list[RestingCase]]:
    """Finds the replay cases that rest on what changed, for each failing case."""
    found: dict[str, list[RestingCase]] = {case.name: [] for case, _ in failing}
    for job, replayed, calls in _replay_cases(deployment) if failing else ():
        for case, findings in failing:
            if watched := [call for call in calls if _is_watched(call, case, findings)]:
                found[case.name].append(RestingCase(job, replayed, watched, calls))
    return found


def _is_watched(call: Call, case: ProbeCase, findings: list[Finding]) -> bool:
    if case.spec.observe:
        changed = (x.source or "" for x in findings if x.severity == "breaking")
        return any(call.name == split_source(source)[0] for source in changed)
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


class Edit(Struct):
    """One field removed, nulled or retyped."""

    code: str
    path: str
    endpoint: str | None  # for a tool case: the request in it, if not its result
    examples: list[Any]  # a live value of each type that is there now, redacted
    tool: str | None = None  # for an observed case: the tool whose results changed

    @property
    def key(self) -> str:
        kinds = sorted(f"{_kind(each)} {_kind(_parsed(each))}" for each in self.examples)
        return f"{self.code} {self.tool or ''}{self.endpoint} {self.path} {kinds}"

    def applied(self, value: Any, path: JsonPath | None = None) -> Any:
        """A changed copy. JSON inside text is changed as JSON, and stays text."""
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
        """The recorded value in the new form, if only the form changed. Else the live one."""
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
    """`values` are the answers that show the change. None if it is no change of a field."""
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


_NOT_THE_AGENT = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(harness.__file__),
    os.path.dirname(__file__),
    "<",
)


_DENIALS = ("sandbox_denied", "process_blocked", "network_blocked")


class ImpactTask(Struct):
    """A replay case, and what is different this time."""

    replay: ReplayTask
    rerun: list[int]  # the tool calls whose bodies run, against their recorded HTTP
    results: dict[str, Any] = {}  # by the number of the call; none for the control


class Effect(Struct):
    """What was different about one replay. Not yet redacted."""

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
    harness.prepare_worker()
    replay = task.replay
    try:
        trace = parse_trace(replay.trace, replay.source)
        agent, setup = load_code(replay)
        run = _EditedMode(trace, task)
        for call in run.trace.calls:  # the run's own, which it may have upgraded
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
    return Effect(
        "changes",
        f"{first.message.partition('): ')[2] or first.message}\n{first.detail or ''}".strip(),
    )


def _raised(who: str, error: BaseException) -> Effect:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_AGENT)]
    # An agent that is installed lies among the libraries.
    last = (own or frames)[-1]
    file = next(
        (
            os.path.relpath(last.filename, root)
            for root in sys.path
            if root and last.filename.startswith(root + os.sep)
        ),
        last.filename,
    )
    return Effect("breaks", f"{who} raises {type(error).__name__}: {error} ({file}:{last.lineno})")

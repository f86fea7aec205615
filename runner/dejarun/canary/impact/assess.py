"""Give each failing case its impact: once for each change, and within a bounded time."""

import hashlib
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.canary.cases import ProbeCase
from dejarun.canary.impact.worker import (
    Edit,
    Effect,
    ImpactTask,
    RestingCase,
    edited_results,
    try_edit,
)
from dejarun.canary.redaction import CaseRedactor
from dejarun.common.results import CaseResult, Impact
from dejarun.common.text import plural, printable, shorten
from dejarun.errors import TraceError
from dejarun.regression.suite import task_for
from dejarun.runtime.context import JobContext
from dejarun.trace.events import Call
from dejarun.workers.interface import WorkerFailure, Workers

SECONDS = 6.0  # for all of a job's cases, while an alert waits
_SECONDS_IF_TOLD = 120.0
_MOST_CASES = 10
_NOTE = "impact.1"  # the number is the note's format


class _Known(Struct):
    """The impact of one case's present change."""

    change: str
    impact: Impact
    detail: str | None
    is_final: bool


@dataclass
class BreakingChange:
    """A failing case, its edits, and the replay cases to try them on."""

    case: ProbeCase
    result: CaseResult
    edits: list[Edit | None]
    resting: list[RestingCase]
    redactor: CaseRedactor

    @cached_property
    def key(self) -> str:
        parts = [sorted(str(each and each.key) for each in self.edits), self.result.old_evidence]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def assess_impact(
    job: str, changes: list[BreakingChange], results: list[CaseResult], context: JobContext
) -> None:
    """Sets `impact` on the results of the changes. A run by hand tries them afresh."""
    store, before = context.store, {}
    if context.selection is None:
        with suppress(msgspec.ValidationError):
            before = msgspec.convert(store.note(job, _NOTE, {}), dict[str, _Known])
    same = {
        change.case.name: before[change.case.name]
        for change in changes
        if change.case.name in before and before[change.case.name].change == change.key
    }
    unwell = {each.name for each in results if each.status != "pass"}
    told = {each.case for each in store.open_incidents(job) if each.topic == "case"} if same else ()
    no_alert_waits = bool(context.selection) or unwell == told == same.keys()
    deadline = time.monotonic() + (_SECONDS_IF_TOLD if no_alert_waits else SECONDS)
    now: dict[str, _Known] = {}
    with ExitStack() as stack:
        replays = _Replays(context, stack, deadline)
        for change in changes:
            known = same.get(change.case.name)
            if known is None or not known.is_final:
                known = _assess(change, replays, may_wait=no_alert_waits)
            now[change.case.name] = known
            change.result.impact, change.result.impact_detail = known.impact, known.detail
    if context.selection is None and now != before:
        store.set_note(job, _NOTE, msgspec.to_builtins(now) or None)


def _assess(change: BreakingChange, replays: "_Replays", *, may_wait: bool) -> _Known:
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
    # "none" needs every case that was tried to say so.
    worst = min(
        effects, key=lambda each: ("breaks", "changes", "unknown", "none").index(each.impact)
    )
    if worst.impact == "none":
        worst.detail = f"nothing differs in {plural(len(effects), 'replay case')}"
    worst.detail += "".join(f"\n{message}" for message in replays.notices())
    detail = shorten(printable(change.redactor.text(worst.detail)), 2000)
    return _Known(change.key, worst.impact, detail, is_final)


def _tasks(
    resting: list[RestingCase], edits: list[Edit]
) -> list[tuple[RestingCase, list[Call], dict[int, object]]]:
    """A few cases, with one for each set of tools ahead of a second for any."""
    found, seen = [], Counter[frozenset[str]]()
    for each in resting:
        if results := edited_results(each, edits):
            tools = _enclosing(each.calls, set(results))
            seen[kind := frozenset(call.name for call in tools)] += 1
            found.append((seen[kind], (each, tools, results)))
    return [task for _, task in sorted(found, key=lambda pair: pair[0])[:_MOST_CASES]]


def _enclosing(calls: list[Call], edited: set[int]) -> list[Call]:
    found, parents = [], set()
    for call in reversed(calls):
        if call.n in parents:
            found.append(call)
        if call.n in parents or call.n in edited:
            parents.add(call.parent)
    return found


class _Replays:
    """Runs a control and its edited twin side by side, in processes that share no cache."""

    def __init__(self, context: JobContext, stack: ExitStack, deadline: float) -> None:
        self._context, self._stack, self._deadline = context, stack, deadline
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
            opened = self._context.workers(
                concurrency=1, env=suite.env, sandbox=suite.confinement()
            )
            self._pools[key] = self._stack.enter_context(opened)
        return self._pools[key]

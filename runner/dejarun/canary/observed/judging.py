"""Learns what a tool's results are like, and judges whether they have changed for good."""

import json
import re
from ast import literal_eval
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, compress, groupby, pairwise
from math import comb
from typing import Any, NamedTuple

from dejarun.canary.baseline import RunStamp, Watched
from dejarun.canary.endpoints import recorded_endpoint, split_source
from dejarun.canary.findings import MAX_DEPTH, breaking, notice
from dejarun.canary.shape import Shape, compare_shape, is_nearly_all, learn, read_shape, type_of
from dejarun.canary.signals import failures_in
from dejarun.common.codes import Code
from dejarun.common.paths import JsonPath, Step, parse_path, select
from dejarun.common.results import Finding
from dejarun.common.text import shorten
from dejarun.redaction.redactor import holds_stand_in
from dejarun.runtime.context import system_clock
from dejarun.trace.events import Call, Trace, is_mcp_upkeep, response_text
from dejarun.trace.plain import plain

ENOUGH = 20  # results needed to learn a shape
STREAK = 5  # runs in a row that must show a change
JUDGED = 50  # how many of a tool's newest runs are always read
_UNLIKELY = 1e-4
_ERROR_TEXT = re.compile(r"\s*(?:\w*(?:error|exception)\b|an error occurred|traceback)", re.I)


class _Result(NamedTuple):
    """One call's value, or its failure."""

    value: Any
    failure: str | None


class SourceRun(NamedTuple):
    """What one run got from one source: a tool, or an endpoint inside a tool."""

    stamp: RunStamp
    results: list[_Result]


def sources_in(trace: Trace) -> dict[str, SourceRun]:
    header, found = trace.header, dict[str, SourceRun]()
    tools: dict[int, Call] = {}  # by call number: the call itself or its nearest enclosing tool
    for call in trace.calls:
        is_tool = call.kind in ("tool", "mcp") and not is_mcp_upkeep(call.kind, call.name)
        if (tool := call if is_tool else tools.get(call.parent)) is None:
            continue
        tools[call.n], endpoint = tool, recorded_endpoint(call)
        if call.source != "live" or not (is_tool or endpoint) or _is_partly_kept(call, trace):
            continue
        if result := _result_of(call):
            source = f"{tool.name}: {endpoint.method} {endpoint.path}" if endpoint else tool.name
            stamp = RunStamp(header.id, header.started, header.release, trace.schema_of(tool))
            found.setdefault(source, SourceRun(stamp, [])).results.append(result)
    return found


def _is_partly_kept(call: Call, trace: Trace) -> bool:
    """Whether the trace holds only part of the result, so that it is no evidence of a change."""
    if call.error or call.failure:
        return False
    if call.result is None:
        return bool(trace.header.imported or trace.problem)
    if call.kind == "http":
        text, may_be_cut = response_text(call), call.stream == "closed"
    else:  # exporters limit the length of a value
        text, may_be_cut = call.result, bool(trace.header.imported)
    if not (may_be_cut and isinstance(text, str)):
        return False
    is_unread = not text and call.kind == "http" and call.result.get("status", 0) < 400
    return is_unread or (text.startswith(("{", "[{")) and isinstance(_as_json(text), str))


def _result_of(call: Call) -> _Result | None:
    """Read a call's result. Return None for a cancelled call or a redirect, which show nothing."""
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
    elif isinstance(value, dict) and value.get("status") in ("error", "ERROR"):
        said = said or '$.status is "error"'
    return _Result(value, said)


def _as_json(value: Any, depth: int = 0) -> Any:
    """Parse a string that holds JSON, or the `str()` of a Python dict or list."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
            is_python = value.startswith(("{'", "[{'"))
            value = json.loads(json.dumps(literal_eval(value)) if is_python else value)
    if isinstance(value, dict | list) and depth == MAX_DEPTH:
        return "…"
    if isinstance(value, dict):
        return {key: _as_json(item, depth + 1) for key, item in value.items()}
    return [_as_json(item, depth + 1) for item in value] if isinstance(value, list) else value


def learned_from(runs: list[SourceRun]) -> Watched | None:
    """What these runs have in common, or None while there are too few results."""
    results = [result for run in runs for result in run.results]
    values = [result.value for result in results if not result.failure]
    filled = [value for value in values if value and isinstance(value, dict | list)]
    if len(filled) < ENOUGH:
        plain_values = sum(not isinstance(value, dict | list) for value in values)
        if plain_values < max(ENOUGH, 10 * len(filled)):
            return None
        filled = []  # it answers in text or numbers, so it has no fields to watch
    shape = always_there(learn(filled, holds_stand_in), [[value] for value in filled])
    shape.types = set(map(type_of, values))
    now = system_clock()  # only later runs are judged, and a host's clock may be years ahead
    return Watched(
        shape=shape.written(),
        may_be_empty={} in values,
        calls=len(results),
        failed=len(results) - len(values),
        last_run=next((run for run in runs if run.stamp.started <= now), runs[0]).stamp,
    )


def always_there(shape: Shape, results: list[list[Any]]) -> Shape:
    """Keep the paths of a shape that every result has, not counting nulls and empty lists.

    `results` holds each one's values at this path, newest first.
    """

    def kept(part: Shape | None, holders: tuple[type, ...], step: Step) -> Shape | None:
        holding = ([value for value in each if type(value) in holders] for each in results)
        below = [found for each in holding if (found := [x for _, x in select(each, (..., step))])]
        is_known = is_nearly_all(len(below), min(ENOUGH, len(results)))
        return always_there(part, below) if part and is_known else None

    names = _common_fields(results)
    fields = {name: kept(shape.fields.get(name), (dict,), name) for name in names}
    found = {name: part for name, part in fields.items() if part}
    # Next to fixed fields, a map's entries would look like optional fields.
    each = kept(shape.each, (list,) if shape.fields else (list, dict), ...)
    if each and not found:  # with no field, an object among the lists would be read as a map
        found = {name: Shape(part.types, optional=True) for name, part in shape.fields.items()}
    return Shape(shape.types, fields=found, each=each)


def _common_fields(results: list[list[Any]]) -> set[str]:
    """The fields that every result has in all its objects.

    A few odd results that lack most of the usual fields, such as a "not found", do not count,
    unless all the newest are like that.
    """
    objects = ([value for value in each if type(value) is dict] for each in results)
    names = [set(each[0]).intersection(*each) for each in objects if each]
    counts = Counter(name for each in names for name in each)
    usual = {name for name, count in counts.items() if 2 * count > len(names)}
    typical = [2 * len(each & usual) >= len(usual) for each in names]
    rest_are_odd = any(typical[:STREAK]) and is_nearly_all(sum(typical), len(names))
    return usual.intersection(*(compress(names, typical) if rest_are_odd else names))


class SourceJudge:
    """Compares the newest runs of one source with what was learned of it."""

    def __init__(
        self, source: str, watched: Watched, runs: list[SourceRun], ignore: list[JsonPath]
    ):
        self.source, self._watched, self._ignore = source, watched, ignore
        self._shape = read_shape(watched.shape)
        self.runs = [run for run in runs if run.stamp.started > watched.last_run.started]
        self._found: dict[str, dict[tuple[Code, str | None], Finding]] = {}

    def values(self, runs: Iterable[SourceRun]) -> list[Any]:
        values = [each.value for run in runs for each in run.results if not each.failure]
        return [value for value in values if value != {} or not self._watched.may_be_empty]

    def _breaks(self, run: SourceRun) -> dict[tuple[Code, str | None], Finding]:
        if run.stamp.id not in self._found:
            found = compare_shape(self._shape, self.values([run]), self._ignore)
            breaks = {(x.code, x.path): x for x in found if x.severity == "breaking"}
            self._found[run.stamp.id] = breaks
        return self._found[run.stamp.id]

    def _seen(self) -> dict[tuple[Code, str | None], Finding]:
        return {key: x for run in self.runs[::-1] for key, x in self._breaks(run).items()}

    def shows(self, finding: Finding, run: SourceRun) -> bool | None:
        """Whether a run shows the finding. None if it cannot tell, as from an empty list."""
        if finding.path is None:
            return bool(run.results[-1].failure)  # a retry that works is no failure
        if any(path == finding.path for _, path in self._breaks(run)):
            return True
        there = select(self.values([run]), (..., *parse_path(finding.path)))
        return False if any(there) else None

    def findings(self) -> Iterator[tuple[Finding, list[SourceRun]]]:
        """Yield each change that is still present, with the runs since it began, newest first."""
        for key, finding in self._seen().items():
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

    def episodes(self, fresh: set[str]) -> Iterator[tuple[Finding, list[SourceRun], RunStamp]]:
        """Yield each change that came and went in the fresh runs, its streak, and the next run."""
        for finding in [*self._seen().values(), self._failing("it failed")]:
            telling = [run for run in self.runs if self.shows(finding, run) is not None]
            groups = [list(runs) for _, runs in groupby(telling, partial(self.shows, finding))]
            streaks = [
                (runs, later[-1].stamp)
                for later, runs in pairwise(groups)
                if self.shows(finding, runs[0])
                and any(run.stamp.id in fresh for run in runs)
                and (not finding.path or any(finding in self._breaks(x).values() for x in runs))
            ]
            if not streaks:
                continue
            streak, end = max(streaks, key=lambda each: len(each[0]))
            was, length = self._watched, len(streak)
            shown = sum(bool(self.shows(finding, run)) for run in telling) - length
            shown += 0 if finding.path else was.failed
            chance = _chance(length, length, shown, was.calls + len(telling) - length)
            # A streak could begin by chance at any run, so scale by their number.
            if length >= STREAK and chance * len(telling) < _UNLIKELY:
                if not finding.path:
                    finding = self._failing(f"it failed ({_last_failure(streak)})")
                yield finding, streak, end

    def lapses(self, told: list[Finding]) -> Iterator[Finding]:
        """Yield a notice of each break that keeps recurring, unless `told` already has its path."""
        runs, paths = self.runs[:JUDGED], {finding.path for finding in told}
        breaks = [each for run in runs for each in self._breaks(run).values()]
        for finding, count in Counter(breaks).items():
            if count >= STREAK and finding.path not in paths:
                message = f"in {count} of its last {len(runs)} runs, {finding.message}"
                yield notice("unsteady", message, path=finding.path)

    def _failures(self) -> Iterator[tuple[Finding, list[SourceRun]]]:
        failed = [bool(run.results[-1].failure) for run in self.runs]
        if 2 * sum(failed[:STREAK]) < STREAK:
            return
        # The failures began at the run since which they most outnumber the successes.
        leads = list(accumulate(1 if each else -1 for each in failed))
        runs = leads.index(max(leads[:JUDGED])) + 1
        count, was = sum(failed[:runs]), self._watched
        # The usual rate is only an estimate, so a tool that often fails needs stronger evidence.
        limit = _UNLIKELY if 20 * was.failed <= was.calls else _UNLIKELY / 100
        if runs >= STREAK and _chance(count, runs, was.failed, was.calls) < limit:
            message = (
                f"it failed in {count} of its last {runs} runs, "
                f"against {was.failed} of {was.calls} calls before ({_last_failure(self.runs)})"
            )
            yield self._failing(message), self.runs[: leads.index(max(leads)) + 1]

    def _failing(self, message: str) -> Finding:
        code: Code = "status_changed" if split_source(self.source)[1] else "tool_raised"
        return breaking(code, message, "Check the service behind it.")


def _last_failure(runs: list[SourceRun]) -> str:
    return shorten(next(filter(None, (run.results[-1].failure for run in runs))), 200)


def _chance(failed: int, runs: int, failed_before: int, calls: int) -> float:
    """Fisher's exact test: the chance of this many failures or more, had nothing changed."""
    total, all_failed = runs + calls, failed + failed_before
    ways = (
        comb(all_failed, n) * comb(total - all_failed, runs - n) for n in range(failed, runs + 1)
    )
    return sum(ways) / comb(total, runs)

"""Traces for a terminal: their timelines, their differences, and the hits of a scan."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from dejarun.cli.render import console
from dejarun.common.durations import format_duration
from dejarun.common.text import plural, shorten
from dejarun.config import Deployment
from dejarun.errors import TraceError
from dejarun.operations.traces import TraceLookup
from dejarun.redaction.environment import environment_secrets
from dejarun.regression.differences import Difference, beside_the_steps, of_pair
from dejarun.trace.events import Trace
from dejarun.trace.reader import out_of_memory
from dejarun.trace.scan import Flag, scan
from dejarun.trace.storage.marks import describe
from dejarun.trace.timeline import Step, align, timeline

STATUS_STYLES = {"ok": "green", "failed": "red", "cancelled": "dim", "incomplete": "yellow"}
_SIGNS = {"same": (" ", "dim"), "changed": ("~", "yellow"), "removed": ("-", "red")}
_LINES, _WIDTH = 12, 240


def took(ms: float) -> str:
    return format_duration(timedelta(milliseconds=min(max(ms, 0), 1e12)))


@contextmanager
def _within_memory(*traces: Trace) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise out_of_memory(max(traces, key=lambda trace: len(trace.data)).source) from None


def show_timeline(trace: Trace, *, full: bool) -> None:
    with _within_memory(trace):
        header, steps = trace.header, timeline(trace)
    console.say(
        (one_line(header.id), "bold"),
        one_line(f"  {header.agent or '(no agent)'}  "),
        (trace.status, STATUS_STYLES[trace.status]),
        f"  {header.started:%Y-%m-%d %H:%M:%S %Z}",
    )
    facts = {"file": trace.source, "release": header.release, "from": header.origin}
    if imported := header.imported:
        facts["imported"] = f"from {imported.source} on {imported.at:%Y-%m-%d}, {imported.fidelity}"
        facts["missing"] = "; ".join(imported.missing)
    facts["tags"] = " ".join(f"{name}={value}" for name, value in trace.tags.items())
    for name, fact in facts.items():
        if fact:
            console.say((f"{name:<8} ", "dim"), one_line(fact))
    console.say()
    turn = 0
    for step in steps:
        if step.turn > turn:
            console.say((f"turn {(turn := step.turn)}", "bold"))
        show_step(step, full=full)
    for mark in trace.marks:
        console.say(("\nmark     ", "dim"), one_line(f"{mark.reason} ({describe(mark)})"))


def show_step(step: Step, *, full: bool) -> None:
    margin = "  " * (step.depth + 1) if step.n else ""
    asides = [*([] if step.ms is None else [took(step.ms)]), *step.notes]
    aside = one_line(f"  ({'; '.join(asides)})") if asides else ""
    console.say(margin, (_heading(step), "red" if step.failed else "cyan"), (aside, "dim"))
    sent, got = step.sent, step.got
    if full:
        sent, got = (_in_full(value, f"{margin}      ") for value in (step.args, step.result))
    for arrow, text in ((">", sent), ("<", got or step.got)):
        if text:
            console.say((f"{margin}    {arrow} ", "dim"), text)
    for reason in step.marks:
        console.say((f"{margin}    marked: {one_line(reason)}", "red"))


def show_diff(left: Trace, right: Trace, *, full: bool) -> bool:
    """Whether they differ."""
    for sign, style, trace in (("---", "red", left), ("+++", "green", right)):
        console.say((one_line(f"{sign} {trace.header.id}  {trace.status}  {trace.source}"), style))
    with _within_memory(left, right):
        pairs = align(left, right)
    for pair in pairs:
        if step := pair.right or pair.left:
            sign, style = _SIGNS.get(pair.state, ("+", "green"))
            turn = f"turn {step.turn}, " if step.turn else ""
            console.say((f"{sign} {turn}{_heading(step)}", style))
        for difference in of_pair(pair):
            if pair.state == "changed":
                console.say(f"    {one_line(difference.what)}")
            show_lines(difference, "      ", full=full)
    others = list(beside_the_steps(left, right, pairs))
    for difference in others:
        console.say((f"~ {one_line(difference.what)}", "yellow"))
        show_lines(difference, "      ", full=full)
    count = sum(pair.state != "same" for pair in pairs) + len(others)
    console.say(f"\n{plural(count, 'difference')}." if count else "\nThe runs are the same.")
    return bool(count)


def show_lines(difference: Difference, margin: str, *, full: bool) -> None:
    lines: Sequence[str] = difference.lines
    if not full and len(lines) > _LINES:
        lines = [*lines[:_LINES], f"... {plural(len(lines) - _LINES, 'more line')}"]
    for line in lines:
        style = {"- ": "red", "+ ": "green"}.get(line[:2], "")
        console.say(margin, (one_line(line if full else shorten(line, _WIDTH)), style))


def one_line(text: str) -> str:
    """Escape line breaks, so that a trace's text cannot pass for further steps."""
    return text.replace("\n", "\\n")


def _heading(step: Step) -> str:
    if step.n is None:
        return one_line(f"{step.kind}  {step.title}")
    return one_line(f"call {step.n}  {step.effect}  {step.title}")


def _in_full(value: Any, margin: str) -> str:
    if value in (None, {}):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return text.replace("\n", f"\n{margin}")


LIMIT = "A name or address that stands under no field is not looked for."
REMEDY = (
    "To hide such a value, give its field or pattern to redact in config.yaml and in "
    "dejarun.configure(), and run: dejarun traces redact TRACE. That alone hides personal data. "
    "If it is harmless, add it or its field to redact.allow."
)


def in_text(text: str, deployment: Deployment) -> list[Flag]:
    secrets = [*deployment.secrets, *environment_secrets()]
    return scan(text, deployment.settings.redact.model_dump(), secrets)


def show(place: str, flags: list[Flag]) -> None:
    for flag in flags:
        again = f", and on {plural(flag.count - 1, 'more line')}" if flag.count > 1 else ""
        console.say(f"{place}:{flag.line}: ", (flag.kind, "red"), f": {flag.hint}{again}")


def to_scan(
    traces: TraceLookup, given: list[str], *, every_copy: bool = False
) -> tuple[list[str], list[str]]:
    """The locations, and why others cannot be read."""
    if not given:
        listed = [summary.location for summary in traces.folder.list()]
        listed += map(str, traces.suite_files())
        return list(dict.fromkeys(listed)), list(traces.folder.unreadable)
    locations: list[str] = []
    problems: list[str] = []
    for each in given:
        if os.path.isdir(each):
            locations += sorted(str(path) for path in Path(each).rglob("*.jsonl") if path.is_file())
            continue
        try:
            locations += traces.copies(each)[: None if every_copy else 1]
        except TraceError as error:
            problems.append(str(error))
    return list(dict.fromkeys(locations)), problems

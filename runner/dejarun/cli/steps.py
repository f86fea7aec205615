"""Traces for a terminal: their timelines, and their differences."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dejarun.cli import console
from dejarun.common.document import Verbatim, flat
from dejarun.common.durations import format_ms
from dejarun.common.text import plural
from dejarun.regression.differences import Difference, beside_the_steps, of_pair
from dejarun.trace.events import Trace
from dejarun.trace.reader import out_of_memory
from dejarun.trace.storage.marks import describe
from dejarun.trace.timeline import Step, align, timeline

_SIGNS = {"same": (" ", "dim"), "changed": ("~", "yellow"), "removed": ("-", "red")}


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
        (flat(header.id), "bold"),
        flat(f"  {header.agent or '(no agent)'}  "),
        console.status(trace.status),
        f"  {header.started:%Y-%m-%d %H:%M:%S %Z}",
    )
    facts = {"file": trace.source, "release": header.release, "from": header.origin}
    if imported := header.imported:
        facts["imported"] = f"from {imported.source} on {imported.at:%Y-%m-%d}, {imported.fidelity}"
        facts["missing"] = "; ".join(imported.missing)
    facts["tags"] = " ".join(f"{name}={value}" for name, value in trace.tags.items())
    for name, fact in facts.items():
        if fact:
            console.say((f"{name:<8} ", "dim"), flat(fact))
    console.say()
    turn = 0
    for step in steps:
        if step.turn > turn:
            console.say((f"turn {(turn := step.turn)}", "bold"))
        show_step(step, full=full)
    for mark in trace.marks:
        console.say(("\nmark     ", "dim"), flat(f"{mark.reason} ({describe(mark)})"))


def show_step(step: Step, *, full: bool) -> None:
    margin = "  " * (step.depth + 1) if step.n else ""
    asides = [*([] if step.ms is None else [format_ms(step.ms)]), *step.notes]
    aside = flat(f"  ({'; '.join(asides)})") if asides else ""
    console.say(margin, (_heading(step), "red" if step.failed else "cyan"), (aside, "dim"))
    sent, got = step.sent, step.got
    if full:
        sent, got = (_in_full(value, f"{margin}      ") for value in (step.args, step.result))
    for arrow, text in ((">", sent), ("<", got or step.got)):
        if text:
            console.say((f"{margin}    {arrow} ", "dim"), text)
    for reason in step.marks:
        console.say((f"{margin}    marked: {flat(reason)}", "red"))


def show_diff(left: Trace, right: Trace, *, full: bool) -> bool:
    """Print two runs step by step, and return whether they differ."""
    for sign, style, trace in (("---", "red", left), ("+++", "green", right)):
        console.say((flat(f"{sign} {trace.header.id}  {trace.status}  {trace.source}"), style))
    with _within_memory(left, right):
        pairs = align(left, right)
    for pair in pairs:
        if step := pair.right or pair.left:
            sign, style = _SIGNS.get(pair.state, ("+", "green"))
            turn = f"turn {step.turn}, " if step.turn else ""
            console.say((f"{sign} {turn}{_heading(step)}", style))
        for difference in of_pair(pair):
            if pair.state == "changed":
                console.say(f"    {flat(difference.what)}")
            console.show(lines_of(difference), full=full, margin=" " * 6)
    others = list(beside_the_steps(left, right, pairs))
    for difference in others:
        console.say((f"~ {flat(difference.what)}", "yellow"))
        console.show(lines_of(difference), full=full, margin=" " * 6)
    count = sum(pair.state != "same" for pair in pairs) + len(others)
    console.say(f"\n{plural(count, 'difference')}." if count else "\nThe runs are the same.")
    return bool(count)


def lines_of(difference: Difference) -> Verbatim:
    return Verbatim("\n".join(map(flat, difference.lines)), 12)


def _heading(step: Step) -> str:
    if step.n is None:
        return flat(f"{step.kind}  {step.title}")
    return flat(f"call {step.n}  {step.effect}  {step.title}")


def _in_full(value: Any, margin: str) -> str:
    if value in (None, {}):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return text.replace("\n", f"\n{margin}")

"""What a failed trace says about its own failure."""

from typing import Any

from msgspec import Struct

from dejarun.expect import observe
from dejarun.trace.events import Call, Trace
from dejarun.trace.view.plain import plain


class Blame(Struct):
    """What a trace's marks point at."""

    from_turn: int  # the turn that made the first marked call, else 1
    calls: list[dict[str, Any]]  # patterns of the calls that must not be repeated
    reasons: list[str]  # of the marks that point at no call


def blame(trace: Trace) -> Blame:
    by_number = {call.n: call for call in trace.calls}
    turns, calls, reasons = [], [], []
    for mark in trace.marks:
        call = by_number.get(mark.call or 0)
        patterns = _patterns(trace, _owner(call, by_number)) if call else []
        if call:
            turns.append(max(call.turn, 1))
        calls += [pattern for pattern in patterns if pattern not in calls]
        if not patterns:
            reasons.append(mark.reason)
    return Blame(min(turns, default=1), calls, reasons)


def rubric_for(reason: str) -> str:
    return f"An earlier run on this input failed: {reason}\nThis run must not fail in that way."


def _owner(call: Call, by_number: dict[int, Call]) -> Call:
    """A trial answers a tool from the recording, so what it did inside is never seen again."""
    parent = by_number.get(call.parent)
    if parent and parent.n < call.n and parent.kind != "agent":
        return _owner(parent, by_number)
    return call


def _patterns(trace: Trace, call: Call) -> list[dict[str, Any]]:
    if call.effect == "model":
        calls = observe(trace, call.turn).calls
        return [_pattern(each.tool, each.args) for each in calls if each.turn == call.turn]
    return [] if call.kind in ("value", "agent") else [_pattern(call.name, plain(call.args))]


def _pattern(tool: str, args: Any) -> dict[str, Any]:
    return {"tool": tool, "args": args} if args and isinstance(args, dict) else {"tool": tool}

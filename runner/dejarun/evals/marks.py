"""Turn a failed trace's marks into the expectations of a case."""

import re
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import replace
from pydantic import ValidationError

from dejarun.common.diff import brief
from dejarun.common.paths import parse_path
from dejarun.common.text import map_strings
from dejarun.config.specs.suites import Expectation
from dejarun.expect import observe
from dejarun.expect.matching import Fit, call_fit
from dejarun.expect.repeats import Mistake, mistake_of
from dejarun.redaction import stand_ins
from dejarun.trace.events import Call, Mark, Trace


class Blame(Struct):
    """What a trace's marks say: the wrong calls, the right behaviour and the turn to start at."""

    from_turn: int = 1
    mistakes: list[Mistake] = []  # the calls that must not be repeated
    expect: list[dict[str, Any]] = []  # what the marks say is right
    reasons: list[str] = []  # from the marks that give only a reason
    problem: str | None = None  # why a mark cannot be used

    def expectations(self, *, judged: bool) -> list[dict[str, Any]]:
        """The expectations that the marks give to a case that states none of its own."""
        mistakes = (each if judged else replace(each, rubric=None) for each in self.mistakes)
        return [
            *self.expect,
            *({"never_repeats": to_builtins(each)} for each in mistakes),
            *({"never_fails_as": _rubric(reason)} for reason in self.reasons if judged),
        ]


def blame(trace: Trace) -> Blame:
    by_number = {call.n: call for call in trace.calls}
    blamed, turns = Blame(), []
    for mark in trace.marks:
        try:
            expect = _expectations(mark, trace)
        except ValueError as error:
            blamed.problem, expect, mark = str(error), [], Mark(mark.reason, mark.call)
        call = by_number.get(mark.call or 0)
        mistakes = _mistakes(trace, _owner(call, by_number), mark) if call else []
        turns += [max(call.turn, 1)] if call else [1] * bool(expect)
        # A later mark on a call refines an earlier one, as when it adds `match`.
        marked = [(each.tool, each.args) for each in mistakes]
        blamed.mistakes = [m for m in blamed.mistakes if (m.tool, m.args) not in marked] + mistakes
        blamed.expect += [each for each in expect if each not in blamed.expect]
        blamed.reasons += [] if mistakes or expect else [mark.reason]
    blamed.from_turn = min([*turns, *_turns_wanted(trace, blamed.expect)], default=1)
    return blamed


def _rubric(reason: str) -> str:
    return f"An earlier run on this input failed: {reason}\nThis run must not fail in that way."


def _expectations(mark: Mark, trace: Trace) -> list[dict[str, Any]]:
    """The checked expectations of a mark.

    Raises ValueError, since a trace is data and anyone may have edited it.
    """
    for path in mark.match:
        parse_path(path)
    if any("check" in each for each in mark.expect):
        raise ValueError('a mark may not name a "check" to import')
    try:
        expect = [Expectation.model_validate(each).plain() for each in mark.expect]
    except ValidationError:
        raise ValueError(f"{brief(mark.expect)} is not a list of expectations") from None
    return [{kind: _hide_unknown(v, trace) for kind, v in e.items()} for e in expect]


def _hide_unknown(value: Any, trace: Trace) -> Any:
    """Treat the stand-ins that the trace lacks as hidden values.

    Marking gives a secret a new stand-in, which no trial can hold.
    """
    if not stand_ins.IN_TEXT.search(repr(value)):
        return value
    known = set(stand_ins.stand_ins_in(repr([trace.input, trace.calls, trace.end]).encode()))

    def hidden(found: re.Match[str]) -> str:
        stand_in = stand_ins.from_match(found)
        return found[0] if stand_in in known else "…@…" if stand_in.kind == "email" else "…0…"

    return map_strings(value, lambda text: stand_ins.IN_TEXT.sub(hidden, text))


def _turns_wanted(trace: Trace, expect: list[dict[str, Any]]) -> list[int]:
    """The turns of the expected calls that the run made. A trial must not start after those."""
    wanted = [each["calls"] for each in expect if "calls" in each]
    wanted += [pattern for each in expect for pattern in each.get("calls_in_order", ())]
    return [
        max(call.turn, 1)
        for call in (observe(trace).calls if wanted else ())
        if any(call_fit(pattern, call, lambda value: value) is not Fit.NO for pattern in wanted)
    ]


def _owner(call: Call, by_number: dict[int, Call]) -> Call:
    """The outermost call that contains this one, stopping below any agent call.

    A trial answers a tool from the recording, so the calls inside it are never made again.
    """
    parent = by_number.get(call.parent)
    if parent and parent.n < call.n and parent.kind != "agent":
        return _owner(parent, by_number)
    return call


def _mistakes(trace: Trace, call: Call, mark: Mark) -> list[Mistake]:
    """The mistakes that a mark points at.

    A mark on a model request applies to every call of that turn.
    """
    seen, is_turn = observe(trace, max(call.turn, 1)), call.effect == "model"
    marked = [c for c in seen.calls if (c.turn == call.turn if is_turn else c.number == call.n)]
    return [
        replace(
            mistake_of(each, seen, mark.match),
            rubric=_rubric(f"{mark.reason}\nIt called {each.tool} {brief(each.args, 2000)}"),
        )
        for each in marked
    ]

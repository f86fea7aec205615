"""Try a case, without a model, on two runs that it ought to fail."""

from typing import Any

from msgspec.structs import replace

from dejarun.evals.protocol import CasePlan, Controls
from dejarun.expect import Observation, observe
from dejarun.expect.observation import ObservedTurn
from dejarun.results import Finding, Status
from dejarun.text import map_strings
from dejarun.trace.events import Trace

_FAREWELL = "Goodbye."

DOING_NOTHING = Finding(
    "passes_by_doing_nothing",
    "notice",
    "a model that does nothing would pass this case",
    remedy='Say what it should do: "calls" or "says" in its expect, or traces mark --expect.',
)
OWN_FAILURE = Finding(
    "own_failure_passes",
    "notice",
    "the recorded failure would pass this case, so it cannot show a recurrence",
    remedy="Give it an expectation that the failure breaks.",
)


def try_controls(plan: CasePlan, trace: Trace) -> Controls:
    """Judge the case's control runs.

    This runs the case's checks, so only a worker may call it for a case that has one.
    """
    seen = observe(trace, plan.from_turn)
    again = _status(plan, _repeated(seen, plan)) if trace.status == "failed" else None
    return Controls(again, _status(plan, _doing_nothing(seen, plan)))


def models_part(trace: Trace) -> Trace:
    """The trace without the agent's own result or exception, which no direct trial has."""
    end = trace.end and replace(trace.end, result=None, error=None, failure=None)
    return replace(trace, end=end)


def notices(controls: Controls) -> list[Finding]:
    found = ((controls.own_failure, OWN_FAILURE), (controls.doing_nothing, DOING_NOTHING))
    return [finding for status, finding in found if status == "pass"]


def _status(plan: CasePlan, seen: Observation) -> Status | None:
    assessment = plan.assess(seen)
    return None if assessment.rubrics else assessment.status


def _repeated(seen: Observation, plan: CasePlan) -> Observation:
    """The recorded run, as a trial would see it: with new call ids, and up to its last turn."""
    ids = {ask.id for turn in seen.turns for ask in turn.asked if ask.id}

    def renewed(args: Any, chosen: Any) -> Any:
        own = repr(chosen)  # an id as short as "1" may be a value of the model's, too
        return map_strings(args, lambda s: f"{s}-new" if s in ids and repr(s) not in own else s)

    seen = replace(seen, calls=[replace(c, args=renewed(c.args, c.asked)) for c in seen.calls])
    last = plan.from_turn + plan.turns - 1 if plan.turns else None
    if last is None or not any(turn.number > last for turn in seen.turns):
        return seen
    turns = [turn for turn in seen.turns if turn.number <= last]
    calls = [call for call in seen.calls if call.turn <= last]
    said = [turn.said for turn in turns if turn.said]
    return Observation(seen.input, turns, calls, said, None, None, None, "turns")


def _doing_nothing(seen: Observation, plan: CasePlan) -> Observation:
    """A run in which the model does nothing.

    The calls that come before the first turn are the code's, and are made all the same.
    """
    turn = ObservedTurn(plan.from_turn, seen.turns[0].heard if seen.turns else "", _FAREWELL, [])
    calls = [call for call in seen.calls if call.turn == 0]
    return Observation(seen.input, [turn], calls, [_FAREWELL], _FAREWELL, None, None, "returned")

"""A first draft of the case that keeps a trace in an eval."""

from typing import Any

from dejarun.config.specs.evals import EvalSuite
from dejarun.config.specs.expectations import Expectation
from dejarun.evals.cases.marks import blame
from dejarun.evals.direct.requests import deciding_turn
from dejarun.evals.protocol import CasePlan, try_controls
from dejarun.expect import observe
from dejarun.expect.repeats import as_pattern
from dejarun.trace.events import Trace


def draft_case(trace: Trace, suite: EvalSuite) -> tuple[dict[str, Any], list[str]]:
    """The case's keys other than `name` and `trace`, and warnings for whoever reviews it."""
    blamed, warnings = blame(trace), []
    case: dict[str, Any] = {"from_turn": blamed.from_turn} if blamed.from_turn > 1 else {}
    first, turns, calls = blamed.from_turn, None, observe(trace).calls
    if suite.provider:  # a direct trial shows only what the model asks for in its turns
        first, turns = deciding_turn(trace), suite.turns or 1
        calls = [c for c in calls if c.asked is not None and first <= c.turn < first + turns]
    patterns = [as_pattern(mistake) for mistake in blamed.mistakes]
    expect = blamed.expect + [{"never_calls": pattern} for pattern in patterns]
    if None in patterns:
        expect = []
        warnings.append(
            'The marked call holds free text, which "never_calls" would match only word for word. '
            'So the draft has no "expect", and the marks in its trace judge it.'
        )
    elif trace.status != "failed" and (tools := [call.tool for call in calls]):
        expect = [{"calls_in_order": tools}]
    stated = [Expectation.model_validate(each).plain() for each in expect]
    implied = blamed.expectations(judged=suite.judge is not None)
    plan = CasePlan("", "", first, turns, expect=stated or implied, implied=not stated)
    controls = try_controls(plan, trace)
    if controls.own_failure == "pass":
        warnings.append(
            "The original failure would satisfy this case, so it cannot show a recurrence. "
            "Add an expectation that it breaks, or a judge to read the mark's reason."
        )
    elif controls.doing_nothing == "pass" and plan.expect:
        warnings.append(
            "The draft says only what the agent must not do, and an agent that does nothing "
            'meets that. Add "calls" or "says" for what it should do.'
        )
    return case | ({"expect": expect} if expect else {}), warnings

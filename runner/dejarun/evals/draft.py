"""A first draft of the case that keeps a trace in an eval."""

from typing import Any

from dejarun.evals.marks import blame
from dejarun.expect import assess, observe
from dejarun.trace.events import Trace


def draft_case(trace: Trace) -> tuple[dict[str, Any], list[str]]:
    """The case's keys other than `name` and `trace`, and warnings for whoever reviews it."""
    blamed = blame(trace)
    case: dict[str, Any] = {"from_turn": blamed.from_turn} if blamed.from_turn > 1 else {}
    if blamed.calls:
        case["expect"] = [{"never_calls": pattern} for pattern in blamed.calls]
    elif trace.status != "failed":
        tools = [call.tool for call in observe(trace).calls]
        case |= {"expect": [{"calls_in_order": tools}]} if tools else {}
    warnings = []
    if (
        trace.status == "failed"
        and not blamed.calls
        and assess([], observe(trace)).status == "pass"
    ):
        warnings.append(
            "The original failure would satisfy this case, so it cannot show a recurrence. "
            'Add "expect", or give the suite a judge to read the mark\'s reason.'
        )
    if blamed.calls:
        warnings.append(
            "The draft says only what the agent must not do, and an agent that does nothing "
            'meets that. Add "calls" or "says" for what it should do.'
        )
    return case, warnings

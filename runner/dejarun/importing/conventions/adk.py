"""Google's Agent Development Kit, which logs requests and answers in its SDK's shapes."""

from collections.abc import Sequence

from dejarun.importing.conventions.view import View, under
from dejarun.importing.records import Event, Span


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found = under(span.attributes, "gcp.vertex.agent.")
    if span.name == "execute_tool (merged)":  # it repeats the results of parallel calls
        return [View("tool", name="")]
    if "tool_call_args" in found:
        return [View("tool", found["tool_call_args"], found.get("tool_response"))]
    if "llm_request" not in found:
        return []
    return [View("model", found["llm_request"], found.get("llm_response"))]

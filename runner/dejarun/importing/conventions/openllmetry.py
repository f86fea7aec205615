"""The indexed attributes that OpenLLMetry wrote before it took up the GenAI conventions."""

from collections.abc import Sequence

from dejarun.importing.conventions.view import Kind, View, gaps, indexed, under
from dejarun.importing.records import Event, Span
from dejarun.providers.wire import Object


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found, entity = span.attributes, under(span.attributes, "traceloop.entity.")
    if found.get("traceloop.span.kind") == "tool":
        return [View("tool", entity.get("input"), entity.get("output"), name=entity.get("name"))]
    asked, answered = (indexed(found, f"gen_ai.{side}") for side in ("prompt", "completion"))
    kind: Kind = "model" if asked or answered else "other"
    view = View(
        "embedding" if found.get("llm.request.type") == "embedding" else kind,
        [_message(message) for message in asked.values() if message.get("role")],
        [_message(message) for message in answered.values()],
        tools=[*indexed(found, "llm.request.functions").values()],
        settings=under(found, "llm.") | under(found, "llm.request."),
        agent=found.get("traceloop.workflow.name"),
        missing=gaps(asked),
    )
    return [view]


def _message(flat: Object) -> Object:
    return flat | {"tool_calls": [*indexed(flat, "tool_calls").values()]}

"""The Vercel AI SDK's own attributes."""

from collections.abc import Sequence

from dejarun.importing.conventions.view import View, under
from dejarun.importing.records import Event, Span, nested
from dejarun.providers.wire import string


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found = under(span.attributes, "ai.")
    operation = string(found.get("operationId")) or span.name
    agent = found.get("telemetry.functionId")
    if call := under(found, "toolCall."):
        given, result = call.get("args", call.get("input")), call.get("result", call.get("output"))
        return [View("tool", given, result, name=call.get("name"), call_id=call.get("id"))]
    if not operation.endswith((".doGenerate", ".doStream")):
        return [View("embedding" if ".embed" in operation else "other", agent=agent)]
    answer = under(found, "response.") or under(found, "result.")
    text, calls = answer.get("text") or answer.get("object"), nested(answer.get("toolCalls"))
    view = View(
        "model",
        found.get("prompt.messages"),
        {"content": text, "tool_calls": calls} if text or calls else None,
        tools=found.get("prompt.tools"),
        settings=under(found, "settings.") | {"tool_choice": found.get("prompt.toolChoice")},
        provider=found.get("model.provider"),
        model=found.get("model.id"),
        served=answer.get("model"),
        input_tokens=found.get("usage.inputTokens", found.get("usage.promptTokens")),
        output_tokens=found.get("usage.outputTokens", found.get("usage.completionTokens")),
        agent=agent,
        missing=["the schema of the answer"] if "Object." in operation else [],
    )
    return [view]

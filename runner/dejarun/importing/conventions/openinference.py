"""OpenInference, which Arize Phoenix's instrumentations write."""

from collections.abc import Sequence

from msgspec.structs import replace

from dejarun.importing.conventions.view import Kind, View, gaps, indexed, parsed_object, under
from dejarun.importing.records import Event, Span, score
from dejarun.providers.wire import Object, string

_KINDS: dict[str, Kind] = {"LLM": "model", "TOOL": "tool", "EMBEDDING": "embedding"}


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found = span.attributes
    whole = View(
        _KINDS.get(string(found.get("openinference.span.kind", "LLM")).upper(), "other"),
        found.get("input.value"),
        found.get("output.value"),
        is_verbatim=True,
        name=found.get("tool.name"),
        call_id=found.get("tool.id"),
        agent=found.get("agent.name"),
        conversation=found.get("session.id"),
    )
    for kind in ("evaluation", "annotation"):
        for item in indexed(found, f"{kind}s").values():
            given = under(item, f"{kind}.")
            values, why = (given.get("score"), given.get("label")), given.get("explanation")
            whole.scores.append(score(span.trace, span.id, given.get("name"), *values, comment=why))
    if whole.kind != "model":
        return [whole]
    whole.settings = parsed_object(found.get("llm.invocation_parameters"))
    whole.tools = [tool.get("tool.json_schema") for tool in indexed(found, "llm.tools").values()]
    whole.provider = found.get("llm.provider") or found.get("llm.system")
    whole.served = found.get("llm.model_name")
    whole.input_tokens = found.get("llm.token_count.prompt")
    whole.output_tokens = found.get("llm.token_count.completion")
    asked, answered = (_messages(found, f"llm.{side}_messages") for side in ("input", "output"))
    flat = replace(whole, is_verbatim=False, scores=[], missing=gaps(asked))
    flat.input = [message for message in asked.values() if message.get("role")]
    flat.output = [*answered.values()]
    return [whole, flat]


def _messages(found: Object, prefix: str) -> dict[int, Object]:
    return {at: _message(under(item, "message.")) for at, item in indexed(found, prefix).items()}


def _message(flat: Object) -> Object:
    calls = [under(call, "tool_call.") for call in indexed(flat, "tool_calls").values()]
    if "function_call_name" in flat:
        name, arguments = flat["function_call_name"], flat.get("function_call_arguments_json")
        calls.append({"function.name": name, "function.arguments": arguments})
    parts = [under(part, "message_content.") for part in indexed(flat, "contents").values()]
    return flat | {
        "content": flat.get("content")
        or [part | {"image_url": part.get("image.image.url")} for part in parts if part],
        "tool_calls": [{"id": call.get("id")} | under(call, "function.") for call in calls],
    }

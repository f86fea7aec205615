"""OpenTelemetry's GenAI conventions: the new attributes, and the older event for each message."""

from collections.abc import Sequence

from dejarun.importing.conventions.view import Kind, View, parsed_object, under
from dejarun.importing.records import Event, Span
from dejarun.providers.wire import Object, obj, string

_KINDS: dict[str, Kind] = {
    "chat": "model",
    "generate_content": "model",
    "text_completion": "model",
    "execute_tool": "tool",
    "embeddings": "embedding",
}
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_REFERENCE = "messages that were uploaded elsewhere (gen_ai.input.messages.ref)"


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found: Object = {}
    for event in events:
        if event.name.startswith(("gen_ai.client.inference.", "gen_ai.content.")):
            found |= under(obj(event.body) | event.attributes, "gen_ai.")
    found |= under(span.attributes, "gen_ai.")
    operation = string(found.get("operation.name"))
    is_request = not operation and "request.model" in found and "agent.name" not in found
    view = View(
        _KINDS.get(operation, "model" if is_request else "other"),
        agent=found.get("agent.name"),
        conversation=found.get("conversation.id"),
    )
    if view.kind == "tool":
        view.name, view.call_id = found.get("tool.name"), found.get("tool.call.id")
        view.input, view.output = found.get("tool.call.arguments"), found.get("tool.call.result")
        return [view]
    view.input = found.get("input.messages") or _messages(events) or found.get("prompt")
    view.output = found.get("output.messages") or _choice(events) or found.get("completion")
    view.system, view.tools = found.get("system_instructions"), found.get("tool.definitions")
    view.settings = under(found, "request.")
    view.provider = found.get("provider.name") or found.get("system")
    view.model, view.served = found.get("request.model"), found.get("response.model")
    view.input_tokens = found.get("usage.input_tokens", found.get("usage.prompt_tokens"))
    view.output_tokens = found.get("usage.output_tokens", found.get("usage.completion_tokens"))
    if not view.input and any(key in found for key in ("input.messages.ref", "input.messages_ref")):
        view.missing = [_REFERENCE]
    return [view]


def _body(event: Event) -> Object:
    carried = event.attributes.get("gen_ai.event.content")
    return parsed_object(event.body or carried) or event.attributes


def _messages(events: Sequence[Event]) -> list[Object]:
    messages = [{"role": _ROLES[e.name]} | _body(e) for e in events if e.name in _ROLES]
    # With content capture off, the events still come, and hold no text.
    return messages if any(message.get("content") for message in messages) else []


def _choice(events: Sequence[Event]) -> object:
    choice = next((_body(event) for event in events if event.name == "gen_ai.choice"), {})
    return choice.get("message") or (choice if choice.get("content") else None)

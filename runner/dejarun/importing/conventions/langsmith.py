"""LangSmith's runs. Its wrappers log a client's arguments, and LangChain logs its own objects."""

from collections.abc import Sequence
from typing import Any

from dejarun.importing.conventions.view import Kind, View, parsed_object, under
from dejarun.importing.records import Event, Span, nested
from dejarun.providers.wire import obj, string

_KINDS: dict[str, Kind] = {"llm": "model", "tool": "tool", "embedding": "embedding"}


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found, metadata = span.attributes, under(span.attributes, "langsmith.metadata.")
    threads = (metadata.get(key) for key in ("thread_id", "session_id", "conversation_id"))
    view = View(
        _KINDS.get(string(found.get("langsmith.span.kind")).lower(), "other"),
        nested(found.get("gen_ai.prompt")),
        nested(found.get("gen_ai.completion")),
        call_id=found.get("gen_ai.tool.call.id"),
        conversation=next(filter(None, threads), None),
    )
    if view.kind == "tool":
        result = obj(view.output).get("output", view.output)
        view.output = result.get("content") if "tool_call_id" in obj(result) else result
    elif view.kind == "model":
        usage = parsed_object(metadata.get("usage_metadata")) or obj(view.output).get(
            "usage_metadata"
        )
        view.input_tokens = obj(usage).get("input_tokens")
        view.output_tokens = obj(usage).get("output_tokens")
        view.provider, view.model = metadata.get("ls_provider"), metadata.get("ls_model_name")
        view.settings = under(metadata, "ls_") | parsed_object(metadata.get("ls_invocation_params"))
        view.settings |= parsed_object(found.get("langsmith.invocation_params"))
        view.is_verbatim = True
        if isinstance(messages := obj(view.input).get("messages"), list):
            view.input = view.input | {"messages": [*map(_with_content, messages)]}
    return [view]


def _with_content(message: Any) -> Any:
    """Restore the null content that LangSmith drops from a message that only calls tools."""
    return {"content": None} | message if obj(message).get("tool_calls") else message

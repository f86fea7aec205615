"""Langfuse's observations, whose input and output keep each framework's own shape."""

from collections.abc import Sequence

from dejarun.importing.conventions.view import Kind, View, parsed_object, under
from dejarun.importing.records import Event, Span, nested
from dejarun.providers.wire import string

_KINDS: dict[str, Kind] = {"generation": "model", "tool": "tool", "embedding": "embedding"}
# Langfuse's wrapper of the OpenAI client logs these although they were not sent.
_DEFAULTS = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}


def read(span: Span, events: Sequence[Event]) -> list[View]:
    found = under(span.attributes, "langfuse.observation.")
    kind = _KINDS.get(string(found.get("type")).lower(), "other")
    usage = parsed_object(found.get("usage_details"))
    settings = parsed_object(found.get("model.parameters"))
    view = View(
        "embedding" if kind == "model" and span.name.endswith("-embedding") else kind,
        found.get("input"),
        found.get("output"),
        tools=found.get("metadata.tools"),
        settings={k: v for k, v in settings.items() if nested(v) != _DEFAULTS.get(k)},
        served=found.get("model.name"),
        input_tokens=usage.get("input") or usage.get("prompt_tokens") or usage.get("input_tokens"),
        output_tokens=(
            usage.get("output") or usage.get("completion_tokens") or usage.get("output_tokens")
        ),
        conversation=span.attributes.get("session.id"),
    )
    return [view]

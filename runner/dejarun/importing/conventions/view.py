"""What one convention says of a span, and the helpers that read its attributes."""

from typing import Any, Literal

from msgspec import Struct

from dejarun.importing.records import Score, nested
from dejarun.providers.wire import Object, obj

Kind = Literal["tool", "embedding", "model", "other"]


class View(Struct):
    """A span's content, in whatever shape its framework gave it, parsed or as JSON text."""

    kind: Kind = "other"
    input: Any = None  # a request, its messages, or a tool's arguments
    output: Any = None
    is_verbatim: bool = False  # whether `input`, if it is a provider's request, is as it was sent
    system: Any = None
    tools: Any = None
    settings: Object = {}
    provider: Any = None
    model: Any = None  # as requested
    served: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    name: Any = None  # a tool's
    call_id: Any = None
    agent: Any = None
    conversation: Any = None
    scores: list[Score] = []
    missing: list[str] = []


def under(attributes: Object, prefix: str) -> Object:
    """The attributes whose names start with the prefix, by the rest of their names."""
    return {key[len(prefix) :]: item for key, item in attributes.items() if key.startswith(prefix)}


def indexed(attributes: Object, prefix: str) -> dict[int, Object]:
    """The items of a list that was flattened to `prefix.N.field`, in order."""
    items: dict[int, Object] = {}
    for key, value in under(attributes, f"{prefix}.").items():
        index, _, field = key.partition(".")
        if index.isdecimal():
            items.setdefault(int(index), {})[field] = value
    return dict(sorted(items.items()))


def gaps(messages: dict[int, Object]) -> list[str]:
    """Report the messages that the exporter dropped.

    Exporters keep 128 attributes of a span, and Python's drops the oldest.
    """
    lost = max(messages, default=-1) + 1 - sum(bool(m.get("role")) for m in messages.values())
    if not lost:
        return []
    return ["messages that the exporter dropped (raise OTEL_ATTRIBUTE_COUNT_LIMIT)"]


def parsed_object(value: Any) -> Object:
    return obj(nested(value))

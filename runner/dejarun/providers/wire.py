"""Helpers that read JSON of unknown shape."""

import base64
import json
from typing import Any

import msgspec

from dejarun.common.text import lazy_pattern
from dejarun.net import event_streams

Object = dict[str, Any]

_CAPITAL = lazy_pattern("(?<=[a-z])(?=[A-Z])")
_BEDROCK_CHUNK = lazy_pattern(r'\{"bytes":"([A-Za-z0-9+/=]+)"')


def obj(value: object) -> Object:
    return value if isinstance(value, dict) else {}


def objects(value: object) -> list[Object]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def first_choice(alternatives: object) -> Object:
    return next((each for each in objects(alternatives) if not each.get("index")), {})


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def less(source: Object, *keys: str) -> Object:
    return {key: value for key, value in source.items() if key not in keys}


def first(source: Object, *keys: str) -> Any:
    return next((source[key] for key in keys if source.get(key) is not None), None)


def in_snake_case(value: object) -> Object:
    """An object with its keys in snake case, for the APIs that take camel case as well."""
    return {_CAPITAL.sub("_", key).lower(): item for key, item in obj(value).items()}


def total(source: Object, *keys: str) -> int | None:
    counts = [count for key in keys if type(count := source.get(key)) is int and count >= 0]
    return sum(counts) if counts else None


def text_of(content: object, separator: str = "") -> str:
    """The visible text of a string or a list of parts, without the model's thinking."""
    if not isinstance(content, list):
        return string(content)
    texts = (
        part if isinstance(part, str) else "" if obj(part).get("thought") else obj(part).get("text")
        for part in content
    )
    return separator.join(text for text in texts if isinstance(text, str) and text)


def parse(text: str | bytes) -> Any:
    """Parse JSON, or return None if the text is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(text)  # slower, but takes lone surrogates and NaN
    except (ValueError, RecursionError):
        return None


def loads(text: str | bytes) -> Any:
    """Parse JSON, replacing NaN and lone surrogates, which cannot be stored. Raises ValueError."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        value = json.loads(text, parse_constant=lambda _: None)
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def nested(value: Any) -> Any:
    """Parse a string that holds JSON. Return any other value as it is."""
    try:
        return loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def events(body: str) -> list[Object]:
    """The objects in one JSON document, server-sent events, JSON lines or a Bedrock stream."""
    body = body.removeprefix("\ufeff")
    if (whole := parse(body)) is not None:
        return objects(whole if isinstance(whole, list) else [whole])
    return objects([*map(_value, event_streams.events(body))]) or objects(_bedrock_chunks(body))


def _value(event: event_streams.Event) -> Any:
    value = parse(event.data)
    if event.name == "error" and not obj(value).get("error"):
        return {"error": obj(value) or event.data.strip() or event.name}
    return value


def _bedrock_chunks(body: str) -> list[Any]:
    try:
        return [parse(base64.b64decode(chunk)) for chunk in _BEDROCK_CHUNK.findall(body)]
    except ValueError:
        return []

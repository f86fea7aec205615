"""Paths into JSON values: `$.items[*].id`, `deps.pool`, `$["odd key"][0]`."""

import json
import re
from collections.abc import Iterator
from types import EllipsisType
from typing import Any

Step = str | int | EllipsisType  # the ellipsis is `*`: every item or key
JsonPath = tuple[Step, ...]

_NAME = r"""[^.\[\]\s"'*]+"""
_QUOTED = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'  # as JSON allows
_STEP = re.compile(
    rf"""\.(?P<name>{_NAME})|(?P<any>\.\*|\[\*\])|\[(?P<index>[0-9]{{1,9}})\]"""
    rf"""|\[(?P<double>{_QUOTED})\]|\['(?P<single>[^']*)'\]"""
)


def parse_path(text: str) -> JsonPath:
    """Parse a JSON path, whose leading `$.` is optional. Raises ValueError."""
    if text == "$" or text.startswith(("$.", "$[")):
        rest = text[1:]
    else:
        rest = text if text.startswith("[") else f".{text}"
    steps: list[Step] = []
    position = 0
    while position < len(rest):
        step = _STEP.match(rest, position)
        if step is None:
            raise ValueError(
                f'"{text}" is not a path (at "{rest[position:]}"). '
                'Write it like $.items[*].id or $["odd key"][0].'
            )
        if step["any"]:
            steps.append(...)
        elif step["index"]:
            steps.append(int(step["index"]))
        elif step["double"]:
            steps.append(json.loads(step["double"]))
        else:
            steps.append(step["name"] or step["single"])
        position = step.end()
    return tuple(steps)


def format_path(path: JsonPath) -> str:
    parts = ["$"]
    for step in path:
        if isinstance(step, str) and re.fullmatch(_NAME, step):
            parts.append(f".{step}")
        else:
            parts.append("[*]" if step is ... else f"[{json.dumps(step)}]")
    return "".join(parts)


def select(value: Any, path: JsonPath, at: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    """Each place that the path reaches, with the value there."""
    if not path:
        yield at, value
        return
    for key in _keys(value, path[0]):
        yield from select(value[key], path[1:], (*at, key))


def without(value: Any, path: JsonPath) -> Any:
    """A copy of the value without whatever the path reaches."""
    keys = _keys(value, path[0]) if path else []
    if not keys:
        return value
    copy = value.copy()
    for key in reversed(keys):
        if len(path) == 1:
            del copy[key]
        else:
            copy[key] = without(value[key], path[1:])
    return copy


def _keys(value: Any, step: Step) -> list[Any]:
    if isinstance(value, dict):
        return list(value) if step is ... else [step] * (step in value)
    if isinstance(value, list):
        if step is ...:
            return list(range(len(value)))
        return [step] if isinstance(step, int) and step < len(value) else []
    return []

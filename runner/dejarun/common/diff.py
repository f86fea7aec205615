"""Finds and describes the differences between two JSON values."""

import json
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from dejarun.common.paths import JsonPath, format_path
from dejarun.common.text import shorten

ABSENT: Any = object()
_WIDTH = 100


class Change(NamedTuple):
    path: JsonPath
    before: Any
    after: Any

    def describe(self, was: str = "recorded") -> str:
        before, after = _json(self.before), _json(self.after)
        # Show long values from just before their first difference.
        start = len(commonprefix([before, after])) - 30  # noqa: RUF071 (texts, not paths)
        if start > 0 and max(len(before), len(after)) > _WIDTH:
            before, after = f"…{before[start:]}", f"…{after[start:]}"
        place = format_path(self.path).removeprefix("$").removeprefix(".") or "value"
        return f"{place}: {was} {shorten(before, _WIDTH)}, now {shorten(after, _WIDTH)}"


def changes(before: Any, after: Any, path: JsonPath = ()) -> Iterator[Change]:
    """Yield the differences between two JSON values.

    Key order does not count. Item order does, and 1, 1.0 and true all differ.
    """
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from changes(before.get(key, ABSENT), after.get(key, ABSENT), (*path, key))
    elif isinstance(before, list) and isinstance(after, list):
        for index in range(max(len(before), len(after))):
            yield from changes(_item(before, index), _item(after, index), (*path, index))
    elif type(before) is not type(after) or before != after:
        yield Change(path, before, after)


def describe_changes(found: list[Change], limit: int = 8, was: str = "recorded") -> str:
    lines = [change.describe(was) for change in found[:limit]]
    if len(found) > limit:
        lines.append(f"and {len(found) - limit} more")
    return "\n".join(lines)


def brief(value: Any, limit: int = _WIDTH) -> str:
    return shorten(_json(value), limit)


def _item(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else ABSENT


def _json(value: Any) -> str:
    return "nothing" if value is ABSENT else json.dumps(value, ensure_ascii=False, default=str)

"""Converts a trace's tagged values to plain ones, as a person would write them in YAML."""

from typing import Any

_SETS = ("$set", "$frozenset")
_UNWRAPPED = (
    *("$ordered", "$counter", "$date", "$time", "$decimal", "$uuid", "$complex", "$float"),
    *("$bytes", "$latin1", "$bytearray", "$surrogates", "$tuple", "$deque"),
)


class Unordered(list[Any]):
    """The items of a set."""


def plain(tree: Any) -> Any:
    """Strip the tags from a value, so that a tuple is a list and an object is its fields."""
    if isinstance(tree, list):
        return [plain(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "$object" in tree:
        return plain(tree.get("fields"))
    if len(tree) == 1:
        ((tag, value),) = tree.items()
        if tag in _UNWRAPPED:
            return plain(value)
        if tag in _SETS:
            return Unordered(plain(value))
        if tag == "$datetime":
            return str(value).partition("[")[0]
    return {_key(key): plain(value) for key, value in tree.items()}


def _key(key: str) -> str:
    return key.removeprefix("$key:").strip('"') if key.startswith("$key:") else key

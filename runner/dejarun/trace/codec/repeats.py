"""Stores an object only once when a memory load holds it several times.

A paused graph keeps a copy of its state for each waiting tool call, and a listing of checkpoints
holds the history once for each.
"""

from typing import Any

import msgspec

_REPEAT = "(repeat)"  # in place of a class's name, so that the tree stays valid tagged JSON
_NUMBER = "repeated as"
_SMALLEST = 200  # bytes


def fold(tree: Any) -> Any:
    """Store each repeated part of a tree once.

    Repeats refer to a number, not to a position, which redaction could shift.
    """
    firsts: dict[bytes, tuple[int, dict[str, Any]]] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        data = msgspec.json.encode(node) if "$object" in node else b""
        if data in firsts:
            number, first = firsts[data]
            first[_NUMBER] = number
            return {"$object": _REPEAT, "fields": {"of": number}}
        node = {key: visit(item) for key, item in node.items()}
        if len(data) >= _SMALLEST:
            firsts[data] = len(firsts), node
        return node

    return visit(tree)


def unfold(tree: Any) -> Any:
    firsts: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node.get("$object") == _REPEAT:
            return firsts.get(node["fields"]["of"])
        node = {key: visit(item) for key, item in node.items()}
        if "$object" in node and _NUMBER in node:
            firsts[node.pop(_NUMBER)] = node
        return node

    return visit(tree)

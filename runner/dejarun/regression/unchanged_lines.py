"""A refreshed trace, written so that its diff against the old one shows only what changed."""

from difflib import SequenceMatcher
from itertools import count
from typing import Any

import msgspec

from dejarun.trace.codec.values import canonical
from dejarun.trace.writer import as_ranges

Line = dict[str, Any]

# They differ between two runs that do the same.
_INCIDENTAL = ("ms", "source", "request", "lane", "until", "sets_order")


def keep_unchanged_lines(old: str, new: str) -> str:
    """`new`, with the old trace's own bytes for each line that says the same."""
    old_texts = [line for line in old.encode().splitlines() if line.strip()]
    before, after = ([*map(_parsed, each)] for each in (old_texts, new.encode().splitlines()))
    _reuse_message_ids(before, after)
    places = {_key(line): at for at, line in enumerate(before)}
    kept = {places[key] for line in after if (key := _key(line)) in places}
    begins = _begins_to_keep(before, kept)
    lines = []
    for line in after:
        at = places.get(_key(line))
        lines += [old_texts[each] for each in begins.pop(at, ())]
        lines.append(msgspec.json.encode(line) if at is None else old_texts[at])
    line_end = "\r\n" if "\r\n" in old else "\n"
    return "".join(line.decode() + line_end for line in lines)


def _parsed(line: bytes) -> Line:
    return msgspec.json.decode(line, type=dict)


def _key(line: Line) -> bytes:
    return canonical({name: value for name, value in line.items() if name not in _INCIDENTAL})


def _begins_to_keep(before: list[Line], kept: set[int]) -> dict[int | None, list[int]]:
    """The `begin` lines to keep, by the kept line that follows each.

    A call that is answered from a trace writes no `begin` of its own.
    """
    calls = {before[at]["n"] for at in kept if before[at]["type"] == "call"}
    found: dict[int | None, list[int]] = {}
    waiting: list[int] = []
    for at, line in enumerate(before):
        if at in kept and waiting:
            found[at], waiting = waiting, []
        elif at not in kept and line["type"] == "begin" and line["n"] in calls:
            waiting.append(at)
    return found


def _reuse_message_ids(before: list[Line], after: list[Line]) -> None:
    """Give unchanged messages their old ids, in place.

    Otherwise one new message would change the id of each that follows it.
    """
    old, new = ([line for line in each if line["type"] == "message"] for each in (before, after))
    was, now = ([_key(message | {"id": 0}) for message in each] for each in (old, new))
    matcher = SequenceMatcher(None, was, now, autojunk=False)
    ids: dict[int, int] = {}
    for _, old_start, old_end, start, end in matcher.get_opcodes():
        pairs = zip(new[start:end], old[old_start:old_end], strict=False)
        ids |= {ours["id"]: theirs["id"] for ours, theirs in pairs}
    unused = count(max((message["id"] for message in old), default=-1) + 1)
    for message in new:
        if message["id"] not in ids:
            ids[message["id"]] = next(unused)
        message["id"] = ids[message["id"]]
    for line in after:
        if line["type"] == "call" and line["effect"] == "model" and type(line["args"]) is dict:
            _renumber(line["args"].get("body") if line["kind"] == "http" else line["args"], ids)


def _renumber(request: Any, ids: dict[int, int]) -> None:
    shared = request.get("$shared", {}) if isinstance(request, dict) else {}
    for key, ranges in shared.items():
        if isinstance(ranges, int):
            shared[key] = ids[ranges]
        else:
            shared[key] = as_ranges([ids[at] for pair in ranges for at in range(*pair)])

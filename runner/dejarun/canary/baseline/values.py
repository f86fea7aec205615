"""The values that a case holds fixed, by `same` or `exact`, and how they changed."""

import hashlib
import json
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from dejarun.canary.baseline.shape import covers
from dejarun.canary.cases import ProbeCase
from dejarun.canary.response.page import compile_pattern
from dejarun.common.diff import ABSENT, Change, changes
from dejarun.common.paths import JsonPath, format_path, parse_path, select, without
from dejarun.redaction.stand_ins import IN_TEXT

_WORD = r"""[^\s"',;&<>]+"""


def pins(case: ProbeCase, value: Any) -> dict[str, list[Any]]:
    """The distinct values at each path of `same`."""
    value = blanked(value, case.ignore)
    found = {format_path(path): [each for _, each in select(value, path)] for path in case.same}
    return {path: _distinct(values) for path, values in found.items() if values}


def fixed_values(case: ProbeCase, value: Any) -> Any:
    """What `value_changes` compares a later answer with."""
    return value if case.spec.compare == "exact" else pins(case, value)


def value_changes(case: ProbeCase, fixed: Any, value: Any) -> list[Change]:
    if case.spec.compare == "exact":
        for path in case.ignore:
            fixed, value = without(fixed, path), without(value, path)
        return list(changes(_whole(fixed), _whole(value)))
    found: list[Change] = []
    now = pins(case, value)
    for path in case.same:
        # What is ignored may have been added since the baseline was recorded.
        inside = [each[len(path) :] for each in case.ignore if covers(each[: len(path)], path)]
        old = _distinct([blanked(each, inside) for each in fixed.get(format_path(path), [])])
        new = now.get(format_path(path), [])
        if ... not in path:
            found += changes(old[0] if old else ABSENT, new[0] if new else ABSENT, path)
        elif (new or not _is_emptied(value, path)) and any(changes(old, new)):
            found.append(Change(path, old, new))
    return found


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_whole(value), sort_keys=True).encode()).hexdigest()[:16]


def hashes_of(value: Any, anonymous: Any, path: JsonPath = ()) -> Iterator[tuple[str, str]]:
    """The path and digest of each part of a value that its anonymous copy hides."""
    if type(value) is type(anonymous) is dict and value.keys() == anonymous.keys():
        for key in value:
            yield from hashes_of(value[key], anonymous[key], (*path, key))
    elif type(value) is type(anonymous) is list and len(value) == len(anonymous):
        for index, pair in enumerate(zip(value, anonymous, strict=True)):
            yield from hashes_of(*pair, (*path, index))
    elif value != anonymous:
        yield format_path(path), digest(value)


def with_stand_ins(value: Any, sample: Any, hashes: dict[str, str]) -> Any:
    """A copy that has the sample's stand-ins wherever the hash shows that nothing changed."""
    holder = [deepcopy(value) if hashes else value]
    for text, known in hashes.items():
        path = (0, *parse_path(text))
        for (_, now), (_, was) in zip(select(holder, path), select([sample], path), strict=False):
            if digest(now) == known:
                next(select(holder, path[:-1]))[1][path[-1]] = was
    return holder[0]


def as_once_redacted(stored: Any, raw: Any, redacted: Any) -> Any:
    """`redacted`, but as a baseline of format 1 has it wherever only their redaction differs.

    Earlier rules hid some values that today's leave, and left some that today's hide.
    """
    if type(stored) is type(raw) is type(redacted) is dict:
        return {
            key: as_once_redacted(stored[key], raw.get(key, item), item) if key in stored else item
            for key, item in redacted.items()
        }
    if type(stored) is type(raw) is type(redacted) is list:
        raw = raw if len(raw) == len(redacted) else redacted  # a private key's lines became one
        fitted = list(map(as_once_redacted, stored, raw, redacted))
        return fitted + redacted[len(fitted) :]
    if isinstance(stored, dict | list) or not IN_TEXT.search(text := str(stored)):
        return redacted if any(changes(_whole(stored), _whole(raw))) else stored
    parts, position = [], 0
    for found in IN_TEXT.finditer(text):
        word = f"{_WORD}(?:@|%40){_WORD}" if "example" in found[0].lower() else _WORD
        parts += [re.escape(text[position : found.start()]), word]
        position = found.end()
    pattern = compile_pattern(_encodable("".join([*parts, re.escape(text[position:])])))
    scalars = [str(each) for each in (raw, redacted) if type(each) in (str, int)]
    return stored if any(pattern.fullmatch(_encodable(each)) for each in scalars) else redacted


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _is_emptied(value: Any, path: JsonPath) -> bool:
    stars = [index for index, step in enumerate(path) if step is ...]
    return not any(True for _ in select(value, path[: stars[-1] + 1]))


def _distinct(values: list[Any]) -> list[Any]:
    """The distinct values, sorted, so that neither the order nor the number of items counts."""
    texts = {json.dumps(_whole(value), sort_keys=True) for value in values}
    return [json.loads(text) for text in sorted(texts)]


def _whole(value: Any) -> Any:
    """Turn 1.0 into 1 throughout a value, since JSON has one kind of number."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def blanked(value: Any, paths: list[JsonPath]) -> Any:
    """Replace ignored values with a placeholder, so that they are not stored or compared."""
    for path in paths:
        value = _blank(value, path)
    return value


def _blank(value: Any, path: JsonPath) -> Any:
    if not path:
        return "(ignored)"
    places = list(select(value, path[:1]))
    copy = value.copy() if places else value
    for (key,), item in places:
        copy[key] = _blank(item, path[1:])
    return copy

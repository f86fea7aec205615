"""The shape of JSON and XML values: learned from samples, written down, and compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import repeat
from operator import eq
from typing import Any

from dejarun.canary.findings import breaking, notice
from dejarun.common.paths import JsonPath, format_path, parse_path, without
from dejarun.common.results import Finding

_LONGEST_NAME = 100
_CERTAIN = re.compile(
    r"""
      [-+#]?\d[\d\W_TZWQ]*                      # numbers, dates, times, versions
    | v?\d+\.\d+[\w.+-]*
    | (?=.*\d)[0-9a-fA-F-]{8,}                  # hashes and UUIDs
    | .*\d{4}-\d\d-\d\d.*
    | (?:\d\d?[ -])?[A-Z][a-z]{2,8}[ -](?:\d\d?,?[ -])?\d{4}
    | [^@]+@.+\..+ | \w+://.+ | /.+
    """,
    re.VERBOSE,
)
_RANDOM = re.compile(r"(?:[a-z]{1,8}_){0,2}(?P<tail>[A-Za-z0-9]{12,})")
_WORD = re.compile(r"[a-z]{3}")
_LETTER_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")
# Field names that happen to hold a number: line1, sha256, p99, change_24h, 48x48.
_NUMBERED_NAME = re.compile(
    r"""
      (?:.*[_-])?
      (?:(?:address|addr|line|street|phone|sha|md|crc|ipv|iso|utf|base|http|tls|oauth|alpha|level
           |tier|top|last|load|avg|option|field|col|column|ec|pm|co|no|so)[_-]?\d[\d_]*
        | q[1-4] | [hopsvxyz]\d\d?
        | \d+(?:[smhdwyxp]|ms|min|xx|x\d+))
    | addressLine\d
    """,
    re.VERBOSE,
)
_CURRENCY = re.compile(
    "USD|EUR|JPY|GBP|CNY|AUD|CAD|CHF|HKD|SGD|SEK|KRW|NOK|NZD|INR|MXN|TWD|ZAR|BRL|DKK|PLN|THB|ILS"
    "|IDR|CZK|AED|TRY|HUF|CLP|SAR|PHP|MYR|COP|RUB|RON|BTC|ETH"
)


def _data_keys(objects: list[dict[str, Any]], keys: Iterable[str]) -> set[str]:
    """Find the keys that are a map's entries, and not fields, in the objects at one path."""
    keys = set(keys)
    certain = set(filter(is_id, keys))
    rest = keys - certain
    if not rest:
        return certain
    values = [value for item in objects for key, value in item.items() if key in keys]
    if len({type_of(value) for value in values if value is not None}) > 1:
        return certain
    if all(map(_may_be_id, rest)) or _are_currencies(keys) or _is_scattered(objects, keys):
        return keys
    return certain


@lru_cache(maxsize=4096)
def is_id(key: str) -> bool:
    if len(key) > _LONGEST_NAME or _CERTAIN.fullmatch(key):
        return True
    found = _RANDOM.fullmatch(key)
    # Words have long runs of letters in the same case, and random strings do not.
    return found is not None and len(_LETTER_RUN.findall(found["tail"])) * 2.4 > len(found["tail"])


def _may_be_id(key: str) -> bool:
    name = key.lower() if re.fullmatch(r"[A-Z_]+\d\d?", key) else key  # ADDR1, but not SO-1001
    if not any(map(str.isdigit, key)) or _NUMBERED_NAME.fullmatch(name):
        return False
    return key[-1].isdigit() or not _WORD.search(key) or bool(re.search(r"\d{3}", key))


def _are_currencies(keys: set[str]) -> bool:
    """Whether the keys are currency codes, which are ids though they look like QTY or VAT."""
    known = sum(bool(_CURRENCY.fullmatch(key)) for key in keys)
    is_table = len(keys) >= 3 and all(len(key) <= 4 and key.isupper() for key in keys)
    return is_table and 2 * known > min(len(keys), 20)


def _is_scattered(objects: list[dict[str, Any]], keys: set[str]) -> bool:
    """Whether each object has its own few keys, as a package's dependencies do."""
    filled = [item for item in objects if item]
    counts = Counter(key for item in filled for key in item if key in keys)
    if len(filled) < 3 or is_nearly_all(max(counts.values()), len(filled)):
        return False
    return len(keys) >= 2 * sum(map(len, filled)) / len(filled)


def is_nearly_all(count: int, total: int) -> bool:
    """Whether `count` is at least nine tenths of `total`."""
    return 10 * count >= 9 * total


SHAPE_CODES = ("field_removed", "type_changed", "now_null", "field_added", "field_sometimes_absent")

_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
_ABSENT = "absent"
_WORDS = frozenset([*_TYPES.values(), _ABSENT])


@dataclass(slots=True)
class Shape:
    """The types, fields and items that the JSON values at one path may have."""

    types: set[str] = field(default_factory=set)
    optional: bool = False
    fields: dict[str, "Shape"] = field(default_factory=dict)
    each: "Shape | None" = None  # the items of an array, or the entries of a map

    def merged(self, other: "Shape | None") -> "Shape":
        if other is None:
            return self
        both_objects = "object" in self.types and "object" in other.types
        fields = {}
        for name, known in (other.fields | self.fields).items():
            shared = name in self.fields and name in other.fields
            fields[name] = known.merged(other.fields[name] if shared else Shape())
            fields[name].optional |= both_objects and not shared
        each = self.each.merged(other.each) if self.each else other.each
        return Shape(self.types | other.types, self.optional or other.optional, fields, each)

    def at(self, path: JsonPath) -> "Shape | None":
        """The part that a finding's path names."""
        if not path:
            return self
        below = self.fields.get(path[0]) if isinstance(path[0], str) else self.each
        return below.at(path[1:]) if below else None

    def reaches(self, path: JsonPath) -> bool:
        if not path:
            return True
        step = path[0]
        below = [shape for name, shape in self.fields.items() if step is ... or step == name]
        if self.each and (not isinstance(step, str) or "object" in self.types):
            below.append(self.each)
        if self.fields and "array" in self.types and not isinstance(step, str):
            below.append(self)  # a repeated XML element
        return any(shape.reaches(path[1:]) for shape in below)

    def written(self, path: JsonPath = ()) -> dict[str, str]:
        """The shape as it is stored, with one line for each path so that it is easy to review."""
        lines = {format_path(path): " | ".join(sorted(self.types) + [_ABSENT] * self.optional)}
        for name in sorted(self.fields):
            lines |= self.fields[name].written((*path, name))
        return lines | self.each.written((*path, ...)) if self.each else lines


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def read_shape(lines: dict[str, str]) -> Shape:
    """Build a shape from its stored lines. Raises ValueError."""
    root = Shape()
    for text, types in lines.items():
        shape = root
        for step in _steps(text):
            if isinstance(step, str):
                shape = shape.fields.get(step) or shape.fields.setdefault(step, Shape())
            else:
                shape.each = shape = shape.each or Shape()
        words = _words(types)
        shape.types, shape.optional = set(words) - {_ABSENT}, _ABSENT in words
    return root


@lru_cache(maxsize=64)
def shared_shape(lines: tuple[tuple[str, str], ...]) -> Shape:
    """Parse stored lines into a cached shape, which callers must not change."""
    return read_shape(dict(lines))


_steps = lru_cache(maxsize=4096)(parse_path)


@lru_cache(maxsize=256)
def _words(types: str) -> frozenset[str]:
    words = frozenset(word.strip() for word in types.split("|"))
    if not words <= _WORDS:
        raise ValueError(f'"{types}" is not a type. Use {", ".join(sorted(_WORDS))}')
    return words


def learn(values: list[Any], is_private: Callable[[str], bool] = lambda key: False) -> Shape:
    """Learn the shape of these values, without storing the name of any private key."""
    shape = Shape({_TYPES[type(value)] for value in values})
    objects = [value for value in values if type(value) is dict]
    columns = _columns_of(objects)
    entries = _data_keys(objects, columns)
    members = _items(values)
    for key, column in columns.items():
        if key in entries or is_private(key):
            members += column
        else:
            shape.fields[key] = learn(column, is_private)
            shape.fields[key].optional = len(column) < len(objects)
    shape.each = learn(members, is_private) if members else None
    return shape


def compare_shape(
    shape: Shape, values: list[Any], ignore: Sequence[JsonPath] = ()
) -> list[Finding]:
    if () in ignore:
        return []
    for path in ignore:
        values = [without(value, path) for value in values]
    return list(_compare(shape, values, (), ignore))


def _compare(
    shape: Shape, values: list[Any], path: JsonPath, ignore: Sequence[JsonPath]
) -> Iterator[Finding]:
    types = {_TYPES[kind] for kind in set(map(type, values))}
    if not types <= shape.types:
        if shape.types == {"null"}:
            return
        yield from _new_types(shape.types, types - shape.types, format_path(path))
    members = _items(values) if "array" in types and "array" in shape.types else []
    if "object" in types and "object" in shape.types:
        objects = [value for value in values if type(value) is dict]
        columns = _columns_of(objects)
        for name, known in shape.fields.items():
            column = columns.pop(name, None)
            if not known.optional and len(column or ()) < len(objects):
                yield from _missing((*path, name), len(column or ()), len(objects), ignore)
            if column:
                yield from _compare(known, column, (*path, name), ignore)
        entries = _data_keys(objects, columns) if columns else set()
        is_map = shape.each and not (shape.fields or entries)
        for key, column in columns.items():
            if is_map or key in entries:
                members += column
            else:
                yield _added((*path, key))
    if members and shape.each:
        yield from _compare(shape.each, members, (*path, ...), ignore)


def _added(path: JsonPath) -> Finding:
    return notice("field_added", f"{format_path(path)} is new", path=format_path(path))


def _new_types(known: set[str], new: set[str], place: str) -> Iterator[Finding]:
    was = " or ".join(sorted(known))
    if "null" in new:
        yield breaking("now_null", f"{place} is now null; it was always {was}", path=place)
    if now := " or ".join(sorted(new - {"null"})):
        yield breaking("type_changed", f"{place} changed from {was} to {now}", path=place)


def _missing(
    path: JsonPath, present: int, total: int, ignore: Sequence[JsonPath]
) -> Iterator[Finding]:
    if any(covers(ignored, path) for ignored in ignore):
        return
    place = format_path(path)
    if present:
        message = f"{place} is absent from {total - present:,} of {total:,} items"
        yield notice("field_sometimes_absent", message, path=place)
    else:
        yield breaking("field_removed", f"{place} was removed", path=place)


def covers(ignored: JsonPath, path: JsonPath) -> bool:
    """Whether two paths can lead to the same place."""
    return len(ignored) == len(path) and all(
        a is ... or b is ... or a == b for a, b in zip(ignored, path, strict=True)
    )


def _columns_of(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values that the objects have under each key."""
    if objects and all(map(eq, map(list, objects), repeat(list(objects[0])))):  # the usual case
        rows = map(dict.values, objects)
        return dict(zip(objects[0], map(list, zip(*rows, strict=True)), strict=True))
    columns: dict[str, list[Any]] = defaultdict(list)
    for item in objects:
        for key, value in item.items():
            columns[key].append(value)
    return columns


def _items(values: list[Any]) -> list[Any]:
    return [item for value in values if type(value) is list for item in value]


def learn_xml(values: list[Any]) -> Shape:
    """Learn the shape of XML values. One element and several have the same type."""
    elements = _elements(values)
    shape = Shape({"array" if any(type(value) is list for value in values) else "object"})
    for name, column in _columns_of(elements).items():
        shape.fields[name] = Shape({"string"}) if name[0] in "@#" else learn_xml(column)
        shape.fields[name].optional = len(column) < len(elements)
    return shape


def compare_xml(shape: Shape, values: list[Any], ignore: Sequence[JsonPath]) -> list[Finding]:
    for path in ignore:
        values = [without(value, path) for value in values]
    names = [tuple(step for step in path if isinstance(step, str)) for path in ignore]
    return list(_compare_elements(shape, values, (), names))


def _compare_elements(
    shape: Shape, values: list[Any], path: JsonPath, ignore: Sequence[JsonPath]
) -> Iterator[Finding]:
    elements = _elements(values)
    columns = _columns_of(elements)
    added = [name for name in columns if name not in shape.fields]
    for name, known in shape.fields.items():
        column = columns.get(name, [])
        may_be_empty = "array" in known.types and not added  # else it was renamed
        if len(column) < len(elements) and not (known.optional or may_be_empty):
            yield from _missing((*path, name), len(column), len(elements), ignore)
        if column and name[0] not in "@#":
            yield from _compare_elements(known, column, (*path, name), ignore)
    yield from (_added((*path, name)) for name in added)


def _elements(values: list[Any]) -> list[dict[str, Any]]:
    each = (item for value in values for item in (value if type(value) is list else [value]))
    return [item if type(item) is dict else {"#text": item} if item else {} for item in each]

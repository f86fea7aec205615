"""Encodes Python values as JSON. Other types become a tagged dict: {"$tuple": [1, 2]}."""

import base64
import gc
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from dejarun.common.paths import JsonPath
from dejarun.net.compression import NotDecompressed, decompress
from dejarun.redaction.patterns import compiled
from dejarun.trace.codec import objects
from dejarun.trace.codec.decoding import MAPPINGS, SEQUENCES, TAGS, has_tags

MAX_DEPTH = 100
MAX_ITEMS = 5_000_000
MAX_CHARACTERS = 64_000_000
TOO_MANY = f"a value holds over {MAX_ITEMS:,} items"

_to_json = msgspec.json.Encoder().encode
_to_sorted_json = msgspec.json.Encoder(order="deterministic").encode
_FEW_ITEMS = 20_000
_ITEM = MAX_CHARACTERS // MAX_ITEMS + 1  # the characters that each item counts as
_DOLLAR = ord("$")
_LARGEST_GZIP = 64 * 2**20
_LARGEST_INT = 10**4000  # Python refuses to print much more as decimal
_BASES: tuple[Any, ...] = (int, float, list, tuple, set, frozenset, bytes)
_AS_TEXT = {date: "$date", time: "$time", Decimal: "$decimal", UUID: "$uuid", complex: "$complex"}


class Unencodable(Exception):
    """A value that has no form in JSON, or is too large for one."""


def encode(
    value: Any, classes: dict[str, str] | None = None, ignore: Sequence[JsonPath] = ()
) -> Any:
    """A copy as tagged JSON. `classes` collects the module of each class that it names."""
    return _Encoder({} if classes is None else classes).encode(value, ignore, 0)


def dump(
    value: Any, classes: dict[str, str] | None = None, ignore: Sequence[JsonPath] = ()
) -> bytes:
    """Encode a value to bytes, with a fast path for values that are plain JSON already."""
    if (
        not ignore
        and _room_after([value], MAX_CHARACTERS, MAX_DEPTH + 1) > 0
        and (data := _untagged(value))
    ):
        return data
    return _to_json(encode(value, classes, ignore))


def dump_parsed(tree: Any) -> bytes:
    """Encode a JSON parser's output to bytes, skipping the checks that it cannot fail."""
    data = _untagged(tree) if is_shallow(tree) else None
    return data if data and len(data) <= MAX_ITEMS else dump(tree)


def _untagged(value: Any) -> bytes | None:
    try:
        data = _to_json(value)
    except (UnicodeEncodeError, ValueError):
        return None
    return None if _DOLLAR in data and has_tags(data) else data


def is_shallow(tree: Any) -> bool:
    level = [tree]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # the items of its lists and dicts, at C's speed
        if not level:
            return True
    return False


def canonical(tree: Any) -> bytes:
    """Encode a tree so that the order of its dicts and sets makes no difference."""
    data = _to_sorted_json(tree)
    has_spellings = _DOLLAR in data and (b'set":' in data or b'"$latin1":' in data)
    return _to_sorted_json(_normalised(tree)) if has_spellings else data


# Signs of a secret or a stand-in that random bytes hardly ever show. This is part of the trace
# format: a replay has to encode bytes as the recording did.
_SECRET_IN_BINARY = (
    r"(?i:passw(?:or)?d|passphrase|secret|(?:api|access|private|signing|subscription)[-_ ]?key"
    r"|(?:access|refresh|auth|id|session|api|bot|bearer|security|private|csrf)[-_ ]?token"
    r"|card[-_ ]?number|authorization|bearer )|sk-[\w-]{16}|[sr]k_(?:live|test)_\w{10}"
    r"|whsec_[\w+/=]{16}|gh[pousr]_[A-Za-z0-9]{20}|github_pat_\w{20}|glpat-[\w-]{16}"
    r"|xox[abeprs]-[\w-]{10}|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30}|ya29\.[\w-]{20}"
    r"|(?:hf|gsk|npm)_[A-Za-z0-9]{30}|bot\d{6,}:[\w-]{30}|SG\.[\w-]{16,}\.[\w-]{16}"
    r"|eyJ[\w-]{8,}\.[\w-]{2,}\.|-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
    r"|[2-6]\d{3}(?:\d{11}|[ -]\d{4}[ -]\d{4}[ -]\d{4}|[ -]\d{6}[ -]\d{5})"
    r"|\w\w@[a-zA-Z0-9.-]{2,}\.[a-z]{2}|redacted-|98900989"
)


def encode_bytes(value: bytes) -> dict[str, Any]:
    try:
        return {"$bytes": value.decode()}
    except UnicodeDecodeError:
        pass
    if value.startswith(b"\x1f\x8b"):
        with suppress(NotDecompressed):
            plain = decompress(value, "gzip", _LARGEST_GZIP)
            if compiled(_SECRET_IN_BINARY).search(plain) and not plain.startswith(b"\x1f\x8b"):
                return {"$gzip": encode_bytes(plain)}
    # Base64 would hide a secret from redaction, so it is only for data with no sign of one.
    if compiled(_SECRET_IN_BINARY).search(value):
        return {"$latin1": value.decode("latin-1")}
    return {"$base64": base64.b64encode(value).decode()}


def _room_after(container: Any, room: int, levels: int) -> int:
    """Return the room left after encoding, or 0 if it is not plain JSON or does not fit.

    This comes first, since a small value that repeats its parts can encode to any size.
    """
    room -= _ITEM * len(container)
    if room <= 0 or not levels:
        return 0
    if type(container) is dict:
        for key in container:
            if type(key) is not str:
                return 0
            if len(key) > _ITEM:
                room -= len(key)
        container = container.values()
    for item in container:
        kind = type(item)
        if kind is str:
            if len(item) > _ITEM:
                room -= len(item)
        elif kind is int:
            if not -(2**63) <= item < 2**64:
                return 0
        elif kind is dict or kind is list:
            if (room := _room_after(item, room, levels - 1)) <= 0:
                return 0
        elif kind is float:
            if item - item:  # nonzero only for infinities and NaN
                return 0
        elif kind is not bool and item is not None:
            return 0
    return room


def _normalised(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_normalised(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if isinstance(tree.get("$latin1"), str):
        # Redaction may have taken the only bytes that were not UTF-8.
        with suppress(UnicodeError):
            return {"$bytes": tree["$latin1"].encode("latin-1").decode()}
    tree = {key: _normalised(item) for key, item in tree.items()}
    for tag in ("$set", "$frozenset"):
        if isinstance(tree.get(tag), list):
            tree[tag].sort(key=_to_sorted_json)
    return tree


class _Encoder:
    def __init__(self, classes: dict[str, str]) -> None:
        self._classes = classes
        self._items = self._characters = 0
        self._parts: dict[tuple[int, int], tuple[Any, Any, int, int]] = {}

    def encode(self, value: Any, ignore: Sequence[JsonPath], depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self._count_text(len(value))
            return _encode_text(value)
        if kind is int:
            self._count_text(value.bit_length() // 4)
            return {"$int": hex(value)} if abs(value) > _LARGEST_INT else value
        if kind is bool or value is None:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if depth >= MAX_DEPTH:
            raise Unencodable(f"a value holds itself, or is nested over {MAX_DEPTH} deep")
        if self._items > _FEW_ITEMS and not ignore:
            return self._once(value, depth)
        return self._compound(value, ignore, depth)

    def _once(self, value: Any, depth: int) -> Any:
        """Encode a part of a large value only once. A repeat still counts towards the limits."""
        if known := self._parts.get((id(value), depth)):
            _, tree, items, characters = known
            self._count(items)
            self._count_text(characters)
            return tree
        items, characters = self._items, self._characters
        tree = self._compound(value, (), depth)
        items, characters = self._items - items, self._characters - characters
        if items > 100 or len(self._parts) < _FEW_ITEMS:
            # The value is kept too, or its id could pass to another.
            self._parts[id(value), depth] = value, tree, items, characters
        return tree

    def _compound(self, value: Any, ignore: Sequence[JsonPath], depth: int) -> Any:
        kind = type(value)
        if kind is dict:
            return self._mapping(value, ignore, depth)
        if kind is list:
            return self._sequence(value, ignore, depth)
        if kind in SEQUENCES:
            items = self._sequence(value, ignore, depth)
            unordered = kind in (set, frozenset)
            return {SEQUENCES[kind]: sorted(items, key=_to_sorted_json) if unordered else items}
        if kind in MAPPINGS:
            return {MAPPINGS[kind]: self._mapping(value, ignore, depth)}
        if isinstance(value, str | bytes | bytearray | Decimal):
            self._count_text(len(str(value) if isinstance(value, Decimal) else value))
        return _encode_simple(value) or self._object(value, ignore, depth)

    def _object(self, value: Any, ignore: Sequence[JsonPath], depth: int) -> Any:
        kind = type(value)
        if parts := objects.take_apart(value):
            if (name := objects.class_name(kind)) != kind.__qualname__:
                self._classes[kind.__qualname__] = objects.maker_of(kind)
            self._classes[name] = kind.__module__
            fields = self._mapping(parts.fields, ignore, depth)
            notes = {}
            for key, note in parts.notes.items():
                try:
                    notes[key] = self.encode(note, (), depth + 1)
                except Unencodable:
                    continue  # private state, such as a client that a model keeps
            return {"$object": name, "fields": fields, **notes}
        if isinstance(value, Mapping):
            return self._mapping(value, ignore, depth)
        if isinstance(value, str):
            return _encode_text(str.__str__(value[:]))
        for base in _BASES:
            if issubclass(kind, base):
                return self.encode(base(value), ignore, depth)
        raise Unencodable(f"a {kind.__module__}.{kind.__qualname__} cannot be written as JSON")

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise Unencodable(TOO_MANY)

    def _count_text(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise Unencodable(f"a value holds over {MAX_CHARACTERS:,} characters")

    def _sequence(self, items: Any, ignore: Sequence[JsonPath], depth: int) -> list[Any]:
        self._count(len(items))
        return [
            self.encode(item, below, depth + 1)
            for index, item in enumerate(items)
            if () not in (below := _below(ignore, index) if ignore else ())
        ]

    def _mapping(self, items: Any, ignore: Sequence[JsonPath], depth: int) -> dict[str, Any]:
        self._count(len(items))
        return {
            self._key(key, depth): self.encode(item, below, depth + 1)
            for key, item in items.items()
            if () not in (below := _below(ignore, key) if ignore else ())
        }

    def _key(self, key: Any, depth: int) -> str:
        tree = self.encode(key, (), depth + 1)
        if isinstance(tree, str) and tree not in TAGS and not tree.startswith("$key:"):
            return tree
        return "$key:" + _to_sorted_json(tree).decode()


def _below(ignore: Sequence[JsonPath], key: Any) -> Sequence[JsonPath]:
    return [path[1:] for path in ignore if path[0] is ... or path[0] == key]


def _encode_text(text: str) -> Any:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return {
                "$surrogates": text.replace("\\", "\\\\").encode(errors="backslashreplace").decode()
            }
    return text


def _encode_simple(value: Any) -> dict[str, Any] | None:
    if isinstance(value, datetime):
        zone = getattr(value.tzinfo, "key", None)
        return {"$datetime": value.isoformat() + (f"[{zone}]" if zone else "")}
    if isinstance(value, timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if type(value) is bytes:
        return encode_bytes(value)
    if isinstance(value, bytearray):
        return {"$bytearray": encode_bytes(bytes(value))}
    for kind, tag in _AS_TEXT.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    return None

"""Decoding tagged JSON into Python values, without importing anything that a trace names."""

import base64
import json
import re
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from dejarun.trace.codec import objects

_to_json = msgspec.json.Encoder().encode
_DOLLAR = ord("$")
SEQUENCES: dict[type, str] = {
    tuple: "$tuple",
    deque: "$deque",
    set: "$set",
    frozenset: "$frozenset",
}
MAPPINGS: dict[type, str] = {OrderedDict: "$ordered", Counter: "$counter"}


def decode(tree: Any, classes: Mapping[str, str] | None = None, annotation: Any = None) -> Any:
    """Decode a tree into a new value, with classes from the annotation or from loaded modules."""
    return decode_with(objects.ClassFinder(classes or {}, annotation), tree)


def decode_with(finder: objects.ClassFinder, tree: Any) -> Any:
    """Decode one of several trees that share a finder, which searches for each class once."""
    data = _to_json(tree)
    if not has_tags(data):
        return msgspec.json.decode(data)
    return _Decoder(finder.build).decode(tree)


def check(tree: Any) -> None:
    """Raise ValueError if `decode` would fail on a damaged tag. No object is built."""

    def placeholder(name: str, parts: objects.Parts) -> object:
        if not (name.isprintable() and isinstance(parts.fields, dict)):
            raise TypeError
        return object()

    try:
        if has_tags(_to_json(tree)):
            _Decoder(placeholder).decode(tree)
    except (TypeError, ValueError, LookupError, AttributeError):
        raise ValueError("a tagged value in it is damaged") from None


def has_tags(data: bytes) -> bool:
    return _DOLLAR in data and bool(_TAG.search(data))  # one byte is found far faster


def _decode_datetime(text: str) -> datetime:
    stamp, _, zone = text.partition("[")
    moment = datetime.fromisoformat(stamp)
    if not zone:
        return moment
    from zoneinfo import ZoneInfo

    try:
        return moment.astimezone(ZoneInfo(zone.rstrip("]")))
    except (LookupError, OSError):  # a zone that this machine lacks
        return moment


def _decode_surrogates(text: str) -> str:
    parts = [part.split("\\ud") for part in text.split("\\\\")]
    return "\\".join(
        first + "".join(chr(int(f"d{piece[:3]}", 16)) + piece[3:] for piece in rest)
        for first, *rest in parts
    )


class _FrozenDict(dict[Any, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)


def _frozen(value: Any) -> Any:
    """Make a dict key or set member hashable again, as its mappings were recorded as dicts."""
    if type(value) is dict:
        return _FrozenDict(value)
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{tag: kind for kind, tag in (SEQUENCES | MAPPINGS).items()},
    "$set": lambda items: set(map(_frozen, items)),
    "$frozenset": lambda items: frozenset(map(_frozen, items)),
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$complex": complex,
    "$decimal": Decimal,
    "$uuid": UUID,
    "$date": date.fromisoformat,
    "$time": time.fromisoformat,
    "$datetime": _decode_datetime,
    "$timedelta": lambda parts: timedelta(*parts),
    "$bytes": str.encode,
    "$latin1": lambda text: text.encode("latin-1"),
    "$base64": base64.b64decode,
    "$bytearray": bytearray,
    "$gzip": lambda plain: zlib.compress(plain, wbits=31),
    "$surrogates": _decode_surrogates,
}
TAGS = frozenset({*_DECODERS, "$object", "$shared"})
# Starts with the dollar sign, which is much faster to search for than JSON's many quotes.
_TAG = re.compile(rb'\$(?<="\$)(?:key:|(?:%s)")' % "|".join(tag[1:] for tag in TAGS).encode())


class _Decoder:
    def __init__(self, build: Callable[[str, objects.Parts], Any]) -> None:
        self._build = build

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        plain = {
            _frozen(self.decode(json.loads(key[5:]))) if key.startswith("$key:") else key: (
                self.decode(item)
            )
            for key, item in tree.items()
        }
        if "$object" in tree:
            name, fields = plain.pop("$object"), plain.pop("fields")
            return self._build(name, objects.Parts(fields, plain))
        if len(tree) == 1 and (tag := next(iter(tree))) in _DECODERS:
            try:
                return _DECODERS[tag](plain[tag])
            except (ValueError, ArithmeticError):
                return plain[tag]  # redaction replaced it, as with a UUID used as a key
        return plain

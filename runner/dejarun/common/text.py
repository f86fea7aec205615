"""Helpers for text from files and third parties: escaping, Unicode forms and traversal."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, AnyStr, cast

# Controls, bidirectional overrides, and code points that XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class _LazyPattern:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(re.compile(self.pattern, self._flags), name)
        return found


def lazy_pattern(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """A pattern that is compiled at its first use, which keeps imports light."""
    return cast("re.Pattern[AnyStr]", _LazyPattern(pattern, flags))


def printable(text: str) -> str:
    """Escape whatever could steer a terminal or break XML. Newlines and tabs stay."""
    if text.isprintable():  # far faster than the pattern, and most text is
        return text
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def composed(text: str) -> str:
    """The text in composed form (NFC), since an accented letter can be one code point or two."""
    return unicodedata.normalize("NFC", text)


def forms(text: str) -> list[str]:
    """List the text's Unicode forms, the composed one first."""
    return list(dict.fromkeys([composed(text), unicodedata.normalize("NFD", text), text]))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def one_line(text: str, limit: int = 300) -> str:
    return shorten(printable(" ".join(text.split())), limit)


def plural(count: int, noun: str, many: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each string changed. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def strings_in(value: Any) -> Iterator[str]:
    """Yield the strings in a JSON value, in order and without its keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)

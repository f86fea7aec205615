"""What a job's login captured, and how it takes the place of `{{name}}`."""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, quote_plus

from dejarun.text import map_strings, strings_in

CAPTURED_HOST = "captured.invalid"
_PLACEHOLDER = re.compile(r"\{\{\s*([\w-]+)\s*\}\}")
_ORIGIN = re.compile(r"(?:\w+://)?[^/?#]*")


def names_in(value: Any) -> list[str]:
    return [name for text in strings_in(value) for name in _PLACEHOLDER.findall(text)]


def with_some_origin(url: str) -> str:
    """A URL that parses, though its origin is still to be captured."""
    origin = _origin(url)
    return f"https://{CAPTURED_HOST}{url[len(origin) :]}" if names_in(origin) else url


def _origin(url: str) -> str:
    found = _ORIGIN.match(url)
    return found[0] if found else ""


class Captured(dict[str, str]):
    """Values by name. Any other `{{…}}` stays as it is, as all do in a job without a login."""

    def in_text(self, text: str, escape: Callable[[str], str] = str) -> str:
        return _PLACEHOLDER.sub(lambda m: escape(self[m[1]]) if m[1] in self else m[0], text)

    def in_value(self, value: Any) -> Any:
        return map_strings(value, self.in_text)

    def in_url(self, url: str) -> str:
        origin = _origin(url)
        rest = self.in_text(url[len(origin) :], lambda value: quote(value, safe=""))
        return (self.in_text(origin).rstrip("/") if rest else self.in_text(origin)) + rest

    def in_body(self, text: str, media_type: str) -> str:
        if "urlencoded" in media_type:
            return self.in_text(text, quote_plus)
        if "json" in media_type:
            return self.in_text(text, lambda value: json.dumps(value)[1:-1])
        return self.in_text(text)

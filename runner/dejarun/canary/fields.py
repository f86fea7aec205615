"""The named values in what is sent. A server may echo a credential under any other name."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import httpx


def named_values(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """At any depth, also of a body that is JSON or a form written as text."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from named_values(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from named_values(item, name)
    elif isinstance(value, str | int) and name:
        yield name, str(value)
    elif isinstance(value, str):
        yield from parse_qsl(value)
        if value.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                yield from named_values(json.loads(value))


def query_values(url: httpx.URL) -> list[tuple[str, str]]:
    """In a query, and nowhere else, a bare "key" is an API key."""
    return [("api_key" if name == "key" else name, x) for name, x in url.params.multi_items()]

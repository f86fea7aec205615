"""Real exchanges with model providers, from pydantic-ai's test cassettes (MIT)."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import yaml

from tests.support import SHARED


@dataclass(frozen=True)
class Exchange:
    cassette: str
    number: int
    method: str
    path: str  # with its query
    request: Any  # parsed, or None without a body
    status: int
    content_type: str
    body: str

    @property
    def name(self):
        return f"{self.cassette}-{self.number}"

    @property
    def streamed(self):
        return "event-stream" in self.content_type


@cache
def exchanges():
    """Empty where the shared data is absent."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return tuple(
        _exchange(file.stem, number, interaction["request"], interaction["response"])
        for file in sorted((SHARED / "data" / "provider-traffic").glob("*.yaml"))
        for number, interaction in enumerate(yaml.load(file.read_bytes(), loader)["interactions"])
    )


def _exchange(cassette, number, request, response):
    url = urlsplit(request["uri"])
    headers = {name.lower(): values[0] for name, values in response["headers"].items()}
    return Exchange(
        cassette=cassette,
        number=number,
        method=request["method"],
        path=f"{url.path}?{url.query}" if url.query else url.path,
        request=request.get("parsed_body"),
        status=response["status"]["code"],
        content_type=headers["content-type"],
        body=(
            json.dumps(response["parsed_body"])
            if "parsed_body" in response
            else response["body"]["string"]
        ),
    )

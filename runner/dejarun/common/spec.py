"""The base class of configuration specs, and the field types that receivers share with them."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, WithJsonSchema

from dejarun.common.durations import parse_duration
from dejarun.common.text import composed

T = TypeVar("T")
Keys = tuple[str | int, ...]  # the path to a value in a file

ESCAPE_THE_PASSWORD = (
    "Its user name or password needs percent-encoding: "
    "write / as %2F, ? as %3F, # as %23, [ as %5B and ] as %5D."
)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | BaseModel) else value


def why_not_a_url(text: str) -> str:
    """The remedy for a URL that does not parse. It never repeats the URL, which may be secret."""
    if re.match(r"(?is)\s*https?://[^/?#]*:.*@", text):
        return ESCAPE_THE_PASSWORD
    return "Give one that starts with https:// or http://."


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _http_url(url: str) -> str:
    url = url.strip()  # a variable read from a file often ends in a newline
    if "${" in url:  # an unset variable: the receiver is kept, and its messages wait
        return url
    if is_http_url(url):
        return url
    raise ValueError(f"This is not an HTTP URL. {why_not_a_url(url)}")


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    WithJsonSchema({"type": "string", "examples": ["90s", "1h30m", "7 days"]}),
]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
# A name, normalised to NFC so that it matches file names and command-line arguments.
Label = Annotated[str, AfterValidator(composed)]
OneOrMore = Annotated[list[T], BeforeValidator(_listed)]


class Conflict(NamedTuple):
    """A value that is valid alone, but conflicts with the key `other` or with its absence."""

    message: str
    keys: Keys
    other: str


class Spec(BaseModel):
    """A mapping from a YAML file, validated and frozen."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def conflicts(self) -> Iterable[Conflict]:
        """Yield the keys that do not go together. Each is reported as a problem of the file."""
        return ()

"""The base of every part of a configuration, and the field types that receivers use too."""

from datetime import timedelta
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    WithJsonSchema,
    model_validator,
)

from dejarun.durations import parse_duration
from dejarun.text import composed

T = TypeVar("T")

_NUMBERS = (int, float, int | None, float | None)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _http_url(url: str) -> str:
    url = url.strip()  # a variable read from a file often ends in a newline
    if "${" in url:  # an unset variable: the receiver is kept, and its messages wait
        return url
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    # The value is not repeated: a receiver's URL is often its password.
    raise ValueError("This is not an HTTP URL. Give one that starts with https:// or http://.")


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    WithJsonSchema({"type": "string", "examples": ["90s", "1h30m", "7 days"]}),
]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
# A name that is compared with those of files, or typed on a command line.
Label = Annotated[str, AfterValidator(composed)]
OneOrMore = Annotated[list[T], BeforeValidator(_listed)]


class Spec(BaseModel):
    """Keys of a YAML file, checked and frozen."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _true_is_not_one(cls, data: object) -> object:
        if not isinstance(data, dict) or bool not in map(type, data.values()):
            return data
        numbers = [key for key, field in cls.model_fields.items() if field.annotation in _NUMBERS]
        return data | {key: str(data[key]) for key in numbers if type(data.get(key)) is bool}

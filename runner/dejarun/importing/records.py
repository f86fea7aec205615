"""The records that every export is read into, and parsers of their ids and times."""

import hashlib
import re
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from dejarun.providers.wire import Object, nested

# What reading a record raises if a field is absent or of the wrong type.
MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_EPOCH = datetime.fromtimestamp(0, UTC)
_LAST_NANOSECOND = 2**63


class Span(Struct, tag=True):
    """One timed step of a run: a span, a Langfuse observation or a LangSmith run."""

    trace: str
    id: str
    source: str
    parent: str = ""
    name: str = ""
    start: int = 0  # in nanoseconds since 1970, or 0 if unknown
    end: int = 0
    error: str | None = None
    attributes: Object = {}
    service: str = ""
    dropped: int = 0  # the attributes and events that the exporter threw away
    has_remote_parent: bool = False

    @property
    def is_root(self) -> bool:
        return not self.parent or self.has_remote_parent


class Event(Struct, tag=True):
    """A log record, or an event on a span."""

    trace: str
    span: str
    name: str
    at: int = 0
    body: Any = None
    attributes: Object = {}


class Score(Struct, tag=True):
    """A judgement of a run, or of one of its spans."""

    trace: str
    span: str
    name: str
    value: float | None = None
    label: str = ""
    comment: str = ""


class Damage(Struct, tag=True):
    """A record that cannot be read. `trace` is empty if its run is unknown."""

    trace: str
    place: str
    why: str


Record = Span | Event | Score | Damage


def misshapen(error: Exception) -> str:
    """Say what is wrong without quoting a value, which may be a secret."""
    if isinstance(error, KeyError):
        return f"A record has no {error}. Export it again, with that field."
    return "A record has a field of the wrong type, or a time that is not ISO 8601."


def score(trace: Any, span: Any, name: Any, *values: Any, comment: Any = "") -> Score:
    """A score from its values, which may be numbers, booleans or labels."""
    parsed = [nested(value) for value in values]
    numbers = (float(value) for value in parsed if isinstance(value, int | float))
    labels = (value for value in parsed if isinstance(value, str) and value)
    facts = next(numbers, None), next(labels, ""), str(comment or "")
    return Score(identifier(trace), identifier(span), str(name), *facts)


def camel_case(key: str) -> str:
    return re.sub(r"_(\w)", lambda found: found[1].upper(), key)


def identifier(given: object) -> str:
    """An id in one spelling, since tools write the same one with and without dashes."""
    return "" if given is None else str(given).lower().replace("-", "")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def nanoseconds(given: Any) -> int:
    """A time from its text, or from a count in any unit. With no zone it is UTC."""
    value = nested(given)
    if not value:
        return 0
    if isinstance(value, list):  # JavaScript's seconds and nanoseconds
        value = value[0] * 10**9 + value[1]
    elif isinstance(value, str):
        moment = datetime.fromisoformat(value)
        since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
        value = since // since.resolution * 1000
    else:
        while 0 < value < 10**17:
            value *= 1000
    if not 0 <= value < _LAST_NANOSECOND:
        raise ValueError("a time is out of range")
    return int(value)

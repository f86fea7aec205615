"""What a listing is asked for, and the words of a run that a search looks in."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct

from dejarun.redaction import streams
from dejarun.text import composed, shorten
from dejarun.trace.events import End, RunStatus

_PREVIEW = 160


class Query(Struct, frozen=True):
    """The filters of a listing. A run has to fit all of them."""

    agent: str | None = None
    status: RunStatus | None = None
    since: datetime | None = None
    until: datetime | None = None
    tags: Sequence[str] = ()  # each KEY or KEY=VALUE
    search: str | None = None
    inputs: bool = False  # whether rows show the input, which costs a bucket a request for each

    def fits_time(self, started: datetime) -> bool:
        return (not self.since or started >= self.since) and (
            not self.until or started < self.until
        )

    def fits_labels(self, agent: str | None, tags: dict[str, str]) -> bool:
        for wanted in self.tags:
            name, equals, value = wanted.partition("=")
            if name not in tags or (equals and tags[name] != value):
                return False
        return self.agent in (None, agent)

    def fits_words(self, words: str) -> bool:
        """Each word of the search is part of one of these, in any case."""
        return all(word in words for word in _folded(self.search or "").split())


def words_of(arguments: dict[str, Any], end: End | None, reason: str | None) -> str:
    """The text of a run's input, outcome and reason, as `fits_words` takes it."""
    outcome = end and end.result
    if end and end.stream and isinstance(outcome, list):
        outcome = streams.joined(outcome)
    ending = end and [end.returned, end.failure, end.error and end.error.summary]
    return _folded(" ".join(_texts([arguments, outcome, ending, reason])))


def preview(arguments: dict[str, Any]) -> str:
    """The input on one short line, with a share of it for each argument."""
    room = max(24, _PREVIEW // (len(arguments) or 1))
    shown = {name: text for name, value in arguments.items() if (text := _gist(value, room))}
    parts = shown.values() if len(arguments) == 1 else map("=".join, shown.items())
    return shorten(" ".join(parts), _PREVIEW)


def _gist(value: Any, room: int) -> str:
    """Of a conversation, its last message."""
    last = value[-1] if isinstance(value, list) and value else None
    if isinstance(last, dict) and "role" in last:
        value = last.get("content", last)
    return shorten(" ".join(" ".join(_texts(value))[: 4 * room].split()), room)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("$object", "$base64", "unset")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


def _folded(text: str) -> str:
    return composed(text).casefold()

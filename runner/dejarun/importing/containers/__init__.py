"""The containers that runs are exported in. Each reader gives the records of one JSON object."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dejarun.importing.containers import chat, langfuse, langsmith, otlp
from dejarun.importing.records import MISSHAPEN, Damage, Record, identifier, misshapen
from dejarun.providers.wire import Object, obj

Reader = Callable[[Object], Iterator[Record]]

# The first reader that fits an object takes it.
_READERS: tuple[tuple[Callable[[Object], bool], Reader], ...] = (
    (otlp.fits, otlp.read),
    (langsmith.fits, langsmith.read),
    (langfuse.fits, langfuse.read),
    (chat.fits, chat.read),
)
# The keys under which a page of an API, or a client's upload, holds its rows.
_ENVELOPES = ("data", "items", "runs", "post", "patch", "batch", "body")


def records(value: Any, place: str) -> Iterator[Record]:
    for row, read in _rows(value):
        if read is None:
            yield Damage("", place, "It is no span, score or chat that dejarun knows.")
            continue
        try:
            for record in read(row):
                yield Damage(record.trace, place, record.why) if type(record) is Damage else record
        except MISSHAPEN as error:
            trace = identifier(row.get("traceId") or row.get("trace_id"))
            yield Damage(trace, place, misshapen(error))


def records_in(rows: Iterable[Any], source: str) -> Iterator[Record]:
    """The records of an API's rows."""
    return (
        record for n, row in enumerate(rows, 1) for record in records(row, f"{source}, row {n}")
    )


def is_unknown(value: Any) -> bool:
    return not any(read for _, read in _rows(value))


def _rows(value: Any) -> Iterator[tuple[Any, Reader | None]]:
    if isinstance(value, list) and value and all("role" in obj(item) for item in value):
        yield {"messages": value}, chat.read
    elif isinstance(value, list):
        for item in value:
            yield from _rows(item)
    elif not isinstance(value, dict):
        yield value, None
    elif read := next((read for fits, read in _READERS if fits(value)), None):
        yield value, read
    elif inside := [value[key] for key in _ENVELOPES if isinstance(value.get(key), list | dict)]:
        yield from _rows(inside)
    elif value:
        yield value, None

"""The writer of a run's events. Nothing reaches the sink before it is redacted."""

from typing import Any

import msgspec
from msgspec import Raw

from dejarun.redaction import streams
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Event, Message, Raised
from dejarun.trace.rewrite import remove_known
from dejarun.trace.sinks import Sink

DEFAULT_MAX_BYTES = 128 * 2**20
_LOOK_BACK_AT_ONCE = 256 * 2**10  # a larger file waits for the end, to keep the cost linear
_SHARED_TEXT = 256

_to_json = msgspec.json.Encoder().encode


class TooLarge(Exception):
    """The trace would pass `max_bytes`."""


class TraceWriter:
    """Redacts events and appends them to a sink. The run that owns it holds a lock."""

    def __init__(self, sink: Sink, redactor: Redactor, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.sink, self.redactor, self.max_bytes = sink, redactor, max_bytes
        self._size = 0
        self._messages: dict[bytes, int] = {}
        self._looked_back = redactor.learned

    def payload(self, data: bytes) -> Raw:
        """Encoded JSON, made fit for an event."""
        self._check_room(len(data))
        return Raw(self.redactor.json(data))

    def tree(self, tree: Any) -> Raw:
        return self.payload(_to_json(tree))

    def chunks(self, chunks: list[Any]) -> Raw:
        return self.tree(streams.redact_chunks(chunks, self.redactor))

    def response(self, status: int, headers: list[tuple[str, str]], body: Any) -> Raw:
        shown = self.redactor.headers(headers)
        if isinstance(body, str):
            self._check_room(len(body))
            body = streams.redact_body(body, self.redactor)
        return Raw(_to_json({"status": status, "headers": shown, "body": self.tree(body)}))

    def raised(self, raised: Raised) -> Raised:
        return msgspec.json.decode(self.payload(_to_json(raised)), type=Raised)

    def share_messages(self, request: Any) -> Any:
        """A model request whose lists and long texts point to message lines."""
        if not isinstance(request, dict):
            return request
        shared: dict[str, Any] = {}
        for key, value in request.items():
            is_list = isinstance(value, list) and value and isinstance(value[0], dict)
            is_text = isinstance(value, str) and len(value) >= _SHARED_TEXT
            # Apart from its name, a secret would no longer be known as one.
            if (is_list or is_text) and not self.redactor.rules.is_secret_name(key):
                shared[key] = (
                    _ranges(list(map(self._message, value))) if is_list else self._message(value)
                )
        rest = {key: value for key, value in request.items() if key not in shared}
        return rest | {"$shared": shared} if shared else request

    def _message(self, value: Any) -> int:
        data = _to_json(value)
        if (known := self._messages.get(data)) is None:
            known = len(self._messages)
            self.write(Message(known, self.payload(data)))
            self._messages[data] = known
        return known

    def write(self, event: Event, *, last: bool = False) -> None:
        line = _to_json(event) + b"\n"
        if not last:
            self._check_room(len(line))
        self._size += len(line)
        self.sink.append(line)
        if self.redactor.learned != self._looked_back and (last or self._size < _LOOK_BACK_AT_ONCE):
            self._look_back()

    def _check_room(self, size: int) -> None:
        if self._size + size > self.max_bytes:
            raise TooLarge(f"the trace would pass max_bytes ({self.max_bytes:,})")

    def _look_back(self) -> None:
        """A value can be seen as plain text before it is seen as a password."""
        self._looked_back = self.redactor.learned
        data = self.sink.read()
        if (again := remove_known(data, self.redactor)) != data:
            self.sink.replace(again)


def _ranges(numbers: list[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges

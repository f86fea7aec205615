"""The writer of a run's events. Nothing reaches the sink before it is redacted."""

from itertools import islice
from threading import RLock
from typing import Any, NoReturn

import msgspec
from msgspec import Raw

from dejarun.common.text import map_strings, strings_in
from dejarun.redaction import streams
from dejarun.redaction.detect import is_telling
from dejarun.redaction.redactor import Redactor
from dejarun.trace import sizes
from dejarun.trace.events import Begin, End, Event, Message, Raised, placeholder
from dejarun.trace.rewrite import redact_line, remove_known
from dejarun.trace.sinks import FileSink, Sink

DEFAULT_MAX_BYTES = 128 * 2**20
LOOK_BACK_AT_ONCE = 256 * 2**10  # bytes; a larger file is searched again only at its end
_SHARED_TEXT = 256
_LONG_INPUT, _MOST_LONG_INPUTS = 2048, 32

_QUOTE = ord('"')

_to_json = msgspec.json.Encoder().encode
_items_of = msgspec.json.Decoder(list[Raw]).decode
_skim = msgspec.json.Decoder(dict[str, Raw]).decode


class TooLarge(Exception):
    """The trace would pass `max_bytes`."""


class TraceWriter:
    """Redacts events and appends them to a sink. Only `write_ahead` is for a second thread."""

    def __init__(self, sink: Sink, redactor: Redactor, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.sink, self.redactor, self.max_bytes = sink, redactor, max_bytes
        self.size, self._requests, self._lock = 0, sizes.Requests(), RLock()
        self._messages: dict[bytes, int] = {}
        self._lists: dict[str, tuple[bytes, list[int]]] = {}  # by field: the last list, and its ids
        self._looked_back = redactor.learned
        self._long_inputs: dict[int, str] = {}  # by their number
        self._put_back = 0

    def payload(self, data: bytes) -> Raw:
        """Redact encoded JSON for an event, and refuse it if the trace would grow too large."""
        if self.size + len(data) > self.max_bytes:
            self._refuse()
        return Raw(self.redactor.json(data))

    def tree(self, tree: Any) -> Raw:
        return self.payload(_to_json(tree))

    def input(self, arguments: Any) -> Raw:
        """Write the agent's arguments.

        A long text in them is not stored again in the requests that hold it.
        """
        redacted = self.tree(arguments)
        if len(redacted) > _LONG_INPUT:
            texts = enumerate(strings_in(msgspec.json.decode(redacted)))
            long = ((number, text) for number, text in texts if len(text) > _LONG_INPUT)
            self._long_inputs = dict(islice(long, _MOST_LONG_INPUTS))
        return redacted

    def chunks(self, chunks: list[Any]) -> Raw:
        return self.tree(streams.redact_chunks(chunks, self.redactor))

    def response(
        self, status: int, headers: list[tuple[str, str]], body: Any, *, of_model: bool = False
    ) -> Raw:
        learned, shown = self.redactor.learned, self.redactor.headers(headers)
        if of_model and learned == self._looked_back:  # a provider's cookies are new to the run
            self._looked_back = self.redactor.learned
        if isinstance(body, str):
            if self.size + len(body) > self.max_bytes:
                self._refuse()
            body = streams.redact_body(body, self.redactor)
        return Raw(_to_json({"status": status, "headers": shown, "body": self.tree(body)}))

    def raised(self, raised: Raised) -> Raised:
        return msgspec.json.decode(self.payload(_to_json(raised)), type=Raised)

    def model_request(self, args: bytes, key: str | None) -> Raw:
        """A model call's arguments. The request is all of them, or what is under `key`."""
        self._requests.add({}, len(args))
        outer = _fields_of(args) if key else {}
        request = _fields_of(outer.get(key, b"") if key else args)
        if not (shared := self._take_shared(request)):
            return self.payload(args)
        self._requests.add(shared, 0)
        # Without the pointers it is the same in each request, and so is redacted only once.
        rest = request | {"$shared": None}
        redacted = bytes(self.tree(outer | {key: rest} if key else rest))
        before, _, after = redacted.rpartition(b'"$shared":null')
        return Raw(b'%b"$shared":%b%b' % (before, _to_json(shared), after))

    def _take_shared(self, request: dict[str, Raw]) -> dict[str, Any]:
        """Move the request's lists and long texts to message lines, and return pointers to them."""
        shared, rules = {}, self.redactor.rules
        for key, value in list(request.items()):
            data = bytes(value)
            is_list = data.startswith(b"[{")
            is_text = data[0] == _QUOTE and len(data) > _SHARED_TEXT
            # Moved away from its field's name or its tag, a secret would not be recognised.
            if (is_list or is_text) and not (key[:1] == "$" or is_telling(key, rules)):
                shared[key] = self._ranges(key, data) if is_list else self._message(data)
                del request[key]
        return shared

    def _ranges(self, key: str, data: bytes) -> list[list[int]]:
        """Store a list as messages, parsing only what it adds to the last request's list."""
        last, ids = self._lists.get(key, (b"", []))
        if data != last:
            end = len(last) - 1
            goes_on = (
                last and data[end : end + 1] == b"," and data.startswith(memoryview(last)[:end])
            )
            added = _items_of(b"[" + data[end + 1 :] if goes_on else data)
            ids = [*(ids if goes_on else ()), *(self._message(bytes(each)) for each in added)]
            self._lists[key] = data, ids
        return as_ranges(ids)

    def _message(self, data: bytes) -> int:
        if (known := self._messages.get(data)) is None:
            known = len(self._messages)
            self.write(self._less_inputs(Message(known, self.payload(data))))
            self._messages[data] = known
        return known

    def _less_inputs(self, message: Message) -> Message:
        if not self._long_inputs or len(message.value) <= _LONG_INPUT:
            return message
        texts = list(strings_in(value := msgspec.json.decode(message.value)))
        for number, text in self._long_inputs.items():
            place = next((at for at, each in enumerate(texts) if text in each), None)
            is_taken = any(placeholder(number) in each for each in texts)
            if (
                place is not None
                and not is_taken
                and self._put_back + len(text) < sizes.MAX_PUT_BACK
            ):
                texts[place] = texts[place].replace(text, placeholder(number), 1)
                self._put_back += len(text)
                message.inputs.append(number)
        if message.inputs:
            remaining = iter(texts)
            message.value = map_strings(value, lambda _: next(remaining))
        return message

    def write(self, event: Event | Raw, *, last: bool = False) -> None:
        line = _to_json(event) + b"\n"
        # Its tags and reasons may hold a value that was learned after they were redacted.
        if last and isinstance(event, End) and self.redactor.holds_known(line):
            line = redact_line(line[:-1], self.redactor) + b"\n"
        with self._lock:
            if (size := self.size + len(line)) > self.max_bytes and not last:
                self._refuse()
            self.size = size
            self.sink.append(line)
        if self.redactor.learned != self._looked_back:
            self.look_back(last=last)

    def write_ahead(self, begin: Begin) -> None:
        line = _to_json(begin) + b"\n"
        with self._lock:
            if self.size + len(line) <= self.max_bytes:
                self.size += len(line)
                self.sink.append(line)

    def was_marked(self) -> bool:
        with self._lock:
            return isinstance(self.sink, FileSink) and self.sink.was_marked()

    def cut_calls(self) -> None:
        lines = self.sink.read().splitlines(keepends=True)
        inputs = [line for line in lines if line.startswith(b'{"type":"input"')]
        self.sink.replace(b"".join(lines[:1] + inputs))

    def check_items(self, end: End) -> None:
        """Check the limit on items.

        A trace that the reader would refuse must not pass for whole.
        """
        last, most = _to_json(end), sizes.MAX_TRACE_ITEMS
        if self.size + len(last) > most and sizes.holds_over(self.sink.read() + last, most):
            raise sizes.OverLimit(f"the trace holds over {most:,} items")

    def _refuse(self) -> NoReturn:
        raise TooLarge(f"the trace would pass max_bytes ({self.max_bytes:,})")

    def look_back(self, *, last: bool = False) -> None:
        """Hide newly learned secrets in what is already written.

        A value can be seen as plain text before it is seen as a password.
        """
        is_due = last or self.size < LOOK_BACK_AT_ONCE
        if self.redactor.learned == self._looked_back or not is_due:
            return
        since, self._looked_back = self._looked_back, self.redactor.learned
        with self._lock:
            data = self.sink.read()
        if (again := remove_known(data, self.redactor, since)) != data:
            with self._lock:
                self.sink.replace(again + self.sink.read()[len(data) :])


def _fields_of(data: bytes | Raw) -> dict[str, Raw]:
    """The members of a JSON object, which stay encoded. Any other value has none."""
    return _skim(data) if bytes(memoryview(data)[:1]) == b"{" else {}


def as_ranges(numbers: list[int]) -> list[list[int]]:
    """Compress message ids into the ranges that a request's `$shared` holds."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges

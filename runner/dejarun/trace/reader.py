"""Read a trace file, in whatever form git or an editor left it."""

import json
import os
import re
from itertools import chain, starmap
from typing import Any, NoReturn

import msgspec

from dejarun.common.text import map_strings, plural, strings_in
from dejarun.errors import TraceError
from dejarun.trace import backlog, sizes
from dejarun.trace.codec import decoding
from dejarun.trace.events import (
    FORMAT,
    Begin,
    Call,
    End,
    Event,
    Header,
    Input,
    Mark,
    Message,
    Tags,
    Trace,
    placeholder,
    standing,
)

MAX_FILE_BYTES = 512 * 2**20
MAX_NESTING = 320  # a level of a recorded value can take three levels of JSON
_MAX_LINES = sizes.MAX_TRACE_ITEMS // 2  # a line that was recorded holds two items or more
_REMEDY = "Restore the file from git, or record it again."

_decode_event = msgspec.json.Decoder(Event).decode
UNREADABLE = (msgspec.MsgspecError, RecursionError, UnicodeDecodeError)


class _Version(msgspec.Struct):
    type: str = ""
    format: int = 0


def read_trace(path: str | os.PathLike[str]) -> Trace:
    return parse_trace(_read_bytes(path), os.fspath(path))


def read_text(path: str | os.PathLike[str]) -> str:
    return as_text(_read_bytes(path), os.fspath(path))


def _read_bytes(path: str | os.PathLike[str]) -> bytes:
    backlog.settle(os.fspath(path))  # an async run of this process may still be writing it
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise TraceError(
                    f"{path}: a trace may be at most {MAX_FILE_BYTES // 2**20} MiB. "
                    "Record a shorter run."
                )
            return file.read()
    except MemoryError:
        raise out_of_memory(path) from None
    except FileNotFoundError:
        raise TraceError(f"{path}: there is no such trace. Check the path, or record it.") from None
    except OSError as error:
        raise TraceError(
            f"{path}: {error.strerror}. Give a trace file that you can read."
        ) from None


def out_of_memory(source: object) -> TraceError:
    return TraceError(
        f"{source}: there is not enough memory for this trace. Allow more, or record a shorter run."
    )


def as_text(data: bytes, source: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        # Parse it: that names the bad line, and allows only a last character that was cut off.
        return parse_trace(data, source).data.decode(errors="replace")


def _as_utf8(data: str | bytes) -> bytes:
    """Convert a trace's text to UTF-8.

    Bytes that are not valid stay as they are, for the parser to find.
    """
    if isinstance(data, str):
        return data.encode(errors="replace")
    if (encoding := json.detect_encoding(data)) == "utf-8":
        return data
    return data.decode(encoding, "surrogateescape").encode(errors="surrogateescape")


def _check_utf8(line: bytes, place: str) -> None:
    if line.decode(errors="replace").encode() != line:
        raise TraceError(
            f"{place}: this line is not valid UTF-8. "
            "Save the file as UTF-8, or restore it from git."
        ) from None


def header_in(start: str | bytes, source: str) -> Header:
    """Parse the header on the first line that is not blank. Raises TraceError."""
    if isinstance(start, bytes):
        start = start.decode(json.detect_encoding(start), "replace")
    line = re.search(r"\S[^\r\n]*", start)
    return parse_header(line[0].encode() if line else b"", f"{source}:1")


def parse_header(line: bytes, place: str) -> Header:
    try:
        header = _decode_event(line)
    except UNREADABLE as error:
        _refuse_header(line, place, error)
    if not (isinstance(header, Header) and 1 <= header.format <= FORMAT):
        _refuse_header(line, place, None)
    if header.started.tzinfo is None or not 1970 <= header.started.year < 9000:
        raise TraceError(f'{place}: "started" must be a time with its UTC offset. {_REMEDY}')
    if not header.id.isprintable():
        raise TraceError(f'{place}: "id" holds a control character. {_REMEDY}')
    return header


def _refuse_header(line: bytes, place: str, error: Exception | None) -> NoReturn:
    """Raise the TraceError that says why a line is no header that this release can read."""
    try:
        version = msgspec.json.decode(line, type=_Version)
    except UNREADABLE:
        version = _Version()
    if line.startswith(b"version https://git-lfs"):
        problem = "this is a Git LFS pointer. Run: git lfs pull"
    elif version.type != "header" or version.format < 1:
        problem = f"this is not a trace: it has no header. {_REMEDY}"
    elif version.format > FORMAT:
        problem = (
            f"the trace has format {version.format}, and this dejarun reads up to "
            f"format {FORMAT}. Upgrade dejarun; the file was left as it is."
        )
    else:
        _check_utf8(line, place)
        problem = f"the header cannot be read ({error}). {_REMEDY}"
    raise TraceError(f"{place}: {problem}") from None


def parse_trace(data: str | bytes, source: str) -> Trace:
    """Parse a trace.

    A torn or unfinished trace is returned with its `problem`; a corrupt one raises.
    """
    try:
        if len(data := _as_utf8(data)) > _MAX_LINES:
            _check_size(data, source)
        return _parse(data, source)
    except UnicodeDecodeError as error:
        raise TraceError(f"{source}:1: the file is not valid {error.encoding}. {_REMEDY}") from None
    except MemoryError:
        pass  # raising here would keep all that was read in memory
    raise out_of_memory(source)


def _check_size(data: bytes, source: str) -> None:
    if max(data.count(b"\n"), data.count(b"\r")) > _MAX_LINES:
        raise TraceError(f"{source}: a trace may have at most {_MAX_LINES:,} lines. {_REMEDY}")
    if sizes.holds_over(data, sizes.MAX_TRACE_ITEMS):
        raise TraceError(
            f"{source}: a trace may hold at most {sizes.MAX_TRACE_ITEMS:,} items. "
            "Record a shorter run."
        )


def _parse(data: bytes, source: str) -> Trace:
    # `split` is several times as fast as `splitlines`, which only carriage returns need.
    every = data.splitlines() if b"\r" in data else data.split(b"\n")
    lines = [(number, line) for number, line in enumerate(every, 1) if line.strip()]
    if not lines:
        raise TraceError(f"{source}:1: the trace is empty. {_REMEDY}")
    builder = _Builder(source, parse_header(lines[0][1], f"{source}:{lines[0][0]}"))
    builder.trace.data = data
    for index, (number, line) in enumerate(lines[1:], 2):
        try:
            event = _decode_event(line)
            if len(line) > 2 * MAX_NESTING and line.count(b"[") + line.count(b"{") > MAX_NESTING:
                _check_nesting(event)
            if decoding.has_tags(line):
                _check_values(event)
            builder.add(event, len(line))
        except (*UNREADABLE, ValueError, LookupError, TypeError) as error:
            cut_off = type(error) is msgspec.DecodeError and "trailing" not in str(error)
            if cut_off and all(rest.startswith(b'{"type":"mark"') for _, rest in lines[index:]):
                builder.trace.problem = f"line {number} is cut off"
                continue
            _check_utf8(line, f"{source}:{number}")
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise TraceError(
                f"{source}:{number}: this line cannot be read ({reason}). {_REMEDY}"
            ) from None
    return builder.finish()


def _check_values(event: Event) -> None:
    """Check an event's tagged values.

    Damage that was found only in a replay would be blamed on the agent's code.
    """
    if isinstance(event, Input):
        decoding.check(event.arguments)
    elif isinstance(event, Call):
        decoding.check([event.result, event.sets, event.returned])


def _check_nesting(event: Event) -> None:
    level: list[Any] = list(msgspec.structs.astuple(event))
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for item in level:
            if type(item) is dict:
                below += item.values()
            elif type(item) is list:
                below += item
        if not below:
            return
        level = below
    raise RecursionError


class _Builder:
    """Puts a trace together from its events, and checks that they fit."""

    def __init__(self, source: str, header: Header) -> None:
        self.trace = Trace(source, header, None, [], None, {}, [], [], None)
        self._calls: dict[int, Call] = {}
        self._begun: dict[int, Begin] = {}
        self._messages: dict[int, Any] = {}
        self._inputs: list[str] | None = None
        self._inputs_put_back = 0
        self._sizes: dict[int, int] = {}  # the size of each message
        self._requests = sizes.Requests(slack=2)  # redaction may have made them longer

    def add(self, event: Event, size: int) -> None:
        trace = self.trace
        if isinstance(event, Call):
            if event.n in self._calls or not 0 <= event.parent < event.n:
                raise ValueError(f"call {event.n} is repeated or misnumbered")
            if event.kind == "http" and (event.result or event.error):
                _check_http(event)
            if event.effect == "model" and isinstance(event.args, dict):
                self._put_back(event.args.get("body") if event.kind == "http" else event.args)
            self._calls[event.n] = event
        elif isinstance(event, Message):
            if event.id in self._messages:
                raise ValueError(f"message {event.id} is repeated")
            before = self._inputs_put_back
            self._messages[event.id] = self._with_inputs(event) if event.inputs else event.value
            self._sizes[event.id] = size + self._inputs_put_back - before
        elif isinstance(event, Begin):
            if event.args is not None or event.n not in self._begun:  # one may have no arguments
                self._begun[event.n] = event
        elif isinstance(event, Tags):
            trace.tags |= event.labels
        elif isinstance(event, Mark):
            trace.marks.append(event)
        elif isinstance(event, Input) and trace.input is None:
            trace.input = event
        elif isinstance(event, End) and trace.end is None:
            trace.end = event
        else:
            raise ValueError("a file holds one run, and this starts or ends another")

    def _with_inputs(self, message: Message) -> Any:
        if self._inputs is None:
            self._inputs = list(strings_in(self.trace.input and self.trace.input.arguments))
        texts = list(strings_in(message.value))
        for number in reversed(message.inputs):  # as an input may hold what looks like a later one
            mark = placeholder(number)
            place = next((at for at, each in enumerate(texts) if mark in each), None)
            if place is None or not 0 <= number < len(self._inputs):
                raise ValueError(f"text {number} of the input is missing")
            self._inputs_put_back += len(self._inputs[number])
            if self._inputs_put_back > 2 * sizes.MAX_PUT_BACK:  # redaction may lengthen them
                raise ValueError("its messages repeat too much of the input")
            texts[place] = texts[place].replace(mark, self._inputs[number], 1)
        remaining = iter(texts)
        return map_strings(message.value, lambda _: next(remaining))

    def _put_back(self, request: Any) -> None:
        shared = request.pop("$shared", None) if isinstance(request, dict) else None
        shared = dict(shared or {})
        self._requests.add(shared, 0)  # first, as it bounds the ranges
        ids = {
            key: [at] if isinstance(at, int) else [*chain.from_iterable(starmap(range, at))]
            for key, at in shared.items()
        }
        try:
            self._requests.add({}, sum(sum(map(self._sizes.__getitem__, i)) for i in ids.values()))
        except KeyError as missing:
            raise ValueError(f"message {missing} is missing") from None
        for key, numbers in ids.items():
            found = [*map(self._messages.__getitem__, numbers)]
            request[key] = found[0] if isinstance(shared[key], int) else found

    def finish(self) -> Trace:
        trace, end = self.trace, self.trace.end
        trace.calls = [self._calls[n] for n in sorted(self._calls)]
        trace.marks = standing(trace.marks)
        trace.end_order = list(self._calls)
        trace.unfinished = [begun for begun in self._begun.values() if begun.n not in self._calls]
        if end is None:
            trace.problem = trace.problem or "it has no end line: the run was killed or goes on"
        elif end.incomplete:
            trace.problem = end.incomplete.replace("\n", "\\n")
        elif end.calls != len(trace.calls):
            trace.problem = f"it holds {plural(len(trace.calls), 'call')} of {end.calls} recorded"
        return trace


def _check_http(call: Call) -> None:
    args, result = call.args, call.result
    if not isinstance(args, dict) or not isinstance(args.get("url"), str):
        raise ValueError("an HTTP call needs a url")
    if (result is not None or call.error is None) and not (
        isinstance(result, dict)
        and isinstance(result.get("status"), int)
        and isinstance(result.get("headers"), dict)
    ):
        raise ValueError("an HTTP response needs a status and headers")

"""Reads an export file piece by piece, so that it can be of any size."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any, NamedTuple

import ijson

from dejarun.importing import containers, otlp
from dejarun.importing.records import Damage, Record, identifier
from dejarun.net.compression import decompress
from dejarun.providers.wire import loads

_LONG_LINE = 4 * 2**20  # a longer first line is parsed as a stream
_SHORT_DOCUMENT = 8 * 2**20
_MOST_UNKNOWN = 10_000
_LARGEST_MESSAGE = 256 * 2**20
_ZSTD = b"\x28\xb5\x2f\xfd"
_OTHER_KINDS = {
    _ZSTD: "It is compressed with zstd. Run zstd -d on it first.",
    b"PK\x03\x04": "It is a zip archive. Unpack it first.",
    b"PAR1": "It is Parquet. Convert it to JSON Lines, or list the project under traces.sources.",
}
_NO_EXPORT = (
    "It holds no traces that dejarun knows. Give OTLP, an export of Langfuse or LangSmith, "
    "or JSON Lines of chat messages."
)
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x1f]")
_CSV_HEADER = re.compile(r"(?=.*,)[^{\[]*\btrace(?:Id|_id)\b")
_TRACE_ID = re.compile(r'"trace_?id"\s*:\s*"([\w+/=-]+)"', re.IGNORECASE)
# The lists of a document whose items can be read one at a time.
_ROWS = re.compile(
    r"(?:item\.)?(?:(?:data|runs|items)\.)?item|(?:item\.)?(?:resource\w+|batches)\.item"
    r"(?:\.(?:scope|instrumentationLibrary)\w+\.item(?:\.(?:spans|log_?[rR]ecords)\.item)?)?"
)


class NoExport(Exception):
    """Raised when nothing in a file can be imported."""


class Piece(NamedTuple):
    """A JSON value and its place in the file, or the Damage found there."""

    place: str
    value: Any


def read(file: "io.BufferedReader[Any]", name: str) -> Iterator[Record]:
    """Yield the records of an export, or raise NoExport if it has none of a known kind.

    `name` is the file's name in messages.
    """
    held: list[Record] = []  # damage found before the first known record
    is_export, has_content = False, False
    for place, value in _pieces(file, name):
        has_content |= value != []
        found = [value] if isinstance(value, Damage) else containers.records(value, place)
        is_export = is_export or not (isinstance(value, Damage) or containers.is_unknown(value))
        if is_export:
            yield from chain(held, found)
            held.clear()
        elif len(held) < _MOST_UNKNOWN:
            held += found
        else:
            break
    if not is_export:
        damage = [each for each in held if isinstance(each, Damage)]
        if any(each.trace for each in damage):
            raise NoExport(f"{damage[0].place}: {damage[0].why}")
        raise NoExport(f"{name}: {_NO_EXPORT if has_content else 'It is empty. Export it again.'}")


def _pieces(file: "io.BufferedReader[Any]", name: str) -> Iterator[Piece]:
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    try:
        head = stream.peek(4096)
        if reason := next((why for sign, why in _OTHER_KINDS.items() if head[:4] == sign), None):
            raise NoExport(f"{name}: {reason}")
        if len(head) > 4 and head[0] < 9 and head[4] in b"\n{\x28":
            yield from _messages(stream, name, is_framed=True)
        elif head.startswith(b"\n") and _BINARY.search(head):
            yield from _messages(stream, name, is_framed=False)
        else:
            text = io.TextIOWrapper(stream, json.detect_encoding(head), "surrogateescape", "")
            yield from _text(text, name)
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError, csv.Error) as error:
        why = f"It is cut off or damaged ({error}). Export it again."
        yield Piece(name, Damage("?", name, why))


def _messages(stream: IO[bytes], name: str, *, is_framed: bool) -> Iterator[Piece]:
    """Yield the protobuf messages in a stream.

    A Collector puts each message's length before it. A bare one is read field by field.
    """
    number = 0
    while head := stream.read(4 if is_framed else 2):
        number += 1
        place = f"{name}, message {number}"
        while not is_framed and head[-1] > 127 and len(head) < 7:
            head += stream.read(1) or b"\0"
        size = sum((byte & 127) << 7 * at for at, byte in enumerate(head[1:]))
        size = int.from_bytes(head) if is_framed else size
        if size > _LARGEST_MESSAGE or len(data := stream.read(size)) < size:
            raise EOFError(f"message {number} stops short")
        data = data if is_framed else head + data
        try:
            data = decompress(data, "zstd" if data[:4] == _ZSTD else "", _LARGEST_MESSAGE)
            yield Piece(place, loads(data) if data[:1] == b"{" else otlp.from_protobuf(data))
        except ValueError as error:
            yield Piece(place, Damage("?", place, f"It cannot be read ({error})."))


def _text(text: IO[str], name: str) -> Iterator[Piece]:
    head: list[str] = []
    filled: list[str] = []
    while len(filled) < 2 and (line := text.readline(_LONG_LINE)):
        head.append(line)
        filled += [line] if line.strip() else []
    first, second, *_ = (*filled, "", "")
    if _is_document(first, second):
        yield from _document("".join(head) + text.read(_SHORT_DOCUMENT), text, name)
        return
    if head and not head[-1].endswith(("\n", "\r")):
        head[-1] += text.readline()
    lines = chain(head, text)
    if _CSV_HEADER.match(first):
        csv.field_size_limit(_LARGEST_MESSAGE)
        rows = csv.DictReader(lines)
        for row in rows:
            yield Piece(f"{name}:{rows.line_num}", {k: v or None for k, v in row.items() if k})
        return
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            yield from _line(line.lstrip("\ufeff"), f"{name}:{number}")


def _is_document(first: str, second: str) -> bool:
    """Whether values span lines. A broken first line must not spoil the lines after it."""

    def is_whole(line: str) -> bool:
        try:
            return isinstance(loads(line.encode(errors="replace")), dict | list)
        except (ValueError, RecursionError):
            return False

    opening = first.lstrip()[:1]
    if opening not in ("{", "[") or len(first) == _LONG_LINE:
        return opening in ("{", "[")
    return not is_whole(first) and (opening == "[" or bool(second and not is_whole(second)))


def _line(line: str, place: str) -> Iterator[Piece]:
    try:
        yield Piece(place, loads(line))
    except (ValueError, RecursionError) as error:
        fault = "UTF-8" if isinstance(error, UnicodeError) else "whole JSON"
        why = f"The line is not {fault}. Export it again."
        for trace in dict.fromkeys(_TRACE_ID.findall(line)) or [""]:
            yield Piece(place, Damage(identifier(otlp.hex_id(trace)), place, why))


def _document(start: str, rest: IO[str], name: str) -> Iterator[Piece]:
    try:
        whole = loads(start if len(start) < _SHORT_DOCUMENT else "")
    except (ValueError, RecursionError):  # it is long, damaged, or one of several
        parts = (start[at : at + 2**16] for at in range(0, len(start), 2**16))
        yield from _streamed(chain(parts, iter(lambda: rest.read(2**16), "")), name)
        return
    for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield Piece(f"{name}, record {number}", value)


def _streamed(chunks: Iterator[str], name: str) -> Iterator[Piece]:
    """Each row of the document, inside the objects that hold it."""
    holders: list[Any] = [[]]
    key, number = "", 0
    source = ijson.from_iter(chunk.encode() for chunk in chunks)
    try:
        for prefix, event, value in ijson.parse(source, use_float=True, multiple_values=True):
            if event == "map_key":
                key = value
            elif event in ("end_map", "end_array"):
                holders.pop()
                if len(holders) == 1 or (event == "end_map" and _ROWS.fullmatch(prefix)):
                    number += 1
                    yield Piece(f"{name}, record {number}", holders[0][0])
                    holders[-1].clear()
            else:
                opens = event in ("start_map", "start_array")
                value = ({} if event == "start_map" else []) if opens else value
                if isinstance(holders[-1], list):
                    holders[-1].append(value)
                else:
                    holders[-1][key] = value
                if opens:
                    holders.append(value)
    except ijson.JSONError:
        place = f"{name}, record {number + 1}"
        yield Piece(
            place, Damage("?", place, "The JSON is cut off or not valid here. Export it again.")
        )

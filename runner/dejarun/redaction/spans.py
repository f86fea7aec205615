"""Where a secret stands in a text, and the searches that all versions of the rules share."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from dejarun.redaction.escapes import BARRIER, Layer, plainest
from dejarun.redaction.patterns import CARD, compiled
from dejarun.redaction.stand_ins import Kind, luhn_sum

Range = tuple[int, int]

NEXT_LINE = re.compile(rb"\r?\n([^\r\n\x00]*)")
_LINE = re.compile(rb"[^\r\n\x00]*")


class Span(Struct, gc=False):
    """Where one secret stands in the text."""

    start: int
    end: int
    kind: Kind
    value: bytes  # with escapes undone
    named: bool = False  # known by its place, not its form, so it must be remembered


_ESCAPED_URL_PASSWORD = re.compile(
    rb':\\*/\\*/[^\s"\\/:@\x00]*+:([^\s"\\/?#@%\x00]*+%[^\s"\\/?#@\x00]++)@'
)
_LOCAL_BACKWARDS = re.compile(
    rb"(?:[A-Za-z0-9._+-]++|[\x80-\xbf][\xc3-\xd3])++(?:'[oOdD](?![A-Za-z])[A-Za-z0-9._+-]*)?"
)
_AT_DOMAIN = re.compile(rb"@(?:(?:[A-Za-z0-9-]++|[\xc3-\xd3][\x80-\xbf])++\.){1,8}[A-Za-z]{2,24}")
_AT, _PLUS, _PERCENT, _BACKSLASH = b"@+%\\"
_FILE_TYPES = (b".png", b".jpg", b".jpeg", b".gif", b".svg", b".webp", b".js", b".css", b".service")
_ISSUERS = re.compile(r"4\d{15}|(?:5[1-5]|2[2-7]|6[0245]|35)\d{14}|3[47]\d{13}")


def secret(layer: Layer, found: Range, *, named: bool = False) -> Span:
    value = plainest(layer.data[found[0] : found[1]])
    kind: Kind = "secret"
    if _is_card(value):
        kind = "card"
    elif value.isdigit():
        kind = "number"  # so that a bare JSON number is still one
    return Span(layer.origin(found[0]), layer.origin(found[1], end=True), kind, value, named)


def outermost(spans: list[Span], data: bytes) -> Iterator[Span]:
    """In order, and none overlapping."""
    end = 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end, not span.named)):
        if span.start < end < span.end:
            yield Span(end, span.end, "secret", plainest(data[end : span.end]))
        elif end <= span.start < span.end:
            yield span
        end = max(end, span.end)


def addresses(layer: Layer, original: bytes) -> list[Span]:
    """The layer may still hold the escapes of white space and quotes, but no others."""
    data, floor, spans = layer.data, 0, []
    if (first := data.find(_AT)) < 0:
        return []
    backwards, size, is_original = data[::-1], len(data), data is original
    for domain in _AT_DOMAIN.finditer(data, first):
        at, end = domain.span()
        earliest = at - 128 if at - 128 > floor else floor
        if not (before := _LOCAL_BACKWARDS.match(backwards, size - at, size - earliest)):
            continue
        start = size - before.end()
        start += data[start - 1] == _BACKSLASH and start > 0 and data[start] in b"nrtbf"
        local = data[start:at].lstrip(b".+-")
        if _PLUS in local and original[layer.origin(at)] == _PERCENT:
            local = _after_encoded_space(local, layer, at, original)
        if local and local != b"git" and not domain[0].endswith(_FILE_TYPES):
            start, floor = at - len(local), end
            value = data[start:end]
            if not is_original:
                start, end = layer.origin(start), layer.origin(end, end=True)
            spans.append(Span(start, end, "email", value))
    return spans


def _after_encoded_space(local: bytes, layer: Layer, at: int, original: bytes) -> bytes:
    """In a percent-encoded address, a bare plus is a space and so not part of it."""
    for length in range(len(local)):
        if original[layer.origin(at - length - 1)] == _PLUS:
            return local[len(local) - length :]
    return local


def less_url_passwords(found: list[Span], forms: list[Span], data: bytes) -> list[Span]:
    """A URL's password and host look like an address."""
    password_ends = {span.end for span in forms}
    return [span for span in found if data.find(_AT, span.start) not in password_ends]


def escaped_url_passwords(readings: list[Layer]) -> Iterator[Span]:
    """With its escapes undone, a password may hold what ends one, such as a space or a slash."""
    for layer in readings:
        if _PERCENT in layer.data and _AT in layer.data:
            for match in _ESCAPED_URL_PASSWORD.finditer(layer.data):
                yield secret(layer, match.span(1), named=True)


def cards(layer: Layer) -> Iterator[Span]:
    for match in compiled(rf"\b{CARD}\b").finditer(layer.data):
        start, end = match.span()
        if _is_card(layer.data[start:end]):
            around = layer.data[max(0, start - 2) : start] + b"|" + layer.data[end : end + 2]
            if not re.search(rb"\d[.-]\||\|[.-]\d", around):
                yield secret(layer, (start, end))


def _is_card(value: bytes) -> bool:
    if not 15 <= len(value) <= 19:
        return False
    digits = value.translate(None, b" -").decode("latin-1")
    return bool(_ISSUERS.fullmatch(digits)) and luhn_sum(digits) % 10 == 0


def custom(layer: Layer, patterns: list[Any]) -> Iterator[Span]:
    if not patterns:
        return
    # String by string, so that a greedy pattern cannot swallow the JSON around its match.
    pieces = re.split(b'["%s]' % BARRIER, layer.data)
    for pattern in patterns:
        offset = 0
        for piece in pieces:
            if len(piece) > 1:
                for match in pattern.finditer(piece):
                    yield secret(layer, (offset + match.start(), offset + match.end()))
            offset += len(piece) + 1


def literals(layer: Layer, known: Iterable[bytes]) -> Iterator[Span]:
    data = layer.data
    unquoted = data.replace(BARRIER, b'"')
    for value in known:
        # A short secret inside a longer word or number is a coincidence.
        short = len(value) < 12 or value.isdigit()
        for spelling in {value, value.replace(b" ", b"+")}:
            start = unquoted.find(spelling)
            while start >= 0:
                end = start + len(spelling)
                joined = data[start - 1 : start].isalnum() or data[end : end + 1].isalnum()
                if not (short and joined):
                    yield secret(layer, (start, end))
                start = unquoted.find(spelling, end)


def rest_of_line(data: bytes, at: int) -> Range:
    return _LINE.match(data, at).span()  # type: ignore[union-attr]

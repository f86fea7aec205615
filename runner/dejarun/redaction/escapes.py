"""Readings of a text without its backslash, percent and entity escapes, and the way back."""

import html
import json
import re
from bisect import bisect_left, bisect_right
from functools import cache, cached_property
from itertools import accumulate

BARRIER = b"\x00"  # a quote that belonged to an outer layer: nothing may match across it
_LAYERS, _READINGS = 5, 8
_ESCAPES = {  # by their first byte
    ord("\\"): rb"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"
    rb"""|["'\\/nrtbf])""",
    ord("%"): rb"%[0-9a-fA-F][0-9a-fA-F](?:%[0-9a-fA-F][0-9a-fA-F])*+",  # a run as one
    ord("&"): rb"&#(?:0?64|x40);",
}
_ANY_LEAD = re.compile(b"[%s]" % re.escape(bytes(_ESCAPES)))
_COLOUR = rb"(?:u001[bB]|x1[bB]|033|e)(?:\[[0-9;?]{0,24}[A-Za-z]|\(B)"
# A list of lines reads as the text that they make. The next string must be no key.
_NEXT_LINE = rb"""n(?:", ?"(?=(?:[^"\\]++|\\.)*+"[,\]])|', ')"""
_BACKSLASHED = b"|".join([_COLOUR, _NEXT_LINE, _ESCAPES[ord("\\")].removeprefix(rb"\\")])
_ONE_KIND = [
    re.compile(rb"(\\(?:%s))" % _BACKSLASHED),
    re.compile(b"(%s)" % _ESCAPES[ord("%")]),
    re.compile(rb"(&(?:#0?64|#x40|quot|#0?3[49]|#x2[27]);)"),
]
_INNER_QUOTE = b"\x02"
_QUOTES = bytes.maketrans(b'"' + _INNER_QUOTE, BARRIER + b'"')
_RESERVED = bytes.maketrans(b'"' + BARRIER + _INNER_QUOTE, _INNER_QUOTE + b"\x01\x01")
_MOST_KEPT = 2**16


class _Meanings(dict[bytes, bytes]):
    def __missing__(self, escape: bytes) -> bytes:
        if escape.startswith(b"%"):
            plain = bytes.fromhex(escape.replace(b"%", b"").decode())
        elif escape.startswith(b"&"):
            plain = html.unescape(escape.decode()).encode()
        elif b"[" in escape or b"(" in escape:  # a terminal's colour code
            plain = b""
        elif b"," in escape:
            plain = b"\n"
        else:
            plain = json.loads(b'"%s"' % escape).encode(errors="replace")
        plain = plain.translate(_RESERVED)
        if len(escape) <= 12 and len(self) < _MOST_KEPT:
            self[escape] = plain
        return plain


_MEANINGS = _Meanings({b"\\'": b"'"})


class Layer:
    """Text with one more layer of escapes undone than `outer` has."""

    def __init__(self, parts: list[bytes], outer: "Layer | None") -> None:
        self._outer, self.data = outer, parts[0]
        if outer is None:
            return
        self._escaped, self._plain = parts, parts.copy()
        self._plain[1::2] = map(_MEANINGS.__getitem__, parts[1::2])
        self.data = b"".join(self._plain)
        if outer._outer:
            # Python's repr doubles a backslash and leaves the quote after it as it was.
            self.data = self.data.replace(b'\\"', b"\\" + _INNER_QUOTE)
        self.data = self.data.translate(_QUOTES)

    @cached_property
    def _starts(self) -> tuple[list[int], list[int]]:
        return (
            list(accumulate(map(len, self._plain), initial=0)),
            list(accumulate(map(len, self._escaped), initial=0)),
        )

    def origin(self, offset: int, *, end: bool = False) -> int:
        """Where this offset lies in the outermost text. An `end` lies before any colour code."""
        if self._outer is None:
            return offset
        plain, escaped = self._starts
        part = bisect_right(plain, offset) - 1
        within = offset - plain[part]
        if within and part % 2:
            within *= 3 if self._escaped[part].startswith(b"%") else 0
        elif end and not within:
            part = bisect_left(plain, offset)
        return self._outer.origin(escaped[part] + within, end=end)


@cache
def _escapes_led_by(leads: bytes) -> re.Pattern[bytes]:
    """Most texts hold one kind, and a search for one first byte is several times as fast."""
    return re.compile(b"(%s)" % b"|".join(_ESCAPES[lead] for lead in leads))


def layers(data: bytes) -> list[Layer]:
    """The text itself, then ever plainer readings, with all kinds of escape undone at once."""
    found = [Layer([data], None)]
    while len(found) <= _LAYERS and (leads := bytes(filter(data.__contains__, _ESCAPES))):
        parts = _escapes_led_by(leads).split(data)
        if len(parts) == 1:
            break
        found.append(Layer(parts, found[-1]))
        data = found[-1].data
    return found


def readings(data: bytes) -> list[Layer]:
    """As `layers`, but one kind at a time, without colour codes, and into every quoted string.

    So a text has the same readings wherever it stands, and one of them is as its author wrote it.
    """
    found = [Layer([data], None)]
    while len(found) <= _READINGS:
        parts = _ONE_KIND[0].split(data)
        if len(parts) == 1 and b'"' not in data and len(found) > 1:
            splits = (kind.split(data) for kind in _ONE_KIND[1:])
            if not (parts := next((split for split in splits if len(split) > 1), [])):
                break
        found.append(Layer(parts, found[-1]))
        data = found[-1].data
    return found


def plainest(data: bytes) -> bytes:
    return (layers(data)[-1].data if _ANY_LEAD.search(data) else data).replace(BARRIER, b'"')

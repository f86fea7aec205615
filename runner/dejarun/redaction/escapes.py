"""Undoes the backslash, percent and entity escapes in encoded JSON, and maps positions back.

The result is a reading. In it, a double quote is a byte that tells how deeply it was nested: 0 for
the JSON's own, 1 for a quote inside one of its strings, and so on. The deepest stay as they are. So
a string ends at the next quote that is no deeper than its first.
"""

import html
import json
import re
from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import accumulate

Range = tuple[int, int]

DEPTHS = 6
QUOTES = r"""\x00-\x06"'"""  # for a character class; 6 is a single quote that was escaped
_COLOUR = rb"(?:u001[bB]|x1[bB]|033|e)(?:\[[0-9;?]{0,24}[A-Za-z]|\(B)"
# Joins a list of lines into one text. The next string must not be a key.
_NEXT_LINE = rb"""n(?:", ?"(?=(?:[^"\\]++|\\.)*+"[,\]])|', ')"""
_UNICODE = rb"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"
_BACKSLASHED = re.compile(
    rb"""(\\(?:["'\\/rtbf]|%s|%s|n|xa0|%s))""" % (_COLOUR, _NEXT_LINE, _UNICODE)
)
_PERCENT = re.compile(rb"(%[0-9a-fA-F][0-9a-fA-F](?:%[0-9a-fA-F][0-9a-fA-F])*+)")  # a run as one
_ENTITY = re.compile(rb"(&(?:#0?64|#x40|quot|#0?3[49]|#x2[27]);)")
_MAY_BE_ESCAPED = re.compile(rb"[\\%&\x00-\x06\xf5-\xfb]")
# UTF-8 never uses these bytes, so they can replace a text's own control characters.
_CONTROLS, _INNER_QUOTE = bytes(range(0xF5, 0xFC)), b"\xfc"
_RESERVED = bytes.maketrans(b'"' + bytes(range(7)), _INNER_QUOTE + _CONTROLS)
_AT_DEPTH = [bytes.maketrans(b'"' + _INNER_QUOTE, b'%c"' % depth) for depth in range(DEPTHS)]
AS_WRITTEN = bytes.maketrans(bytes(range(7)) + _CONTROLS, b'"' * DEPTHS + b"'" + bytes(range(7)))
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


_MEANINGS = _Meanings({b"\\'": b"\x06", b"\\xa0": "\xa0".encode()})


class Reading:
    """A text with one more layer of escapes undone than `outer` has."""

    def __init__(self, parts: list[bytes], outer: "Reading | None") -> None:
        """`parts` are the outer text, split so that every second one is an escape."""
        self._outer, self._escaped, self._plain = outer, parts, parts.copy()
        self.depth: int = outer.depth + 1 if outer else 0
        self._plain[1::2] = map(_MEANINGS.__getitem__, parts[1::2])
        text = b"".join(self._plain)
        if outer:
            # Python's repr doubles a backslash and leaves the quote after it as it was.
            text = text.replace(b'\\"', b"\\" + _INNER_QUOTE)
        self.text = text.translate(_AT_DEPTH[self.depth])

    @cached_property
    def _starts(self) -> tuple[list[int], list[int]]:
        return (
            list(accumulate(map(len, self._plain), initial=0)),
            list(accumulate(map(len, self._escaped), initial=0)),
        )

    def origin(self, offset: int, end: bool = False) -> int:
        """Map an offset back to the encoded JSON. An `end` maps to before any colour code."""
        if len(self._plain) > 1:
            plain, escaped = self._starts
            part = bisect_right(plain, offset) - 1
            within = offset - plain[part]
            if within and part % 2:
                within *= 3 if self._escaped[part].startswith(b"%") else 0
            elif end and not within:
                part = bisect_left(plain, offset)
            offset = escaped[part] + within
        return self._outer.origin(offset, end) if self._outer else offset

    def deeper(self, *kinds: re.Pattern[bytes]) -> "Reading":
        """Undo escapes of these kinds until none is left."""
        for kind in kinds if self.depth + 1 < DEPTHS else ():
            if len(parts := kind.split(self.text)) > 1:
                return Reading(parts, self).deeper(*kinds)
        return self


def readings(data: bytes) -> list[Reading]:
    """Return the text without backslash escapes, and also without any escapes if that differs.

    Both are needed: only the first shows where a value ends in a URL.
    """
    first = Reading(_BACKSLASHED.split(data), None).deeper(_BACKSLASHED)
    if b"%" not in data and b"&" not in data:
        return [first]
    last = first.deeper(_PERCENT, _ENTITY, _BACKSLASHED)
    return [first] if last is first else [first, last]


def plainest(data: bytes) -> bytes:
    """Undo all of a value's escapes, so that it compares equal however it was escaped."""
    if not _MAY_BE_ESCAPED.search(data):
        return data
    return readings(data)[-1].text.translate(AS_WRITTEN)

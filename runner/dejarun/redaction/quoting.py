"""Quoted strings, alone and inside brackets, as JSON and Python's `repr` write them."""

import re

from dejarun.redaction.spans import Range

# A repr of JSON doubles the backslash of a quote, which then seems to end its string mid-word.
DOUBLE = re.compile(rb'b?"((?:[^"\\\x00]++|\\\\"(?=[^\s,:)}\]\x00])|\\.)*+)"', re.DOTALL)
SINGLE = re.compile(
    rb"""b?'((?:[^'"\\\x00]++|\\[^"])*+(?=')"""
    # With a double quote in it, it may be a cut-off repr that runs into the JSON around it.
    rb"|(?:[^'\\\x00]++|\\[^\x00])*+(?='(?![^\s,)}\]\x00])))'",
    re.DOTALL,
)
_TOKEN = re.compile(
    rb"""%s|%s|[\[\]{}\x00"]|\\[\\']""" % (DOUBLE.pattern, SINGLE.pattern), re.DOTALL
)
_COLON = re.compile(rb"\s*:")
# Keys whose values describe a secret (in a JSON Schema or a value's tag) and do not hold one.
_DESCRIBING = re.compile(rb"type|title|description|format|pattern|\$(?:ref|object|enum)|unset")


def strings_inside(data: bytes, start: int) -> tuple[list[tuple[bytes, Range]], int]:
    """Each string in the list or object at `start`, with its key, and how far that was read."""
    found: list[tuple[bytes, Range]] = []
    depth, key = 0, b""
    for token in _TOKEN.finditer(data, start):
        if token.lastindex and _COLON.match(data, token.end()):
            key = token[token.lastindex]
        elif token.lastindex:
            if not _DESCRIBING.fullmatch(key):
                found.append((key, token.span(token.lastindex)))
        elif len(token[0]) == 1:  # not an escaped quote, which starts no string
            depth += 1 if token[0] in b"{[" else -1
            if depth == 0 or token[0] in b'"\x00':
                return found, token.end()
    return found, len(data)

"""The values under a secret's name in a table: CSV, Markdown, or a database shell's output."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dejarun.redaction import looks
from dejarun.redaction.escapes import BARRIER
from dejarun.redaction.labels import Label
from dejarun.redaction.spans import NEXT_LINE, Range, rest_of_line

_SEPARATORS = [
    re.compile(rb'"[^"\r\n\x00]*"|(%s)' % each)
    for each in (rb"\||\xe2\x94\x82", rb"\t", rb",(?! )", rb";(?! )", rb"  +")
]
_RULE = re.compile(rb"(?:[\s\d:+|=,-]|\xe2[\x94\x95].)*+")
_HEADING = re.compile(rb"[\w .#/:\x80-\xff-]{0,80}")
_PASSWORD = re.compile(r"(?i)passw|passphrase|pwd|pin|cv[vc]")
_FRAME = b' "*`'


class _Head(NamedTuple):
    """A table's first line."""

    separator: re.Pattern[bytes]
    width: int
    # By place from the right: a row may start with its number, and the head's start be cut off.
    names: dict[int, Label]


def find(data: bytes, labels: list[Label]) -> Iterator[tuple[Label, Range]]:
    """The secrets under these names. A range at the end of `data` means "more to come"."""
    by_place, done = {(each.start, each.value): each for each in labels}, 0
    for label in labels:
        if label.start < done:
            continue
        start = max(data.rfind(sign, done, label.start) for sign in (b"\n", BARRIER)) + 1
        done = rest_of_line(data, label.start)[1]
        if data.startswith(BARRIER, done) or not (head := _head(data, (start, done), by_place)):
            continue
        is_spaced = head.separator is _SEPARATORS[-1]
        for cells, end in _rows(data, done, head.separator, head.width):
            done = end
            for at, name in head.names.items() if cells else ():
                if _is_secret(name, data[slice(*cells[at])], is_spaced):
                    yield name, cells[at]
        if done == len(data):
            yield label, (done, done)


def _head(data: bytes, line: Range, labels: dict[Range, Label]) -> _Head | None:
    for separator in _SEPARATORS:
        cells = _cells(data, line, separator)
        width = len(cells)
        names = {at - width: labels[cell] for at, cell in enumerate(cells) if cell in labels}
        if width < 2 or not names or not all(_HEADING.fullmatch(data, *cell) for cell in cells):
            continue
        if width == 2 and -2 in names:
            first = next(_rows(data, line[1], separator, width), None)
            if first and first[0]:
                continue  # with no rule, it is a list of names, each beside its value
        return _Head(separator, width, names)
    return None


def _rows(
    data: bytes, at: int, separator: re.Pattern[bytes], width: int
) -> Iterator[tuple[list[Range], int]]:
    """The cells of each, and its end. A rule has none, nor has a row that `data` cuts off."""
    while (line := NEXT_LINE.match(data, at)) and (line[1] or line.end() == len(data)):
        at = line.end()
        if at == len(data) or (_RULE.fullmatch(line[1]) and re.search(rb"--|==|\xe2", line[1])):
            yield [], at
        elif len(cells := _cells(data, line.span(1), separator)) >= width:
            yield cells, at
        else:
            return


def _cells(data: bytes, line: Range, separator: re.Pattern[bytes]) -> list[Range]:
    start, end = _trimmed(data, line, b" ")
    cuts = [at for cut in separator.finditer(data, start, end) if cut[1] for at in cut.span()]
    edges = iter([start, *cuts, end])
    return [_trimmed(data, cell, _FRAME) for cell in zip(edges, edges, strict=True)]


def _trimmed(data: bytes, place: Range, signs: bytes) -> Range:
    text = data[slice(*place)]
    start = place[1] - len(text.lstrip(signs))
    return start, start + len(text.strip(signs))


def _is_secret(label: Label, value: bytes, is_spaced: bool) -> bool:
    """Columns set apart by spaces may be no table at all, so there a plain word is not enough."""
    if not _PASSWORD.search(label.name):
        return looks.is_generated(value)
    if b" " in value or is_spaced:
        return not looks.is_words(value) or (b" " not in value and looks.is_odd(value))
    return True

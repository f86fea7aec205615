"""The search for secrets in encoded JSON, however deeply its strings are nested or escaped.

Working on the text keeps all else byte for byte. It also treats a value alike whether it is
a tool's result or that result quoted inside the next model request, which replay depends on.

One fast pass finds the signs of a secret. Only the windows around those are read closely.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from dejarun.redaction import forms, looks, named, personal, spans, version1
from dejarun.redaction.escapes import Layer, layers, readings
from dejarun.redaction.labels import is_worth_a_look
from dejarun.redaction.patterns import compiled
from dejarun.redaction.rules import Rules
from dejarun.redaction.spans import Range, Span

Known = Mapping[bytes, bytes]  # each value, and a part of it that no escape alters

MOST_SEARCHED = 256  # known values that are each searched for
_NONE: Known = {}
_BEFORE, _AFTER = 280, 320  # bytes around a sign
_NEAR_THE_END = 40
_CUT = re.compile(rb"[ ,]")  # neither is part of any escape
_WORD = re.compile(rb"[A-Za-z0-9]+")
# Escapes that may hide a name, a form or an address from the fast pass.
_ESCAPES = (
    r"%[0-9a-fA-F]{2}|\\u00[2-7]|\\(?:u001[bB]|x1[bB]|033|e)\[|&#|&quot;"
    r"|\\(?:u[0-9a-fA-F]{4}|')[\w.+-]*@|@[\w.-]*\\+u"
)


def unescaped_part(value: bytes) -> bytes:
    return max(_WORD.findall(value), key=len, default=b"")


def find_secrets(
    data: bytes,
    rules: Rules,
    known: Known = _NONE,
    learn: Callable[[list[Span], bytes], Known] | None = None,
) -> list[Span]:
    """Spans in order, none overlapping. `known` values are found wherever they stand.

    `learn` is shown the spans. If they add to the known values, it returns all in `data`.
    """
    is_first = rules.version == 1
    hinted = (rules.first.hint if is_first else _signs(rules)).search(data) is not None
    if not (hinted or known or rules.custom):
        found = (
            spans.addresses(layers(data)[-1] if is_first else Layer([data], None), data)
            if b"@" in data
            else []
        )
        return [span for span in found if not rules.allows(span.value)] if rules.allow else found
    found = version1.find(data, rules.first) if is_first else _find(data, rules, known)
    if rules.custom:
        found += spans.custom((layers if is_first else readings)(data)[-1], rules.custom)

    def with_literals(values: Known) -> list[Span]:
        settled = spans.outermost(found + find_known(data, rules, values), data)
        return (
            [span for span in settled if not rules.allows(span.value)]
            if rules.allow
            else [*settled]
        )

    settled = with_literals(known)
    if learn and (learned := learn(settled, data)):
        settled = with_literals(learned)
    for span in () if is_first else settled:
        if span.kind == "secret" and len(span.value) == 10 and looks.is_date(span.value):
            span.kind = "date"
    return settled


def find_known(data: bytes, rules: Rules, known: Known) -> list[Span]:
    if not known:
        return []
    if rules.version == 1:
        return list(spans.literals(layers(data)[-1], known))
    first = list(islice(known.items(), MOST_SEARCHED))
    places = sorted(place for value, part in first for place in _around(data, value, part))

    def read(window: bytes) -> list[Span]:
        here = [value for value, part in first if part in window]
        return list(spans.literals(readings(window)[-1], here))

    rest = list(islice(known.items(), MOST_SEARCHED, None))
    return [*_in_windows(data, places, read)[0], *(_by_word(data, rest) if rest else ())]


def _by_word(data: bytes, known: list[tuple[bytes, bytes]]) -> Iterator[Span]:
    """One pass for any number of values, each found where its part stands as a word."""
    by_part: dict[bytes, list[bytes]] = {}
    for value, part in known:
        by_part.setdefault(part, []).append(value)
    layer = readings(data)[-1]
    for word in _WORD.finditer(layer.data):
        for value in by_part.get(word[0], ())[:MOST_SEARCHED]:
            start = word.start() - value.index(word[0])
            if start >= 0 and layer.data.startswith(value, start):
                yield spans.secret(layer, (start, start + len(value)))


def _around(data: bytes, value: bytes, part: bytes) -> Iterator[Range]:
    margin = 12 * (len(value) - len(part))  # escapes make the rest longer
    at = data.find(part)
    while at >= 0:
        yield max(0, at - margin), at + len(part) + margin
        at = data.find(part, at + max(len(part), _AFTER // 2))


@lru_cache(maxsize=32)
def _signs(rules: Rules) -> Any:
    others = [forms.SIGNS, _ESCAPES, *[personal.SIGNS] * rules.personal]
    return compiled("|".join([*others, r"(?i:bearer) [\w.~+/=\\-]{8}", rules.stems]))


def _find(data: bytes, rules: Rules, known: Known) -> list[Span]:
    is_stem = compiled(rules.stems).fullmatch
    places: list[Range] = []
    search, position = _signs(rules).search, 0
    while position < len(data) and (sign := search(data, position)):
        start, position = sign.span()
        is_name = _is_stem(is_stem, data[start:position], rules.personal)
        if not is_name or is_worth_a_look(data, start, position, rules):
            places.append((start, position))
            position += _AFTER // 4  # a sign that starts in between is in its window, whole
    found, windows = _in_windows(data, places, lambda window: _read(window, rules, known))
    if b"@" not in data:
        return found
    outside = spans.addresses(Layer([data], None), data)
    if windows:
        ends = [end for _, end in windows]
        outside = [
            span
            for span in outside
            if (at := bisect_right(ends, span.start)) == len(ends) or span.start < windows[at][0]
        ]
    return found + outside


@lru_cache(maxsize=1024)
def _is_stem(matches: Callable[[bytes], Any], sign: bytes, with_personal: bool) -> bool:
    if with_personal and sign.lower() in (b"dob", b"birth"):
        return False  # these also lead a date in a sentence
    return matches(sign) is not None


def _read(window: bytes, rules: Rules, known: Known) -> list[Span]:
    all_readings = readings(window)
    plain = all_readings[-1]
    found = list(forms.find(plain))
    for depth, layer in enumerate(all_readings):
        if depth:
            found += forms.find_by_place(layer)
        for place in named.find(layer.data, rules, known, outermost=not depth):
            found.append(spans.secret(layer, place, named=True))
    found += spans.escaped_url_passwords(all_readings[1:-1])
    found += spans.less_url_passwords(spans.addresses(plain, window), found, window)
    found += spans.cards(plain)
    if rules.personal:
        found += (spans.secret(plain, at, named=True) for _, at in personal.find(plain.data))
    return found


def _in_windows(
    data: bytes, places: list[Range], read: Callable[[bytes], list[Span]]
) -> tuple[list[Span], list[Range]]:
    """What `read` finds around these places, and the windows that it was shown."""
    found: list[Span] = []
    windows: list[Range] = []
    size, end, index = len(data), 0, 0
    while index < len(places):
        near = max(end, places[index][0] - _BEFORE)
        start = max(end, data.rfind(b" ", end, near), data.rfind(b",", end, near))
        reach = places[index][1] + _AFTER
        while True:
            end = cut.start() if (cut := _CUT.search(data, reach)) else size
            if index < len(places) and places[index][0] - _BEFORE < end:
                reach, index = max(end, places[index][1] + _AFTER), index + 1
                continue
            # A quote closes the whole text, so only a window's edge reads as "more to come".
            inside = read(data[start:end] if end < size else data[start:] + b'"')
            if end == size or all(span.end < end - start - _NEAR_THE_END for span in inside):
                break
            reach = end + (end - start)
        for span in inside:
            span.start, span.end = span.start + start, span.end + start
        found += (span for span in inside if span.end <= size)
        windows.append((start, end))
    return found, windows

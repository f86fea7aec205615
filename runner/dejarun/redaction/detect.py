"""Finds what to hide in encoded JSON, however deeply its strings are nested or escaped.

Working on the text keeps all else byte for byte. It also treats a value alike whether it is a
tool's result or that result quoted inside the next model request, which replay depends on.

One fast pass looks for signs, which are cheap hints of a secret. Only a text with one is searched.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, json

from dejarun.common.text import lazy_pattern
from dejarun.redaction import fields, forms, looks, personal, stand_ins
from dejarun.redaction.escapes import AS_WRITTEN, Reading, plainest, readings
from dejarun.redaction.forms import Found
from dejarun.redaction.patterns import which_match
from dejarun.redaction.rules import Rules
from dejarun.redaction.stand_ins import SECRETS, Kind

# Escapes that may hide a name, a form or an address from the search for signs.
_ESCAPES = (
    r"%[2-7][0-9a-fA-F]|\\u00[2-7]|\\(?:u001[bB]|x1[bB]|033|e)\[|&#|&quot;"
    r"|\\(?:u[0-9a-fA-F]{4}|')[\w.+-]*@|@[\w.-]*\\+u|\\u0[0-4]\w{2,10}\\*[\"':=]"
)
_SIGNS = (forms.PLACE_SIGNS, personal.SIGNS, forms.KEY_SIGNS, forms.CARD_SIGNS, _ESCAPES)
_MOST_SEARCHED = 64  # how many secrets are searched for even inside longer words
_MOST_ALIKE, _FEW_WORDS = 256, 24
_MOST_SPLIT = 2**18  # bytes; splitting a text into words takes ten times its memory
_CHUNK = lazy_pattern(rb"(?s).{1,8192}[A-Za-z0-9]*")
_IN_BASE64 = bytes(bytes([each]).isalnum() or each in b"+/_-" for each in range(256))
_WORD = lazy_pattern(rb"[A-Za-z0-9]+")
_ESCAPE = lazy_pattern(rb"\\(?:u001b\[[\d;]*m|u[0-9a-fA-F]{4}|[nrt])|%(?:25)*[0-9A-F]{2}")
_WORDS_ONLY = bytes(each if bytes([each]).isalnum() else 32 for each in range(256)).lower()
_WORDS_AND_IDS = _WORDS_ONLY[: ord("_")] + b"_" + _WORDS_ONLY[ord("_") + 1 :]
_GOES_ON = lazy_pattern(rb"\w|[\xc3-\xd3][\x80-\xbf]")
_GOES_BEFORE = lazy_pattern(rb"(?:\w|[\xc3-\xd3][\x80-\xbf])\Z")
_IN_A_NUMBER = lazy_pattern(rb"\d[.:/-]\||\|[.:/-]\d")
_FIELD_BEFORE = lazy_pattern(rb"([\w-]+)\W{1,6}\Z")
_WHOLE_NUMBER = lazy_pattern(rb"(?<![\w.+])\d++(?![\w.])")
_METHODS = (b"POST", b"HEAD", b"PATCH")


class Span(Struct, gc=False):
    """The position of one value to hide in the encoded JSON."""

    start: int
    end: int
    kind: Kind
    value: bytes  # with escapes undone


class _Entry(NamedTuple):
    kind: Kind
    spellings: tuple[bytes, ...]  # those after the first `alone` count only beside another name
    alone: int


class Known:
    """The values that were found once, and so are hidden wherever else they appear."""

    def __init__(self) -> None:
        self.values: dict[bytes, Kind] = {}
        # Both are keyed by a part of the value that no escape alters.
        self._by_part: list[tuple[bytes, _Entry]] = []
        self._by_word: dict[bytes, list[_Entry]] = {}
        self._words_in = _WORDS_AND_IDS  # a name does not count inside an id such as mia_li_3668

    def add(self, value: bytes, kind: Kind = "secret") -> None:
        self.values[value] = kind
        spellings, alone = _spellings(value, kind)
        entry = _Entry(kind, spellings, alone)
        parts = {max(_WORD.findall(each), key=len, default=b"") for each in spellings}
        for part in parts if kind in SECRETS else {each.lower() for each in parts}:
            if kind in SECRETS and len(self._by_part) < _MOST_SEARCHED:
                self._by_part.append((part, entry))
            else:
                self._by_word.setdefault(part.lower(), []).append(entry)
                if kind in SECRETS or b"_" in value:
                    self._words_in = _WORDS_ONLY

    def near(self, data: bytes) -> list[_Entry]:
        """Return the known values that may be in the text, by a quick check."""
        # `in` is several times slower than `find` on short bytes.
        entries = [entry for part, entry in self._by_part if data.find(part) >= 0]
        for word in self._words_of(data) if self._by_word else ():
            entries += self._by_word[word][-_MOST_ALIKE:]
        return entries

    def _words_of(self, data: bytes) -> Collection[bytes]:
        # With only a few known words, searching for each is cheaper than splitting the text.
        if len(self._by_word) <= _FEW_WORDS and max(map(data.lower().find, self._by_word)) < 0:
            return ()
        words = _ESCAPE.sub(b" ", data).translate(self._words_in).split()
        return self._by_word.keys() & [*words, b""]

    def narrow_to(self, data: bytes) -> bool:
        """Stop looking for the values that this text lacks, and say whether any is left."""
        self._by_part = [each for each in self._by_part if each[0] in data]
        if self._by_word and len(data) < _MOST_SPLIT:
            self._by_word = {word: self._by_word[word] for word in self._words_of(data)}
        return bool(self._by_part or self._by_word)

    def is_in(self, data: bytes) -> bool:
        return bool(self.near(data) and self.find(readings(data)[-1].text))

    def find(self, text: bytes) -> list[Found]:
        text = text.translate(AS_WRITTEN)
        places = [each for each in self._places(text) if _stands_alone(text, *each[0])]
        edges = {at for (start, end, kind), _ in places if kind == "name" for at in (start, end)}
        return [
            (start, end, kind)
            for (start, end, kind), is_sure in places
            if kind != "name"
            or (is_sure and personal.is_name_here(text, start, end))
            or (text[end : end + 1] == b" " and end + 1 in edges)
            or (text[start - 1 : start] == b" " and start - 1 in edges)
        ]

    def _places(self, text: bytes) -> Iterator[tuple[Found, bool]]:
        """Yield the places of known values in a text.

        It goes chunk by chunk, so that the time is linear however many values there are.
        """
        for chunk in _CHUNK.finditer(text):
            for kind, spellings, alone in self.near(chunk[0]):
                for number, value in enumerate(spellings):
                    at, stop = max(0, chunk.start() - len(value)), chunk.end() + len(value)
                    while value and (start := text.find(value, at, stop)) >= 0:
                        at = start + len(value)
                        yield (start, at, kind), number < alone


def _spellings(value: bytes, kind: Kind) -> tuple[tuple[bytes, ...], int]:
    """List a value's spellings, and how many of the first are enough to match alone."""
    if kind in SECRETS and b" " not in value:
        return (value,), 1
    sure, doubtful = [value, value.replace(b" ", b"+")], list[bytes]()
    if kind in ("name", "street"):
        text = value.decode(errors="replace")
        title, upper, lower = (each.encode() for each in (text.title(), text.upper(), text.lower()))
        sure.append(title)
        # In lower or upper case, a name may be an everyday word, such as "brown", or a code.
        (sure if len(text) > 3 and upper not in _METHODS else doubtful).append(upper)
        (sure if kind == "street" else doubtful).append(lower)
    elif kind in ("phone", "iban", "identity"):
        sure.append(re.sub(rb"\W", b"", value))
    return tuple(dict.fromkeys(sure + doubtful)), len(set(sure))


def _stands_alone(text: bytes, start: int, end: int, kind: Kind) -> bool:
    """Whether a match is whole. A short value inside a longer word or number is a coincidence."""
    is_number = text[start:end].isdigit()
    if kind in SECRETS:
        is_joined = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
        return not (is_joined and (end - start < 12 or is_number))
    before = text[max(0, start - 2) : start]
    if is_number and _IN_A_NUMBER.search(before + b"|" + text[end : end + 2]):
        return False
    is_key = text[end : end + 2] == b'":' and text[start:end].islower()
    return not (is_key or _GOES_BEFORE.search(before) or _GOES_ON.match(text, end))


def sign_finder(rules: Rules) -> Callable[[bytes], Collection[int]]:
    return which_match(rules.signs, *_SIGNS)


@lru_cache(maxsize=512)
def is_telling(name: str, rules: Rules) -> bool:
    """Whether a field's name suggests that something under it must be hidden."""
    return bool(sign_finder(rules)(b"{%b:[{" % json.encode(name)))


def without_blobs(data: bytes) -> bytes:
    """Cut most of each long run of base64, which would only trigger false signs."""
    parts, done, marks = [], 0, data.translate(_IN_BASE64)
    while (start := marks.find(b"\1" * 1024, done)) >= 0:
        parts.append(data[done : start + 100])
        end = marks.find(0, start)
        done = (len(data) if end < 0 else end) - 100
    return b"".join([*parts, data[done:]])


def find_secrets(
    data: bytes, rules: Rules, known: Known | None = None, signs: Collection[int] | None = None
) -> list[Span]:
    """Find what to hide, in order and with no overlaps. Distinctive values go into `known`."""
    signs = sign_finder(rules)(data) if signs is None else signs
    holds_known = bool(known and known.values and known.near(data))
    if not (signs or holds_known or rules.custom):
        if b"@" not in data:
            return []
        spans = [Span(a, b, "email", data[a:b]) for a, b in forms.addresses(data)]
        return [span for span in spans if not rules.allows(span.value)] if rules.allow else spans
    spans = []
    known = known or Known()
    has_name, has_place, has_personal, has_key, has_card = (
        number in signs or len(_SIGNS) in signs for number in range(len(_SIGNS))
    )
    for reading in (both := readings(data)):
        text, is_last = reading.text, reading is both[-1]
        found = set(fields.find(text, rules) if has_name else ())
        found.update(forms.by_place(text) if has_place else ())
        if has_personal and rules.personal and is_last:
            found.update(personal.by_form(text, rules.people))
        for span in (new := _spans(reading, found, rules)):
            if span.value not in known.values and _is_worth_knowing(span):
                known.add(span.value, span.kind)
                holds_known = True
        spans += new
    others = set(forms.custom(text, rules.custom))
    others.update(forms.keys(text) if has_key else (), forms.cards(text) if has_card else ())
    others.update(known.find(text) if holds_known else ())
    spans += _spans(reading, others - found, rules)
    # A URL's password and host look like an address.
    ends = {span.end for span in spans if span.kind in SECRETS}
    addresses: set[Found] = set()
    for start, end in forms.addresses(text):
        at = text.index(b"@", start)
        if data[sign := reading.origin(at)] == ord("%"):  # in URL encoding, a plus is a space
            pluses = (n for n in range(at - 1, start, -1) if data[reading.origin(n)] == ord("+"))
            start = next(pluses, start - 1) + 1
        if sign not in ends:
            addresses.add((start, end, "email"))
    return list(_outermost(spans + _spans(reading, addresses, rules), data))


def _spans(reading: Reading, found: set[Found], rules: Rules) -> list[Span]:
    """Turn what was found into spans that keep the JSON valid.

    Each span is inside a string, or is a whole number.
    """
    spans, text, quotes, counted = [], reading.text, 0, 0
    for start, end, kind in sorted(found):
        quotes, counted = quotes + text.count(0, counted, start), start
        if (closing := text.find(0, start, end)) >= 0:
            end = closing
        if quotes % 2 == 0:
            if not (number := _WHOLE_NUMBER.match(text, start)) or number.end() != end:
                continue
            kind = kind if kind in ("card", "phone", "identity") else "number"
        value = plainest(text[start:end])
        if kind in SECRETS and value[-1:] <= b"9" and value[:1] <= b"9":
            is_date = len(value) == 10 and looks.is_date(value)
            kind = "card" if forms.card_digits(value) else "date" if is_date else "secret"
            kind = "number" if kind == "secret" and value.isdigit() else kind
        if value and not (rules.allow and _is_allowed(text, start, kind, value, rules)):
            spans.append(Span(reading.origin(start), reading.origin(end, True), kind, value))
    return spans


def _is_allowed(text: bytes, start: int, kind: Kind, value: bytes, rules: Rules) -> bool:
    """Whether the allow-list covers a value. An allowed field keeps any personal data in it."""
    field = _FIELD_BEFORE.search(text, max(0, start - 60), start)
    is_part = field and field[1].lower() in (b"day", b"month", b"year")
    is_personal = is_part or kind not in (*SECRETS, "email", "card")
    return rules.allows(value) or bool(is_personal and field and rules.allows(field[1]))


def _is_worth_knowing(span: Span) -> bool:
    if span.kind in SECRETS:
        return looks.is_distinctive(span.value)
    is_one_letter = len(span.value.decode(errors="replace")) < 2
    return span.kind != "card" and not is_one_letter and not stand_ins.is_hidden(span.value)


def _outermost(spans: list[Span], data: bytes) -> Iterator[Span]:
    end = 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end, span.kind not in SECRETS)):
        if span.start < end < span.end:
            yield Span(end, span.end, "secret", plainest(data[end : span.end]))
        elif end <= span.start < span.end:
            yield span
        end = max(end, span.end)

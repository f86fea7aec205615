"""The search for secrets in encoded JSON, however deeply its strings are nested or escaped.

Working on the text keeps all else byte for byte. It also treats a value alike whether it is
a tool's result or that result quoted inside the next model request, which replay depends on.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from dejarun.redaction.escapes import BARRIER, Layer, layers, plainest
from dejarun.redaction.rules import Rules
from dejarun.redaction.stand_ins import Kind, luhn_sum


class Span(Struct, gc=False):
    """Where one secret stands in the text."""

    start: int
    end: int
    kind: Kind
    value: bytes  # with escapes undone
    named: bool = False  # known by its place, not its form, so it must be remembered


Range = tuple[int, int]

# A repr of JSON doubles the backslash of a quote, which then seems to end its string mid-word.
_DOUBLE = re.compile(rb'b?"((?:[^"\\\x00]++|\\\\"(?=[^\s,:)}\]\x00])|\\.)*+)"', re.DOTALL)
_SINGLE = re.compile(
    rb"""b?'((?:[^'"\\\x00]++|\\[^"])*+(?=')"""
    # With a double quote in it, it may be a cut-off repr that runs into the JSON around it.
    rb"|(?:[^'\\\x00]++|\\[^\x00])*+(?='(?![^\s,)}\]\x00])))'",
    re.DOTALL,
)
_ESCAPED_URL_PASSWORD = re.compile(
    rb':\\*/\\*/[^\s"\\/:@\x00]*+:([^\s"\\/?#@%\x00]*+%[^\s"\\/?#@\x00]++)@'
)
_NUMBER = re.compile(rb"(\d{3,})(?![\w.])")
_BARE = re.compile(rb"""(?:[^\s"'&;,<>(){}\[\]\\\x00]++|\\++/)++""")
_TOKEN = re.compile(
    rb"""%s|%s|[\[\]{}\x00"]|\\[\\']""" % (_DOUBLE.pattern, _SINGLE.pattern), re.DOTALL
)
_COOKIES = re.compile(rb"""[\w.-]+=[^\s;"'\\\x00]*(?:(;) ?[\w.-]+=[^\s;"'\\\x00]*)*""")
_IDENTIFIER = re.compile(rb"[a-z]+(?:_[a-z]+|[A-Z][a-z]{2,})*\d?")
_COLON = re.compile(rb"\s*:")
_SCHEME_WORD = rb"(?i:bearer|basic|token|bot) +"
_SCHEME = re.compile(_SCHEME_WORD)
_BEFORE_A_WORD = re.compile(rb":(?= *+(?!%s)[A-Za-z][a-z]{0,18}+\.?[\s,;}])" % _SCHEME_WORD)
_NOT_SECRET = re.compile(rb"(?i)true|false|null|none|\*+|\d{4}-\d\d-\d\d(?:[T ][\d:.+Z-]+)?")
# Keys whose values describe a secret (in a JSON Schema or a value's tag) and do not hold one.
_DESCRIBING = re.compile(rb"type|title|description|format|pattern|\$(?:ref|object|enum)|unset")
_LOCAL_BACKWARDS = re.compile(
    rb"(?:[A-Za-z0-9._+-]++|[\x80-\xbf][\xc3-\xd3])++(?:'[oOdD](?![A-Za-z])[A-Za-z0-9._+-]*)?"
)
_AT_DOMAIN = re.compile(rb"@(?:(?:[A-Za-z0-9-]++|[\xc3-\xd3][\x80-\xbf])++\.){1,8}[A-Za-z]{2,24}")
_NOT_IN_A_WORD = re.sub(rb"\w", b"", bytes(range(256)))
_RANDOM_SIGN = re.compile(rb"[0-9=!#$^~]|[a-z][A-Z]")
_AT, _PLUS, _PERCENT = b"@+%"
_FILE_TYPES = (b".png", b".jpg", b".jpeg", b".gif", b".svg", b".webp", b".js", b".css", b".service")
_ISSUERS = re.compile(r"4\d{15}|(?:5[1-5]|2[2-7]|6[0245]|35)\d{14}|3[47]\d{13}")


def find_secrets(
    data: bytes,
    rules: Rules,
    known: Iterable[bytes] = (),
    learn: Callable[[list[Span], bytes], list[bytes]] | None = None,
) -> list[Span]:
    """Spans in order, none overlapping. `known` values are found wherever they stand.

    `learn` is shown the spans. If they add to the known values, it returns all in `data`.
    """
    hinted = rules.hint.search(data) is not None
    if not (hinted or known or rules.custom or _AT in data):
        return []
    readings = layers(data)
    plain = readings[-1]
    spans = _addresses(plain, data)
    if not (hinted or known or rules.custom):
        return [span for span in spans if not rules.allows(span.value)] if rules.allow else spans
    if hinted:
        forms = [*_forms(plain, rules), *_escaped_url_passwords(readings[:-1])]
        password_ends = {span.end for span in forms}
        spans = [span for span in spans if data.find(b"@", span.start) not in password_ends]
        spans += [*forms, *_cards(plain, rules)]
        for layer in readings:
            for finder in (_fields, _beside_names):
                for found in finder(layer.data, rules, outermost=layer is readings[0]):
                    spans.append(_secret(layer, found, named=True))
    spans += (_secret(plain, found) for found in _custom(plain.data, rules))

    def with_literals(values: Iterable[bytes]) -> list[Span]:
        literals = [_secret(plain, found) for found in _literals(plain.data, values)]
        return [span for span in _outermost(spans + literals, data) if not rules.allows(span.value)]

    settled = with_literals(known)
    return with_literals(learned) if learn and (learned := learn(settled, data)) else settled


def _secret(layer: Layer, found: Range, *, named: bool = False) -> Span:
    value = plainest(layer.data[found[0] : found[1]])
    kind: Kind = "secret"
    if _is_card(value):
        kind = "card"
    elif value.isdigit():
        kind = "number"  # so that a bare JSON number is still one
    return Span(layer.origin(found[0]), layer.origin(found[1]), kind, value, named)


def _outermost(spans: list[Span], data: bytes) -> Iterator[Span]:
    end = 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end, not span.named)):
        if span.start < end < span.end:
            yield Span(end, span.end, "secret", plainest(data[end : span.end]))
        elif end <= span.start < span.end:
            yield span
        end = max(end, span.end)


def _addresses(layer: Layer, original: bytes) -> list[Span]:
    data, floor, spans = layer.data, 0, []
    at = data.find(_AT)
    while at >= 0:
        if not (domain := _AT_DOMAIN.search(data, at)):
            break
        at = domain.start()
        earliest = at - 128 if at - 128 > floor else floor
        if backwards := _LOCAL_BACKWARDS.match(data[earliest:at][::-1]):
            local = backwards[0][::-1].lstrip(b".+-")
            if _PLUS in local and original[layer.origin(at)] == _PERCENT:
                local = _after_encoded_space(local, layer, at, original)
            start, end = at - len(local), domain.end()
            if local and local != b"git" and not domain[0].endswith(_FILE_TYPES):
                spans.append(Span(layer.origin(start), layer.origin(end), "email", data[start:end]))
                floor = end
        at = data.find(_AT, at + 1)
    return spans


def _after_encoded_space(local: bytes, layer: Layer, at: int, original: bytes) -> bytes:
    """In a percent-encoded address, a bare plus is a space and so not part of it."""
    for length in range(len(local)):
        if original[layer.origin(at - length - 1)] == ord("+"):
            return local[len(local) - length :]
    return local


def _forms(layer: Layer, rules: Rules) -> Iterator[Span]:
    after_scheme, in_url = 3, 4
    for match in rules.form.finditer(layer.data):
        group = match.lastindex
        start, end = match.span(group)
        if group == after_scheme:
            end = start + len(match[group].rstrip(b"."))
            if not _looks_random(layer.data[start:end]):
                continue
        yield _secret(layer, (start, end), named=group in (after_scheme, in_url))


def _escaped_url_passwords(readings: list[Layer]) -> Iterator[Span]:
    """With its escapes undone, a password may hold what ends one, such as a space or a slash."""
    for layer in readings:
        if _PERCENT in layer.data and _AT in layer.data:
            for match in _ESCAPED_URL_PASSWORD.finditer(layer.data):
                yield _secret(layer, match.span(1), named=True)


def _looks_random(value: bytes) -> bool:
    """Tells a credential from the next word of a sentence."""
    if len(value) < 6:
        return False
    return len(value) >= 20 or bool(_RANDOM_SIGN.search(value))


def _cards(layer: Layer, rules: Rules) -> Iterator[Span]:
    for match in rules.card.finditer(layer.data):
        start, end = match.span()
        if _is_card(layer.data[start:end]):
            around = layer.data[max(0, start - 2) : start] + b"|" + layer.data[end : end + 2]
            if not re.search(rb"\d[.-]\||\|[.-]\d", around):
                yield _secret(layer, (start, end))


def _is_card(value: bytes) -> bool:
    if not 15 <= len(value) <= 19:
        return False
    digits = value.translate(None, b" -").decode("latin-1")
    return bool(_ISSUERS.fullmatch(digits)) and luhn_sum(digits) % 10 == 0


def _labels(data: bytes, rules: Rules) -> Iterator[tuple[bytes, int]]:
    """Each secret's name that may have a value, and where that starts."""
    # An ordinary word is no value. Those go in one pass, as each match is costly.
    data, at = _BEFORE_A_WORD.sub(b",", data), 0
    while match := rules.field.search(data, at):
        start, end = match.span()
        yield data[start:end].rstrip(), end
        at = end - 1  # its last byte may lead the next label, as in "secrets: password: …"


def _fields(data: bytes, rules: Rules, *, outermost: bool) -> Iterator[Range]:
    done = cookies_read = 0
    # Any label but a key of the JSON itself stands in a string, which its value cannot leave.
    in_string = data.replace(b'"', BARRIER) if outermost else data
    for label, start in _labels(data, rules):
        if start < done:
            continue
        name = label.strip(_NOT_IN_A_WORD)
        if rules.allows(name):
            continue
        if name == b"token" and b"logprob" in data[max(0, start - 120) : start + 120]:
            continue
        if (quote := label[:-1].rstrip()[-1:]) in (b'"', b"'"):
            found, done = _after_key(data if quote == b'"' else in_string, start)
        else:
            found = _after_label(in_string, start, prose=label.endswith(b":") or b" =" in label)
            done = found[0][1] if found else start
            is_header = name.lower() == b"cookie" and start >= cookies_read
            if is_header and (cookies := _COOKIES.match(in_string, start)):
                cookies_read = cookies.end()
                if cookies[1]:  # there are several
                    found, done = [cookies.span()], cookies.end()
        for begin, end in found:
            scheme = _SCHEME.match(data, begin, end)
            if not _NOT_SECRET.fullmatch(data, begin, end):
                yield (scheme.end() if scheme else begin), end


def _beside_names(data: bytes, rules: Rules, *, outermost: bool) -> Iterator[Range]:
    in_a_pair, in_a_record = 6, 8
    for match in rules.beside_name.finditer(data):
        group = match.lastindex
        name, (start, end) = match[group - 1], match.span(group)
        if group in (in_a_pair, in_a_record):
            if outermost and data.startswith(b"'", start) and b'"' in data[start:end]:
                continue  # it could leave its JSON string; the next layer shows it whole
            start, end = start + 1, end - 1
        if scheme := _SCHEME.match(data, start, end):
            start = scheme.end()
        # A pair may as well be two names in a schema, or a stream's ("token", text).
        if group == in_a_pair and (name == b"token" or not _looks_like_no_name(data[start:end])):
            continue
        if not (rules.allows(name) or _NOT_SECRET.fullmatch(data, start, end)):
            yield start, end


def _looks_like_no_name(value: bytes) -> bool:
    return _looks_random(value) and not _IDENTIFIER.fullmatch(value)


def _after_key(data: bytes, start: int) -> tuple[list[Range], int]:
    """The value in `"password": …`, or each string in it, and how far that was read."""
    if data[start : start + 1] not in (b"{", b"["):
        value = _DOUBLE.match(data, start) or _SINGLE.match(data, start)
        value = value or _NUMBER.match(data, start)
        return ([value.span(1)], value.end()) if value else ([], start)
    found: list[Range] = []
    depth, key = 0, b""
    for token in _TOKEN.finditer(data, start):
        if token.lastindex and _COLON.match(data, token.end()):
            key = token[token.lastindex]
        elif token.lastindex:
            if not _DESCRIBING.fullmatch(key):
                found.append(token.span(token.lastindex))
        elif len(token[0]) == 1:  # not an escaped quote, which starts no string
            depth += 1 if token[0] in b"{[" else -1
            if depth == 0 or token[0] in b'"\x00':
                return found, token.end()
    return found, len(data)


def _after_label(data: bytes, start: int, *, prose: bool) -> list[Range]:
    """The value in `password=…` or `Password: …`."""
    quoted = _DOUBLE.match(data, start) or _SINGLE.match(data, start)
    if quoted:
        # A string that ends in `password:` is followed by its own closing quote.
        closing = quoted[1].lstrip()[:1] in (b",", b"}", b"]", b":")
        return [] if closing else [quoted.span(1)]
    scheme = _SCHEME.match(data, start)
    bare = _BARE.match(data, scheme.end() if scheme else start)
    if bare is None:
        return []
    value = bare[0].rstrip(b".") if prose else bare[0]
    if prose and not (scheme or _looks_random(value) or (value.isdigit() and len(value) > 2)):
        return []
    return [(bare.start(), bare.start() + len(value))]


def _custom(data: bytes, rules: Rules) -> Iterator[Range]:
    if not rules.custom:
        return
    # String by string, so that a greedy pattern cannot swallow the JSON around its match.
    pieces = re.split(b'["%s]' % BARRIER, data)
    for pattern in rules.custom:
        offset = 0
        for piece in pieces:
            if len(piece) > 1:
                for match in pattern.finditer(piece):
                    yield offset + match.start(), offset + match.end()
            offset += len(piece) + 1


def _literals(data: bytes, known: Iterable[bytes]) -> Iterator[Range]:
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
                    yield start, end
                start = unquoted.find(spelling, end)

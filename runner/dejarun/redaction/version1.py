"""The first version of the rules. A trace replays under the rules that it was recorded with.

Nothing here may change what it finds.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from dejarun.redaction import spans
from dejarun.redaction.escapes import BARRIER, Layer, layers
from dejarun.redaction.looks import is_odd
from dejarun.redaction.patterns import CARD, KEY_FORMS, PEM, URL_PASSWORD, compiled, spellings
from dejarun.redaction.quoting import DOUBLE, SINGLE, strings_inside
from dejarun.redaction.spans import Range, Span

# Matched whole: as substrings, these would make `max_tokens` a secret.
_NAMES = (
    "token authorization proxy_authorization cookie cookies set_cookie credentials secrets "
    "api_keys passwords pwd pin cvv cvc jwt bearer"
)
# Matched at the end of a name, as in `db_password` or `OPENAI_API_KEY`.
_ENDINGS = (
    "password passwd passphrase secret api_key access_key secret_key private_key signing_key "
    "access_token refresh_token auth_token id_token session_token api_token bot_token "
    "bearer_token security_token private_token csrf_token subscription_key card_number"
)
_OWN_HEADER = r"x-(?:[a-z0-9]+-){0,4}[a-z]{0,12}(?:token|auth)"  # also where it is a dict's key
_IN_QUERY = "key|sig|signature|auth|x-(?:amz|goog)-(?:signature|credential)"
_NUMBER = re.compile(rb"(\d{3,})(?![\w.])")
_BARE = re.compile(rb"""(?:[^\s"'&;,<>(){}\[\]\\\x00]++|\\++/)++""")
_COOKIES = re.compile(rb"""[\w.-]+=[^\s;"'\\\x00]*(?:(;) ?[\w.-]+=[^\s;"'\\\x00]*)*""")
_IDENTIFIER = re.compile(rb"[a-z]+(?:_[a-z]+|[A-Z][a-z]{2,})*\d?")
_SCHEME_WORD = rb"(?i:bearer|basic|token|bot) +"
_SCHEME = re.compile(_SCHEME_WORD)
_BEFORE_A_WORD = re.compile(rb":(?= *+(?!%s)[A-Za-z][a-z]{0,18}+\.?[\s,;}])" % _SCHEME_WORD)
_NOT_SECRET = re.compile(rb"(?i)true|false|null|none|\*+|\d{4}-\d\d-\d\d(?:[T ][\d:.+Z-]+)?")
_NOT_IN_A_WORD = re.sub(rb"\w", b"", bytes(range(256)))


class FirstRules:
    """The patterns, with the user's fields."""

    def __init__(self, fields: tuple[str, ...], allows: Callable[[bytes], bool]) -> None:
        self.allows = allows
        self._whole = f"{spellings([*_NAMES.split(), *fields])}|{_OWN_HEADER}"
        self._endings = spellings(_ENDINGS.split())
        self._name = rf"(?i:{self._whole}|[\w.-]{{0,40}}(?:{self._endings}))"

    @cached_property
    def hint(self) -> Any:
        """One pass over encoded JSON. Where it finds nothing, only an address can be hiding."""
        return compiled(
            rf"""(?i:{self._whole}|{self._endings})"""
            r"""(?:\\*["']?(?:\s|\\+[nrt])*[:=]|\\*["'](?:[,}]|\\+r)|[\]>])"""
            rf"|[?&;](?i:{_IN_QUERY})=|(?i:bearer|basic) [\w.~+/=\\-]{{8}}|{KEY_FORMS}|{PEM}"
            rf'|{CARD}|:\\*/\\*/[^\s"/]*(?::[^\d\s"][^\s"]*)?@|hooks\.slack'
            r"|%[0-9a-fA-F]{2}|\\u00[2-7]|&#"
        )

    @cached_property
    def field(self) -> Any:
        """A secret's name, up to where its value starts."""
        return compiled(
            rf"""["']{self._name}["']\s*:\s*"""
            rf"|(?:^|[^\w.-]|--|\.){self._name}\]?[ \t]*[:=][ \t]*"
            rf'|\\"{self._name}\\"\}}":'  # a key that is bytes
            rf"|(?:[?&]|&amp;)(?i:{_IN_QUERY})="
        )

    @cached_property
    def beside_name(self) -> Any:
        """Groups: a name and its value, for a form's part, an element, a pair and a record.

        The last two values are with their quotes.
        """
        name = f"({self._name})"
        quoted = r"""b?("(?:[^"\\\x00]|\\[^\x00])+"|'(?:[^'\\\x00]|\\[^\x00])+')"""
        return compiled(
            rf'; name="{name}"\r\n(?:[^\r\n\x00]+\r\n){{0,8}}\r\n([^\r\n\x00]+)'
            rf'|<(?:\w+:)?{name}>([^<"\x00]+)</(?:\w+:)?{self._name}>'
            rf"""|[\[(]b?["']{name}["'], ?{quoted}[\])]"""
            rf"""|["'](?i:name|key)["']: ?["']{name}["'],\s*["'](?i:value)["']: ?{quoted}"""
        )

    @cached_property
    def form(self) -> Any:
        """Groups: a key, a private key, a token after its scheme, a URL's password, a hook."""
        return compiled(
            rf"(?:^|[^\w-])({KEY_FORMS})"
            rf"|({PEM}(?:[\w\s+/=:,]|[.-]\w)*(?:-----END [A-Z ]+-----)?)"
            r"|\b(?i:bearer|basic) ([\w.~+/=-]{8,})"
            rf'|://[^\s"\x00/:@\[]*:({URL_PASSWORD})@'
            r"|hooks\.slack\.com/services/([\w/]{20,})"
        )

    @cached_property
    def in_binary(self) -> Any:
        """Signs of a secret or a stand-in that random bytes hardly ever show."""
        return compiled(
            rf"(?i:{self._endings}|authorization|bearer )|{KEY_FORMS}|{PEM}|{CARD}"
            r"|\w\w@[a-zA-Z0-9.-]{2,}\.[a-z]{2}|redacted-|98900989"
        )

    def is_name(self, name: str) -> bool:
        return bool(compiled(self._name).fullmatch(name.encode(errors="replace")))


def find(data: bytes, rules: FirstRules) -> list[Span]:
    readings = layers(data)
    plain = readings[-1]
    found = spans.addresses(plain, data)
    if rules.hint.search(data) is None:
        return found
    forms = [*_forms(plain, rules), *spans.escaped_url_passwords(readings[:-1])]
    found = [*spans.less_url_passwords(found, forms, data), *forms, *spans.cards(plain)]
    for layer in readings:
        for finder in (_fields, _beside_names):
            for place in finder(layer.data, rules, outermost=layer is readings[0]):
                found.append(spans.secret(layer, place, named=True))
    return found


def _forms(layer: Layer, rules: FirstRules) -> Iterator[Span]:
    after_scheme, in_url = 3, 4
    for match in rules.form.finditer(layer.data):
        group = match.lastindex
        start, end = match.span(group)
        if group == after_scheme:
            end = start + len(match[group].rstrip(b"."))
            if not is_odd(layer.data[start:end]):
                continue
        yield spans.secret(layer, (start, end), named=group in (after_scheme, in_url))


def _labels(data: bytes, rules: FirstRules) -> Iterator[tuple[bytes, int]]:
    """Each secret's name that may have a value, and where that starts."""
    # An ordinary word is no value. Those go in one pass, as each match is costly.
    data, at = _BEFORE_A_WORD.sub(b",", data), 0
    while match := rules.field.search(data, at):
        start, end = match.span()
        yield data[start:end].rstrip(), end
        at = end - 1  # its last byte may lead the next label, as in "secrets: password: …"


def _fields(data: bytes, rules: FirstRules, *, outermost: bool) -> Iterator[Range]:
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


def _beside_names(data: bytes, rules: FirstRules, *, outermost: bool) -> Iterator[Range]:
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
    return is_odd(value) and not _IDENTIFIER.fullmatch(value)


def _after_key(data: bytes, start: int) -> tuple[list[Range], int]:
    """The value in `"password": …`, or each string in it, and how far that was read."""
    if data[start : start + 1] not in (b"{", b"["):
        value = DOUBLE.match(data, start) or SINGLE.match(data, start)
        value = value or _NUMBER.match(data, start)
        return ([value.span(1)], value.end()) if value else ([], start)
    strings, end = strings_inside(data, start)
    return [place for _, place in strings], end


def _after_label(data: bytes, start: int, *, prose: bool) -> list[Range]:
    """The value in `password=…` or `Password: …`."""
    quoted = DOUBLE.match(data, start) or SINGLE.match(data, start)
    if quoted:
        # A string that ends in `password:` is followed by its own closing quote.
        closing = quoted[1].lstrip()[:1] in (b",", b"}", b"]", b":")
        return [] if closing else [quoted.span(1)]
    scheme = _SCHEME.match(data, start)
    bare = _BARE.match(data, scheme.end() if scheme else start)
    if bare is None:
        return []
    value = bare[0].rstrip(b".") if prose else bare[0]
    if prose and not (scheme or is_odd(value) or (value.isdigit() and len(value) > 2)):
        return []
    return [(bare.start(), bare.start() + len(value))]

"""The redactor: equal secrets get the same stand-in, and different ones never do."""

import base64
import binascii
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from dejarun.redaction import looks, stand_ins
from dejarun.redaction.detect import MOST_SEARCHED, Known, find_known, find_secrets, unescaped_part
from dejarun.redaction.environment import environment_secrets
from dejarun.redaction.escapes import plainest
from dejarun.redaction.rules import Rules, rules_from
from dejarun.redaction.spans import Span
from dejarun.redaction.stand_ins import Kind, StandIn
from dejarun.results import Finding

Edit = tuple[int, int, bytes]

_DOLLAR = ord("$")
_OUR_DOMAIN = b"@redacted.example"
_AT_SIGN = re.compile(rb"@|%(?:25)*40|\\+u0040|&#(?:0?64|x40);")
_WORD = re.compile(rb"(?:\\+[nrt]|%[0-9A-F]{2})*([A-Za-z0-9]+)")
_COOKIE = re.compile(r"([^=;\s]*)=([^;]+)")
_BASE64 = re.compile(rb'\{"\$base64":"([A-Za-z0-9+/=]+)"\}')
_PRINTABLE = bytes(range(32, 127)) + b"\t\r\n"
_SCHEME = re.compile(r"[A-Za-z][\w-]{0,20} +(?=\S)")


def holds_stand_in(value: Any) -> bool:
    return bool(stand_ins.stand_ins_in(json.dumps(value, default=str).encode()))


class Redactor:
    """Replaces secrets with stand-ins. One for each trace, as they are numbered in order."""

    def __init__(self, rules: Rules | Mapping[str, Any] | None = None) -> None:
        self.rules = rules if isinstance(rules, Rules) else rules_from(rules)
        self.learned = 0  # rises when text that was redacted earlier needs another look
        self._stand_ins: dict[bytes, tuple[StandIn, bytes]] = {}
        self._raw: dict[StandIn, bytes] = {}
        self._counts: dict[Kind, int] = dict.fromkeys(get_args(Kind), 0)
        self._known: dict[bytes, bytes] = {}  # each literal, and a part that no escape alters
        self.adopted: dict[tuple[str, StandIn], StandIn] = {}  # by their trace and number there
        self._displaced: dict[bytes, list[bytes]] = {}  # those beyond MOST_SEARCHED, by that part
        self._last_addresses: dict[str, tuple[int, str]] = {}  # with `_remembered` then
        self._remembered = 0
        self._learned_headers: set[tuple[str, str]] = set()
        # Set where values are copied from a trace that was redacted under other rules.
        self.has_older_text = False
        self._learn_environment()
        self.learned = 0

    def under(self, rules: Rules) -> "Redactor":
        """One with other rules, which gives each value the same stand-in as this one."""
        other = copy(self)
        other.rules, other._known, other._displaced = rules, {}, {}
        other._last_addresses, other._learned_headers = {}, set()
        other._learn_environment()
        return other

    def json(self, data: bytes) -> bytes:
        """Encoded JSON in, encoded JSON out."""
        if _DOLLAR in data and b'"$base64"' in data and self.rules.version > 1:
            data = _BASE64.sub(self._text_in_base64, data)
        edits = self._edits(data)
        if not edits:
            return data
        parts: list[bytes] = []
        position = 0
        for start, end, replacement in edits:
            parts += (data[position:start], replacement)
            position = end
        parts.append(data[position:])
        redacted = b"".join(parts)
        if self._counts["secret"] or self._counts["number"]:
            # Raises if a user's pattern matched JSON's own syntax; better than a broken file.
            msgspec.json.decode(redacted, type=msgspec.Raw)
        return redacted

    def value(self, value: Any) -> Any:
        try:
            data = msgspec.json.encode(value)
        except UnicodeEncodeError:
            data = json.dumps(value).encode().replace(b"\\ud", b"\\\\ud")
        redacted = self.json(data)
        return value if redacted is data else msgspec.json.decode(redacted)

    def text(self, text: str) -> str:
        return self.pieces([text])[0]

    def address(self, text: str) -> str:
        """As `text`, for a URL or the like, of which a run repeats a few."""
        if self._last_addresses.get(text, (-1, ""))[0] != self._remembered:
            if len(self._last_addresses) > 64:
                self._last_addresses.clear()
            redacted = self.text(text)
            self._last_addresses[text] = self._remembered, redacted
        return self._last_addresses[text][1]

    def pieces(self, pieces: Sequence[str]) -> list[str]:
        """Redact the pieces as one text. A stand-in goes whole where its secret began."""
        encoded = [_quoted(piece) for piece in pieces]
        data = b"".join(encoded)
        edits = self._edits(data)
        if not edits:
            return list(pieces)
        edits.reverse()
        redacted, position = [], 0
        for stop in accumulate(map(len, encoded)):
            parts = []
            while edits and edits[-1][0] < stop:
                start, end, replacement = edits.pop()
                parts += [data[position:start], replacement]
                position = end
            parts.append(data[position:stop])
            position = max(position, stop)
            redacted.append(json.loads(b'"%s"' % b"".join(parts)))
        return redacted

    def findings(self, findings: Sequence[Finding]) -> list[Finding]:
        # A new stand-in must not take the number of one that a trace put there.
        for finding in findings:
            self.reserve(finding.describe().encode(errors="replace"))
        return [
            replace(
                finding,
                message=self.text(finding.message),
                path=finding.path and self.text(finding.path),
                detail=finding.detail and self.text(finding.detail),
                remedy=finding.remedy and self.text(finding.remedy),
            )
            for finding in findings
        ]

    def holds_secret(self, text: str) -> bool:
        return bool(find_secrets(_quoted(text), self.rules))

    def headers(self, pairs: Iterable[tuple[str, str]] | Mapping[str, str]) -> dict[str, Any]:
        """Names in lower case. A repeated header becomes a list."""
        headers: dict[str, Any] = {}
        for name, value in self._hide_credentials(pairs):
            if name in headers:
                earlier = headers[name]
                headers[name] = [*(earlier if isinstance(earlier, list) else [earlier]), value]
            else:
                headers[name] = value
        # Hidden values are kept out of the general pass, which would hide a cookie's name too.
        hidden = {name for name in headers if self.rules.is_secret_header(name)}
        others = self.value({name: headers[name] for name in headers if name not in hidden})
        return {name: headers[name] for name in sorted(hidden)} | dict(others)

    def learn_headers(self, pairs: Iterable[tuple[str, str]]) -> None:
        if new := [pair for pair in pairs if pair not in self._learned_headers]:
            self._learned_headers.update(new)
            self._hide_credentials(new)

    def learn(self, secret: str) -> None:
        """Redact this value wherever it appears from now on."""
        if len(value := _as_known(secret)) >= 4:
            self._remember(value)

    def _learn_environment(self) -> None:
        for secret in environment_secrets() if self.rules.version > 1 else ():
            self._remember(_as_known(secret))

    def reserve(self, data: bytes) -> None:
        """Keep new stand-ins apart from those that this text already holds."""
        for held in stand_ins.stand_ins_in(data):
            self._counts[held.kind] = max(self._counts[held.kind], held.number)

    def adopt(self, tree: Any, source: str) -> Any:
        """A value from another trace, with its stand-ins renumbered to differ from all others.

        The same stand-in from the same `source` gets the same number each time.
        """

        def renumbered(match: re.Match[str]) -> str:
            theirs = stand_ins.from_match(match)
            if (source, theirs) not in self.adopted:
                self._counts[theirs.kind] += 1
                self.adopted[source, theirs] = StandIn(theirs.kind, self._counts[theirs.kind])
            return stand_ins.spelled_as(match, self.adopted[source, theirs])

        data = msgspec.json.encode(tree)
        if not stand_ins.may_hold(data):
            return tree
        return msgspec.json.decode(stand_ins.IN_TEXT.sub(renumbered, data.decode()))

    def raw(self, stand_in: StandIn) -> str | None:
        """The value that this redactor replaced with the stand-in, if it did."""
        value = self._raw.get(stand_in)
        return None if value is None else value.decode(errors="replace")

    def assign(self, raw: str, stand_in: StandIn) -> None:
        value = raw.encode()
        self._stand_ins[_identity(stand_in.kind, value)] = stand_in, str(stand_in).encode()
        self._raw[stand_in] = value
        if stand_in.kind in ("secret", "number", "date") and looks.is_distinctive(value):
            self._remember(value)

    def sees_known(self, data: bytes) -> bool:
        return bool(find_known(data, self.rules, self._known_in(data)))

    def _known_in(self, data: bytes) -> Known:
        known = {value: part for value, part in self._known.items() if part in data}
        if self._displaced:
            for part in self._displaced.keys() & _WORD.findall(data):
                known |= dict.fromkeys(self._displaced[part], part)
        return known

    def _text_in_base64(self, tagged: re.Match[bytes]) -> bytes:
        """Bytes that are no UTF-8 may still be text, such as a file in an older encoding."""
        try:
            sample = base64.b64decode(tagged[1][:4096])
            if len(sample.translate(None, _PRINTABLE)) * 5 > len(sample) + 10:
                return tagged[0]
            text = base64.b64decode(tagged[1]).decode("latin-1")
        except binascii.Error:
            return tagged[0]
        redacted = Redactor.text(self, text)
        return tagged[0] if redacted == text else msgspec.json.encode({"$latin1": redacted})

    def _edits(self, data: bytes) -> list[Edit]:
        known = self._known_in(data) if self._known else self._known
        spans = find_secrets(data, self.rules, known, self._learn_from)
        if not spans:
            return []
        only_new_addresses = True
        for span in spans:
            if span.kind != "email" or span.value.lower().endswith(_OUR_DOMAIN):
                only_new_addresses = False
                self.reserve(data)
                break
        edits = []
        for span in spans:
            original = data[span.start : span.end]
            if only_new_addresses and original == span.value:
                replacement = self._stand_in("email", original)
            else:
                replacement = self._replacement(span, original)
            if replacement != original:
                edits.append((span.start, span.end, replacement))
        return edits

    def _learn_from(self, spans: list[Span], data: bytes) -> Known:
        before = self.learned
        for span in spans:
            if span.named and looks.is_distinctive(span.value):
                self._remember(span.value)
        return self._known_in(data) if self.learned != before else {}

    def _replacement(self, span: Span, original: bytes) -> bytes:
        if span.kind == "email":
            if span.value.lower().endswith(_OUR_DOMAIN):
                return original.lower()
        elif stand_ins.is_hidden(span.value):
            return original
        stand_in = self._stand_in(span.kind, span.value)
        if span.kind == "email" and b"@" not in original and (sign := _AT_SIGN.search(original)):
            return stand_in.replace(b"@", sign[0])
        if span.kind == "card" and span.value[4:5] in b" -":
            return span.value[4:5].join(re.findall(rb"\d{4}", stand_in)) or stand_in
        return stand_in

    def _stand_in(self, kind: Kind, value: bytes) -> bytes:
        identity = _identity(kind, value)
        entry = self._stand_ins.get(identity)
        if entry is None:
            if kind == "date" and self._counts[kind] >= stand_ins.MOST_DATES:
                kind = "secret"
            self._counts[kind] += 1
            stand_in = StandIn(kind, self._counts[kind])
            entry = self._stand_ins[identity] = stand_in, str(stand_in).encode()
            self._raw[stand_in] = value
        return entry[1]

    def _remember(self, value: bytes, *, look_back: bool = True) -> None:
        if value in self._known or self.rules.allows(value):
            return
        if value in self._displaced.get(part := unescaped_part(value), ()):
            return
        if len(self._known) >= MOST_SEARCHED:
            # Each costs a search. The earliest are the run's own credentials, and so stay.
            displaced = next(islice(self._known, MOST_SEARCHED // 2, None))
            its_part = self._known.pop(displaced)
            if self.rules.version > 1:
                self._displaced.setdefault(its_part, []).append(displaced)
        self._known[value] = part
        self._remembered += 1
        self.learned += look_back

    def _hide_credentials(
        self, pairs: Iterable[tuple[str, str]] | Mapping[str, str]
    ) -> list[tuple[str, str]]:
        items = pairs.items() if isinstance(pairs, Mapping) else pairs
        lowered = [(name.lower(), value) for name, value in items]
        return [
            (name, self._hide_header(name, value) if self.rules.is_secret_header(name) else value)
            for name, value in lowered
        ]

    def _hide_header(self, name: str, value: str) -> str:
        if name.endswith("cookie") and "=" in value:
            count = 1 if name == "set-cookie" else 0
            return _COOKIE.sub(self._hide_cookie, value, count)
        scheme = _SCHEME.match(value) if name.endswith("authorization") else None
        prefix = scheme[0] if scheme else ""
        if prefix.lower() == "basic ":
            try:
                user, _, password = base64.b64decode(value[len(prefix) :]).partition(b":")
            except (binascii.Error, ValueError):
                user = password = b""
            if looks.is_distinctive(password or user):
                self._remember(plainest(password or user))
        return prefix + self._hide(value[len(prefix) :])

    def _hide_cookie(self, cookie: re.Match[str]) -> str:
        if self.rules.version > 1 and looks.is_setting(cookie[1], _quoted(cookie[2])):
            return cookie[0]
        return f"{cookie[1]}={self._hide(cookie[2], cookie=True)}"

    def _hide(self, secret: str, *, cookie: bool = False) -> str:
        value = plainest(_quoted(secret))
        if not value or stand_ins.is_hidden(value):
            return secret
        # Short cookies are settings, such as a locale, that also appear as ordinary text.
        if looks.is_distinctive(value) and not (cookie and len(value) < 12):
            self._remember(value, look_back=not cookie)
        return self._stand_in("number" if value.isdigit() else "secret", value).decode()


def _quoted(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="surrogatepass")


@lru_cache(maxsize=256)
def _as_known(secret: str) -> bytes:
    return plainest(_quoted(secret))


def _identity(kind: Kind, value: bytes) -> bytes:
    if kind == "email":
        return value.lower()
    return value.translate(None, b" -") if kind == "card" else value

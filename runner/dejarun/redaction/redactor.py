"""The redactor: equal values get the same stand-in, and different ones never do."""

import base64
import binascii
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from dejarun.common.results import Finding
from dejarun.redaction import forms, looks, stand_ins
from dejarun.redaction.detect import Known, Span, find_secrets, sign_finder, without_blobs
from dejarun.redaction.environment import environment_secrets
from dejarun.redaction.escapes import plainest
from dejarun.redaction.rules import Rules, rules_from
from dejarun.redaction.stand_ins import SECRETS, Kind, StandIn

Edit = tuple[int, int, bytes]

_DOLLAR, _AT = b"$@"
_OUR_DOMAIN = b"@redacted.example"
_COOKIE = re.compile(r"([^=;\s]*)=([^;]+)")
_BASE64 = re.compile(rb'\{"\$base64":"([A-Za-z0-9+/=]+)"\}')
_PRINTABLE = bytes(range(32, 127)) + b"\t\r\n"
# What stands before and after a value that is set apart from the text around it.
_BEFORE = re.compile(rb'(?<=[ ,>])|(?<=")(?<![^ :,\[]\\")|(?<=\w=|":|\\n)')
_AFTER = re.compile(rb'[.!?]?(?:[ ",]|\\["n]|&\w+=|</)|(?<=\d)[}\]]')
_MOST_PASSES = 4
_SHORT, _MOST_SHORT_TEXTS = 256, 64
_SCHEME = re.compile(r"[A-Za-z][\w-]{0,20} +(?=\S)")


def holds_stand_in(value: Any) -> bool:
    return bool(stand_ins.stand_ins_in(json.dumps(value, default=str).encode()))


def holds_text_in_base64(data: bytes) -> bool:
    return b'"$base64"' in data and any(map(_decoded, _BASE64.finditer(data)))


def _decoded(tagged: re.Match[bytes]) -> str:
    """Decode tagged bytes that are text in an encoding other than UTF-8, or else return ""."""
    with suppress(binascii.Error):
        sample = base64.b64decode(tagged[1][:4096])
        if len(sample.translate(None, _PRINTABLE)) * 5 <= len(sample) + 10:
            return base64.b64decode(tagged[1]).decode("latin-1")
    return ""


class Redactor:
    """Replaces secrets and personal data with stand-ins. Each trace has its own, to number them."""

    def __init__(self, rules: Rules | Mapping[str, Any] | None = None) -> None:
        self.rules = rules if isinstance(rules, Rules) else rules_from(rules)
        self.learned = 0  # how many values are known; when it rises, earlier text may hold one
        self.raws: dict[StandIn, str] = {}  # the value that each stand-in replaced
        self.upgraded: dict[StandIn, str] = {}  # values that an older trace left unredacted
        self.adopted: dict[tuple[str, StandIn], StandIn] = {}  # by source trace and stand-in there
        self._stand_ins: dict[tuple[Kind, bytes], StandIn] = {}
        self._counts: dict[Kind, int] = dict.fromkeys(get_args(Kind), 0)
        self._known, self._signs_in = Known(), sign_finder(self.rules)
        # Two caches of redacted texts, which are emptied when a new value becomes known.
        self._short_texts: dict[bytes, bytes] = {}
        self._last_result = b"", b""
        self._learned_headers: set[tuple[str, str]] = set()
        for secret in environment_secrets():
            self._remember(_as_known(secret))

    def json(self, data: bytes) -> bytes:
        """Redact encoded JSON, and return it encoded."""
        if len(data) > _SHORT:
            return self._redacted(data)
        # A run repeats its URLs, its model's settings and the like.
        if (redacted := self._short_texts.get(data)) is None:
            if len(self._short_texts) >= _MOST_SHORT_TEXTS:
                self._short_texts.clear()
            redacted = self._short_texts[data] = self._redacted(data)
        return redacted

    def _redacted(self, data: bytes) -> bytes:
        if _DOLLAR in data and b'"$base64"' in data:
            data = _BASE64.sub(self._redact_base64, data)
        signs = self._signs_in(data if len(data) < 2**15 else without_blobs(data))
        known = self._known
        if not (signs or _AT in data or self.rules.custom or (known.values and known.near(data))):
            return data
        # A tool's result comes again in the next message, where only what is around it is new.
        result, hidden = self._last_result
        if result and result in data:
            around = data.replace(result, b'"Zq81LmN0pQrS"')  # hidden only if under a secret's name
            if not find_secrets(around, self.rules) and not known.near(around):
                return data.replace(result, hidden)
        edits = self._edits(data, signs)
        if not edits:
            return data
        redacted = _edited(data, edits)
        if data.startswith(b'"{'):
            self._last_result = data, redacted
        return redacted

    def value(self, value: Any) -> Any:
        try:
            data = msgspec.json.encode(value)
        except UnicodeEncodeError:
            data = json.dumps(value).encode().replace(b"\\ud", b"\\\\ud")
        redacted = self.json(data)
        return value if redacted == data else msgspec.json.decode(redacted)

    def text(self, text: str) -> str:
        return self.pieces([text])[0]

    def pieces(self, pieces: Sequence[str]) -> list[str]:
        """Redact the pieces as one text. A stand-in goes in the piece where its secret began."""
        encoded = [_quoted(piece) for piece in pieces]
        data = b'"%b"' % b"".join(encoded)
        edits = self._edits(data)
        if not edits:
            return list(pieces)
        edits.reverse()
        redacted, position = [], 1
        for stop in islice(accumulate(map(len, encoded), initial=1), 1, None):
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

    def holds_known(self, data: bytes) -> bool:
        """Whether encoded JSON holds a value that was hidden elsewhere."""
        return bool(self.learned) and self._known.is_in(data)

    def holds_secret(self, text: str) -> bool:
        return bool(find_secrets(b'"%b"' % _quoted(text), self.rules))

    def headers(self, pairs: Iterable[tuple[str, str]] | Mapping[str, str]) -> dict[str, Any]:
        """Redact headers, and put their names in lower case. A repeated header becomes a list."""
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
                self.adopted[source, theirs] = self._next(theirs.kind)
            return self.adopted[source, theirs].spelled_as(match[0])

        data = msgspec.json.encode(tree)
        if stand_ins.may_hold(data):
            data = stand_ins.IN_TEXT.sub(renumbered, data.decode()).encode()
        return msgspec.json.decode(self.json(data))  # its own rules may have hidden less

    def assign(self, raw: str, stand_in: StandIn) -> None:
        """Give this value that stand-in, wherever it appears from now on."""
        value = raw.encode(errors="replace")
        self._stand_ins[_identity(stand_in.kind, value)] = stand_in
        self.raws[stand_in] = raw
        self._forget_texts()
        if stand_in.kind not in SECRETS or looks.is_distinctive(value):
            self._remember(value, stand_in.kind)

    def as_recorded(self, text: str) -> str:
        """Put back the values that an older trace left unredacted, and today's rules hide."""

        def put_back(match: re.Match[str]) -> str:
            raw = self.upgraded.get(stand_ins.from_match(match))
            return match[0] if raw is None else stand_ins.restored(match, raw)

        return stand_ins.IN_TEXT.sub(put_back, text) if self.upgraded else text

    def learned_since(self, learned: int) -> Known:
        """Return the values that became known since `self.learned` was `learned`."""
        new = Known()
        for value, kind in islice(self._known.values.items(), learned, None):
            new.add(value, kind)
        return new

    def _redact_base64(self, tagged: re.Match[bytes]) -> bytes:
        text = _decoded(tagged)
        redacted = text and Redactor.text(self, text)
        return tagged[0] if redacted == text else msgspec.json.encode({"$latin1": redacted})

    def _edits(self, data: bytes, signs: Collection[int] | None = None) -> list[Edit]:
        spans = find_secrets(data, self.rules, self._known, signs)
        if not spans:
            return []
        if len(self._known.values) > self.learned:
            self._forget_texts()
        if any(span.kind != "email" or _is_ours(span.value) for span in spans):
            self.reserve(data)
        edits = []
        for span in spans:
            original = data[span.start : span.end]
            if (replacement := self._replacement(span, original)) != original:
                edits.append((span.start, span.end, replacement))
        # A stand-in can change how the text next to it is read, or a key or cookie around it.
        is_apart = all(_stands_apart(data, start, end) for start, end, _ in edits)
        if not edits or (is_apart and b"PRIVATE KEY" not in data and b"ookie" not in data):
            return edits
        for _ in range(_MOST_PASSES):
            if (wider := self._widened(data, edits)) == edits:
                break
            edits = wider
        return edits

    def _widened(self, data: bytes, edits: list[Edit]) -> list[Edit]:
        """The edits, grown to cover all that a second redaction would change."""
        redacted = _edited(data, edits)
        shifts = [0, *accumulate(len(new) - (end - start) for start, end, new in edits)]
        starts = [edit[0] + shift for edit, shift in zip(edits, shifts, strict=False)]
        ends = [edit[1] + shift for edit, shift in zip(edits, shifts[1:], strict=True)]
        ranges: list[Edit] = []
        for span in find_secrets(redacted, self.rules):
            if not stand_ins.is_hidden(span.value):
                first, last = bisect_right(ends, span.start), bisect_left(starts, span.end)
                start, end = span.start - shifts[first], span.end - shifts[last]
                if first < last:
                    start, end = min(start, edits[first][0]), max(end, edits[last - 1][1])
                while data[end - 1 : end + 1].isdigit():  # or each pass would take a few more
                    end += 1
                ranges.append((start, end, b""))
        merged: list[Edit] = []
        for start, end, new in sorted(edits + ranges):
            if merged and start < merged[-1][1]:
                start, end, new = merged[-1][0], max(end, merged.pop()[1]), b""
            merged.append((start, end, new))
        return [(a, b, new or self._secret(plainest(data[a:b])).encode()) for a, b, new in merged]

    def _secret(self, value: bytes) -> str:
        return str(self._stand_in("number" if value.isdigit() else "secret", value))

    def _replacement(self, span: Span, original: bytes) -> bytes:
        kind, value = span.kind, span.value
        if kind == "email":
            if _is_ours(value):
                return original.lower()
        elif _identity(kind, value) not in self._stand_ins and stand_ins.is_hidden(value):
            return original
        return self._stand_in(kind, value).spelled_as(original.decode(errors="replace")).encode()

    def _stand_in(self, kind: Kind, value: bytes) -> StandIn:
        identity = _identity(kind, value)
        if (stand_in := self._stand_ins.get(identity)) is None:
            stand_in = self._stand_ins[identity] = self._next(kind, is_digits=value.isdigit())
            self.raws[stand_in] = value.decode(errors="replace")
        return stand_in

    def _next(self, kind: Kind, *, is_digits: bool = False) -> StandIn:
        if kind in stand_ins.MOST and self._counts[kind] >= stand_ins.MOST[kind]:
            kind = "number" if is_digits else "date" if kind == "birth" else "secret"
            return self._next(kind)
        self._counts[kind] += 1
        return StandIn(kind, self._counts[kind])

    def _remember(self, value: bytes, kind: Kind = "secret") -> None:
        if value not in self._known.values and not self.rules.allows(value):
            self._known.add(value, kind)
            self._forget_texts()

    def _forget_texts(self) -> None:
        """Bring `learned` up to date, and drop the texts that were redacted before."""
        self.learned = len(self._known.values)
        self._short_texts.clear()
        self._last_result = b"", b""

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
        if looks.is_setting(cookie[1], _quoted(cookie[2])):
            return cookie[0]
        return f"{cookie[1]}={self._hide(cookie[2], cookie=True)}"

    def _hide(self, secret: str, *, cookie: bool = False) -> str:
        value = plainest(_quoted(secret))
        if not value or stand_ins.is_hidden(value):
            return secret
        # Short cookies are settings, such as a locale, that also appear as ordinary text.
        if looks.is_distinctive(value) and not (cookie and len(value) < 12):
            self._remember(value)
        return self._secret(value)


def _stands_apart(data: bytes, start: int, end: int) -> bool:
    if data.startswith(b'\\"', end) and data[start - 1] != ord('"'):
        return False
    return bool(_BEFORE.match(data, start) and _AFTER.match(data, end))


def _edited(data: bytes, edits: list[Edit]) -> bytes:
    parts: list[bytes] = []
    position = 0
    for start, end, replacement in edits:
        parts += (data[position:start], replacement)
        position = end
    return b"".join([*parts, data[position:]])


def _quoted(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="surrogatepass")


@lru_cache(maxsize=256)
def _as_known(secret: str) -> bytes:
    return plainest(_quoted(secret))


def _is_ours(address: bytes) -> bool:
    return address.lower().endswith(_OUR_DOMAIN)


def _identity(kind: Kind, value: bytes) -> tuple[Kind, bytes]:
    """Return a key that is equal for all spellings of one value."""
    if kind == "email":
        return kind, value.lower()
    if kind in SECRETS:
        return "secret", value
    if kind == "card":
        return kind, (forms.card_digits(value) or "").encode() or value
    if kind in ("name", "street"):
        return kind, value.decode(errors="replace").replace("+", " ").casefold().encode()
    return kind, re.sub(rb"\W", b"", value)

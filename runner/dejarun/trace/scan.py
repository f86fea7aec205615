"""The scan for what in a trace still looks like a secret or personal data."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from dejarun.net import sse
from dejarun.redaction import stand_ins, streams
from dejarun.redaction.detect import find_secrets
from dejarun.redaction.escapes import plainest
from dejarun.redaction.rules import Rules, rules_from
from dejarun.trace.reader import UNREADABLE
from dejarun.trace.rewrite import user_data

Hit = tuple[str, bytes]  # what it looks like, and the value

_KINDS = {"email": "e-mail address", "card": "card number", "secret": "secret", "number": "secret"}
_EDGE = rb"(?<![\w.+/=-])(?P<value>%s)(?![\w/=-]|\.\d)"
_PERSONAL = {
    "phone number": re.compile(
        _EDGE % rb"\+[1-9](?:[ .()-]{0,2}\d){9,14}|(?:\(\d{3}\) ?|[2-9]\d\d-)\d{3}-\d{4}"
    ),
    "social security number": re.compile(_EDGE % rb"(?!000|666|9)\d{3}-\d\d-\d{4}"),
    "IBAN": re.compile(_EDGE % rb"[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?"),
    "personal data": re.compile(
        rb"""(?i)["'](?P<name>dob|date_?of_?birth|birth_?date|ssn|passport(?:_?number)?"""
        rb"""|(?:tele)?phone(?:_?number)?)["']: ?["']"""
        rb"""(?P<value>[\w +()./-]{0,20}\d[\w ()./-]{3,30})"""
    ),
}
# Too unsure to redact unasked, but worth a look: a random word just after "key" or "token".
_LIKELY_KEY = re.compile(
    rb"(?i:(?P<name>(?<![a-z])[a-z_-]{0,30}(?:key|token|secret|password|credential)))"
    rb"""(?: is)?["':= ]{1,6}"""
    rb"""(?P<value>(?=[\w+/-]{0,40}\d)(?=[\w+/-]{0,40}[A-Za-z])[\w+/-]{20,200})"""
)
_HARMLESS_KEY = re.compile(rb"(?i)cache|idempoten|page|next|continu|cursor|public|sort|partition")


class Flag(Struct):
    """One value that the scan found."""

    line: int
    kind: str
    hint: str  # enough of the value to find it by, and no more
    count: int = 1


def scan(text: str, redact: Mapping[str, Any], secrets: Iterable[str] = ()) -> list[Flag]:
    """One flag for each value, at its first line. The text need not be a whole trace."""
    events = [_event(line) for line in re.split(r"\r\n?|\n", text)]
    recorded = next((e.get("redaction") for e in events if e.get("type") == "header"), None)
    rules = rules_from(recorded if isinstance(recorded, dict) else None, redact)
    known = [plainest(msgspec.json.encode(secret)[1:-1]) for secret in secrets]
    flags: dict[bytes, Flag] = {}
    for number, event in enumerate(events, 1):
        hits = {value: kind for kind, value in reversed(list(_hits(event, rules, known)))}
        for value, kind in reversed(hits.items()):
            if stand_ins.IN_BYTES.search(value) or rules.allows(value):
                continue
            if value in flags:
                flags[value].count += 1
            else:
                flags[value] = Flag(number, kind, _hint(value.decode(errors="replace")))
    return list(flags.values())


def _event(line: str) -> dict[str, Any]:
    try:
        event = msgspec.json.decode(line)
    except UNREADABLE:
        event = line
    return event if isinstance(event, dict) else {"text": event}


def _hits(event: dict[str, Any], rules: Rules, known: list[bytes]) -> Iterator[Hit]:
    for content in (user_data(event), *_joined_streams(event)):
        data = msgspec.json.encode(content)
        yield from ((_KINDS[span.kind], span.value) for span in find_secrets(data, rules, known))
        yield from _unredacted_kinds(plainest(data), rules)
    for part in (event.get("request"), event.get("result")) if event.get("kind") == "http" else ():
        headers = part.get("headers") if isinstance(part, dict) else None
        for name, value in headers.items() if isinstance(headers, dict) else ():
            if value and rules.is_secret_header(name) and "cookie" not in name:
                yield "secret", str(value).encode()


def _joined_streams(event: dict[str, Any]) -> Iterator[Any]:
    result = event.get("result")
    if event.get("stream") and isinstance(result, list):
        yield streams.joined(result)
    elif isinstance(result, dict) and sse.is_stream(body := str(result.get("body"))):
        yield streams.joined([body])


def _unredacted_kinds(data: bytes, rules: Rules) -> Iterator[Hit]:
    for kind, pattern in _PERSONAL.items():
        for found in pattern.finditer(data):
            allowed = rules.allows(found.groupdict().get("name", b""))
            if not allowed and (kind != "IBAN" or _is_iban(found["value"])):
                yield kind, found["value"]
    for found in _LIKELY_KEY.finditer(data):
        if not (_HARMLESS_KEY.search(found["name"]) or rules.allows(found["name"])):
            yield "possible secret", found["value"]


def _is_iban(value: bytes) -> bool:
    text = value.decode().replace(" ", "")
    return int("".join(str(int(each, 36)) for each in text[4:] + text[:4])) % 97 == 1


def _hint(value: str) -> str:
    """The output may end in a CI log."""
    return f"{value[: min(4, len(value) // 4)]}… ({len(value)} characters)"

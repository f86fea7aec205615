"""Scans a trace for what still looks like a secret or personal data.

It applies the redaction rules, and then looser checks for what those rules miss.
"""

import base64
import binascii
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from dejarun.net import event_streams
from dejarun.redaction import looks, stand_ins, streams
from dejarun.redaction.detect import Known, find_secrets
from dejarun.redaction.escapes import plainest
from dejarun.redaction.rules import Rules, rules_from
from dejarun.trace.reader import UNREADABLE
from dejarun.trace.rewrite import user_data

Hit = tuple[str, bytes]  # what it looks like, and the value

_KINDS = {
    "email": "e-mail address",
    "card": "card number",
    "date": "date of birth",
    "birth": "date of birth",
    "phone": "phone number",
    "iban": "IBAN",
    "identity": "identity number",
    "name": "person's name",
    "street": "street",
    "postcode": "postcode",
}
# Too uncertain to redact, but worth flagging: a random word a few words after any "key".
_LIKELY_KEY = re.compile(
    rb"(?i:(?P<name>(?<![a-z])[a-z_-]{0,30}(?:key|token|secret|passw|credential|pwd)[a-z_]{0,20}))"
    rb"(?:[^\w\x00]{1,12}[A-Za-z]{1,12}){0,3}?[^\w\x00]{1,12}(?P<value>[\w+/-]{16,200})"
)
_HARMLESS_KEY = re.compile(
    rb"(?i)cache|idempoten|page|next|continu|cursor|public|sort|partition|tokens|keys|keyword"
)
# What follows a stand-in with no white space between, or after a few plain words.
_REST = re.compile(
    rb"""(?i:redacted-\d+-secret)(?:[^\s"'\x00]{0,12}?|(?: [a-z]{1,12}){0,3} )"""
    rb"""(?<![=/])(?<![A-Za-z0-9])(?P<value>[A-Za-z0-9]{10,200})(?![=:\w])"""
)
_KEY_LINE = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----[^\x00]{0,80}?(?P<value>[A-Za-z0-9+/]{40,})")
_ENCODED = re.compile(rb"[A-Za-z0-9+/_-]{20,}={0,2}")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_MOST_DECODED = 8 * 2**20
_MOST_LAYERS = 3


class Flag(Struct):
    """One value that the scan found."""

    line: int
    kind: str
    hint: str  # enough of the value to find it by, and no more
    count: int = 1


def scan(text: str, redact: Mapping[str, Any], secrets: Iterable[str] = ()) -> list[Flag]:
    """Flag each suspect value once, at its first line. The text need not be a whole trace."""
    events = [_event(line) for line in re.split(r"\r\n?|\n", text)]
    recorded = next((e.get("redaction") for e in events if e.get("type") == "header"), None)
    personal = {"personal": True, "people": redact.get("personal") is not False}
    rules = rules_from(recorded if isinstance(recorded, dict) else None, redact, personal)
    known = Known()
    for secret in secrets:
        known.add(plainest(msgspec.json.encode(secret)[1:-1]))
    flags: dict[bytes, Flag] = {}
    for number, event in enumerate(events, 1):
        hits = {value: kind for kind, value in reversed(list(_hits(event, rules, known)))}
        for value, kind in reversed(hits.items()):
            if _is_hidden(value) or rules.allows(value):
                continue
            if value in flags:
                flags[value].count += 1
            else:
                flags[value] = Flag(number, kind, _hint(value.decode(errors="replace")))
    return list(flags.values())


def _is_hidden(value: bytes) -> bool:
    """Whether a value holds a stand-in, with nothing random beside it."""
    rest = stand_ins.IN_BYTES.sub(b" ", value)
    return rest != value and not any(map(looks.is_key, re.findall(rb"[A-Za-z0-9]{10,}", rest)))


def _event(line: str) -> dict[str, Any]:
    try:
        event = msgspec.json.decode(line)
    except UNREADABLE:
        event = line
    return event if isinstance(event, dict) else {"text": event}


def _hits(event: dict[str, Any], rules: Rules, known: Known) -> Iterator[Hit]:
    for content in (user_data(event), *_joined_streams(event)):
        yield from _in_data(msgspec.json.encode(content), rules, known, _MOST_LAYERS)
    for part in (event.get("request"), event.get("result")) if event.get("kind") == "http" else ():
        headers = part.get("headers") if isinstance(part, dict) else None
        for name, value in headers.items() if isinstance(headers, dict) else ():
            if value and rules.is_secret_header(name) and "cookie" not in name:
                yield "secret", str(value).encode()


def _joined_streams(event: dict[str, Any]) -> Iterator[Any]:
    result = event.get("result")
    if event.get("stream") and isinstance(result, list):
        yield streams.joined(result)
    elif isinstance(result, dict) and event_streams.is_stream(body := str(result.get("body"))):
        yield streams.joined([body])


def _in_data(data: bytes, rules: Rules, known: Known, layers: int) -> Iterator[Hit]:
    for span in find_secrets(data, rules, known):
        yield _KINDS.get(span.kind, "secret"), span.value
    plain = plainest(data)
    yield from _missed_secrets(plain, rules)
    for text in _decoded(plain) if layers else ():
        for kind, value in _in_data(msgspec.json.encode(text), rules, known, layers - 1):
            yield kind if kind.startswith("encoded") else f"encoded {kind}", value


def _missed_secrets(data: bytes, rules: Rules) -> Iterator[Hit]:
    for found in _REST.finditer(data):
        if looks.is_key(found["value"]):
            yield "half-redacted secret", found["value"]
    for found in _LIKELY_KEY.finditer(stand_ins.IN_BYTES.sub(b"\x00", data)):
        is_harmless = _HARMLESS_KEY.search(found["name"]) or rules.allows(found["name"])
        if not is_harmless and looks.is_key(found["value"]):
            yield "possible secret", found["value"]
    for found in _KEY_LINE.finditer(data):
        yield "secret", found["value"]


def _decoded(data: bytes) -> Iterator[str]:
    """Decode the base64 and hex in a text, even if it is compressed or a binary frame."""
    for word in dict.fromkeys(_ENCODED.findall(data)):
        with suppress(binascii.Error, ValueError, zlib.error):
            word = word[:_MOST_DECODED].rstrip(b"=")
            if re.fullmatch(rb"(?:[0-9a-fA-F]{2})+", word):
                raw = bytes.fromhex(word.decode())
            else:
                raw = base64.b64decode(word.translate(_URL_SAFE) + b"==")
            if raw.startswith((b"\x1f\x8b", b"\x78\x9c", b"\x78\x01", b"\x78\xda")):
                raw = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(raw, _MOST_DECODED)
            runs = re.findall(rb"[ -~\t\r\n]{14,}", raw.replace(b"\x00", b""))
            if 3 * sum(map(len, runs)) > len(raw):  # random bytes hold a few by chance
                yield b"\n".join(runs).decode()


def _hint(value: str) -> str:
    """A value's first characters and its length, and no more, as the output may end in a CI log."""
    return f"{value[: min(4, len(value) // 4)]}… ({len(value)} characters)"

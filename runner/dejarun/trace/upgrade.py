"""Upgrade what earlier releases stored to what this one would have stored.

A run upgrades its trace once, as it reads it, and from then on knows only today's rules.
"""

import re
from functools import lru_cache
from hashlib import sha256, shake_256
from itertools import combinations
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from dejarun.net.left_out import why_left_out
from dejarun.providers import endpoint_effect
from dejarun.redaction.detect import Span, find_secrets
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import Rules
from dejarun.redaction.stand_ins import StandIn
from dejarun.trace.codec.http_objects import PACKED
from dejarun.trace.codec.values import canonical
from dejarun.trace.events import Call, Trace
from dejarun.trace.reader import parse_trace
from dejarun.trace.rewrite import redact_again

# Earlier releases hid any value under these names, and today's rules leave everyday words.
_ONCE_HIDDEN = re.compile(
    rb"""(?i:token|authorization|cookies?|credentials|pin|passw\w+|secret|key)\\*["']?"""
    rb"""(?:\s*[:=]\s*\\*["']|=|":\{"default":")([^"'\\]+?(?=\\*["'])|[^\s"'\\&;,]+)"""
)
_MOST_IN_DOUBT, _MOST_KEPT = 8, 1024
_in_doubt: dict[str | None, tuple[bytes, list[Span]]] = {}  # texts with such values, by hash


def under_todays_rules(trace: Trace, redactor: Redactor) -> Trace:
    """The trace, redacted again. The redactor remembers the values that this hides."""
    data = redact_again(trace.data, redactor)
    redactor.upgraded = dict(redactor.raws)
    return trace if data == trace.data else parse_trace(data, trace.source)


def with_model_calls(trace: Trace, endpoints: tuple[str, ...] = ()) -> Trace:
    """The trace as it would be recorded today, where more endpoints are known to be a model's."""
    known = {call.n for call in trace.calls if _is_model_call(call, endpoints)}
    if not known:
        return trace
    calls, added = [], 0
    for call in trace.calls:
        if call.n in known:
            path = urlsplit(call.args["url"]).path
            call = replace(
                call, name=f"POST {path}", effect="model", args=call.args | {"url": path}
            )
            added += not call.parent and call.attempt == 1
        calls.append(replace(call, turn=call.turn + added))
    return replace(trace, calls=calls)


def _is_model_call(call: Call, endpoints: tuple[str, ...]) -> bool:
    if call.kind != "http" or call.effect == "model" or not call.name.startswith("POST "):
        return False
    url, body = urlsplit(call.args["url"]), call.args.get("body")
    return endpoint_effect("POST", url.path, body, url.netloc, endpoints) == "model"


def is_left_out(call: Call, ignore_http: tuple[str, ...]) -> bool:
    """Whether a call is an HTTP request of a kind that is no longer recorded or replayed."""
    if call.kind != "http" or call.effect == "model":
        return False
    headers = (call.request or {}).get("headers") or {}
    return bool(why_left_out(call.args["method"], call.args["url"], headers, ignore_http))


def with_packed_bytes(trace: Trace) -> Trace:
    """Decrypt the compressed bytes in an old trace.

    Format 2 kept compressed bytes under ":wire", encrypted with the stored body as the key.
    """

    def unlocked(line: bytes) -> bytes:
        try:
            event = msgspec.json.decode(line)
            headers = event["result"]["headers"]
            locked = bytes.fromhex(headers.pop(":wire"))
        except (msgspec.DecodeError, LookupError, TypeError, ValueError, AttributeError):
            return line
        key = shake_256(canonical(event["result"].get("body") or "")).digest(len(locked))
        data = (int.from_bytes(locked) ^ int.from_bytes(key)).to_bytes(len(locked))
        if data.startswith(bytes(16)):  # else the body has been redacted since
            headers[PACKED] = data[16:].hex()
        return msgspec.json.encode(event)

    if b'":wire"' not in trace.data:
        return trace
    return parse_trace(b"\n".join(map(unlocked, trace.data.split(b"\n"))), trace.source)


@lru_cache(maxsize=32)
def hash_of(data: bytes, rules: Rules) -> str:
    """The hash of a prompt or schema. It leaves out secrets, which could be guessed from it."""
    spans = find_secrets(data, rules)
    found = _hash(data, spans)
    for match in _ONCE_HIDDEN.finditer(data):
        start, end = match.span(1)
        if all(span.end <= start or end <= span.start for span in spans):
            spans.append(Span(start, end, "number" if match[1].isdigit() else "secret", match[1]))
    if any(span.kind != "email" for span in spans):
        _in_doubt[found] = data, sorted(spans, key=lambda span: span.start)
        if len(_in_doubt) > _MOST_KEPT:
            del _in_doubt[next(iter(_in_doubt))]
    return found


def is_same_hash(recorded: str | None, today: str | None) -> bool:
    """Whether two hashes are of one text, even if an earlier release hid other values in it."""
    if recorded == today or today not in _in_doubt:
        return recorded == today
    data, spans = _in_doubt[today]
    doubtful = list(dict.fromkeys(s.value for s in spans if s.kind != "email"))[:_MOST_IN_DOUBT]
    return any(
        _hash(data, [span for span in spans if span.value not in left]) == recorded
        for count in range(len(doubtful) + 1)
        for left in combinations(doubtful, count)
    )


def _hash(data: bytes, hidden: list[Span]) -> str:
    numbers: dict[str, dict[bytes, int]] = {}
    digest, done = sha256(), 0
    for span in hidden:
        seen = numbers.setdefault(span.kind, {})
        value = span.value.lower() if span.kind == "email" else span.value
        stand_in = StandIn(span.kind, seen.setdefault(value, len(seen) + 1))
        spelled = stand_in.spelled_as(data[span.start : span.end].decode("latin-1"))
        digest.update(data[done : span.start] + spelled.encode())
        done = span.end
    digest.update(data[done:])
    return digest.hexdigest()[:16]

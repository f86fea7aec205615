"""Redact trace lines that are already written."""

from collections.abc import Iterable
from typing import Any

import msgspec

from dejarun.common.text import map_strings
from dejarun.redaction import streams
from dejarun.redaction.redactor import Redactor, holds_text_in_base64
from dejarun.redaction.rules import Settings, rules_from
from dejarun.trace.codec.http_objects import PACKED
from dejarun.trace.events import Trace

# The fields that dejarun fills in, which are never redacted: a tool may be named "get_api_key".
_OWN_FIELDS = frozenset({
    "type", "format", "id", "agent", "started", "zone", "at", "origin", "redaction", "tools",
    "prompt_hash", "tool_schema_hash", "schema", "ignored", "positional", "keywords", "classes",
    "target", "n", "kind", "effect", "ms", "until", "turn", "lane", "parent", "attempt", "source",
    "stream", "returns", "sets_order", "call", "calls", "status", "inputs", "borrowed", "withdraws",
    "instance", "imported", "of", "by", "sends",
})  # fmt: skip


def user_data(event: dict[str, Any]) -> dict[str, Any]:
    """The fields of a trace line that may hold a secret."""
    return {key: value for key, value in event.items() if key not in _OWN_FIELDS}


def redact_line(line: bytes, redactor: Redactor) -> bytes:
    """Redact one line of a trace.

    A line with nothing more to hide stays as it is, byte for byte.
    """
    event = msgspec.json.decode(line)
    fields = user_data(event)
    if streams.may_hold_stream(line):
        if event.get("stream") and isinstance(fields.get("result"), list):
            fields["result"] = streams.redact_chunks(fields["result"], redactor)
        fields = map_strings(fields, lambda text: streams.redact_body(text, redactor))
    redacted = event | {key: redactor.value(value) for key, value in fields.items()}
    if redacted == event:
        return line
    result = redacted.get("result") if event.get("kind") == "http" else None
    if result and result.get("body") != event["result"].get("body"):
        result["headers"].pop(PACKED, None)  # that copy still holds what is now hidden
    return msgspec.json.encode(redacted)


def redactor_for(trace: Trace, *settings: Settings, secrets: Iterable[str] = ()) -> Redactor:
    """A redactor for a stored trace: today's rules, with these settings added to its own."""
    redactor = Redactor(rules_from(trace.header.redaction, *settings))
    redactor.reserve(trace.data)
    for secret in secrets:
        redactor.learn(secret)
    return redactor


def redact_again(trace: bytes, redactor: Redactor) -> bytes:
    """Redact a trace again, and return the same bytes if there is nothing more to hide.

    Otherwise the header gives the new rules.
    """

    def redacted(line: bytes) -> bytes:
        try:
            return redact_line(line, redactor)
        except msgspec.DecodeError:  # the line that a killed run cut off
            return redactor.text(line.decode(errors="replace")).encode()

    lines = [line for line in trace.splitlines() if line.strip()]
    data = remove_known(b"\n".join(map(redacted, lines)), redactor)
    if data.split(b"\n") == lines:
        return trace
    header, _, rest = data.partition(b"\n")
    described = msgspec.json.decode(header) | {"redaction": redactor.rules.describe()}
    return b"%b\n%b\n" % (msgspec.json.encode(described), rest)


def remove_known(trace: bytes, redactor: Redactor, since: int = 0) -> bytes:
    """Hide the values that the redactor has learned since its `learned` count was `since`."""
    new, is_opaque = redactor.learned_since(since), _defeats_search(trace)
    if not (new.narrow_to(trace) or is_opaque):
        return trace
    return b"\n".join(
        redact_line(line, redactor)
        if line.endswith(b"}") and ((is_opaque and _defeats_search(line)) or new.is_in(line))
        else line
        for line in trace.split(b"\n")
    )


def _defeats_search(data: bytes) -> bool:
    """Whether a plain search could miss a value: one split over stream deltas, or in base64."""
    return streams.may_hold_stream(data) or holds_text_in_base64(data)

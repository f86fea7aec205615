"""What a third party said, in the form that is compared."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from dejarun.canary.baseline.file import BodyKind
from dejarun.canary.findings import Stopped, breaking
from dejarun.canary.http.client import Reply
from dejarun.canary.response.body import decode_text, parse_json
from dejarun.canary.response.page import less_patterns, parse_html, plain_lines, visible_lines
from dejarun.canary.response.signals import is_html, media_type
from dejarun.config.specs.canary import CanaryCase
from dejarun.results import Finding

_TEXTUAL = ("xml", "javascript", "yaml", "ndjson", "csv")


@dataclass(slots=True)
class Answer:
    kind: BodyKind
    value: Any = None
    reply: Reply | None = None  # a tool's result has none
    redirected_to: str | None = None
    flaw: Finding | None = None  # why the body is not what it claims to be


@dataclass(slots=True)
class Observation:
    """All that one try of a case met."""

    answer: Answer | None = None
    stop: Stopped | None = None  # in place of the answer
    http: dict[str, list[Answer]] = field(default_factory=dict)  # a tool's, by endpoint
    sent: list[tuple[str, str]] = field(default_factory=list)  # a tool's request headers
    fields: list[tuple[str, str]] = field(default_factory=list)  # of its queries and bodies
    seconds: float = 0.0
    robots: list[str] | None = None
    signals: list[str] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def read_reply(reply: Reply) -> Answer:
    body, media = reply.body, media_type(reply)
    content_type = reply.headers.get("content-type", "")
    if reply.damage:
        return Answer("bytes", reply=reply, flaw=_unparseable(reply.damage))
    if not body:
        return Answer("empty", reply=reply)
    claims_json = media.endswith(("/json", "+json"))
    if claims_json or body[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        try:
            return Answer("json", parse_json(body, content_type), reply)
        except ValueError as error:
            if claims_json:
                return Answer("bytes", reply=reply, flaw=_unparseable(f"it is not JSON ({error})"))
    if media.startswith("text/") or media.endswith(_TEXTUAL) or is_html(reply):
        return Answer("text", decode_text(body, content_type).split("\n"), reply)
    return Answer("bytes", hashlib.sha256(body).hexdigest(), reply)


def read_page(reply: Reply, spec: CanaryCase) -> Answer:
    if reply.damage:
        return read_reply(reply)
    text = decode_text(reply.body, reply.headers.get("content-type", ""))
    if "\0" in text[:4096] or text.startswith("%PDF"):
        return Answer("bytes", hashlib.sha256(reply.body).hexdigest(), reply)
    answer = read_text(text, spec, html=is_html(reply))
    answer.reply = reply
    return answer


def read_text(text: str, spec: CanaryCase, *, html: bool = False) -> Answer:
    is_page = html or spec.selector
    lines = visible_lines(parse_html(text), spec.selector) if is_page else plain_lines(text)
    if lines is None:
        message = f'the selector "{spec.selector}" matches nothing'
        remedy = "Look at the page, and correct the selector."
        return Answer("text", [], flaw=breaking("selector_missing", message, remedy))
    return Answer("text", less_patterns(lines, spec.ignore_text))


def _unparseable(reason: str) -> Finding:
    return breaking("body_unparseable", f"the body does not parse: {reason}")

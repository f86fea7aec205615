"""What a third party answered: one response, and all that one try of a case met."""

import re
from typing import Any, Literal

import webencodings
from msgspec import Struct
from selectolax.lexbor import LexborHTMLParser

from dejarun.canary.findings import Verdict
from dejarun.canary.response.page import parse_html
from dejarun.results import Finding

BodyKind = Literal["json", "xml", "text", "bytes", "empty"]

DATA = ("json", "xml")  # the kinds that have a shape

_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)


class LiveResponse(Struct):
    """An HTTP response, or a tool's result, which has no status. Not redacted."""

    host: str = ""
    status: int | None = None
    headers: dict[str, str] = {}  # names in lower case
    body: bytes = b""  # decompressed
    seconds: float = 0.0
    certificate_ends: float | None = None
    redirected_to: str | None = None
    redirected_path: str | None = None  # where redirects ended, if there were any
    endpoint: str | None = None  # what a tool asked for, before any redirects
    flaw: Finding | None = None  # why the body is not what it claims to be
    # What is compared, once `reading` has read the body.
    kind: BodyKind = "bytes"
    value: Any = None
    was_parsed_as_xml: bool = False

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def is_html(self) -> bool:
        if self.media_type not in ("", "application/octet-stream"):
            return self.media_type in ("text/html", "application/xhtml+xml")
        return self.body[:200].lstrip().lower().startswith((b"<!doctype html", b"<html"))

    @property
    def is_xml(self) -> bool:
        if self.is_html:
            return False
        is_vague = self.media_type in ("", "text/plain", "application/octet-stream")
        return self.media_type.endswith(("/xml", "+xml")) or (
            is_vague and b"<?xml" in self.body[:9]
        )

    @property
    def charset(self) -> webencodings.Encoding | None:
        label = _CHARSET.search(self.headers.get("content-type", ""))
        return webencodings.lookup(label[1]) if label else None

    def text(self) -> str:
        return webencodings.decode(self.body, self.charset or webencodings.UTF8)[0]

    def page(self) -> LexborHTMLParser:
        """The body parsed as HTML. The header's charset outranks a meta tag."""
        return parse_html(self.text().encode() if self.charset else self.body, not self.charset)


class Sent(Struct):
    """A request that went out, for the credentials in it."""

    url: str
    headers: list[tuple[str, str]]
    body: Any
    secrets: list[str] = []  # whatever they are called, such as those that a login captured


class Sample(Struct):
    """Everything that one try of a case received, which is kept even if the try was aborted."""

    answer: LiveResponse | None = None
    aborted: Verdict | None = None  # in place of the answer
    responses: list[LiveResponse] = []  # each hop of a URL case, or each request of a tool
    robots: dict[str, str] = {}  # the directives that were consulted, by origin
    sent: list[Sent] = []  # what the job file does not show: a tool's requests
    seconds: float = 0.0
    robots_digests: list[str] | None = None
    signals: list[str] = []
    warnings: list[Finding] = []

    def values_from(self, endpoint: str | None, kind: BodyKind = "json") -> list[Any]:
        """The answers of one endpoint that a tool asked, or else the case's own answer."""
        answers = self.by_endpoint().get(endpoint, []) if endpoint else [self.answer]
        return [answer.value for answer in answers if answer and answer.kind == kind]

    def by_endpoint(self) -> dict[str, list[LiveResponse]]:
        found: dict[str, list[LiveResponse]] = {}
        for response in self.responses:
            if response.endpoint:
                found.setdefault(response.endpoint, []).append(response)
        return found

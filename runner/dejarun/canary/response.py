"""A third party's response, and the parsers that turn its body into a value to compare."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal
from xml.etree.ElementTree import Element, ParseError

import msgspec
import webencodings
from defusedxml import DefusedXmlException, ElementTree
from msgspec import Struct
from msgspec.structs import replace
from selectolax.lexbor import LexborHTMLParser, LexborNode

from dejarun.canary.findings import MAX_DEPTH, Verdict, breaking, check_depth, too_deep
from dejarun.canary.page import (
    attribute_lines,
    parse_html,
    plain_lines,
    split_selector,
    visible_lines,
    without_patterns,
)
from dejarun.common.results import Finding
from dejarun.config.specs.canary import CanaryCase

BodyKind = Literal["json", "xml", "text", "bytes", "empty"]

DATA = ("json", "xml")  # the kinds that have a shape

_TEXTUAL = ("xml", "javascript", "yaml", "ndjson", "csv")
_ALWAYS_A_LIST = ("item", "entry", "sitemap")  # a feed may have one today and ten tomorrow
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w.:-]+)""")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)


class LiveResponse(Struct):
    """An HTTP response, or a tool's result, which has no status. It is not redacted."""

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
    # What is compared, once the body has been read.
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
    """A request that was sent, kept so that redaction learns its credentials."""

    url: str = ""
    headers: list[tuple[str, str]] = []
    body: Any = None
    secrets: list[str] = []  # values to hide under any name, such as a login's captures


class Sample(Struct):
    """Everything that one try of a case received, which is kept even if the try was aborted."""

    answer: LiveResponse | None = None
    aborted: Verdict | None = None  # set if there is no answer
    responses: list[LiveResponse] = []  # each hop of a URL case, or each request of a tool
    robots: dict[str, str] = {}  # the directives that were consulted, by origin
    sent: list[Sent] = []  # a tool's requests, which the job's file does not show
    seconds: float = 0.0
    robots_digests: list[str] | None = None
    signals: list[str] = []
    warnings: list[Finding] = []

    def values_from(self, endpoint: str | None, kind: BodyKind = "json") -> list[Any]:
        """The answers of one endpoint that a tool asked, or else the case's own answer."""
        answers = self.by_endpoint().get(endpoint, []) if endpoint else [self.answer]
        return [answer.value for answer in answers if answer and answer.kind == kind]

    def robots_lines(self) -> list[str]:
        return [line for text in self.robots.values() for line in text.split("\n") if line]

    def by_endpoint(self) -> dict[str, list[LiveResponse]]:
        found: dict[str, list[LiveResponse]] = {}
        for response in self.responses:
            if response.endpoint:
                found.setdefault(response.endpoint, []).append(response)
        return found


def read_data(response: LiveResponse, as_xml: bool = True) -> LiveResponse:
    """Read a body for `shape` and `exact`, as JSON, XML, lines of text or a hash.

    Without `as_xml`, XML is read as it was for baselines from before it was parsed.
    """
    body, media = response.body, response.media_type
    if response.flaw:
        return response
    if not body:
        return replace(response, kind="empty")
    claims_json = media.endswith(("/json", "+json"))
    if claims_json or body[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        try:
            return replace(response, kind="json", value=_parse_json(response))
        except ValueError as error:
            if claims_json:
                return replace(response, flaw=unparseable(f"it is not JSON ({error})"))
    if as_xml and response.is_xml:
        try:
            root = _parse_xml(response)
        except ValueError as error:
            return replace(response, flaw=_not_xml(error))
        value = {_name(root.tag): _xml_value(root)}
        return replace(response, kind="xml", value=value, was_parsed_as_xml=True)
    if media.startswith("text/") or media.endswith(_TEXTUAL) or response.is_html:
        return replace(response, kind="text", value=response.text().split("\n"))
    return replace(response, value=hashlib.sha256(body).hexdigest())


def read_text(response: LiveResponse, spec: CanaryCase, as_xml: bool = False) -> LiveResponse:
    """Read a body for `text`, as the lines that a reader sees."""
    if response.flaw:
        return response
    text = response.text()
    if "\0" in text[:4096] or text.startswith("%PDF"):
        return replace(response, value=hashlib.sha256(response.body).hexdigest())
    if as_xml and response.is_xml:
        response = replace(response, was_parsed_as_xml=True)
        try:
            lines = _xml_lines(_parse_xml(response), spec.selector)
        except ValueError as error:
            if spec.selector:
                return replace(response, flaw=_not_xml(error))
            lines = plain_lines(text)
    elif spec.selector or (response.status and response.is_html):
        lines = visible_lines(response.page(), spec.selector)
    else:
        lines = plain_lines(text)
    if lines is None:
        message = f'the selector "{spec.selector}" matches nothing'
        flaw = breaking("selector_missing", message, "Look at the page, and correct the selector.")
        return replace(response, kind="text", value=[], flaw=flaw)
    return replace(response, kind="text", value=without_patterns(lines, spec.ignore_text))


def read_result(result: Any, spec: CanaryCase) -> LiveResponse:
    """A tool's result, as JSON or as the case's text."""
    body = result.encode() if isinstance(result, str) else msgspec.json.encode(result)
    response = LiveResponse(headers={"content-type": "text/plain; charset=utf-8"}, body=body)
    if spec.compare == "text":
        return read_text(response, spec)
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        with suppress(ValueError):  # many tools hand the model JSON as text
            result = _parse_json(response)
    check_depth(result)
    return replace(response, kind="json", value=result)


def unparseable(reason: str) -> Finding:
    return breaking("body_unparseable", f"the body does not parse: {reason}")


def _not_xml(error: ValueError) -> Finding:
    finding = unparseable(f"it is not XML ({error})")
    return replace(finding, remedy='To watch it as it is, use "compare: text" and no selector.')


def _parse_json(response: LiveResponse) -> Any:
    """Parse a response's body as JSON. Raises ValueError."""
    try:
        try:
            value = msgspec.json.decode(response.body)
        except (msgspec.DecodeError, UnicodeError):
            # Slower, but it accepts other encodings, lone surrogates and NaN, as most agents do.
            saved = response.text() if response.charset else response.body
            value = json.loads(saved, parse_constant=str, parse_float=_finite)
    except RecursionError:
        raise too_deep() from None
    if response.body.count(b"[") + response.body.count(b"{") > MAX_DEPTH:
        check_depth(value)
    return value


def _finite(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _parse_xml(response: LiveResponse) -> Element:
    """Parse a response's body as XML, without expanding or fetching any entity.

    Raises ValueError or CaseAborted.
    """
    label = _DECLARED.match(response.body)
    declared = label and webencodings.lookup(label[1].decode())
    text, _ = webencodings.decode(response.body, response.charset or declared or webencodings.UTF8)
    try:
        root: Element = ElementTree.fromstring(text.lstrip())
    except DefusedXmlException:
        raise ValueError("it declares entities, which are not expanded") from None
    except ParseError as error:
        raise ValueError(str(error)) from None
    level = [root]
    for _ in range(MAX_DEPTH):
        if not (level := [child for element in level for child in element]):
            return root
    raise too_deep()


def _xml_value(element: Element) -> Any:
    """An element as JSON: attributes are "@name", text is "#text", and repeats are a list."""
    text = " ".join("".join([element.text or "", *(child.tail or "" for child in element)]).split())
    children: dict[str, list[Any]] = {}
    for child in element:
        children.setdefault(_name(child.tag), []).append(_xml_value(child))
    fields: dict[str, Any] = {f"@{_name(name)}": value for name, value in element.attrib.items()}
    for name, items in children.items():
        fields[name] = items if len(items) > 1 or name in _ALWAYS_A_LIST else items[0]
    return fields | ({"#text": text} if text else {}) if fields else text


def _xml_lines(root: Element, selector: str | None) -> list[str] | None:
    """The text and attributes of the chosen elements, or None if there are none."""
    css, attribute = split_selector(selector or "")
    chosen = _selected(root, css) if css else [root]
    if attribute:
        named = ({_name(key): value for key, value in each.attrib.items()} for each in chosen)
        return attribute_lines(named, attribute.rpartition(":")[2])
    text = "\n".join(line for each in chosen for line in _lines(each))
    return plain_lines(text) if chosen else None


def _lines(element: Element) -> Iterator[str]:
    yield from (f'{_name(name)}="{value}"' for name, value in sorted(element.attrib.items()))
    yield element.text or ""
    for child in element:
        yield from _lines(child)
        yield child.tail or ""


def _selected(root: Element, selector: str) -> list[Element]:
    """The elements that a CSS selector picks.

    The page to search is built node by node, so that none of HTML's parsing rules applies.
    """
    page, elements = LexborHTMLParser(""), list[Element]()

    def add(element: Element, parent: LexborNode) -> None:
        parent.insert_child(page.create_node(_name(element.tag)))
        node = parent.last_child
        assert node
        for name, value in element.attrib.items():
            node.attrs[_name(name).lower()] = value
        node.attrs["dejarun-index"] = str(len(elements))
        elements.append(element)
        for child in element:
            add(child, node)

    assert page.body
    add(root, page.body)
    places = (node.attributes.get("dejarun-index") for node in page.css(selector))
    return [elements[int(place)] for place in places if place]


def _name(qualified: str) -> str:
    return qualified.rpartition("}")[2]

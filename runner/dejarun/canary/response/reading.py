"""Read a response's body into the kind and value that are compared."""

import hashlib
import json
import math
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from dejarun.canary.findings import breaking
from dejarun.canary.response import xml
from dejarun.canary.response.limits import MAX_DEPTH, check_depth, too_deep
from dejarun.canary.response.model import LiveResponse
from dejarun.canary.response.page import less_patterns, plain_lines, visible_lines
from dejarun.config.specs.canary import CanaryCase
from dejarun.results import Finding

_TEXTUAL = ("xml", "javascript", "yaml", "ndjson", "csv")


def read_data(response: LiveResponse, as_xml: bool) -> LiveResponse:
    """For `shape` and `exact`: JSON, XML, lines of text, or a hash."""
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
            value = xml.as_value(xml.parse_xml(response))
        except ValueError as error:
            return replace(response, flaw=_not_xml(error))
        return replace(response, kind="xml", value=value, was_parsed_as_xml=True)
    if media.startswith("text/") or media.endswith(_TEXTUAL) or response.is_html:
        return replace(response, kind="text", value=response.text().split("\n"))
    return replace(response, value=hashlib.sha256(body).hexdigest())


def read_text(response: LiveResponse, spec: CanaryCase, as_xml: bool = False) -> LiveResponse:
    """For `text`: the lines that a reader sees."""
    if response.flaw:
        return response
    text = response.text()
    if "\0" in text[:4096] or text.startswith("%PDF"):
        return replace(response, value=hashlib.sha256(response.body).hexdigest())
    if as_xml and response.is_xml:
        response = replace(response, was_parsed_as_xml=True)
        try:
            lines = xml.as_lines(xml.parse_xml(response), spec.selector)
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
    return replace(response, kind="text", value=less_patterns(lines, spec.ignore_text))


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
    """Raises ValueError."""
    try:
        try:
            value = msgspec.json.decode(response.body)
        except (msgspec.DecodeError, UnicodeError):
            # Slower, but it takes other encodings, lone surrogates and NaN, as most agents would.
            saved = response.text() if response.charset else response.body
            value = json.loads(saved, parse_constant=str, parse_float=_finite)
    except RecursionError:
        raise too_deep() from None
    if response.body.count(b"[") + response.body.count(b"{") > MAX_DEPTH:
        check_depth(value)
    return value


def _finite(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text

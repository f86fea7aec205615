"""The rules for matching an HTTP request, other than a model call, to a recorded one."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote_plus, urlsplit

from dejarun.boundary.core.call import OpenCall
from dejarun.common.paths import JsonPath
from dejarun.trace.codec import decoding
from dejarun.trace.events import Call

# These headers say what is asked for as much as the URL does.
_MATCHED_HEADERS = (
    "range", "soapaction", "x-amz-copy-source", "x-amz-target", "x-http-method-override",
)  # fmt: skip
# These headers change with each request, so an equal one says nothing of which call is meant.
_PASSING_HEADER = re.compile(
    r"(?:^|-)(?:date|time(?:stamp|out)?|nonce|retry|attempt|signature|length)(?:-|$)"
    r"|request-?id|trace|baggage|^amz-sdk-|^host$"
)
_SIGNATURE = re.compile(
    r"oauth_(?:nonce|timestamp|signature)"
    r"|(?i:x-(?:amz|goog)-(?:signature|date|credential|security-token))"
)
_PART_NAME = re.compile(r'\bname="?([^";\r\n]*)')
_ORIGIN = re.compile(r"(?i)\b(https?://)(?:[^/@\s]*@)?([^/?#\s,]+)")
_LOOPBACK = re.compile(r"localhost|127(?:\.\d+){3}|::1|0\.0\.0\.0")


def headers_of(call: Call | OpenCall) -> dict[str, Any]:
    """A request's headers as a trace has them: in lower case, and a repeated one as a list."""
    if isinstance(call, Call):
        return dict((call.request or {}).get("headers") or {})
    found: dict[str, list[str]] = {}
    for name, value in call.headers or ():
        found.setdefault(name.lower(), []).append(value)
    return {name: each if len(each) > 1 else each[0] for name, each in found.items()}


def comparable(args: Any, headers: dict[str, Any], ignored: Sequence[JsonPath]) -> Any:
    """Normalise a request for matching: key form fields by name, and drop ignored parameters."""
    names = {".".join(map(str, path)) for path in ignored}

    def counts(name: str) -> bool:
        return name not in names and not _SIGNATURE.fullmatch(name)

    address, _, query = args["url"].partition("?")
    query = "&".join(pair for pair in query.split("&") if counts(_field(pair)[0]))
    found = args | {"url": f"{address}?{query}" if query else address}
    if fields := _form(args.get("body"), str(headers.get("content-type")).lower()):
        body: dict[str, list[str]] = {}
        for name, value in fields:
            if counts(name):
                body.setdefault(name, []).append(value)
        found["body"] = {name: each if len(each) > 1 else each[0] for name, each in body.items()}
    if matched := {name: headers[name] for name in _MATCHED_HEADERS if name in headers}:
        found["headers"] = matched
    return found


def _field(pair: str) -> tuple[str, str]:
    name, _, value = pair.partition("=")
    return unquote_plus(name), value


def _form(body: Any, content_type: str) -> list[tuple[str, str]]:
    if content_type.startswith("multipart/form-data"):
        content = decoding.decode(body)
        text = content.decode("latin-1") if isinstance(content, bytes) else content
        parts = f"\r\n{text}".split("\r\n--boundary") if isinstance(text, str) else []
        return [(name[1] if (name := _PART_NAME.search(part)) else "", part) for part in parts]
    is_form = content_type.startswith("application/x-www-form-urlencoded")
    # urllib gives any body this content type, so check that it is a form before ignoring order.
    if is_form and isinstance(body, str) and re.fullmatch(r"[^=&\s]+=\S*", body):
        return [_field(pair) for pair in body.split("&")]
    return []


def telling_values(calls: Sequence[Call]) -> dict[str, set[str]]:
    """The headers that tell otherwise equal calls apart, with the values that they had."""
    each_calls = [headers_of(call) for call in calls]
    # Cookies and If-* headers may be left from an earlier run, so they count only if calls overlap.
    overlap = any(call.until for call in calls)
    return {
        name: values
        for name in {name for headers in each_calls for name in headers}
        if not _PASSING_HEADER.search(name)
        and (overlap or not name.startswith(("cookie", "if-")))
        and len(values := {str(headers.get(name)) for headers in each_calls}) > 1
    }


class Origins:
    """A map from this run's servers to the recorded ones, for when a base URL has changed.

    A host that the code changed must still diverge. So only the port may differ, unless the
    environment names the new server. The pairs are one to one, and last for the run.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        asked = (call for call in calls if call.kind == "http" and call.effect != "model")
        self._recorded = dict.fromkeys(origin_of(call.args["url"]) for call in asked)
        self.moved: dict[str, str] = {}  # maps an origin of this run to the recorded one

    def as_recorded(self, url: str) -> str:
        recorded = self.moved.get(origin_of(url)) if self.moved else None
        if recorded is None:
            return url
        scheme, _, host = recorded.partition("://")
        return re.sub(r"^\w+://([^/@]*@)?[^/?]*", lambda m: f"{scheme}://{m[1] or ''}{host}", url)

    def candidates(self, origin: str) -> Iterator[str]:
        if origin in self._recorded or origin in self.moved:
            return
        named = {
            f"{scheme}{host}".lower()
            for value in os.environ.values()
            for scheme, host in _ORIGIN.findall(value)
        }
        for recorded in self._recorded:
            # An origin that the environment still names has not moved: the code chose another.
            is_free = recorded not in named and recorded not in self.moved.values()
            if is_free and (origin in named or same_host(origin, recorded)):
                yield recorded


def origin_of(url: str) -> str:
    found = _ORIGIN.match(url)
    return f"{found[1]}{found[2]}".lower() if found else ""


def same_host(*origins: str) -> bool:
    parts = map(urlsplit, origins)
    hosts = ((p.scheme, "" if _LOOPBACK.fullmatch(p.hostname or "") else p.hostname) for p in parts)
    return len(set(hosts)) == 1

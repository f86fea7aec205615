"""An HTTP request as a call, whichever client makes it."""

import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from dejarun import providers
from dejarun.boundary.core.call import OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.settings import settings
from dejarun.net.compression import decompress
from dejarun.trace import sizes
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

Headers = list[tuple[str, str]]

_BOUNDARY = re.compile(r'^multipart/.*boundary="?([^";]+)', re.IGNORECASE)


class Asked(NamedTuple):
    """A request's line and headers."""

    method: str
    url: str
    headers: Headers

    @property
    def name(self) -> str:
        """Of its call, unless that is a model call."""
        parts = urlsplit(self.url)
        return f"{self.method} {parts.netloc.rpartition('@')[2]}{parts.path}"


class Head(NamedTuple):
    """A response's status line and headers."""

    status: int
    headers: Headers
    reason: str | None


def by_name(headers: Headers) -> dict[str, str]:
    return {name.lower(): value for name, value in headers}


def without(headers: Headers, *names: str) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def as_text(headers: Any) -> Headers:
    """From pairs that may hold bytes or numbers."""
    return [(_text(name), _text(value)) for name, value in headers]


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def begin_exchange(scope: Scope, asked: Asked, body: bytes | None) -> OpenCall:
    """Asks the run. The caller sends the request only if the call `is_live`.

    `body` is None if it was too large to read.
    """
    method, url, headers = asked
    parts = urlsplit(url)
    content, problem = None, None
    try:
        content = _request_body(body, by_name(headers), scope.run.max_bytes)
    except Exception as error:
        problem = why_not_encoded(error)
    host, named = parts.hostname or "", settings.model_endpoints
    known = providers.endpoint_effect(method, parts.path, content, host, named)
    effect = known or _effect(scope, method)
    if effect == "model":
        name, address = f"{method} {parts.path}", parts.path
    else:
        name = asked.name
        query = sorted(parts.query.split("&"), key=lambda pair: pair.partition("=")[0])
        address = parts._replace(query="&".join(query), fragment="").geturl()
    try:
        dump = values.dump if isinstance(content, bytes) else values.dump_parsed
        args = dump({"method": method, "url": address, "body": content})
    except Exception as error:
        args, problem = values.dump({"method": method, "url": address}), why_not_encoded(error)
    call = OpenCall("http", name, effect, args, url=url, headers=headers, problem=problem)
    if effect == "model" and isinstance(content, dict):
        call.body_keys = tuple(content)
    return scope.run.begin_call(call, scope)


def _effect(scope: Scope, method: str) -> Effect:
    if scope.parent:
        return scope.parent.effect
    return "read" if method in ("GET", "HEAD") else "write"


def _request_body(body: bytes | None, headers: dict[str, str], limit: int) -> Any:
    if body is None or len(body) > limit:
        raise values.Unencodable(f"a request's body passed max_bytes ({limit:,})")
    if not body:
        return None
    body = decompress(body, headers.get("content-encoding", ""), limit)
    if boundary := _BOUNDARY.match(headers.get("content-type", "")):
        body = body.replace(boundary[1].encode(), b"boundary")
    if body.lstrip()[:1] in (b"{", b"["):
        try:
            if sizes.holds_over(body, values.MAX_ITEMS):
                msgspec.json.decode(body, type=msgspec.Raw)  # JSON lines are kept, as text
                raise values.Unencodable(values.TOO_MANY)
            return msgspec.json.decode(body)
        except RecursionError:
            raise values.Unencodable(f"a body is nested over {values.MAX_DEPTH} deep") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body

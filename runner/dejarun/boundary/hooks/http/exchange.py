"""An HTTP request as a call, whichever client makes it."""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit
from weakref import WeakKeyDictionary

import msgspec

from dejarun import providers
from dejarun.boundary.core.call import OpenCall, Scope, why_not_encoded
from dejarun.boundary.core.run import Run
from dejarun.boundary.core.settings import settings
from dejarun.boundary.hooks.frameworks.tools import check_offered
from dejarun.errors import raise_if_interrupted
from dejarun.net.compression import decompress
from dejarun.trace import sizes
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

_STEP = 2**16


class Upload:
    """A body that comes in pieces. Iterating gives all of it, with what was read ahead."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._start = bytearray()
        self._last = b""  # the piece that passed the limit
        self._rest: Any = None

    def read_ahead(self, limit: int) -> bytes | None:
        """Read the whole body before it is sent, or return None if it is over the limit."""
        for piece in (rest := iter(self._source)):
            if not self._keep(piece, rest, limit):
                return None
        return bytes(self._start)

    async def read_ahead_async(self, limit: int) -> bytes | None:
        async for piece in (rest := aiter(self._source)):
            if not self._keep(piece, rest, limit):
                return None
        return bytes(self._start)

    def _keep(self, piece: bytes, rest: Any, limit: int) -> bool:
        if len(self._start) + len(piece) > limit:
            self._last, self._rest = piece, rest
            return False
        self._start += piece
        return True

    def _take(self) -> tuple[Iterator[bytes], Any]:
        """What was read ahead, and the rest of the body.

        Sent again, as after a redirect, the body is whatever its source gives a second time.
        """
        start, last, rest = self._start, self._last, self._rest
        if rest is None:
            return iter(()), self._source
        self._start, self._last, self._rest = bytearray(), b"", None
        steps = (bytes(start[at : at + _STEP]) for at in range(0, len(start), _STEP))
        return chain(steps, [last]), rest

    def __iter__(self) -> Iterator[bytes]:
        return chain(*self._take())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        read, rest = self._take()
        for piece in read:
            yield piece
        async for piece in rest:
            yield piece


def body_of(given: Any, limit: int, text_encoding: str) -> tuple[bytes | None, Any]:
    """Read an http.client body, and return its bytes and what to send in its place.

    The bytes are None if the body is over the limit.

    A reader is read once, to its end, since it may count or hash what it gives.
    """
    if given is None:
        return b"", None
    if not hasattr(given, "read"):
        with suppress(TypeError):
            size = len(given) if isinstance(given, str) else memoryview(given).nbytes
            return None if size > limit else _as_bytes(given, text_encoding), given
    start = given.tell() if getattr(given, "seekable", bool)() else None
    upload = Upload(_Pieces(given, text_encoding))
    if (body := upload.read_ahead(limit)) is not None:
        return body, body
    if start is None:
        return None, upload
    given.seek(start)  # so that its client can rewind it for a retry
    return None, given


class _Pieces:
    def __init__(self, given: Any, text_encoding: str) -> None:
        self._given, self._text_encoding = given, text_encoding

    def __iter__(self) -> Iterator[bytes]:
        given = self._given
        pieces = iter(lambda: given.read(_STEP) or None, None) if hasattr(given, "read") else given
        return (_as_bytes(piece, self._text_encoding) for piece in pieces)


def _as_bytes(piece: Any, text_encoding: str) -> bytes:
    if isinstance(piece, str):
        return piece.encode(text_encoding)
    return piece if type(piece) is bytes else bytes(memoryview(piece))


Headers = list[tuple[str, str]]

_BOUNDARY = re.compile(r'^multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_CHANGING = ("PUT", "PATCH", "DELETE")
# The live POSTs of a sealed run's tools: the tool call's number, the URL, and the answer.
_posts: WeakKeyDictionary[Run, list[tuple[int, str, "Head", bytearray]]] = WeakKeyDictionary()


class Asked(NamedTuple):
    """A request's line and headers."""

    method: str
    url: str
    headers: Headers

    @property
    def name(self) -> str:
        """The name of its call, unless that is a model call."""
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
    """Headers as text, from pairs that may hold bytes or numbers."""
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
        raise_if_interrupted(error)
        problem = why_not_encoded(error)
    host, named = parts.hostname or "", settings.model_endpoints
    known = providers.endpoint_effect(method, parts.path, content, host, named)
    effect = known or _effect(scope, asked)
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
        raise_if_interrupted(error)
        args, problem = values.dump({"method": method, "url": address}), why_not_encoded(error)
    call = OpenCall("http", name, effect, args, url=url, headers=headers, problem=problem)
    if effect == "model" and isinstance(content, dict):
        call.body_keys = tuple(content)
        check_offered(scope, content)
    scope.run.begin_call(call, scope)
    return call


def _effect(scope: Scope, asked: Asked) -> Effect:
    """Whether a request reads or writes.

    A request has its tool's effect, but a sealed run trusts no tool with a changing method.
    """
    run, tool, method = scope.run, scope.parent, asked.method
    if tool is None:
        return "read" if method in ("GET", "HEAD") else "write"
    is_suspect = tool.is_live and not run.may.go_live and method in _CHANGING
    if is_suspect and method not in run.may.send and not _closes_own_session(tool, asked):
        return "write"
    return tool.effect


def note_opened(call: OpenCall, asked: Asked, head: Head, body: bytearray) -> None:
    """Keeps the answer to a POST, which may have opened a session."""
    if call.parent and asked.method == "POST" and head.status < 300 and not call.run.may.go_live:
        _posts.setdefault(call.run, []).append((call.parent.n, asked.url, head, body))


def _closes_own_session(tool: OpenCall, asked: Asked) -> bool:
    """Whether this DELETE names what a POST of the same tool call was given as its session."""
    url, sent = _bare(asked.url), by_name(asked.headers)
    for n, posted, head, body in _posts.get(tool.run, ()) if asked.method == "DELETE" else ():
        got, (above, _, id) = by_name(head.headers), url.rpartition("/")
        by_header = url == _bare(posted) and any(
            "session" in name and sent.get(name) == value for name, value in got.items()
        )
        by_location = "location" in got and url == _bare(urljoin(posted, got["location"]))
        is_below = above == _bare(posted) and above.lower().endswith(("session", "sessions"))
        by_id = is_below and re.search(rb"\b%b\b" % re.escape(id).encode(), body)
        if n == tool.n and (by_header or (by_location and head.status == 201) or by_id):
            return True
    return False


def _bare(url: str) -> str:
    return url.partition("?")[0].rstrip("/")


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

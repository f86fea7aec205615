"""An HTTP exchange as a call: its request, its captured response, and that response replayed."""

import codecs
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec

from dejarun import providers
from dejarun.boundary.core.messages import Ending, Request, Response, why_not_encoded
from dejarun.boundary.core.run import OpenCall, Scope
from dejarun.boundary.tape.serve import recorded_error
from dejarun.errors import DejarunError
from dejarun.net import sse
from dejarun.net.compression import decompress
from dejarun.net.retry_after import LONGEST_PAUSE, retry_after
from dejarun.text import printable
from dejarun.trace import sizes
from dejarun.trace.codec import decoding, exceptions, values
from dejarun.trace.codec.http_objects import WIRE_HEADERS
from dejarun.trace.events import Effect, Usage

Headers = list[tuple[str, str]]

_BOUNDARY = re.compile(r'^multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_WIDE_CHARSET = re.compile(r'charset="?(utf-?(?:16|32)(?:-?[lb]e)?)"?', re.IGNORECASE)
# The reason phrase is kept among the headers, under a name that no header can have.
_REASON = ":reason"
_ZLIB_WINDOWS = {"gzip": 31, "x-gzip": 31, "deflate": 15}


class Head(NamedTuple):
    """A response's status line and headers."""

    status: int
    headers: Headers
    reason: str | None


def begin_exchange(
    scope: Scope, method: str, url: str, headers: Headers, body: bytes | None
) -> OpenCall:
    """Asks the run. The caller sends the request only if the call `is_live`.

    `body` is None if it was too large to read.
    """
    parts = urlsplit(url)
    by_name = {name.lower(): value for name, value in headers}
    content, problem = None, None
    try:
        content = _request_body(body, by_name, scope.run.max_bytes)
    except Exception as error:
        problem = why_not_encoded(error)
    effect = providers.endpoint_effect(method, parts.path, content) or _effect(scope, method)
    if effect == "model":
        name, address = f"{method} {parts.path}", parts.path
    else:
        name = f"{method} {parts.netloc.rpartition('@')[2]}{parts.path}"
        query = sorted(parts.query.split("&"), key=lambda pair: pair.partition("=")[0])
        address = parts._replace(query="&".join(query), fragment="").geturl()
    try:
        dump = values.dump if isinstance(content, bytes) else values.dump_parsed
        args = dump({"method": method, "url": address, "body": content})
    except Exception as error:
        args, problem = values.dump({"method": method, "url": address}), why_not_encoded(error)
    request = Request("http", name, effect, args, url=url, headers=headers, problem=problem)
    if effect == "model" and isinstance(content, dict):
        request.body_keys = tuple(content)
    return scope.run.begin_call(request, scope)


def _effect(scope: Scope, method: str) -> Effect:
    if scope.parent:
        return scope.parent.request.effect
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


class Capture:
    """A live response, collected as its reader pulls it through."""

    def __init__(self, call: OpenCall, head: Head) -> None:
        self._call, (self._status, self._headers, self._reason) = call, head
        self.arrives_decompressed = False
        self.reader_decompresses = False  # if so, a replay has to compress the body again
        self._body = bytearray()
        self._too_large = False
        call.abandon = self.closed

    def add(self, chunk: bytes) -> None:
        if self._call.ended or self._too_large:
            return
        self._body += chunk
        if len(self._body) > self._call.run.max_bytes:
            self._too_large = True
            self._body.clear()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self._end(None, error)
            raise

    def whole(self) -> None:
        self._end(None)

    def closed(self) -> None:
        """The reader stopped early. Does nothing once the call has ended."""
        self._end("closed")

    def _end(self, stream: Literal["closed"] | None, error: BaseException | None = None) -> None:
        call = self._call
        if call.ended:
            return
        call.abandon, ending = None, Ending(stream=stream)
        try:
            if self._too_large:
                raise values.Unencodable(f"a response passed max_bytes ({call.run.max_bytes:,})")
            ending.error = exceptions.describe(error, call.classes) if error else None
            ending.response = self._response(partial=bool(stream or error))
            ending.usage = _usage(call, ending.response)
        except Exception as failure:  # recording never breaks the agent
            ending.problem = why_not_encoded(failure)
        call.end(ending)

    def _response(self, *, partial: bool) -> Response:
        by_name = {name.lower(): value for name, value in self._headers}
        coding = by_name.get("content-encoding", "").lower()
        coding = "" if self.arrives_decompressed else coding
        data = decompress(bytes(self._body), coding, self._call.run.max_bytes)
        headers = [pair for pair in self._headers if pair[0].lower() not in WIRE_HEADERS]
        if self.reader_decompresses and coding in _ZLIB_WINDOWS:
            headers.append(("content-encoding", coding))
        if "content-length" in by_name:
            headers.append(("content-length", by_name["content-length"]))
        if self._status >= 400:  # clients put it in their exceptions' messages
            headers.append((_REASON, self._reason or ""))
        wide = _WIDE_CHARSET.search(by_name.get("content-type", ""))
        try:
            # Redaction reads UTF-8 only, and a cut stream may end inside a character.
            decoder = codecs.getincrementaldecoder(wide[1] if wide else "utf-8")()
            body: Any = decoder.decode(data, final=not partial)
        except UnicodeError:
            return Response(self._status, headers, values.encode_bytes(data))
        if len(body) > sizes.MAX_EVENTS and (
            self._call.request.effect == "model" or sse.is_stream(body)
        ):
            sizes.check_stream(body.encode() if wide else data)
        if wide:
            headers = [(name, _WIDE_CHARSET.sub("charset=utf-8", text)) for name, text in headers]
        return Response(self._status, headers, body)


def _usage(call: OpenCall, response: Response) -> Usage | None:
    if call.request.effect != "model" or not isinstance(response.body, str):
        return None
    reply = providers.read_reply(response.body)
    # A lone surrogate in them could not be written.
    model, fingerprint = (text and printable(text) for text in (reply.model, reply.fingerprint))
    return Usage(model, fingerprint, reply.input_tokens, reply.output_tokens)


class Replayed:
    """A recorded response. Creating one raises what the request raised, if it got no answer."""

    def __init__(self, call: OpenCall) -> None:
        if call.answer is None or call.answer.recorded is None:
            raise DejarunError(f"call {call.n} has no recorded response")
        self._call, self._recorded = call, call.answer.recorded
        if self._recorded.result is None:
            raise recorded_error(call, self._recorded)
        result = call.run.restore(self._recorded.result)
        by_name = dict(result["headers"])
        reason = by_name.pop(_REASON, None)
        body = result.get("body") or ""
        self._body: bytes = body.encode() if isinstance(body, str) else decoding.decode(body)
        if self._body and (window := _ZLIB_WINDOWS.get(str(by_name.get("content-encoding")))):
            self._body = zlib.compress(self._body, wbits=window)
        if "content-length" in by_name:
            by_name["content-length"] = self._length(str(by_name["content-length"]))
        headers = [
            (name, str(item))
            for name, value in by_name.items()
            for item in (value if isinstance(value, list) else [value])
        ]
        if self._recorded.effect == "model" and result["status"] >= 400:
            headers = _without_waiting(headers)
        self.head = Head(result["status"], headers, reason)

    def _length(self, recorded: str) -> int:
        """Decompression and redaction change it. A cut body has to promise more than it holds."""
        before = int(recorded) if recorded.isdecimal() else 0
        if self._recorded.stream or self._recorded.error:
            return max(before, len(self._body) + 1)
        is_head = self._call.request.name.startswith("HEAD ")
        return before if is_head else len(self._body)

    def chunks(self) -> Iterator[bytes]:
        yield from sse.chunks(self._body)
        if self._recorded.error:
            raise recorded_error(self._call, self._recorded)
        if self._recorded.stream == "closed" and not self._body.rstrip().endswith(b"[DONE]"):
            with self._call.run.lock:
                self._call.run.on_read_past_end(self._call)


def _without_waiting(headers: Headers) -> Headers:
    """Shortens the wait of SDKs that read this header. A long one also tells them to give up."""
    if (retry_after(dict(headers)) or 0) > LONGEST_PAUSE:
        return headers
    return [*(pair for pair in headers if pair[0] != "retry-after-ms"), ("retry-after-ms", "1")]

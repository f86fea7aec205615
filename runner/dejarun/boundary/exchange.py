"""An HTTP exchange as a call, whichever client makes it."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from dejarun import providers
from dejarun.boundary.calls import Ending, OpenCall, Request, Response, why_not_encoded
from dejarun.boundary.scope import Scope
from dejarun.errors import DejarunError
from dejarun.trace import exceptions, values
from dejarun.trace.compression import decompress
from dejarun.trace.events import Call, Effect, Usage
from dejarun.trace.http_objects import WIRE_HEADERS

Headers = list[tuple[str, str]]

_BOUNDARY = re.compile(r'^multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_WIDE_CHARSET = re.compile(r'charset="?(utf-?(?:16|32)(?:-?[lb]e)?)"?', re.IGNORECASE)
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")


def begin_exchange(scope: Scope, method: str, url: str, headers: Headers, body: bytes) -> OpenCall:
    """Asks the run. The caller sends the request only if the call `is_live`."""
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
        args = values.dump({"method": method, "url": address, "body": content})
    except Exception as error:
        args, problem = values.dump({"method": method, "url": address}), why_not_encoded(error)
    request = Request("http", name, effect, args, url=url, headers=headers, problem=problem)
    return scope.run.begin_call(request, scope)


def _effect(scope: Scope, method: str) -> Effect:
    if scope.parent:
        return scope.parent.request.effect
    return "read" if method in ("GET", "HEAD") else "write"


def _request_body(body: bytes, headers: dict[str, str], limit: int) -> Any:
    if not body:
        return None
    body = decompress(body, headers.get("content-encoding", ""), limit)
    if boundary := _BOUNDARY.match(headers.get("content-type", "")):
        body = body.replace(boundary[1].encode(), b"boundary")
    if body.lstrip()[:1] in (b"{", b"["):
        try:
            return msgspec.json.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


class Capture:
    """A live response, collected as its reader pulls it through."""

    def __init__(self, call: OpenCall, status: int, headers: Headers) -> None:
        self._call, self._status, self._headers = call, status, headers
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

    def whole(self) -> None:
        self._end(None)

    def closed(self) -> None:
        """The reader stopped early. Does nothing once the call has ended."""
        self._end("closed")

    def failed(self, error: BaseException) -> None:
        self._end(None, error)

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
        coding = by_name.get("content-encoding", "")
        data = decompress(bytes(self._body), coding, self._call.run.max_bytes)
        headers = [pair for pair in self._headers if pair[0].lower() not in WIRE_HEADERS]
        wide = _WIDE_CHARSET.search(by_name.get("content-type", ""))
        try:
            # Redaction reads UTF-8 only, and a cut stream may end inside a character.
            decoder = codecs.getincrementaldecoder(wide[1] if wide else "utf-8")()
            body: Any = decoder.decode(data, final=not partial)
        except UnicodeError:
            return Response(self._status, headers, values.encode_bytes(data))
        if wide:
            headers = [(name, _WIDE_CHARSET.sub("charset=utf-8", text)) for name, text in headers]
        if not data and "content-length" in by_name and not partial:
            headers.append(("content-length", by_name["content-length"]))  # the answer to a HEAD
        return Response(self._status, headers, body)


def _usage(call: OpenCall, response: Response) -> Usage | None:
    if call.request.effect != "model" or not isinstance(response.body, str):
        return None
    reply = providers.read_reply(response.body)
    return Usage(reply.model, reply.fingerprint, reply.input_tokens, reply.output_tokens)


class Replayed:
    """A recorded response. Creating one raises what the request raised, if it got no answer."""

    def __init__(self, call: OpenCall) -> None:
        if call.answer is None or call.answer.recorded is None:
            raise DejarunError(f"call {call.n} has no recorded response")
        self._call, self._recorded = call, call.answer.recorded
        if self._recorded.result is None:
            raise recorded_error(call, self._recorded)
        result = call.run.restore(self._recorded.result)
        self.status: int = result["status"]
        self.headers: Headers = [
            (name, str(item))
            for name, value in result["headers"].items()
            for item in (value if isinstance(value, list) else [value])
        ]
        if self._recorded.effect == "model" and self.status >= 400:
            self.headers = _without_waiting(self.headers)
        body = result.get("body") or ""
        self._body: bytes = body.encode() if isinstance(body, str) else values.decode(body)

    def chunks(self) -> Iterator[bytes]:
        if self._body.startswith((b"data:", b"event:")):
            yield from filter(None, _EVENT_END.split(self._body))
        elif self._body:
            yield self._body
        if self._recorded.error:
            raise recorded_error(self._call, self._recorded)
        if self._recorded.stream == "closed" and not self._body.rstrip().endswith(b"[DONE]"):
            with self._call.run.lock:
                self._call.run.on_read_past_end(self._call)


def recorded_error(call: OpenCall, recorded: Call) -> BaseException:
    if recorded.error is None:
        return DejarunError(f"call {recorded.n} holds neither a result nor an error")
    restored = call.run.restore(msgspec.to_builtins(recorded.error))
    near = call.request.tool.signature.namespace if call.request.tool else None
    return exceptions.rebuild(type(recorded.error)(**restored), recorded.classes, near)


def _without_waiting(headers: Headers) -> Headers:
    """Shortens the wait of SDKs that read this header. A long one also tells them to give up."""
    wait = dict(headers).get("retry-after", "0")
    if wait.isdigit() and int(wait) > 60:
        return headers
    return [*(pair for pair in headers if pair[0] != "retry-after-ms"), ("retry-after-ms", "1")]

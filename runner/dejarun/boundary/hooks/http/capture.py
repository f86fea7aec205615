"""A live response, collected as its reader pulls it through, and made its call's ending."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from dejarun import providers
from dejarun.boundary.core.call import OpenCall, Response, why_not_encoded
from dejarun.boundary.hooks.http import stored
from dejarun.boundary.hooks.http.exchange import Head, by_name, without
from dejarun.net import sse
from dejarun.net.compression import decompress
from dejarun.redaction import streams
from dejarun.text import printable
from dejarun.trace import sizes
from dejarun.trace.codec import exceptions, values
from dejarun.trace.codec.http_objects import WIRE_HEADERS
from dejarun.trace.events import Usage


class Capture:
    """What the agent has read of one live response."""

    def __init__(self, call: OpenCall, head: Head) -> None:
        self._call, self._head = call, head
        self.arrives_decompressed = False
        self.reader_decompresses = False  # if so, a replay has to give compressed bytes too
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
        with call.run.lock:  # the run may be closing, and ending this call too
            if call.ended:
                return
            call.stream, call.size, call.abandon = stream, len(self._body), None
            call.response = Response(self._head.status, [], "")
            call.parse = partial(self._parse, is_cut=bool(stream or error))
            try:
                call.error = exceptions.describe(error, call.classes) if error else None
            except Exception as failure:  # recording never breaks the agent
                call.result_problem = why_not_encoded(failure)
            call.end()

    def _parse(self, *, is_cut: bool) -> None:
        """This is a step of the recorder's, so a long body is parsed off the event loop."""
        call, call.response = self._call, None
        try:
            if self._too_large:
                raise values.Unencodable(f"a response passed max_bytes ({call.run.max_bytes:,})")
            call.response = self._response(is_cut=is_cut)
            call.usage = _usage(call, call.response)
        except Exception as failure:  # recording never breaks the agent
            call.result_problem = why_not_encoded(failure)

    def _response(self, *, is_cut: bool) -> Response:
        (status, given, reason), call, wire = self._head, self._call, bytes(self._body)
        named, is_model = by_name(given), call.effect == "model"
        coding = "" if self.arrives_decompressed else named.get("content-encoding", "").lower()
        data = decompress(wire, coding, call.run.max_bytes)
        body, notes = stored.store(data, named.get("content-type", ""), is_cut=is_cut)
        is_text = isinstance(body, str)
        if is_text and len(body) > sizes.MAX_EVENTS and (is_model or sse.is_stream(body)):
            sizes.check_stream(body.encode() if notes else data)
        if self.reader_decompresses and coding:
            notes["content-encoding"] = coding
        # No two compressors give the same bytes. A model's answer is parsed, so there any will do.
        is_packed = data != wire if coding else not is_text and "$gzip" in body
        sees_wire = self.reader_decompresses or not coding
        if is_packed and sees_wire and not is_model and self._has_no_secret(body):
            notes[stored.WIRE] = stored.lock(wire, body)
        if "content-length" in named:
            notes["content-length"] = named["content-length"]
        if status >= 400:  # clients put it in their exceptions' messages
            notes[stored.REASON] = reason or ""
        return Response(status, [*without(given, *WIRE_HEADERS), *notes.items()], body)

    def _has_no_secret(self, body: Any) -> bool:
        if (recorder := self._call.run.recorder) is None:
            return False
        recorder.redactor.learn_headers(self._head.headers)
        joined = streams.redact_body(body, recorder.redactor) if isinstance(body, str) else body
        return bool(recorder.redactor.value(joined) == body)


def _usage(call: OpenCall, response: Response) -> Usage | None:
    if call.effect != "model" or not isinstance(response.body, str):
        return None
    reply = providers.read_reply(response.body)
    # A lone surrogate in them could not be written.
    model, fingerprint = (text and printable(text) for text in (reply.model, reply.fingerprint))
    return Usage(model, fingerprint, reply.input_tokens, reply.output_tokens)

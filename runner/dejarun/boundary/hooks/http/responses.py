"""Record an HTTP response, and rebuild it in a replay.

The body is stored in a form that can be redacted. Notes on how to get its bytes back are stored
among the headers, under names that no real header has, such as `:stored-as`.
"""

import codecs
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any, Literal, NamedTuple

from dejarun import providers
from dejarun.boundary.core.call import OpenCall, Response, why_not_encoded
from dejarun.boundary.tape.serve import recorded_error
from dejarun.common.text import printable
from dejarun.errors import DejarunError
from dejarun.net import event_streams
from dejarun.net.compression import compress, decompress
from dejarun.net.retry_after import LONGEST_PAUSE, retry_after
from dejarun.redaction import stand_ins, streams
from dejarun.trace import sizes
from dejarun.trace.codec import decoding, exceptions, values
from dejarun.trace.codec.http_objects import PACKED, WIRE_HEADERS
from dejarun.trace.events import Usage

_CHECKSUM = re.compile(r"x-amz-(?:crc32|checksum-.*)|x-goog-hash|content-md5|(?:\w+-)?digest")
_EXPIRES = re.compile(r";\s*expires=([^;]*)", re.IGNORECASE)
_REASON = ":reason"
_STORED_AS = ":stored-as"  # a charset other than UTF-8, or a framing
_TAIL = ":tail"  # the leftover bytes of a body that was cut in the middle of a character

_FRAMES = "aws-eventstream"
# The byte order mark of each wide charset, the longer ones first.
_MARKS = {it: "\ufeff".encode(it) for it in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
_WIDE_CHARSET = re.compile(r'charset="?utf-?(16|32)-?([lb]e)?', re.IGNORECASE)

Headers = list[tuple[str, str]]


class Head(NamedTuple):
    """A response's status line and headers."""

    status: int
    headers: Headers
    reason: str | None


def by_name(headers: Headers) -> dict[str, str]:
    return {name.lower(): value for name, value in headers}


def without(headers: Headers, *names: str) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


class Capture:
    """A buffer of what the agent has read of a live response. Put each read in `with capture:`."""

    def __init__(self, call: OpenCall, head: Head) -> None:
        self._call, self.head = call, head
        self.arrives_decompressed = False
        self.reader_decompresses = False  # if so, a replay has to give compressed bytes too
        self.body = bytearray()
        self._too_large = False
        call.abandon = self.closed

    def add(self, chunk: bytes) -> None:
        if self._call.ended or self._too_large:
            return
        self.body += chunk
        if len(self.body) > self._call.run.max_bytes:
            self._too_large = True
            self.body.clear()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind is not GeneratorExit:
            self._end(None, error)

    def whole(self) -> None:
        self._end(None)

    def closed(self) -> None:
        """End the call as one whose reader stopped early, unless it has ended already."""
        self._end("closed")

    def _end(self, stream: Literal["closed"] | None, error: BaseException | None = None) -> None:
        call = self._call
        with call.run.lock:  # the run may be closing, and ending this call too
            if call.ended:
                return
            call.stream, call.size, call.abandon = stream, len(self.body), None
            call.response = Response(self.head.status, [], "")
            call.parse = partial(self._parse, is_cut=bool(stream or error))
            try:
                call.error = exceptions.describe(error, call.classes) if error else None
            except Exception as failure:  # recording never breaks the agent
                call.result_problem = why_not_encoded(failure)
            call.end()

    def _parse(self, *, is_cut: bool) -> None:
        """Parse the response. The recorder calls this, off the event loop if the body is long."""
        call, call.response = self._call, None
        try:
            if self._too_large:
                raise values.Unencodable(f"a response passed max_bytes ({call.run.max_bytes:,})")
            call.response = self._response(is_cut=is_cut)
            call.usage = _usage(call, call.response)
        except Exception as failure:  # recording never breaks the agent
            call.result_problem = why_not_encoded(failure)

    def _response(self, *, is_cut: bool) -> Response:
        (status, given, reason), call, wire = self.head, self._call, bytes(self.body)
        named, is_model = by_name(given), call.effect == "model"
        coding = "" if self.arrives_decompressed else named.get("content-encoding", "").lower()
        data = decompress(wire, coding, call.run.max_bytes) if coding else wire
        body, notes = _store(data, named.get("content-type", ""), is_cut=is_cut)
        is_text = isinstance(body, str)
        if is_text and len(body) > sizes.MAX_EVENTS and (is_model or event_streams.is_stream(body)):
            sizes.check_stream(body.encode() if notes else data)
        if self.reader_decompresses and coding:
            notes["content-encoding"] = coding
        # Keep the wire bytes, since compressors differ. That does not matter for a model's answer.
        is_packed = data != wire if coding else not is_text and "$gzip" in body
        sees_wire = self.reader_decompresses or not coding
        if is_packed and sees_wire and not is_model and self._has_no_secret(body):
            notes[PACKED] = wire.hex()
        if "content-length" in named:
            notes["content-length"] = named["content-length"]
        if status >= 400:  # clients put it in their exceptions' messages
            notes[_REASON] = reason or ""
        return Response(status, [*without(given, *WIRE_HEADERS), *notes.items()], body)

    def _has_no_secret(self, body: Any) -> bool:
        if (recorder := self._call.run.recorder) is None:
            return False
        recorder.redactor.learn_headers(self.head.headers)
        joined = streams.redact_body(body, recorder.redactor) if isinstance(body, str) else body
        return bool(recorder.redactor.value(joined) == body)


def _usage(call: OpenCall, response: Response) -> Usage | None:
    if call.effect != "model" or not isinstance(response.body, str):
        return None
    reply = providers.read_reply(response.body)
    # A lone surrogate in the model's name or fingerprint could not be written to the trace.
    model, fingerprint = (text and printable(text) for text in (reply.model, reply.fingerprint))
    return Usage(model, fingerprint, reply.input_tokens, reply.output_tokens)


class Replayed:
    """A recorded response. Creating one raises what the request raised, if it got no answer."""

    def __init__(self, call: OpenCall) -> None:
        run, recorded = call.run, call.answer and call.answer.recorded
        if not (recorded and run.tape):
            raise DejarunError(f"call {call.n} has no recorded response")
        if recorded.result is None:
            raise recorded_error(call, recorded)
        self._call, self._recorded = call, recorded
        result = run.restore(recorded.result)
        named, body = dict(result["headers"]), result.get("body") or ""
        self._chunks = _restore(body, named)
        self._is_done = b"".join(self._chunks[-1:]).rstrip().endswith(b"[DONE]")
        coding = named.get("content-encoding")
        if wire := _packed(named, run.max_bytes):
            self._chunks = [wire]
        elif coding and self._chunks:
            self._chunks = [compress(b"".join(self._chunks), coding)]
        if "content-length" in named:
            named["content-length"] = self._length(str(named["content-length"]))
        headers = [
            (name, str(item))
            for name, value in named.items()
            if not name.startswith(":")
            for item in (value if isinstance(value, list) else [value])
        ]
        # A client would refuse a body that redaction has changed.
        sums = [] if wire else list(filter(_CHECKSUM.fullmatch, named))
        if sums and (coding or stand_ins.may_hold(values.canonical(recorded.result.get("body")))):
            headers = without(headers, *sums)
        if "set-cookie" in named:
            sent = _timestamp(str(named.get("date"))) or run.tape.trace.header.started.timestamp()
            headers = [(n, _unexpired(v, sent) if n == "set-cookie" else v) for n, v in headers]
        if recorded.effect == "model" and result["status"] >= 400:
            headers = _without_waiting(headers)
        self.head = Head(result["status"], headers, named.get(_REASON))

    def _length(self, recorded: str) -> int:
        """The Content-Length to replay.

        Decompression and redaction change it. A cut body has to promise more than it holds.
        """
        before, size = int(recorded) if recorded.isdecimal() else 0, sum(map(len, self._chunks))
        if self._recorded.stream or self._recorded.error:
            return max(before, size + 1)
        return before if self._call.name.startswith("HEAD ") else size

    def chunks(self) -> Iterator[bytes]:
        yield from filter(None, self._chunks)
        if self._recorded.error:
            raise recorded_error(self._call, self._recorded)
        if self._recorded.stream == "closed" and not self._is_done:
            with self._call.run.lock:
                self._call.run.mode.on_read_past_end(self._call)


def _unexpired(cookie: str, sent: float) -> str:
    """Remove a cookie's expiry date if it has passed since the recording.

    A date that had already passed then is kept, as it deletes the cookie.
    """
    found = _EXPIRES.search(cookie)
    ends = found and _timestamp(found[1])
    return _EXPIRES.sub("", cookie) if ends and sent < ends < time.time() + 3600 else cookie


def _timestamp(date: str) -> float | None:
    parsed = parsedate_tz(date)
    try:
        return parsed and mktime_tz(parsed)
    except (ValueError, OverflowError):
        return None


def _without_waiting(headers: Headers) -> Headers:
    """Set `retry-after-ms` to 1, unless the recorded wait is so long that SDKs give up."""
    if (retry_after(dict(headers)) or 0) > LONGEST_PAUSE:
        return headers
    return [*without(headers, "retry-after-ms"), ("retry-after-ms", "1")]


def _store(data: bytes, content_type: str, *, is_cut: bool) -> tuple[Any, dict[str, str]]:
    """Convert a body to text or tagged bytes, with the notes that `_restore` needs."""
    if content_type.lower().startswith(event_streams.MEDIA_TYPE):
        try:
            return event_streams.to_text(data), {_STORED_AS: _FRAMES}
        except ValueError as error:
            raise values.Unencodable(f"an event stream cannot be read: {error}") from None
    wide = _wide_charset(data, content_type)
    decoder = codecs.getincrementaldecoder(wide or "utf-8")()
    try:
        text = decoder.decode(data, final=not is_cut)
    except UnicodeError:
        return values.encode_bytes(data), {}
    notes = {_STORED_AS: wide, _TAIL: decoder.getstate()[0].hex()}
    return text, {name: note for name, note in notes.items() if note}


def _restore(body: Any, notes: dict[str, Any]) -> list[bytes]:
    """The body in the chunks that a server would send."""
    if not isinstance(body, str):
        return [decoding.decode(body)]
    if notes.get(_STORED_AS) == _FRAMES:
        return event_streams.to_frames(body)
    charset = notes[_STORED_AS] if notes.get(_STORED_AS) in _MARKS else "utf-8"
    return event_streams.chunks(body.encode(charset) + bytes.fromhex(notes.get(_TAIL, "")))


def _wide_charset(data: bytes, content_type: str) -> str | None:
    """The name of a UTF-16 or UTF-32 body's charset, or None.

    Redaction can read only UTF-8 and what is compatible with ASCII.
    """
    for charset, mark in _MARKS.items():
        if data.startswith(mark):
            return charset
    if named := _WIDE_CHARSET.search(content_type):
        return f"utf-{named[1]}-{(named[2] or ('be' if data[:1] == bytes(1) else 'le')).lower()}"
    return None


def _packed(notes: dict[str, Any], limit: int) -> bytes | None:
    """A response's compressed bytes, if the trace has them and redaction left them intact."""
    with suppress(KeyError, ValueError):
        packed = bytes.fromhex(notes[PACKED])
        decompress(packed, notes.get("content-encoding", "gzip"), limit)
        return packed
    return None

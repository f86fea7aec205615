"""A recorded response, as the head and chunks that a client is given in a replay."""

import re
import time
from collections.abc import Iterator

from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.hooks.http import stored
from dejarun.boundary.hooks.http.exchange import Head, Headers, without
from dejarun.boundary.tape.serve import recorded_error
from dejarun.errors import DejarunError
from dejarun.net.compression import compress
from dejarun.net.retry_after import LONGEST_PAUSE, retry_after
from dejarun.redaction import stand_ins
from dejarun.trace.codec import values

_CHECKSUM = re.compile(r"x-amz-(?:crc32|checksum-.*)|x-goog-hash|content-md5|(?:\w+-)?digest")
_EXPIRES = re.compile(r";\s*expires=([^;]*)", re.IGNORECASE)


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
        self._chunks = stored.restore(body, named)
        self._is_done = b"".join(self._chunks[-1:]).rstrip().endswith(b"[DONE]")
        coding = named.get("content-encoding")
        if wire := stored.WIRE in named and stored.unlock(named[stored.WIRE], body):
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
        self.head = Head(result["status"], headers, named.get(stored.REASON))

    def _length(self, recorded: str) -> int:
        """Decompression and redaction change it. A cut body has to promise more than it holds."""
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
    """Without a date that has passed since. One that had passed then deletes the cookie."""
    found = _EXPIRES.search(cookie)
    ends = found and _timestamp(found[1])
    return _EXPIRES.sub("", cookie) if ends and sent < ends < time.time() + 3600 else cookie


def _timestamp(date: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz  # it imports socket, whose hook imports this

    parsed = parsedate_tz(date)
    try:
        return parsed and mktime_tz(parsed)
    except (ValueError, OverflowError):
        return None


def _without_waiting(headers: Headers) -> Headers:
    """Shortens the wait of SDKs that read this header. A long one also tells them to give up."""
    if (retry_after(dict(headers)) or 0) > LONGEST_PAUSE:
        return headers
    return [*without(headers, "retry-after-ms"), ("retry-after-ms", "1")]

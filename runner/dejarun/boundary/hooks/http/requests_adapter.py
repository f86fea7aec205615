"""The hook into requests, at the adapter: below redirects and auth, above urllib3's retries."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from importlib import import_module
from typing import Any

from dejarun.boundary.hooks.http.driver import Client
from dejarun.boundary.hooks.http.exchange import Capture, Head, Headers
from dejarun.boundary.hooks.http.stdlib import Tee, rebuilt
from dejarun.boundary.hooks.http.uploads import body_of
from dejarun.boundary.hooks.policy import needs


@needs("HTTPAdapter.send", "HTTPAdapter.build_response")
def patch(module: Any) -> None:
    send_live = module.HTTPAdapter.send

    @wraps(send_live)
    def send(adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        live = partial(send_live, adapter, request, *args, **kwargs)
        try:
            return _Requests(adapter, request, live).answer()
        except OSError as error:
            if type(error).__module__.startswith("requests."):
                vars(error).setdefault("request", request)  # a recorded error has lost it
            raise

    module.HTTPAdapter.send = send


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


class _Requests(Client):
    def __init__(self, adapter: Any, request: Any, send: Callable[[], Any]) -> None:
        self._adapter, self._request, self._send = adapter, request, send

    def asked(self) -> tuple[str, str, Headers]:
        headers = [(_text(name), _text(value)) for name, value in self._request.headers.items()]
        return self._request.method, self._request.url, headers

    def body(self, limit: int) -> bytes | None:
        body, self._request.body = body_of(self._request.body, limit, "utf-8")
        return body

    def send(self) -> Any:
        return self._send()

    def head(self, response: Any) -> Head:
        return Head(response.status_code, list(response.raw.headers.items()), response.reason)

    def read(self, response: Any) -> bytes:
        return response.raw.read(decode_content=False) or b""

    def tee(self, response: Any, capture: Capture) -> None:
        _Urllib3Tee.attach(response.raw, capture)
        if response.raw.length_remaining == 0:
            capture.whole()

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        response = rebuilt(self._request.method, head, chunks)
        raw = import_module("urllib3").HTTPResponse(
            response,
            headers=response.getheaders(),
            status=response.status,
            version=response.version,
            reason=response.reason,
            preload_content=False,
            decode_content=False,
            original_response=response,
            request_method=self._request.method,
        )
        return self._adapter.build_response(self._request, raw)


class _Urllib3Tee(Tee):
    """For urllib3's response. All its other ways to read go through these."""

    decode_content: bool

    def read(self, amt: int | None = None, decode_content: bool | None = None, **more: Any) -> Any:
        return self._read(partial(self._inner.read, **more), amt, decode_content)

    def read1(self, amt: int | None = None, decode_content: bool | None = None) -> bytes:
        return self._read(self._inner.read1, amt, decode_content)

    def read_chunked(
        self, amt: int | None = None, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        self._note(decode_content)
        chunks = filter(None, self._inner.read_chunked(amt, decode_content))
        while chunk := self._teed(lambda: next(chunks, b""), lambda data: not data):
            yield chunk

    def _read(self, read: Callable[..., bytes], amt: int | None, decodes: bool | None) -> bytes:
        self._note(self.decode_content if decodes is None else decodes)
        return self._teed(partial(read, amt, decodes), lambda _: _is_drained(self))

    def _note(self, decodes: bool | None) -> None:
        if decodes:
            self._dejarun_capture.arrives_decompressed = True
        else:
            self._dejarun_capture.reader_decompresses = True


def _is_drained(raw: Any) -> bool:
    """The socket may be done with while the decompressor still holds data."""
    held = len(getattr(raw, "_decoded_buffer", ()))
    return raw.isclosed() and not held and not getattr(raw._decoder, "has_unconsumed_tail", False)

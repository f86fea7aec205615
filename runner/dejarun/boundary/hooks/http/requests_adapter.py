"""requests, at the adapter: below redirects, auth and parsing, and above urllib3's retries."""

from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from http.client import HTTPResponse
from importlib import import_module
from typing import Any

from dejarun.boundary.hooks.http.driver import Client, Tee
from dejarun.boundary.hooks.http.exchange import Capture, Headers, begin_exchange, exchange_scope
from dejarun.boundary.hooks.http.uploads import body_of


def patch(module: Any) -> None:
    send_live = module.HTTPAdapter.send

    @wraps(send_live)
    def send(adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        live = partial(send_live, adapter, request, *args, **kwargs)
        scope = exchange_scope()
        if scope is None:
            return live()
        body, request.body = body_of(request.body, scope.run.max_bytes, "utf-8")
        headers = [(_text(name), _text(value)) for name, value in request.headers.items()]
        call = begin_exchange(scope, request.method, request.url, headers, body)
        try:
            return _Requests(adapter, request, live).answer(call)
        except OSError as error:
            if type(error).__module__.startswith("requests."):
                vars(error).setdefault("request", request)  # a recorded error has lost it
            raise

    module.HTTPAdapter.send = send


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


class _Requests(Client[Any]):
    def __init__(self, adapter: Any, request: Any, send: Callable[[], Any]) -> None:
        self.method, self._adapter, self._request = request.method, adapter, request
        self._send = send

    def send(self) -> Any:
        return self._send()

    def head(self, response: Any) -> tuple[int, Headers, str]:
        return response.status_code, list(response.raw.headers.items()), response.reason or ""

    def read(self, response: Any) -> bytes:
        return response.raw.read(decode_content=False) or b""

    def tee(self, response: Any, capture: Capture) -> None:
        raw = response.raw
        raw.__class__, raw._dejarun_tee = _teeing(raw.__class__), Tee(capture)
        if raw.length_remaining == 0:
            capture.whole()

    def adopt(self, response: HTTPResponse) -> Any:
        raw = import_module("urllib3").HTTPResponse(
            response,
            headers=response.getheaders(),
            status=response.status,
            version=response.version,
            reason=response.reason,
            preload_content=False,
            decode_content=False,
            original_response=response,
            request_method=self.method,
        )
        return self._adapter.build_response(self._request, raw)


@cache
def _teeing(kind: Any) -> Any:
    """A subclass of urllib3's response. All its other ways to read go through these."""

    def tee_of(raw: Any, decodes: bool | None) -> Tee:
        tee: Tee = raw._dejarun_tee
        if decodes:
            tee.capture.arrives_decompressed()
        else:
            tee.capture.reader_decompresses()
        return tee

    def teed(name: str) -> Callable[..., bytes]:
        def read(
            self: Any, amt: int | None = None, decode_content: bool | None = None, **more: Any
        ) -> bytes:
            decodes = self.decode_content if decode_content is None else decode_content
            step = partial(getattr(kind, name), self, amt, decode_content, **more)
            return tee_of(self, decodes).read(step, lambda data: _is_drained(self))

        return read

    def read_chunked(
        self: Any, amt: int | None = None, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        tee = tee_of(self, decode_content)
        chunks = filter(None, kind.read_chunked(self, amt, decode_content))
        while chunk := tee.read(lambda: next(chunks, b""), lambda data: not data):
            yield chunk

    def close(self: Any) -> None:
        try:
            self._dejarun_tee.close()
        finally:
            kind.close(self)

    methods = {name: teed(name) for name in ("read", "read1") if hasattr(kind, name)}
    return type(kind.__name__, (kind,), methods | {"read_chunked": read_chunked, "close": close})


def _is_drained(raw: Any) -> bool:
    """The socket may be done with while the decompressor still holds data."""
    held = len(getattr(raw, "_decoded_buffer", ()))
    return raw.isclosed() and not held and not getattr(raw._decoder, "has_unconsumed_tail", False)

"""urllib.request, at its HTTP handlers: below redirects, auth and the raising of HTTPError."""

from collections.abc import Callable
from functools import cache, partial, wraps
from http.client import HTTPResponse
from typing import Any

from dejarun.boundary.hooks.http.driver import Client, Tee
from dejarun.boundary.hooks.http.exchange import Capture, Headers, begin_exchange, exchange_scope
from dejarun.boundary.hooks.http.uploads import body_of


def patch(module: Any) -> None:
    open_live = module.AbstractHTTPHandler.do_open

    @wraps(open_live)
    def do_open(handler: Any, http_class: Any, req: Any, **options: Any) -> Any:
        send = partial(open_live, handler, http_class, req, **options)
        scope = exchange_scope()
        if scope is None or not req.host:
            return send()
        # Not through `data`, whose setter drops the Content-Length.
        body, req._data = body_of(req.data, scope.run.max_bytes, "latin-1")
        headers = [(name, str(value)) for name, value in req.header_items()]
        call = begin_exchange(scope, req.get_method(), req.full_url, headers, body)
        return _Urllib(req, send).answer(call)

    module.AbstractHTTPHandler.do_open = do_open


class _Urllib(Client[HTTPResponse]):
    def __init__(self, request: Any, send: Callable[[], HTTPResponse]) -> None:
        self.method, self._url, self._send = request.get_method(), request.full_url, send

    def send(self) -> HTTPResponse:
        return self._send()

    def head(self, response: HTTPResponse) -> tuple[int, Headers, str]:
        return response.status, response.getheaders(), response.reason

    def read(self, response: HTTPResponse) -> bytes:
        return response.read()

    def tee(self, response: Any, capture: Capture) -> None:
        capture.reader_decompresses()
        response.__class__, response._dejarun_tee = _teeing(response.__class__), Tee(capture)
        if response.length == 0:
            capture.whole()

    def adopt(self, response: Any) -> Any:
        response.url, response.msg = self._url, response.reason
        return response


@cache
def _teeing(kind: Any) -> Any:
    """A subclass, since methods set on the response would keep it from closing when dropped."""

    def through(response: Any, read: Callable[[], bytes]) -> bytes:
        tee: Tee = response._dejarun_tee
        return tee.read(read, lambda _: response.isclosed() or response.length == 0)

    def teed(name: str) -> Callable[..., bytes]:
        return lambda self, *args, **kwargs: through(
            self, partial(getattr(kind, name), self, *args, **kwargs)
        )

    def readinto(self: Any, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        return len(through(self, lambda: bytes(view[: kind.readinto(self, view)])))

    def close(self: Any) -> None:
        try:
            self._dejarun_tee.close()
        finally:
            kind.close(self)

    methods = {name: teed(name) for name in ("read", "read1", "readline")}
    return type(kind.__name__, (kind,), methods | {"readinto": readinto, "close": close})

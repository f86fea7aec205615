"""The hook into urllib.request, at its HTTP handlers: below redirects, auth and HTTPError."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import partial, wraps
from typing import Any
from urllib.parse import urlsplit

from dejarun.boundary.hooks.http.capture import Capture
from dejarun.boundary.hooks.http.driver import Client
from dejarun.boundary.hooks.http.exchange import Asked, Head, as_text
from dejarun.boundary.hooks.http.stdlib import Tee, rebuilt
from dejarun.boundary.hooks.http.uploads import body_of
from dejarun.boundary.hooks.policy import needs


@needs("AbstractHTTPHandler.do_open")
def patch(module: Any) -> None:
    open_live = module.AbstractHTTPHandler.do_open

    @wraps(open_live)
    def do_open(handler: Any, http_class: Any, req: Any, **options: Any) -> Any:
        send = partial(open_live, handler, http_class, **options)
        return _Urllib(req, send).answer() if req.host else send(req)

    module.AbstractHTTPHandler.do_open = do_open


class _Urllib(Client):
    def __init__(self, request: Any, send: Callable[[Any], Any]) -> None:
        self._request, self._send = request, send

    def asked(self) -> Asked:
        request = self._request
        return Asked(request.get_method(), request.full_url, as_text(request.header_items()))

    def body(self, limit: int) -> bytes | None:
        # Not through `data`, whose setter drops the Content-Length.
        body, self._request._data = body_of(self._request.data, limit, "latin-1")
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        request = self._request = copy(self._request)
        path = urlsplit(asked.url)._replace(scheme="", netloc="").geturl()
        request.selector = asked.url if request.has_proxy() else path
        request._data, request.headers, request.unredirected_hdrs = body, dict(asked.headers), {}

    def send(self) -> Any:
        return self._send(self._request)

    def head(self, response: Any) -> Head:
        return Head(response.status, response.getheaders(), response.reason)

    def read(self, response: Any) -> Any:
        return response.read()

    def tee(self, response: Any, capture: Capture) -> None:
        capture.reader_decompresses = True
        _UrllibTee.attach(response, capture)
        if response.length == 0:
            capture.whole()

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        response: Any = rebuilt(self._request.get_method(), head, chunks)
        response.url, response.msg = self._request.full_url, response.reason
        return response


class _UrllibTee(Tee):
    length: int | None

    def read(self, amt: int | None = None) -> bytes:
        return self._through(partial(self._inner.read, amt))

    def read1(self, n: int = -1) -> bytes:
        return self._through(partial(self._inner.read1, n))

    def readline(self, limit: int = -1) -> bytes:
        return self._through(partial(self._inner.readline, limit))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        return len(self._through(lambda: bytes(view[: self._inner.readinto(view)])))

    def _through(self, read: Callable[[], bytes]) -> bytes:
        return self._teed(read, lambda _: self._inner.isclosed() or self.length == 0)

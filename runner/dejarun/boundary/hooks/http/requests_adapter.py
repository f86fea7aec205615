"""The hook into requests, at the adapter: below redirects and auth, above urllib3's retries."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from dejarun.boundary.hooks.http.capture import Capture
from dejarun.boundary.hooks.http.driver import Client
from dejarun.boundary.hooks.http.exchange import Asked, Head, as_text
from dejarun.boundary.hooks.http.uploads import body_of
from dejarun.boundary.hooks.http.urllib3_pool import build_response, tee_response
from dejarun.boundary.hooks.policy import needs


@needs("HTTPAdapter.send", "HTTPAdapter.build_response")
def patch(module: Any) -> None:
    send_live = module.HTTPAdapter.send

    @wraps(send_live)
    def send(adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        def live(sent: Any) -> Any:
            return send_live(adapter, sent, *args, **kwargs)

        try:
            return _Requests(adapter, request, live).answer()
        except OSError as error:
            if type(error).__module__.startswith("requests."):
                vars(error).setdefault("request", request)  # a recorded error has lost it
            raise

    module.HTTPAdapter.send = send


class _Requests(Client):
    def __init__(self, adapter: Any, request: Any, send: Callable[[Any], Any]) -> None:
        self._adapter, self._request, self._sent, self._send = adapter, request, request, send

    def asked(self) -> Asked:
        request = self._request
        return Asked(request.method, request.url, as_text(request.headers.items()))

    def body(self, limit: int) -> bytes | None:
        body, to_send = body_of(self._request.body, limit, "utf-8")
        if to_send is not self._request.body:  # a redirect rewinds the agent's own
            self._sent = self._request.copy()
            self._sent.body = to_send
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        self._sent = self._request.copy()
        self._sent.url, self._sent.body = asked.url, body
        self._sent.prepare_headers(dict(asked.headers))

    def send(self) -> Any:
        response = self._send(self._sent)
        if self._sent is not self._request:
            response.request = self._request
        return response

    def head(self, response: Any) -> Head:
        return Head(response.status_code, list(response.raw.headers.items()), response.reason)

    def read(self, response: Any) -> bytes:
        return response.raw.read(decode_content=False) or b""

    def tee(self, response: Any, capture: Capture) -> None:
        tee_response(response.raw, capture)

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        method = self._request.method
        raw = build_response(method, head, chunks, preload_content=False, decode_content=False)
        return self._adapter.build_response(self._request, raw)

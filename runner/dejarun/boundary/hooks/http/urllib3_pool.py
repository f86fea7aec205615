"""The hooks into urllib3, and so boto3, and into requests.

They are at the connection pool and at the adapter: above urllib3's retries, and below requests'
redirects and auth.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from dejarun.boundary.hooks.http.driver import Client
from dejarun.boundary.hooks.http.exchange import Asked, Head, as_text, body_of, without
from dejarun.boundary.hooks.http.responses import Capture
from dejarun.boundary.hooks.http.stdlib import Tee, rebuilt
from dejarun.boundary.hooks.policy import Method, intercept, needs

_DEFAULT_PORTS = {"http": 80, "https": 443}


@needs("HTTPConnectionPool.urlopen")
def patch_urllib3(module: Any) -> None:
    intercept(module.HTTPConnectionPool, "urlopen", lambda _, *it, **kw: _Urllib3(*it, **kw).answer)


class _Urllib3(Client):
    LIBRARY = "urllib3"

    def __init__(
        self,
        urlopen: Method,
        pool: Any,
        method: str,
        url: str,
        body: Any = None,
        headers: Any = None,
        *args: Any,
        **options: Any,
    ) -> None:
        self._pool, self._method, self._args, self._options = pool, method, args, options
        self._urlopen, self._target, self._body, self._headers = urlopen, url, body, headers
        self._is_preloaded = options.get("preload_content", True)

    def asked(self) -> Asked:
        pool, url = self._pool, self._target
        if url.startswith("/"):  # through a proxy it is whole already
            host = f"[{pool.host}]" if ":" in pool.host.partition("[")[0] else pool.host
            port = "" if pool.port in (None, _DEFAULT_PORTS.get(pool.scheme)) else f":{pool.port}"
            url = f"{pool.scheme}://{host}{port}{url}"
        headers = pool.headers if self._headers is None else self._headers
        return Asked(self._method.upper(), url, as_text(headers.items()))

    def body(self, limit: int) -> bytes | None:
        body, self._body = body_of(self._body, limit, "utf-8")
        return body

    def rewrite(self, asked: Asked, body: bytes) -> None:
        path = urlsplit(asked.url)._replace(scheme="", netloc="").geturl()
        self._target = path if self._target.startswith("/") else asked.url
        self._body, self._headers, self._options["chunked"] = body, dict(asked.headers), False

    def send(self) -> Any:
        request = self._method, self._target, self._body, self._headers
        return self._urlopen(self._pool, *request, *self._args, **self._options)

    def head(self, response: Any) -> Head:
        headers = list(response.headers.items())
        if self._is_preloaded and response.decode_content:
            headers = without(headers, "content-encoding")
        return Head(response.status, headers, response.reason)

    def read(self, response: Any) -> bytes:
        return (response.data if self._is_preloaded else response.read(decode_content=False)) or b""

    def tee(self, response: Any, capture: Capture) -> None:
        if self._is_preloaded:
            capture.reader_decompresses = True
            capture.add(self.read(response))
            capture.whole()
        else:
            tee_response(response, capture)

    def build(self, head: Head, chunks: Iterable[bytes]) -> Any:
        passed_on = ("preload_content", "decode_content", "enforce_content_length")
        options = {name: self._options[name] for name in passed_on if name in self._options}
        return build_response(
            self._method.upper(), head, chunks, request_url=self._target, **options
        )


def build_response(method: str, head: Head, chunks: Iterable[bytes], **options: Any) -> Any:
    response = rebuilt(method, head, chunks)
    return import_module("urllib3").HTTPResponse(
        response,
        headers=response.getheaders(),
        status=response.status,
        version=response.version,
        reason=response.reason,
        original_response=response,
        request_method=method,
        **options,
    )


def tee_response(response: Any, capture: Capture) -> None:
    _Urllib3Tee.attach(response, capture)
    if response.length_remaining == 0:
        capture.whole()


class _Urllib3Tee(Tee):
    """The mixin for urllib3's response, whose other ways to read go through these methods."""

    decode_content: bool

    def read(self, amt: int | None = None, decode_content: bool | None = None, **more: Any) -> Any:
        return self._read(partial(self._inner.read, **more), amt, decode_content)

    @property
    def read1(self) -> Callable[..., bytes]:
        """The response's `read1`.

        It is a property, since urllib3 1.x has no such method and io's wrappers look for it.
        """
        return partial(self._read, self._inner.read1)

    def drain_conn(self) -> None:
        with suppress(Exception):  # as urllib3 does
            self.read()
        self._inner.drain_conn()

    def read_chunked(
        self, amt: int | None = None, decode_content: bool | None = None
    ) -> Iterator[bytes]:
        self._note(decode_content)
        chunks = filter(None, self._inner.read_chunked(amt, decode_content))
        while chunk := self._teed(lambda: next(chunks, b""), lambda data: not data):
            yield chunk

    def _read(
        self, read: Callable[..., bytes], amt: int | None = None, decode_content: bool | None = None
    ) -> bytes:
        self._note(self.decode_content if decode_content is None else decode_content)
        return self._teed(partial(read, amt, decode_content), lambda _: _is_drained(self))

    def _note(self, decodes: bool | None) -> None:
        if decodes:
            self._dejarun_capture.arrives_decompressed = True
        else:
            self._dejarun_capture.reader_decompresses = True


def _is_drained(raw: Any) -> bool:
    """Whether the whole body has been read.

    The socket may be done with while the decompressor still holds data.
    """
    held, decoder = len(getattr(raw, "_decoded_buffer", ())), getattr(raw, "_decoder", None)
    return raw.isclosed() and not held and not getattr(decoder, "has_unconsumed_tail", False)


@needs("HTTPAdapter.send", "HTTPAdapter.build_response")
def patch_requests(module: Any) -> None:
    intercept(module.HTTPAdapter, "send", lambda _, *it, **kw: _Requests(*it, **kw).answer)


class _Requests(Client):
    LIBRARY = "requests"

    def __init__(self, send: Method, adapter: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        self._adapter, self._request, self._sent = adapter, request, request
        self._send: Method = lambda sent: send(adapter, sent, *args, **kwargs)

    def answer(self) -> Any:
        try:
            return super().answer()
        except OSError as error:
            if type(error).__module__.startswith("requests."):
                vars(error).setdefault("request", self._request)  # a recorded error has lost it
            raise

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

"""The hook into urllib3, and so boto3, at the connection pool: above its own retries."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial, wraps
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from dejarun.boundary.hooks.http.capture import Capture
from dejarun.boundary.hooks.http.driver import Client
from dejarun.boundary.hooks.http.exchange import Asked, Head, as_text, without
from dejarun.boundary.hooks.http.stdlib import Tee, rebuilt
from dejarun.boundary.hooks.http.uploads import body_of
from dejarun.boundary.hooks.policy import needs

_DEFAULT_PORTS = {"http": 80, "https": 443}


@needs("HTTPConnectionPool.urlopen")
def patch(module: Any) -> None:
    open_live = module.HTTPConnectionPool.urlopen

    @wraps(open_live)
    def urlopen(
        pool: Any,
        method: str,
        url: str,
        body: Any = None,
        headers: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        def send(url: str, body: Any, headers: Any) -> Any:
            return open_live(pool, method, url, body, headers, *args, **options)

        return _Urllib3(pool, method, (url, body, headers), options, send).answer()

    module.HTTPConnectionPool.urlopen = urlopen


class _Urllib3(Client):
    def __init__(
        self,
        pool: Any,
        method: str,
        request: tuple[str, Any, Any],
        options: dict[str, Any],
        send: Callable[[str, Any, Any], Any],
    ) -> None:
        self._pool, self._method, self._options, self._send = pool, method, options, send
        self._target, self._body, self._headers = request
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
        return self._send(self._target, self._body, self._headers)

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
    """For urllib3's response. All its other ways to read go through these."""

    decode_content: bool

    def read(self, amt: int | None = None, decode_content: bool | None = None, **more: Any) -> Any:
        return self._read(partial(self._inner.read, **more), amt, decode_content)

    @property
    def read1(self) -> Callable[..., bytes]:
        """A property, since urllib3 1.x has no such method and io's wrappers look for it."""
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
    """The socket may be done with while the decompressor still holds data."""
    held = len(getattr(raw, "_decoded_buffer", ()))
    return raw.isclosed() and not held and not getattr(raw._decoder, "has_unconsumed_tail", False)

"""The HTTP client for all that dejarun itself sends.

It is built on httpcore, since httpx's client logs each URL, secrets and all, has no total
deadline or size limit, and fails on common NO_PROXY entries.
"""

import os
import re
import socket
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from urllib.request import getproxies

import httpcore
import httpx

from dejarun.net.compression import NotDecompressed, decompress_up_to

MAX_BYTES = 64 * 2**20

Trouble = Literal[
    "timeout",
    "unreachable",
    "tls",
    "client_certificate",  # the server wants one, or refuses ours
    "proxy",
    "tls_files",  # ours cannot be loaded
    "bad_request",
]

_HOST = re.compile(rb"[\w.:-]+")
HOST_IS_DOWN = re.compile(r"\b50[234]\b")  # a proxy's answer to CONNECT
_CERTIFICATE_ALERT = re.compile(r"ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA|ACCESS_DENIED)")
_FAILURES = (
    *(httpcore.NetworkError, httpcore.TimeoutException, httpcore.ProtocolError),
    *(httpcore.ProxyError, OSError),
)
_WITH_PORT = re.compile(r"(\[.*\](?:/\d+)?|[^:]*):(\d+)")


class TlsFiles(NamedTuple):
    """The paths of PEM files: authorities to trust as well, and a client certificate."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None  # by default, the key is in `cert`

    def context(self) -> ssl.SSLContext:
        """Build the TLS context. Raises ValueError, which names the file at fault."""
        step = "SSL_CERT_FILE or SSL_CERT_DIR"
        try:
            if not any(self):
                return _usual_context(*map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))
            context = httpx.create_ssl_context()
            if self.ca:
                step = f"ca_file {self.ca}"
                context.load_verify_locations(cadata=Path(self.ca).read_text("ascii", "ignore"))
            if self.cert:
                step = f"cert_file {self.cert} with " + (self.key or "the key in it")
                context.load_cert_chain(self.cert, self.key, _no_passphrase)
        except (OSError, ValueError) as error:
            raise ValueError(f"{step} cannot be loaded: {error}") from None
        return context


@cache
def _usual_context(*environment: str | None) -> ssl.SSLContext:
    """The default TLS context, cached, as loading it costs as much as a hundred requests."""
    return httpx.create_ssl_context()


def _no_passphrase() -> str:
    """Refuse a key that needs a passphrase, for which OpenSSL would ask at the terminal."""
    raise ValueError("the key has a passphrase. Remove it with: openssl pkey -in FILE")


def proxy_for(url: httpx.URL) -> str | None:
    """The URL of the proxy that the environment names for this request, if any."""
    proxies = getproxies()
    proxy = (proxies.get(url.scheme) or proxies.get("all") or "").strip()
    # An empty no_proxy does not hide NO_PROXY from curl or requests.
    exempt = (proxies.get("no") or os.environ.get("NO_PROXY", "")).lower().replace(",", " ").split()
    if not proxy or any(_exempts(entry, url) for entry in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY covers a URL.

    An entry is `*`, a domain, an address or a range, and may have a port.
    """
    entry = entry.rpartition("://")[2]
    if found := _WITH_PORT.fullmatch(entry):
        entry = found[1]
        if int(found[2]) != (url.port or (443 if url.scheme == "https" else 80)):
            return False
    with suppress(ValueError):
        network = ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
        return ip_address(url.host) in network
    domain = entry.lstrip("*").strip(".")
    names = url.host, url.raw_host.decode()
    return entry == "*" or any(f".{name}".rstrip(".").endswith(f".{domain}") for name in names)


class Deadline:
    """The time left for a whole request. A socket's own timeout bounds only each read."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return self._end - time.monotonic()

    def left(self) -> float:
        """The seconds that are left. Raises TimeoutError once there are none."""
        if (left := self.remaining) <= 0:
            raise TimeoutError
        return left

    def extend(self, seconds: float) -> None:
        """Add time, so that waiting in our own queue does not count against the server."""
        self._end += seconds


_DEADLINE: ContextVar[Deadline] = ContextVar("deadline")


class Network(httpcore.NetworkBackend):
    """Opens connections. A host is looked up once, so the address checked is the one used."""

    def __init__(self) -> None:
        self._sockets = httpcore.SyncBackend()
        self._lookups: dict[str, Future[list[str]]] = {}
        self._tls_names: dict[str | None, str] = {}

    def naming(self, host: str, name: str) -> "Network":
        """Return a copy in which the host's TLS certificate is checked against `name`.

        httpcore has an extension for this, but disregards it behind a proxy.
        """
        other = copy(self)
        other._tls_names = {host: name}
        return other

    def resolve(self, host: str, deadline: Deadline) -> list[str]:
        with suppress(ValueError):
            return [str(ip_address(host))]
        fresh: Future[list[str]] = Future()
        lookup = self._lookups.setdefault(host, fresh)
        if lookup is fresh:
            # The system's resolver takes no timeout.
            threading.Thread(target=_look_up, args=(host, fresh), daemon=True).start()
        return lookup.result(deadline.left())

    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.NetworkStream:
        deadline = _DEADLINE.get()
        addresses = self.resolve(host, deadline)
        if not addresses:
            self._lookups.pop(host, None)
            raise httpcore.ConnectError(f"the name {host} does not resolve")
        for address in addresses[:-1]:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return self._connect(address, port, deadline.left() / 3)
        return self._connect(addresses[-1], port, deadline.left())

    def _connect(self, address: str, port: int, timeout: float) -> "_Stream":
        return _Stream(self._sockets.connect_tcp(address, port, timeout), self._tls_names)


def _look_up(host: str, lookup: Future[list[str]]) -> None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        found = []
    except OSError as error:  # a fault of this machine, such as a lack of file descriptors
        lookup.set_exception(error)
        return
    lookup.set_result(list(dict.fromkeys(str(entry[4][0]) for entry in found)))


class _Stream(httpcore.NetworkStream):
    def __init__(self, stream: httpcore.NetworkStream, tls_names: dict[str | None, str]) -> None:
        self._stream, self._tls_names = stream, tls_names

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self._stream.read(max_bytes, _DEADLINE.get().left())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, _DEADLINE.get().left())

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        name = self._tls_names.get(server_hostname, server_hostname)
        secure = self._stream.start_tls(ssl_context, name, _DEADLINE.get().left())
        return _Stream(secure, self._tls_names)

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


class HttpError(Exception):
    """A request got no answer. Its text names the host, and no other part of the URL."""

    def __init__(self, kind: Trouble, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(slots=True)
class HttpResponse:
    """A response of any status."""

    status: int
    headers: httpx.Headers
    body: bytes  # decompressed, and cut just past the limit
    seconds: float
    is_proxied: bool
    certificate_ends: float | None
    damage: str | None  # why it could not be decompressed; the body is then empty

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class _Route(NamedTuple):
    """The key of a connection pool: requests with an equal route share connections."""

    proxy: str | None
    is_secure: bool
    names: tuple[str, str] | None  # a host, and the name that a Host header gives it
    thread: int | None


class HttpClient:
    """Connections for one piece of work, which threads may share.

    It follows no redirect, keeps no cookie and retries nothing. `per_thread` is for many threads
    that ask one host, since a shared pool checks all its connections at every request.
    """

    def __init__(self, tls: TlsFiles | None = None, *, per_thread: bool = False) -> None:
        self.network, self._per_thread = Network(), per_thread
        self._files = tls or TlsFiles()
        self._context: ssl.SSLContext | None = None
        self._routes: dict[tuple[object, ...], _Route] = {}
        self._pools: dict[_Route, httpcore.ConnectionPool] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()

    def send(
        self,
        method: str,
        url: httpx.URL | str,
        headers: Mapping[str, str] = {},
        body: bytes = b"",
        *,
        timeout: float | Deadline,
        limit: int = MAX_BYTES,
    ) -> HttpResponse:
        """Send one request, or raise HttpError.

        `timeout` covers everything from the name look-up to the last byte. A Host header also
        names the TLS server.
        """
        if (target := parse_url(url) if isinstance(url, str) else url) is None:
            raise HttpError("bad_request", "the address is not an HTTP URL")
        given = {name.lower(): value for name, value in headers.items()}
        route = self._route(target, given.get("host"))
        pool, is_proxied = self._pools[route], bool(route.proxy)
        token = _DEADLINE.set(timeout if isinstance(timeout, Deadline) else Deadline(timeout))
        started = time.monotonic()
        try:
            with closing(pool.handle_request(_request(method, target, given, body))) as stream:
                ends = _certificate_ends(stream) if target.scheme == "https" else None
                raw = _read(stream, limit)
        except _FAILURES as error:
            raise explain(error, host_of(target), is_proxied, self._files) from error
        finally:
            _DEADLINE.reset(token)
        seconds, received = time.monotonic() - started, httpx.Headers(stream.headers)
        try:
            plain, damage = decompress_up_to(raw, received.get("content-encoding", ""), limit), None
        except NotDecompressed as error:
            plain, damage = b"", str(error)
        return HttpResponse(stream.status, received, plain, seconds, is_proxied, ends, damage)

    def _route(self, url: httpx.URL, site: str | None) -> _Route:
        thread = threading.get_ident() if self._per_thread else None
        key = url.scheme, url.netloc, site, thread
        if key not in self._routes:
            names = (url.raw_host.decode(), site_of(url, site).raw_host.decode()) if site else None
            route = _Route(proxy_for(url), url.scheme == "https", names, thread)
            with self._lock:
                if route not in self._pools:
                    self._pools[route] = self._open(route)
                self._routes[key] = route
        return self._routes[key]

    def _open(self, route: _Route) -> httpcore.ConnectionPool:
        try:
            if route.is_secure:
                self._context = self._context or self._files.context()
            proxy = _proxy(route.proxy, self._files) if route.proxy else None
        except ValueError as error:
            raise HttpError("tls_files", str(error)) from None
        return httpcore.ConnectionPool(
            self._context,
            proxy,
            max_connections=None,  # callers set the limit: a queue in the pool slows every request
            max_keepalive_connections=64,
            keepalive_expiry=5,
            network_backend=self.network.naming(*route.names) if route.names else self.network,
        )


@lru_cache(maxsize=2048)  # the daemon asks for the same ones at every run
def parse_url(text: str) -> httpx.URL | None:
    """The parsed URL, or None unless it is an HTTP URL."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text.strip())
        is_named = url.scheme in ("http", "https") and _HOST.fullmatch(url.raw_host)
        if is_named and url.host and 0 <= (url.port or 0) < 65536:
            return url
    return None


def host_of(url: httpx.URL) -> str:
    """The host with its port, unless that is the scheme's own."""
    return url.netloc.decode()


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def site_of(url: httpx.URL, host_header: str | None) -> httpx.URL:
    """Return the URL with the Host header's name in place of its own host."""
    named = host_header and parse_url(f"{url.scheme}://{host_header}")
    return url.copy_with(netloc=named.netloc) if named else url


def basic_credentials(url: httpx.URL) -> str:
    return b64encode(f"{url.username}:{url.password}".encode()).decode()


def _proxy(address: str, files: TlsFiles) -> httpcore.Proxy:
    try:
        proxy = httpx.Proxy(address)
        if proxy.url.scheme.startswith("socks"):
            __import__("socksio")
    except (ValueError, ImportError, httpx.InvalidURL):
        message = (
            "the proxy cannot be used: HTTP_PROXY, HTTPS_PROXY and ALL_PROXY must be http:// URLs, "
            "with any password percent-encoded"
        )
        raise HttpError("proxy", message) from None
    context = files.context() if proxy.url.scheme == "https" else None
    return httpcore.Proxy(_core_url(proxy.url), proxy.raw_auth, ssl_context=context)


def _core_url(url: httpx.URL) -> httpcore.URL:
    port = url.port or (1080 if url.scheme.startswith("socks") else None)
    return httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=port, target=url.raw_path)


def _request(method: str, url: httpx.URL, given: dict[str, str], body: bytes) -> httpcore.Request:
    headers = {"host": host_of(url), "user-agent": "dejarun", "accept-encoding": "gzip, deflate"}
    if url.userinfo:
        headers["authorization"] = f"Basic {basic_credentials(url)}"
    headers |= given
    if body or method in ("POST", "PUT", "PATCH"):
        headers["content-length"] = str(len(body))
    lines = [(name.encode(), value.encode(errors="replace")) for name, value in headers.items()]
    return httpcore.Request(method, _core_url(url), headers=lines, content=body)


def _read(response: httpcore.Response, limit: int) -> bytes:
    body = bytearray()
    for chunk in response.iter_stream() if limit else ():
        body += chunk
        if len(body) > limit:
            break
    return bytes(body)


def _certificate_ends(response: httpcore.Response) -> float | None:
    tls = response.extensions["network_stream"].get_extra_info("ssl_object")
    certificate = tls.getpeercert() if tls else None
    return ssl.cert_time_to_seconds(certificate["notAfter"]) if certificate else None


def explain(error: BaseException, host: str, is_proxied: bool, files: TlsFiles) -> HttpError:
    """Explain why a request failed, by the class names that httpcore, httpx and httpx2 share."""
    name, reason = type(error).__name__, str(error) or type(error).__name__
    if "Timeout" in name:
        return HttpError("timeout", f"{host} did not answer in time")
    if name == "LocalProtocolError":  # its text would quote the header
        return HttpError("bad_request", "the request is not valid HTTP")
    if name == "ProxyError" and not HOST_IS_DOWN.search(reason):
        return HttpError("proxy", f"the proxy refused the connection, so {host} was not asked")
    for cause in causes(error):
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            return _tls_error(cause, host, has_certificate=bool(files.cert))
    if is_proxied and name == "ConnectError":
        message = f"the proxy cannot be reached ({reason}), so {host} was not asked"
        return HttpError("proxy", message)
    return HttpError("unreachable", f"{host} cannot be reached: {reason}")


def _tls_error(error: ssl.SSLError, host: str, *, has_certificate: bool) -> HttpError:
    why = str(getattr(error, "verify_message", None) or error.reason or error)
    if _CERTIFICATE_ALERT.search(why):
        what = "refused the client certificate" if has_certificate else "wants a client certificate"
        return HttpError("client_certificate", f"{host} {what} ({why})")
    if "ALERT_HANDSHAKE_FAILURE" in why and not has_certificate:  # TLS 1.2 gives no more detail
        message = f"{host} ended the TLS handshake, as one that wants a client certificate does"
        return HttpError("client_certificate", f"{message} ({why})")
    return HttpError("tls", f"TLS with {host} failed: {why}")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes, including one that httpcore passes as an argument."""
    while error is not None:
        yield error
        wrapped = error.args[0] if error.args else None
        inner = wrapped if isinstance(wrapped, BaseException) else None
        error = inner or error.__cause__ or error.__context__

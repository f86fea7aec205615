"""One HTTP request and its response, within a deadline and a size limit."""

import ssl
import threading
import time
from contextlib import closing
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import httpx

from dejarun.canary.findings import CaseAborted, no_verdict
from dejarun.canary.http.cookies import Cookies
from dejarun.canary.http.failures import connection_failure, proxy_refusal, timed_out
from dejarun.canary.http.redirects import HttpRequest
from dejarun.canary.http.sockets import DEADLINE, Deadline, Network
from dejarun.canary.response.model import LiveResponse
from dejarun.canary.response.reading import unparseable
from dejarun.canary.urls import host_of, origin_of
from dejarun.net.compression import decompress_up_to

# Callers limit concurrency: requests that queue inside the pool slow all the others.
_POOL = httpx.Limits(max_connections=None, max_keepalive_connections=64)


class HttpClient:
    """The connections of one job, direct or through a proxy.

    It uses httpx's transport without its client, which would log each URL, secrets and all.
    """

    def __init__(self, ca: Path | str | None = None) -> None:
        """`ca` is a PEM file, or its text."""
        self.network = Network()
        self.cookies = Cookies()
        self._ca = ca
        self._proxies = getproxies()
        self._tls: ssl.SSLContext | None = None
        self._routes: dict[str, httpx.HTTPTransport] = {}
        self._transports: dict[tuple[str | None, bool], httpx.HTTPTransport] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def send(self, request: HttpRequest, deadline: Deadline, limit: int) -> LiveResponse:
        """Raises CaseAborted."""
        token = DEADLINE.set(deadline)
        try:
            try:
                return self._send(request, limit)
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                return self._send(request, limit)
        except (httpx.TimeoutException, TimeoutError):
            raise timed_out(host_of(request.url), deadline.seconds) from None
        except (httpx.TransportError, OSError) as error:
            raise connection_failure(
                error, request.url, bool(self._proxy_for(request.url))
            ) from None
        finally:
            DEADLINE.reset(token)

    def _send(self, request: HttpRequest, limit: int) -> LiveResponse:
        transport = self._route(request.url)
        named = self.cookies.added_to(request.headers, request.url)
        headers = [(name.encode(), value.encode()) for name, value in named.items()]
        sent = httpx.Request(
            request.method, request.url, headers=headers, content=request.body or None
        )
        started = time.monotonic()
        with closing(transport.handle_request(sent)) as stream:
            response = LiveResponse(
                host_of(request.url), stream.status_code, dict(stream.headers.items())
            )
            if refusal := proxy_refusal(response, bool(self._proxy_for(request.url))):
                raise refusal
            self.cookies.keep(stream, sent)
            if request.url.scheme == "https":
                response.certificate_ends = _certificate_ends(stream)
            raw = _read(stream, limit)
        response.seconds = time.monotonic() - started
        try:
            codings = response.headers.get("content-encoding", "")
            response.body = decompress_up_to(raw, codings, limit)
        except ValueError as error:
            response.flaw = unparseable(str(error))
        return response

    def _proxy_for(self, url: httpx.URL) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        return None if proxy and any(map(proxy_bypass, (host_of(url), url.host))) else proxy

    def _route(self, url: httpx.URL) -> httpx.HTTPTransport:
        origin = origin_of(url)
        if origin not in self._routes:
            way = self._proxy_for(url), url.scheme == "https"
            with self._lock:
                if way not in self._transports:
                    self._transports[way] = self._open(*way)
                self._routes[origin] = self._transports[way]
        return self._routes[origin]

    def _open(self, proxy: str | None, secure: bool) -> httpx.HTTPTransport:
        # Loading certificates costs as much as a hundred requests, so plain HTTP goes without.
        tls = self._trusted() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            through = None
            if proxy:
                url = proxy if "://" in proxy else f"http://{proxy}"
                trusted = self._trusted() if url.startswith("https") else None
                through = httpx.Proxy(url, ssl_context=trusted)
            transport = httpx.HTTPTransport(verify=tls, proxy=through, limits=_POOL)
        except (ValueError, ImportError, httpx.InvalidURL):
            remedy = "Set HTTP_PROXY, HTTPS_PROXY and ALL_PROXY to http:// URLs, or unset them."
            raise no_verdict("error", "bad_request", "the proxy cannot be used", remedy) from None
        # httpx has no argument for this. A test with dripping headers holds it in place.
        transport._pool._network_backend = self.network
        return transport

    def _trusted(self) -> ssl.SSLContext:
        if self._tls is None:
            try:
                tls = httpx.create_ssl_context()
                if self._ca:
                    tls.load_verify_locations(cadata=read_authorities(self._ca))
            except (OSError, ValueError) as error:
                raise _bad_authorities(error) from None
            self._tls = tls
        return self._tls


def read_authorities(ca: Path | str | None) -> str | None:
    try:
        return ca.read_text("ascii", "ignore") if isinstance(ca, Path) else ca
    except OSError as error:
        raise _bad_authorities(error) from None


def _bad_authorities(error: Exception) -> CaseAborted:
    message = f"the CA certificates cannot be loaded: {error}"
    return no_verdict(
        "error", "bad_request", message, "Point ca_file or SSL_CERT_FILE at a PEM file."
    )


def _read(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > limit:
            break
    return bytes(body)


def _certificate_ends(response: httpx.Response) -> float | None:
    tls = response.extensions["network_stream"].get_extra_info("ssl_object")
    certificate = tls.getpeercert() if tls else None
    return ssl.cert_time_to_seconds(certificate["notAfter"]) if certificate else None

"""How a request reaches its server: by which proxy, with which certificates, and by when."""

import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from functools import cache
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import getproxies

import httpcore
import httpx

_WITH_PORT = re.compile(r"(\[.*\](?:/\d+)?|[^:]*):(\d+)")


class TlsFiles(NamedTuple):
    """The paths of PEM files: authorities to trust as well, and a client certificate."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None  # by default it is in `cert`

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
        """Add time, since waiting our turn must not count as the third party's slowness."""
        self._end += seconds


DEADLINE: ContextVar[Deadline] = ContextVar("deadline")


class Network(httpcore.NetworkBackend):
    """Opens connections. A host is looked up once, so the address judged is the one used."""

    def __init__(self) -> None:
        self._sockets = httpcore.SyncBackend()
        self._lookups: dict[str, Future[list[str]]] = {}
        self._tls_names: dict[str | None, str] = {}

    def naming(self, host: str, name: str) -> "Network":
        """The same network, where the host must prove that it is `name`.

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
        deadline = DEADLINE.get()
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
        return self._stream.read(max_bytes, DEADLINE.get().left())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, DEADLINE.get().left())

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        name = self._tls_names.get(server_hostname, server_hostname)
        secure = self._stream.start_tls(ssl_context, name, DEADLINE.get().left())
        return _Stream(secure, self._tls_names)

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)

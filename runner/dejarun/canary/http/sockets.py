"""Connections that keep to one total deadline. httpx's own timeouts bound only each read."""

import socket
import ssl
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from ipaddress import ip_address
from typing import Any

import httpcore


class Deadline:
    """The time that a case has left."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return self._end - time.monotonic()

    def left(self) -> float:
        """Raises TimeoutError once there is none."""
        if (left := self.remaining) <= 0:
            raise TimeoutError
        return left

    def extend(self, seconds: float) -> None:
        """Time spent waiting our turn is not the third party's slowness."""
        self._end += seconds


DEADLINE: ContextVar[Deadline] = ContextVar("deadline")


class Network(httpcore.NetworkBackend):
    """Opens connections. A host is looked up once, so the address judged is the one used."""

    def __init__(self) -> None:
        self._sockets = httpcore.SyncBackend()
        self._lookups: dict[str, Future[list[str]]] = {}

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
                return _Stream(self._sockets.connect_tcp(address, port, deadline.left() / 3))
        return _Stream(self._sockets.connect_tcp(addresses[-1], port, deadline.left()))


def _look_up(host: str, lookup: Future[list[str]]) -> None:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        found = []
    except OSError as error:  # of this machine, such as a lack of file descriptors
        lookup.set_exception(error)
        return
    lookup.set_result(list(dict.fromkeys(str(entry[4][0]) for entry in found)))


class _Stream(httpcore.NetworkStream):
    def __init__(self, stream: httpcore.NetworkStream) -> None:
        self._stream = stream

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
        return _Stream(self._stream.start_tls(ssl_context, server_hostname, DEADLINE.get().left()))

    def close(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)

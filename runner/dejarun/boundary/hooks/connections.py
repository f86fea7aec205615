"""The socket hook, which notes where a recording connects outside any recorded call."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.http import IS_CARRIER
from dejarun.boundary.hooks.policy import needs

_MOST = 1000
_MOST_IN_A_RUN = 20

_hosts: dict[str, str] = {}  # the host name that last resolved to each IP address
_unseen: dict[int, tuple[int, str]] = {}  # each noted socket's inode and target, by descriptor


@needs("socket.connect", "socket.connect_ex", "getaddrinfo")
def patch(module: Any) -> None:
    _before(module.socket, "connect", _connecting)
    _before(module.socket, "connect_ex", _connecting)
    look_up = module.getaddrinfo

    @wraps(look_up)
    def remembering(host: Any, *args: Any, **kwargs: Any) -> Any:
        found = look_up(host, *args, **kwargs)
        with suppress(Exception):
            if len(_hosts) > _MOST:
                _hosts.clear()
            _hosts.update({each[4][0]: os.fsdecode(host) for each in found})
        return found

    module.getaddrinfo = remembering


def _before(kind: type, name: str, note: Callable[..., None]) -> None:
    method = getattr(kind, name)

    @wraps(method)
    def noted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):  # recording never breaks the agent
            note(self, *args)
        return method(self, *args, **kwargs)

    setattr(kind, name, noted)


def _connecting(sock: Any, address: Any) -> None:
    if sock.type != socket.SOCK_STREAM:
        return
    if isinstance(address, tuple):
        target = f"{_hosts.get(address[0], address[0])}:{address[1]}"
    else:
        target = os.fsdecode(address)
    if _note(target):
        _unseen[sock.fileno()] = os.fstat(sock.fileno()).st_ino, target
        _watch_sends(socket.socket)
        if ssl := sys.modules.get("ssl"):
            _watch_sends(ssl.SSLSocket)


@cache
def _watch_sends(kind: Any) -> None:
    """Hook a socket class's sends, since a later run may reuse a connection that is still open."""
    for name in ("send", "sendall"):
        _before(kind, name, _sending)


def _sending(sock: Any, *data: Any) -> None:
    if (known := _unseen.get(sock.fileno())) and known[0] == os.fstat(sock.fileno()).st_ino:
        _note(known[1])


def _note(target: str) -> bool:
    scope = current_scope()
    if not (scope and scope.run.recorder and scope.run.may.go_live):
        return False
    if scope.parent or IS_CARRIER.get():
        return False
    with scope.run.lock:
        if len(scope.run.recorder.unseen) < _MOST_IN_A_RUN and not scope.run.closed:
            scope.run.recorder.unseen.add(target)
    return True

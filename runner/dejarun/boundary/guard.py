"""Stops a sealed run's code from opening a socket that no hook has seen."""

import sys
from functools import cache
from typing import Any

from dejarun.boundary.core.run import current_scope

_SENDING = frozenset({"socket.connect", "socket.sendto", "socket.sendmsg"})
_EVENTS = _SENDING | {"socket.getaddrinfo", "socket.gethostbyname"}


@cache
def install() -> None:
    """An audit hook slows the process and cannot be removed, so it waits for a replay."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    scope = current_scope()
    if scope is None or not scope.run.sealed or (scope.parent and scope.parent.is_live):
        return
    if event in _SENDING:
        address = args[1]
        if address is None:  # sent on a socket that is connected already
            return
        target = ":".join(map(str, address[:2])) if isinstance(address, tuple) else str(address)
    else:
        # Servers look up their own address, too; a client is stopped when it connects.
        target = args[0].decode() if isinstance(args[0], bytes) else args[0]
        if target in (None, "", "localhost") or ":" in target or target.replace(".", "").isdigit():
            return
    with scope.run.lock:
        scope.run.on_socket(target)

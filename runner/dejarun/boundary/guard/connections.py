"""Sockets that Python opens outside a live call: blocked in a sealed run, else reported."""

from collections.abc import Callable
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.guard import denials, effects, sandbox
from dejarun.boundary.modes.guarded import is_live

_OPEN_LATER = "Open it on first use, inside a @dejarun.tool."


def address_text(address: Any) -> str:
    return ":".join(map(str, address[:2])) if isinstance(address, tuple) else str(address)


def _sending(socket: Any, address: Any) -> None:
    if address is None:  # sent on a socket that is connected already
        return
    scope, target = current_scope(), address_text(address)
    if scope is None or is_live(scope):
        return
    if scope.run.sealed:
        with scope.run.lock:
            scope.run.on_socket(target)
    if sandbox.forbids_address(address):
        denials.of_connection(scope, target)
    else:
        effects.report(scope, target, f"a connection to {target} was opened", _OPEN_LATER)


def _looking_up(host: Any, *rest: Any) -> None:
    scope = current_scope()
    if scope is None or not scope.run.sealed or is_live(scope):
        return
    # Servers look up their own address, too; a client is stopped when it connects.
    name = host.decode() if isinstance(host, bytes) else host
    if name in (None, "", "localhost") or ":" in name or name.replace(".", "").isdigit():
        return
    with scope.run.lock:
        scope.run.on_socket(name)
    if sandbox.is_offline():
        denials.of_connection(scope, name)


HANDLERS: dict[str, Callable[..., None]] = {
    "socket.connect": _sending,
    "socket.sendto": _sending,
    "socket.sendmsg": _sending,
    "socket.getaddrinfo": _looking_up,
    "socket.gethostbyname": _looking_up,
}

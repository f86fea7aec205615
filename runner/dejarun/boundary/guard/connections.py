"""The guard's checks on Python's sockets: only a live call may connect, or send on one."""

import os
import socket
import sys
from collections.abc import Callable
from functools import cache, wraps
from threading import get_native_id
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.guard import denials, processes
from dejarun.boundary.guard.denials import Held
from dejarun.boundary.guard.descriptors import peer_of
from dejarun.boundary.guard.policy import is_address, join_address

_DEBUGGERS = ("debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle", "execnet")
# The descriptors of hooked clients' connections. Their requests are checked one by one, and between
# requests the client may still send, as when it closes TLS or acknowledges a stream.
_hooked: set[int] = set()


def prepare() -> None:
    """Wrap the methods by which sockets send.

    Sending on a connection that is open already raises no audit event.
    """
    for name in ("send", "sendall", "sendfile"):
        setattr(socket.socket, name, _checked(getattr(socket.socket, name)))
    patch_libraries()


def _checked(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def checked(sock: Any, /, *args: Any, **kwargs: Any) -> Any:
        _using(sock)
        return send(sock, *args, **kwargs)

    return checked


def _offline() -> Held | None:
    """The restrictions on the running code, if they keep it from the network."""
    code = denials.held()
    return code if code and not code.is_live else None


def _using(sock: Any) -> None:
    """Check a send on a connection that is open already."""
    code = _offline()
    if code is None or code.policy.is_off or sock.fileno() in _hooked:
        return
    if peer_of(sock) and not denials.is_called_by(*_DEBUGGERS):
        _check(code, sock.getpeername())


def _connecting(sock: Any, address: Any) -> None:
    call = scope.parent if (scope := current_scope()) else None
    is_hooked = call and call.kind in ("http", "mcp") and call.is_live
    (_hooked.add if is_hooked else _hooked.discard)(sock.fileno())
    _sending(sock, address)


def _sending(sock: Any, address: Any) -> None:
    if address is None:
        _using(sock)
        return
    if code := _offline():
        _check(code, address)
    denials.permit("connection", get_native_id())


def _check(code: Held, address: Any) -> None:
    """Refuse a connection that the running code may not make.

    What a suite lists is allowed for an import or a setup. In a run, Python code needs a tool.
    """
    if isinstance(address, tuple):
        host, port = str(address[0]), address[1] or None
        target = join_address(host, port or "*")
        is_allowed = not code.runs and code.policy.may_reach(host, port)
    else:
        target = os.fsdecode(address).replace("\0", "@")
        is_allowed = denials.is_called_by("logging", "multiprocessing") or (
            not code.runs and code.policy.may_write(os.path.realpath(target))
        )
    if not is_allowed:
        kind = "python_socket" if code.runs else "connection"
        denials.refuse(code, denials.denial(kind, target, denials.place()))


def _looking_up(host: Any, port: Any = None, *rest: Any) -> None:
    """Check the look-up of a host's name.

    A client is stopped here, where its server still has a name. Servers look up their own.
    """
    patch_libraries()
    name = host.decode() if isinstance(host, bytes) else host
    if not name or name == "localhost" or is_address(name):
        return
    if (code := _offline()) and (port or name != socket.gethostname()):
        _check(code, (name, int(port) if str(port).isdigit() else None))


def patch_libraries(*event: object) -> None:
    """Patch ssl and uvloop if they have been imported.

    It is called again at each look-up and each start of a loop, as they may be imported later.
    """
    if kind := getattr(sys.modules.get("ssl"), "SSLSocket", None):
        _patch_tls(kind)
    if kind := getattr(sys.modules.get("uvloop"), "Loop", None):
        _patch_uvloop(kind)


@cache
def _patch_tls(kind: Any) -> None:
    kind.send, kind.write = _checked(kind.send), _checked(kind.write)


@cache
def _patch_uvloop(kind: Any) -> None:
    """Guard uvloop, which connects and starts processes from C with no audit event."""
    run, run_shell = kind.subprocess_exec, kind.subprocess_shell
    connect, connect_unix = kind.create_connection, kind.create_unix_connection

    async def subprocess_exec(loop: Any, factory: Any, /, *command: Any, **options: Any) -> Any:
        processes.starting(options.get("executable"), command)
        return await run(loop, factory, *command, **options)

    async def subprocess_shell(loop: Any, factory: Any, cmd: Any, **options: Any) -> Any:
        processes.shell(cmd)
        return await run_shell(loop, factory, cmd, **options)

    async def create_connection(
        loop: Any, protocol_factory: Any, host: Any = None, port: Any = None, **options: Any
    ) -> Any:
        if host and (code := _offline()):
            _check(code, (host, port))
        if host and denials.Process.channel is not None:  # only Python's sockets get a permit
            import asyncio

            options["sock"] = await asyncio.to_thread(socket.create_connection, (host, port))
            if options.get("ssl"):
                options["server_hostname"] = options.get("server_hostname") or host
            host = port = None
        return await connect(loop, protocol_factory, host, port, **options)

    async def create_unix_connection(
        loop: Any, protocol_factory: Any, path: Any = None, **options: Any
    ) -> Any:
        if path:
            _sending(None, path)
        return await connect_unix(loop, protocol_factory, path, **options)

    kind.subprocess_exec, kind.subprocess_shell = subprocess_exec, subprocess_shell
    kind.create_connection, kind.create_unix_connection = create_connection, create_unix_connection


HANDLERS: dict[str, Callable[..., None]] = {
    "socket.connect": _connecting,
    "socket.sendto": _sending,
    "socket.sendmsg": _sending,
    "socket.getaddrinfo": _looking_up,
    "socket.gethostbyname": _looking_up,
    # An event loop sets these as it starts. CPython's source and its manual spell them differently.
    "sys.set_asyncgen_hook_firstiter": patch_libraries,
    "sys.set_asyncgen_hooks_firstiter": patch_libraries,
}

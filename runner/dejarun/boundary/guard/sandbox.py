"""The sandbox: what the kernel lets a worker do."""

import _thread
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.guard import effects, landlock
from dejarun.boundary.modes.guarded import is_live
from dejarun.results import Finding

Network = Literal["none", "model", "any"]

_DEVICES = ("/dev/null", "/dev/zero", "/dev/tty")
_DNS, _HTTPS = 53, 443
_MODEL_VARIABLE = re.compile(r"\w+_(?:BASE_URL|API_BASE|PROXY)", re.I)


class Sandbox(Struct, frozen=True):
    """What a suite's workers may do."""

    network: Network
    paths: tuple[str, ...] = ()  # writable, beside a private temporary folder
    required: bool = False


@dataclass
class _InForce:
    listed: list[str]
    temporary: str
    ports: set[int] | None  # None: any


_in_force: _InForce | None = None


def missing(why: str, *, required: bool) -> Finding:
    """For a system that has no sandbox to give."""
    if required:
        message = f"the sandbox is required, and there is none: {why}"
        remedy = 'Run it on a system that has one, or set "sandbox: true" to go on without.'
        return Finding("sandbox_unavailable", "breaking", message, remedy=remedy)
    remedy = 'Only the guard in the process applies. "sandbox: required" makes this an error.'
    return Finding("sandbox_unavailable", "notice", f"there is no sandbox: {why}", remedy=remedy)


def create_paths(sandbox: Sandbox) -> None:
    """The kernel gives rights only on what exists. A name with an extension is a file."""
    for path in sandbox.paths:
        if not os.path.exists(path):
            is_file = bool(os.path.splitext(path)[1])
            os.makedirs(os.path.dirname(path) if is_file else path, exist_ok=True)
            if is_file:
                open(path, "a").close()


@contextmanager
def confined(sandbox: Sandbox, temporary: str) -> Iterator[None]:
    """The kernel holds this thread and all that it starts, after the block too."""
    global _in_force
    listed = [os.path.realpath(path) for path in sandbox.paths]
    writable = [*listed, temporary, *filter(os.path.exists, _DEVICES)]
    ports: set[int] | None = None if sandbox.network == "any" else set()
    if sandbox.network == "model":
        landlock.restrict(writable, None)
        _open_way_for_live_calls()
        # For a model's client that is written in C, or is a program.
        ports = {_DNS, _HTTPS, *ports_of(model_urls())}
    landlock.restrict(writable, ports)
    before = os.environ.get("TMPDIR"), tempfile.tempdir
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    _in_force = _InForce(listed, os.path.realpath(temporary), ports)
    try:
        yield
    finally:
        _in_force, tempfile.tempdir = None, before[1]
        os.environ.pop("TMPDIR", None)
        os.environ.update({"TMPDIR": before[0]} if before[0] else {})


def _open_way_for_live_calls() -> None:
    """Landlock knows only ports, and the model's is not known until the agent calls it.

    So one thread keeps the network, and connects the sockets of live calls.
    """
    errands, process = SimpleQueue[Callable[[], None]](), os.getpid()

    def serve() -> None:
        while True:
            errands.get()()

    def through(connect: Callable[..., Any]) -> Callable[..., Any]:
        def method(sock: Any, address: Any) -> Any:
            if (
                os.getpid() != process
                or not forbids_address(address)
                or not is_live(current_scope())
            ):
                return connect(sock, address)
            context, done = copy_context(), SimpleQueue[Any]()

            def errand() -> None:
                try:
                    done.put(context.run(connect, sock, address))
                except BaseException as error:
                    done.put(error)

            errands.put(errand)
            if isinstance(result := done.get(), BaseException):
                raise result
            return result

        return method

    _thread.start_new_thread(serve, ())
    for name in ("connect", "connect_ex"):
        setattr(socket.socket, name, through(getattr(socket.socket, name)))


def model_urls() -> list[str]:
    """Where the environment sends a model's client."""
    return [value for name, value in os.environ.items() if _MODEL_VARIABLE.fullmatch(name)]


def ports_of(urls: Iterable[str]) -> set[int]:
    ports = set()
    for url in urls:
        with suppress(ValueError):
            if default := {"http": 80, "https": _HTTPS}.get((parts := urlsplit(url)).scheme):
                ports.add(parts.port or default)
    return ports


def is_on() -> bool:
    return _in_force is not None


def lists(path: str) -> bool:
    """Whether the suite says that this may be written."""
    return bool(_in_force and any(effects.is_within(path, each) for each in _in_force.listed))


def forbids_path(path: str) -> bool:
    return bool(_in_force and not (lists(path) or effects.is_within(path, _in_force.temporary)))


def forbids_address(address: Any) -> bool:
    if _in_force is None or _in_force.ports is None:
        return False
    if isinstance(address, tuple):
        return address[1] not in _in_force.ports
    return forbids_path(os.fsdecode(address))


def is_offline() -> bool:
    return _in_force is not None and _in_force.ports == set()

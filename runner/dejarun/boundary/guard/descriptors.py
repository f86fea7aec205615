"""Files and TCP connections that were open before a run, and that it wrote to.

Writing to one raises no audit event, from Python or from C, so the kernel's counts are compared.
They are read from /proc, which only Linux has.
"""

import logging
import os
import re
import socket
import stat
import struct
from contextlib import suppress
from typing import NamedTuple

from dejarun.boundary.guard import effects, files, sandbox
from dejarun.boundary.guard.connections import address_text
from dejarun.boundary.modes.guarded import GuardedRun

_FOLDER = "/proc/self/fd"
_TCP_INFO = struct.Struct("B199xQ")  # tcpi_state and tcpi_bytes_sent
_LISTENING = 10


class Descriptor(NamedTuple):
    """An open file or connection."""

    inode: int
    name: str  # its path, or its peer's address
    written: object  # changes with each write
    port: int | None = None  # the peer's
    own_port: int | None = None


def scan() -> dict[int, Descriptor]:
    found = {}
    with suppress(OSError):
        for number in map(int, os.listdir(_FOLDER)):
            if descriptor := _read(number):
                found[number] = descriptor
    # What a server in this process answers is no effect of the agent.
    serving = {each.own_port for each in found.values() if not each.name}
    return {number: each for number, each in found.items() if each.own_port not in serving}


def report_used(run: GuardedRun, before: dict[int, Descriptor]) -> None:
    if run.ran_a_tool:  # which may have used any of them
        return
    for number, was in before.items():
        now = _read(number)
        if now is None or now.inode != was.inode or now.written == was.written:
            continue
        if was.port is None and _is_data(was):
            name = effects.shown(was.name)
            what = f"{name}, which was open before the run, was written outside any tool"
            run.notice(was.name, effects.unrecorded(what))
        elif was.port and was.port not in _ports_of_live_calls(run):
            what = f"a connection to {was.name} from before the run was used outside any tool"
            run.notice(was.name, effects.unrecorded(what))


def _ports_of_live_calls(run: GuardedRun) -> set[int]:
    return sandbox.ports_of([*run.live_urls, *sandbox.model_urls()]) if run.live_urls else set()


def _is_data(file: Descriptor) -> bool:
    handlers = (reference() for reference in logging._handlerList)  # type: ignore[attr-defined]
    logs = {os.path.realpath(getattr(each, "baseFilename", "")) for each in handlers}
    for output in (1, 2):
        with suppress(OSError):
            logs.add(os.readlink(f"{_FOLDER}/{output}"))
    return file.name not in logs and files.is_lasting(file.name) and not sandbox.lists(file.name)


def _read(number: int) -> Descriptor | None:
    with suppress(OSError, struct.error):
        found = os.fstat(number)
        if stat.S_ISSOCK(found.st_mode):
            return _connection(number, found.st_ino)
        link = f"{_FOLDER}/{number}"
        # The link has the permissions that the file was opened with.
        if stat.S_ISREG(found.st_mode) and found.st_nlink and os.lstat(link).st_mode & stat.S_IWUSR:
            path = os.readlink(link)
            if not path.endswith("-shm"):  # SQLite's readers write to it too
                written = found.st_mtime_ns, found.st_size
                return Descriptor(found.st_ino, re.sub("-wal$", "", path), written)
    return None


def _connection(number: int, inode: int) -> Descriptor:
    # With SOCK_NONBLOCK, Python leaves the descriptor's own mode alone.
    view = socket.SocketType(-1, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, number)
    try:
        info = view.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        (state, sent), own_port = _TCP_INFO.unpack(info), view.getsockname()[1]
        if state == _LISTENING:
            return Descriptor(inode, "", 0, None, own_port)
        peer = view.getpeername()
        return Descriptor(inode, address_text(peer), sent, peer[1], own_port)
    finally:
        view.detach()

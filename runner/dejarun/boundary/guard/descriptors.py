"""Files, databases and native clients' connections that were open before a run began.

Writing to one raises no audit event. So while the run lasts, a decoy takes the place of its
descriptor, and whatever is found in the decoy afterwards is a denial. A confined process needs
none of this, since it could not have opened them.
"""

import gc
import io
import logging
import os
import socket
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet

from dejarun.boundary.guard import denials, files
from dejarun.boundary.guard.policy import join_address
from dejarun.boundary.modes.sealed import GuardedMode
from dejarun.common.results import Finding

# Remembered, since finding one means going through every object of the process.
_python_sockets: WeakSet[socket.socket] = WeakSet()


def peer_of(sock: Any) -> str | None:
    """The server that a socket is connected to. A pair has none, nor has a server's own end."""
    try:
        peer, own = sock.getpeername(), sock.getsockname()
    except OSError:
        return None
    if not isinstance(peer, tuple):
        return os.fsdecode(peer) or None
    # Where pairs are made of TCP sockets, as on Windows, asyncio wakes its loop through one.
    is_pair = sys.platform == "win32" and denials.is_called_by("asyncio.proactor_events")
    return None if is_pair or own[1] in _listening_ports() else join_address(*peer[:2])


def _listening_ports() -> list[int]:
    ports = []
    for number, found in _open_descriptors():
        if stat.S_ISSOCK(found.st_mode):
            with suppress(OSError), _view(number) as sock:
                address = sock.getsockname()
                is_stream = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                if is_stream and isinstance(address, tuple) and not _is_connected(sock):
                    ports.append(address[1])
    return ports


@contextmanager
def held_back(mode: GuardedMode) -> Iterator[None]:
    descriptors = dict(_open_descriptors())
    paths, peers = _in_danger(mode, descriptors)
    for known in list(_python_sockets):
        peers.pop(known.fileno(), None)
    if not (paths or peers):
        yield
        return
    with ExitStack() as stack:
        writers: dict[int, list[Any]] = {}
        for each in _objects():
            with suppress(OSError, ValueError, AttributeError):
                if isinstance(each, socket.socket):  # its sends are checked one by one
                    peers.pop(each.fileno(), None)
                    _python_sockets.add(each)
                elif not isinstance(each, io.IOBase):
                    files.guard_database(each)
                elif each.fileno() in paths and each.writable() and not _is_a_sink(each):
                    writers.setdefault(each.fileno(), []).append(each)
        if not mode.run.may.go_live:
            for number, objects in writers.items():
                stack.enter_context(_file_decoy(mode, number, paths[number], objects))
        if not mode.has_live_calls:  # else a live call may need them
            for number, peer in peers.items():
                with suppress(OSError):  # another thread may have closed it during the search
                    if os.path.samestat(os.fstat(number), descriptors[number]):
                        stack.enter_context(_socket_decoy(mode, number, peer))
        yield


def _in_danger(
    mode: GuardedMode, descriptors: dict[int, os.stat_result]
) -> tuple[dict[int, str], dict[int, str]]:
    """The paths of open files that the run may not write, and the servers of connections."""
    paths, peers, policy = {}, {}, mode.policy
    outputs = {descriptors[number].st_ino for number in (1, 2) if number in descriptors}
    for number, found in descriptors.items():
        with suppress(OSError):
            if found.st_ino in outputs:
                continue
            if stat.S_ISSOCK(found.st_mode):
                with _view(number) as sock:
                    if peer := peer_of(sock):
                        peers[number] = peer
            elif stat.S_ISREG(found.st_mode) and found.st_nlink and _is_writable(number):
                path = files.path_of(number)
                if not (policy.may_write(path) or _is_log(path)):
                    paths[number] = path
    return paths, peers


def _open_descriptors() -> Iterator[tuple[int, os.stat_result]]:
    with suppress(OSError):  # Windows has no such folder
        for number in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                yield number, os.fstat(number)


def _is_writable(number: int) -> bool:
    import fcntl

    return bool(fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR))


def _is_connected(sock: Any) -> bool:
    with suppress(OSError):
        return bool(sock.getpeername())
    return False


def _is_log(path: str) -> bool:
    handlers = (reference() for reference in logging._handlerList)  # type: ignore[attr-defined]
    return any(os.path.realpath(getattr(each, "baseFilename", "")) == path for each in handlers)


def _is_a_sink(file: Any) -> bool:
    """Whether a file may be a trace.

    Another thread may be recording, and its trace is written through a bare descriptor.
    """
    return isinstance(file, io.FileIO) and isinstance(file.name, int)


def _objects() -> list[Any]:
    """Find the open files, sockets and databases, of which Python keeps no list."""
    kinds: tuple[type, ...] = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
    kinds += (socket.socket,)
    if sqlite := sys.modules.get("_sqlite3"):
        kinds += (sqlite.Connection,)
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


@contextmanager
def _view(number: int) -> Iterator[Any]:
    # With SOCK_NONBLOCK, Python leaves the descriptor's own mode alone.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    view = socket.SocketType(-1, kind, 0, number)
    try:
        yield view
    finally:
        view.detach()


@contextmanager
def _file_decoy(mode: GuardedMode, number: int, path: str, objects: list[Any]) -> Iterator[None]:
    import shutil
    import tempfile

    def flush() -> None:
        for each in objects:
            with suppress(OSError, ValueError):
                each.flush()

    def was_used() -> bool:
        flush()
        return os.fstat(decoy.fileno()).st_mtime_ns != 0 and not mode.policy.log_or_cache(path)

    flush()
    with tempfile.TemporaryFile(buffering=0) as decoy:
        if any(each.readable() for each in objects):
            with open(path, "rb") as original:
                shutil.copyfileobj(original, decoy)
        decoy.seek(os.lseek(number, 0, os.SEEK_CUR))
        os.utime(decoy.fileno(), ns=(0, 0))
        with _swapped(mode, number, decoy.fileno(), was_used, denials.of_write(path)):
            yield


@contextmanager
def _socket_decoy(mode: GuardedMode, number: int, peer: str) -> Iterator[None]:
    def was_used() -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(far.fileno(), 1))
        return False

    near, far = socket.socketpair()
    with near, far:
        far.shutdown(socket.SHUT_WR)  # a client that waits for its answer finds the end
        far.setblocking(False)
        near.setblocking(False)
        with _swapped(mode, number, near.fileno(), was_used, denials.of_python_socket(peer)):
            yield


@contextmanager
def _swapped(
    mode: GuardedMode, number: int, decoy: int, was_used: Callable[[], bool], denial: Finding
) -> Iterator[None]:
    real, inheritable = os.dup(number), os.get_inheritable(number)
    os.dup2(decoy, number, inheritable)
    try:
        yield
    finally:
        if was_used():
            denials.add(mode, [denial])
        with suppress(OSError):
            if os.path.sameopenfile(number, decoy):  # else its owner has closed it
                os.dup2(real, number, inheritable)
        os.close(real)

"""Files, databases and native clients' connections that were open before a run began.

Writing to one raises no audit event. So while the run lasts, a decoy takes the place of its
descriptor, and whatever is found in the decoy afterwards is a denial. A confined process needs
none of this, since it could not have opened them.

Python keeps no list of its open files, and a search for them goes through every object of the
process. So it is repeated only for a file that Python may have written since the last one.
"""

import gc
import io
import logging
import os
import shutil
import socket
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

from dejarun.boundary.guard import denials, files
from dejarun.boundary.guard.denials import denial
from dejarun.boundary.guard.policy import Policy, join_address
from dejarun.boundary.modes.sealed import GuardedMode
from dejarun.common.results import Finding

_SOCKETS = "(sockets)"  # a key in `files.searched`, set once older sockets have been found
_sockets: WeakValueDictionary[int, socket.socket] = WeakValueDictionary()  # Python's own, by id


def note_socket(sock: object, *event: object) -> None:
    if isinstance(sock, socket.socket):
        _sockets[id(sock)] = sock


def peer_of(sock: Any) -> str | None:
    """Return a client socket's server, or None for a socket pair or a server's own end."""
    try:
        peer, own = sock.getpeername(), sock.getsockname()
    except OSError:
        return None
    if not isinstance(peer, tuple):
        return os.fsdecode(peer) or None
    # Where pairs are made of TCP sockets, as on Windows, asyncio wakes its loop through one.
    is_pair = sys.platform == "win32" and denials.is_called_by("asyncio.proactor_events")
    return None if is_pair or own[1] in _listening_ports() else join_address(*peer[:2])


def _listening_ports() -> Iterator[int]:
    for number, found in _open_descriptors():
        if stat.S_ISSOCK(found.st_mode):
            with suppress(OSError), _view(number) as sock:
                address = sock.getsockname()
                is_stream = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                if is_stream and isinstance(address, tuple) and not _is_connected(sock):
                    yield address[1]


@contextmanager
def held_back(mode: GuardedMode) -> Iterator[None]:
    """Put decoys in the place of the files and connections that the run must not use."""
    descriptors = dict(_open_descriptors())
    paths, peers = _in_danger(mode.policy, descriptors)
    # The thread counts, since an SQLite connection can be guarded only from its own.
    wanted: dict[str, object] = {
        path: (descriptors[number].st_ino, get_ident(), [*paths]) for number, path in paths.items()
    } | ({_SOCKETS: (0, 0, [])} if peers else {})
    writers = {}
    if any(files.searched.get(name) != state for name, state in wanted.items()):
        writers = _search()
        written = [paths[number] for number in paths.keys() & writers.keys()]
        files.searched.update({name: wanted[name] for name in wanted if name not in written})
    with ExitStack() as stack:
        if not mode.run.may.go_live:
            for number in paths.keys() & writers.keys():
                stack.enter_context(_file_decoy(mode, number, paths[number], writers[number]))
        if not mode.has_live_calls:  # otherwise a live call may need them
            for number in peers.keys() - _pythons_sockets():
                with suppress(OSError):  # another thread may have closed it meanwhile
                    if os.path.samestat(os.fstat(number), descriptors[number]):
                        stack.enter_context(_socket_decoy(mode, number, peers[number]))
        yield


def _in_danger(
    policy: Policy, descriptors: dict[int, os.stat_result]
) -> tuple[dict[int, str], dict[int, str]]:
    """Find the open files that the run may not write, and the servers of native clients."""
    paths, peers = {}, {}
    outputs = {descriptors[number].st_ino for number in (1, 2) if number in descriptors}
    checked = _pythons_sockets()
    for number, found in descriptors.items():
        with suppress(OSError):
            if found.st_ino in outputs or number in checked:
                continue
            if stat.S_ISSOCK(found.st_mode):
                with _view(number) as sock:
                    if peer := peer_of(sock):
                        peers[number] = peer
            elif stat.S_ISREG(found.st_mode) and found.st_nlink and files.is_writable(number):
                path = files.path_of(number)
                if not (policy.may_write(path) or _is_log(path)):
                    paths[number] = path
    return paths, peers


def _search() -> dict[int, list[Any]]:
    """Note Python's sockets, guard its databases, and return its writable files by descriptor."""
    writers: dict[int, list[Any]] = {}
    kinds: tuple[type, ...] = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
    kinds += (socket.socket,)
    if sqlite := sys.modules.get("_sqlite3"):
        kinds += (sqlite.Connection,)
    gc.unfreeze()  # or the objects that the program has frozen are not listed
    for each in [each for each in gc.get_objects() if issubclass(type(each), kinds)]:
        with suppress(OSError, ValueError, AttributeError):
            if isinstance(each, socket.socket):
                note_socket(each)
            elif not isinstance(each, io.IOBase):
                files.guard_database(each)
            elif each.writable() and not _is_a_sink(each):
                writers.setdefault(each.fileno(), []).append(each)
    return writers


def _pythons_sockets() -> set[int]:
    """The descriptors of Python's own sockets, whose sends are checked one by one."""
    alive = (reference() for reference in _sockets.valuerefs())  # a copy: other threads add to it
    return {sock.fileno() for sock in alive if sock is not None}


def _open_descriptors() -> Iterator[tuple[int, os.stat_result]]:
    with suppress(OSError):  # Windows has no such folder
        for number in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                yield number, os.fstat(number)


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
    return isinstance(file, io.FileIO) and isinstance(file.name, int) and file.mode == "rb+"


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
        with _swapped(mode, number, decoy.fileno(), was_used, denial("write", path)):
            yield


@contextmanager
def _socket_decoy(mode: GuardedMode, number: int, peer: str) -> Iterator[None]:
    def was_used() -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(far.fileno(), 1))
        return False

    near, far = socket.socketpair()
    with near, far:
        far.shutdown(socket.SHUT_WR)  # a client that waits for an answer gets end-of-file
        far.setblocking(False)
        near.setblocking(False)
        with _swapped(mode, number, near.fileno(), was_used, denial("python_socket", peer)):
            yield


@contextmanager
def _swapped(
    mode: GuardedMode, number: int, decoy: int, was_used: Callable[[], bool], finding: Finding
) -> Iterator[None]:
    real, inheritable = os.dup(number), os.get_inheritable(number)
    os.dup2(decoy, number, inheritable)
    try:
        yield
    finally:
        if was_used():
            denials.add(mode, [finding])
        with suppress(OSError):
            if os.path.sameopenfile(number, decoy):  # else its owner has closed it
                os.dup2(real, number, inheritable)
        os.close(real)

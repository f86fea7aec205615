"""The sandbox: a supervising process decides on each system call that could change the world.

The kernel pauses those calls, whether they come from Python, from C or from a child process. Only
the guard in the confined process knows which connections belong to a live call, so it sends a
permit just before it lets one go ahead. Denials travel back on the same channel.
"""

import errno
import os
import re
import select
import socket
import struct
from contextlib import closing, suppress
from functools import cached_property

from dejarun.boundary.guard import seccomp
from dejarun.boundary.guard.copies import Copies
from dejarun.boundary.guard.policy import Policy, join_address, resolved
from dejarun.boundary.guard.seccomp import Paused

_CURRENT_FOLDER = -100
_NO_FOLLOW = 0x100
_LONGEST_PATH = 4096
_DNS = 53
_SYSTEM_SOCKETS = re.compile(  # for looking up names and users, and for logging
    r"/dev/log$|/run/(?:nscd|systemd/(?:resolve|userdb|journal))/|/var/lib/sss/pipes/nss"
)

# Which arguments name a file: that of its folder's descriptor, and that of its path.
_Place = tuple[int | None, int | None]
_FIRST: list[_Place] = [(None, 0)]
_FIRST_AT: list[_Place] = [(0, 1)]
_CONTENT: dict[str, list[_Place]] = {  # these follow a link
    **dict.fromkeys(["open", "creat", "truncate", "chmod", "chown", "utime", "utimes"], _FIRST),
    **dict.fromkeys(["setxattr", "removexattr"], _FIRST),
    **dict.fromkeys(["openat", "fchmodat", "fchmodat2", "fchownat"], _FIRST_AT),
    **dict.fromkeys(["futimesat", "utimensat"], _FIRST_AT),
    **{name: [(0, None)] for name in ("fchmod", "fchown", "fsetxattr", "fremovexattr")},
}
_ENTRY: dict[str, list[_Place]] = {
    **dict.fromkeys(["mkdir", "mknod", "unlink", "rmdir"], _FIRST),
    **dict.fromkeys(["lchown", "lsetxattr", "lremovexattr"], _FIRST),
    **dict.fromkeys(["mkdirat", "mknodat", "unlinkat"], _FIRST_AT),
    **{name: [(None, 1), (None, 0)] for name in ("rename", "link")},
    **{name: [(2, 3), (0, 1)] for name in ("renameat", "renameat2", "linkat")},
    "symlink": [(None, 1)],
    "symlinkat": [(1, 2)],
}
_LINK_FLAGS = {"utimensat": 3, "fchmodat2": 3, "fchownat": 4}


def enter(channel: socket.socket) -> str | None:
    """Confine this process for good, once its supervisor is ready. Returns why not, if not."""
    if why := channel.recv(1024)[1:].decode():
        return why
    try:
        listener = seccomp.install()
    except OSError as error:
        channel.send(b".")
        return f"this kernel or container does not offer seccomp's listener ({error.strerror})"
    handover = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener)
    channel.sendmsg([b"."], [handover], seccomp.HANDOVER_FLAGS)
    os.close(listener)
    channel.setblocking(False)
    return None


class _ToCopy(Exception):
    """A call would write this path, in this log or cache."""


class Supervisor:
    """The parent of a confined process. If it dies, every paused call fails."""

    def __init__(self, policy: Policy, copies: Copies, channel: socket.socket, child: int) -> None:
        self._policy, self._copies, self._channel, self._child = policy, copies, channel, child
        self._permits: set[tuple[str, str]] = set()
        self._woken: set[str] = set()  # SQLite databases that a reader gave their side files

    def serve(self, stop: int | None) -> None:
        """Answer the child's paused system calls until it ends or `stop` can be read."""
        poller, ends = select.poll(), [] if stop is None else [stop]
        try:
            ends.append(os.pidfd_open(self._child))
            open(f"/proc/{self._child}/mem", "rb").close()
        except OSError as why:
            self._channel.send(f".a process may not inspect its child ({why.strerror})".encode())
            return
        self._channel.send(b".")
        if not (listeners := socket.recv_fds(self._channel, 1, 1)[1]):
            return
        self._channel.setblocking(False)
        for each in (*ends, *listeners, self._channel.fileno()):
            poller.register(each, select.POLLIN)
        while (ready := dict(poller.poll())).keys().isdisjoint(ends):
            self._take_permits()
            if ready.get(self._channel.fileno(), 0) & select.POLLHUP:
                poller.unregister(self._channel)
            if ready.get(listeners[0], 0) & select.POLLIN and (
                call := seccomp.receive(listeners[0])
            ):
                result = None
                try:
                    error = self._decide(call)
                except _ToCopy as write:
                    error, result = self._on_copy(listeners[0], call, *write.args)
                except (OSError, ValueError, OverflowError, struct.error):
                    error = errno.EACCES  # its arguments cannot be read
                seccomp.answer(listeners[0], call, error, result)

    def tidy(self) -> None:
        """Remove the side files of the databases that were read.

        A read-only connection cannot remove them, but an ordinary one does when it closes.
        """
        for database in self._woken:
            import sqlite3

            with suppress(sqlite3.Error), closing(sqlite3.connect(database, timeout=0)) as db:
                db.execute("pragma schema_version")

    def _take_permits(self) -> None:
        with suppress(OSError):
            while message := self._channel.recv(2 * _LONGEST_PATH):
                kind, _, subject = os.fsdecode(message).partition(" ")
                self._permits.add((kind, subject))

    def _deny(self, kind: str, subject: str) -> int:
        with suppress(OSError):  # the channel is full of earlier denials
            self._channel.send(os.fsencode(f"{kind} {subject}"))
        return errno.EACCES

    def _decide(self, call: Paused) -> int:
        """The error that the call fails with, or 0."""
        if call.name.startswith("exec"):
            return self._starting(call)
        if call.name == "kill":
            return self._signalling(_signed(call.arguments[0]), call.arguments[1])
        if call.name in _CONTENT or call.name in _ENTRY:
            flags = call.arguments[_LINK_FLAGS[call.name]] if call.name in _LINK_FLAGS else 0
            follow = call.name in _CONTENT and not flags & _NO_FOLLOW
            places = _CONTENT.get(call.name) or _ENTRY[call.name]
            paths = (resolved(_path(call, *place), follow=follow) for place in places)
            return next(filter(None, (self._changing(call, path) for path in paths)), 0)
        return next(filter(None, (self._sending(call, each) for each in _addresses(call))), 0)

    def _changing(self, call: Paused, path: str) -> int:
        if ("write", path) in self._permits or self._policy.may_write(path):
            return 0
        root = path if ("log", path) in self._permits else self._policy.log_or_cache(path)
        if root and not _is_database(re.sub("-(wal|shm)$", "", path)):
            raise _ToCopy(path, root)
        exists = os.path.lexists(path)
        if call.name.startswith("mkdir") and exists:
            return errno.EEXIST
        if call.name.startswith(("unlink", "rmdir")) and not exists:
            return errno.ENOENT
        # SQLite asks to write even when it only reads, and is content with less. But to read in
        # WAL mode it needs two side files, which a read-only connection adds no data to.
        if call.name.startswith("open") and _is_database(path):
            return self._deny("database", path)
        if path.endswith(("-wal", "-shm")) and _is_database(path[:-4]):
            if call.name.startswith("open") and not exists:
                self._woken.add(path[:-4])
            return 0 if call.name.startswith(("open", "fch")) else errno.EACCES
        return self._deny("write", path)

    def _on_copy(self, listener: int, call: Paused, path: str, root: str) -> tuple[int, int | None]:
        """Make the call for C code or a program, and return its error and its result."""
        try:
            if call.name.startswith("mkdir"):
                os.mkdir(self._copies.to_write(path, root))
                return 0, 0
            if call.name.startswith("open"):
                flags = _signed(call.arguments[1 if call.name == "open" else 2])
                copy = self._copies.to_write(path, root, flags)
                if self._policy.may_write(os.path.realpath(copy)):
                    opened = os.open(copy, flags | os.O_NONBLOCK, 0o600)
                    return 0, seccomp.give(listener, call, opened, flags)
        except (FileExistsError, FileNotFoundError) as error:
            return error.errno or errno.EACCES, None
        except OSError:
            pass
        return self._deny("cache", path), None

    def _sending(self, call: Paused, address: bytes) -> int:
        family = int.from_bytes(address[:2], "little")
        if family in (socket.AF_UNSPEC, socket.AF_NETLINK):
            return 0
        if call.name == "bind":
            path = _socket_file(call, address) if family == socket.AF_UNIX else ""
            return self._changing(call, path) if path else 0
        if (permit := ("connection", str(call.thread))) in self._permits:
            self._permits.remove(permit)
            return 0
        if family == socket.AF_UNIX and (path := _socket_file(call, address)):
            if not os.path.exists(path):
                return errno.ENOENT
            is_open = _SYSTEM_SOCKETS.match(path) or self._policy.may_write(path)
            return 0 if is_open else self._deny("connection", path)
        if family not in (socket.AF_INET, socket.AF_INET6):
            return self._deny("connection", "a local service")
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        port = int.from_bytes(address[2:4], "big")
        if (port == _DNS and host in self._name_servers) or self._policy.may_reach(host, port):
            return 0
        link = f"/proc/{call.thread}/fd/{call.arguments[0]}"
        if call.name == "connect" and os.getxattr(link, "system.sockprotoname").startswith(b"UDP"):
            return errno.EACCES  # no news: the C library tries this to sort a name's addresses
        return self._deny("connection", join_address(host, port))

    @cached_property
    def _name_servers(self) -> list[str]:
        with suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
            return re.findall(r"^nameserver\s+([^\s%]+)", file.read(), re.M)
        return []

    def _starting(self, call: Paused) -> int:
        path = _path(call, *(_FIRST if call.name == "execve" else _FIRST_AT)[0])
        if not os.path.exists(path):  # one try of a search along PATH
            return errno.ENOENT
        name = os.path.basename(path)
        if ("process", name) in self._permits or name in self._policy.commands:
            return 0
        # An allowed program may start others. A fork has our auxiliary vector, a program its own.
        with open(f"/proc/{call.thread}/auxv", "rb") as its, open("/proc/self/auxv", "rb") as ours:
            return 0 if its.read() != ours.read() else self._deny("process", name)

    def _signalling(self, target: int, signal: int) -> int:
        process = abs(target)
        if signal == 0 or (process and not os.path.exists(f"/proc/{process}")):
            return 0
        while process > 1:
            if (process := parent_of(process)) == os.getpid():
                return 0
        return self._deny("signal", str(target))


def parent_of(process: int) -> int:
    with open(f"/proc/{process}/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[1])


def _signed(argument: int) -> int:
    return (argument & 0x7FFFFFFF) - (argument & 0x80000000)


def _read(call: Paused, pointer: int, size: int) -> bytes:
    memory = os.open(f"/proc/{call.thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, pointer)
    finally:
        os.close(memory)


def _path(call: Paused, folder: int | None, name: int | None) -> str:
    pointer = 0 if name is None else call.arguments[name]
    text = _read(call, pointer, _LONGEST_PATH).partition(b"\0")[0] if pointer else b""
    return _seen_from(
        call, text, _CURRENT_FOLDER if folder is None else _signed(call.arguments[folder])
    )


def _seen_from(call: Paused, path: bytes, folder: int = _CURRENT_FOLDER) -> str:
    """The caller's path, spelt so that it names the same file in this process."""
    own = f"/proc/{call.thread}"
    start = f"{own}/cwd" if folder == _CURRENT_FOLDER else f"{own}/fd/{folder}"
    text = re.sub(r"^/proc/(?:thread-)?self(?=/)|^/dev(?=/fd/(?![12]$))", own, os.fsdecode(path))
    return os.path.join(start, text) if text else start


def _socket_file(call: Paused, address: bytes) -> str:
    """The path in a Unix socket's address, which is empty if the socket has no file."""
    path = address[2:].partition(b"\0")[0]
    return os.path.realpath(_seen_from(call, path)) if path else ""


def _addresses(call: Paused) -> list[bytes]:
    given = call.arguments
    if call.name in ("sendmsg", "sendmmsg"):
        count = given[2] & 0x7FF if call.name == "sendmmsg" else 1
        found = [struct.unpack("QI", _read(call, given[1] + 64 * n, 12)) for n in range(count)]
    else:
        found = [(given[4], given[5]) if call.name == "sendto" else (given[1], given[2])]
    return [_read(call, pointer, size & 0xFF) for pointer, size in found if pointer]


def _is_database(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"

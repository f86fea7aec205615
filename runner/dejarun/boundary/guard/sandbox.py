"""The sandbox: a supervising process decides on each system call that could change the world.

Linux's seccomp filter pauses those calls, whether they come from Python, from C or from a child
process, and needs no privilege. Only the guard in the confined process knows which connections
belong to a live call, so it sends a permit just before it lets one go ahead. Denials travel back on
the same channel.
"""

import errno
import os
import re
import select
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import NamedTuple

from dejarun.boundary.guard.files import Copies
from dejarun.boundary.guard.policy import WRITING, Policy, join_address, resolved

# A sendmsg with exactly these flags is allowed, so that the filter's descriptor can be passed on.
_HANDOVER_FLAGS = 0x4084

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column, and AUDIT_ARCH
_SECCOMP = (317, 277)

# A file is named by two arguments: the descriptor of its folder, and its path.
_Place = tuple[int | None, int | None]
_PATH: list[_Place] = [(None, 0)]
_AT: list[_Place] = [(0, 1)]
_DESCRIPTOR: list[_Place] = [(0, None)]
# The calls that are paused: their numbers on x86-64 and on Arm64, and the files that they name.
_Calls = dict[str, tuple[int, int | None, list[_Place]]]
_FOLLOWING_LINKS: _Calls = {
    "open": (2, None, _PATH),
    "openat": (257, 56, _AT),
    "creat": (85, None, _PATH),
    "truncate": (76, 45, _PATH),
    "chmod": (90, None, _PATH),
    "fchmod": (91, 52, _DESCRIPTOR),
    "fchmodat": (268, 53, _AT),
    "fchmodat2": (452, 452, _AT),
    "chown": (92, None, _PATH),
    "fchown": (93, 55, _DESCRIPTOR),
    "fchownat": (260, 54, _AT),
    "utime": (132, None, _PATH),
    "utimes": (235, None, _PATH),
    "futimesat": (261, None, _AT),
    "utimensat": (280, 88, _AT),
    "setxattr": (188, 5, _PATH),
    "fsetxattr": (190, 7, _DESCRIPTOR),
    "removexattr": (197, 14, _PATH),
    "fremovexattr": (199, 16, _DESCRIPTOR),
}
_PAUSED: _Calls = {
    **_FOLLOWING_LINKS,
    "mkdir": (83, None, _PATH),
    "mkdirat": (258, 34, _AT),
    "mknod": (133, None, _PATH),
    "mknodat": (259, 33, _AT),
    "unlink": (87, None, _PATH),
    "unlinkat": (263, 35, _AT),
    "rmdir": (84, None, _PATH),
    "rename": (82, None, [(None, 1), (None, 0)]),
    "renameat": (264, 38, [(2, 3), (0, 1)]),
    "renameat2": (316, 276, [(2, 3), (0, 1)]),
    "link": (86, None, [(None, 1), (None, 0)]),
    "linkat": (265, 37, [(2, 3), (0, 1)]),
    "symlink": (88, None, [(None, 1)]),
    "symlinkat": (266, 36, [(1, 2)]),
    "lchown": (94, None, _PATH),
    "lsetxattr": (189, 6, _PATH),
    "lremovexattr": (198, 15, _PATH),
    "connect": (42, 203, []),
    "bind": (49, 200, []),
    "sendto": (44, 206, []),
    "sendmsg": (46, 211, []),
    "sendmmsg": (307, 269, []),
    "execve": (59, 221, _PATH),
    "execveat": (322, 281, _AT),
    "kill": (62, 129, []),
}
_LINK_FLAGS = {"utimensat": 3, "fchmodat2": 3, "fchownat": 4}  # the argument with _NO_FOLLOW
# Calls that could bypass those above. They fail as on an old kernel, so libraries fall back.
_ABSENT = {
    "openat2": (437, 437),
    "io_uring_setup": (425, 425),
    "open_by_handle_at": (304, 265),
    "pidfd_send_signal": (424, 424),
    "pidfd_getfd": (438, 438),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "mount": (165, 40),
    "umount2": (166, 39),
}
_NEWEST_KNOWN = 462  # later calls are treated as absent, since nobody has checked them

_LOAD, _EQUALS, _ABOVE, _HAS_BITS, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _PAUSE, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_PR_SET_NO_NEW_PRIVS, _SET_FILTER = 38, 1
_NEW_LISTENER, _KEEP_SPECULATION, _IGNORE_SIGNALS = 8, 4, 32
_RECEIVE, _ANSWER, _ADD_DESCRIPTOR, _CONTINUE = 0xC0502100, 0xC0182101, 0x40182103, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CURRENT_FOLDER = -100
_NO_FOLLOW = 0x100
_LONGEST_PATH = 4096
_DNS = 53
_SYSTEM_SOCKETS = re.compile(  # for looking up names and users, and for logging
    r"/dev/log$|/run/(?:nscd|systemd/(?:resolve|userdb|journal))/|/var/lib/sss/pipes/nss"
)

_Instruction = tuple[int, int, int, int]  # code, jump if true, jump if false, operand


class Paused(NamedTuple):
    """A system call that waits for a decision."""

    id: int
    thread: int
    name: str
    arguments: list[int]


def why_unavailable() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    system = os.uname()
    if system.machine not in _MACHINES or sys.maxsize < 2**32:
        return "it needs a 64-bit x86 or Arm processor"
    major, minor = system.release.replace("-", ".").split(".")[:2]
    return None if (int(major), int(minor)) >= (5, 5) else "it needs Linux 5.5 or later"


def _install() -> int:
    """Filter this thread. Returns the descriptor on which its calls arrive. Raises OSError."""
    import ctypes

    code = b"".join(struct.pack("HBBI", *each) for each in _program())
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    number, flags = _SECCOMP[_machine()[0]], _NEW_LISTENER | _KEEP_SPECULATION
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:
        return libc("syscall", number, _SET_FILTER, flags | _IGNORE_SIGNALS, program)
    except OSError:  # that flag came with Linux 5.19
        return libc("syscall", number, _SET_FILTER, flags, program)


def libc(function: str, *arguments: int | bytes) -> int:
    import ctypes

    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _ioctl(listener: int, request: int, data: bytearray) -> int:
    import fcntl  # which Windows lacks

    return int(fcntl.ioctl(listener, request, data))


def _machine() -> tuple[int, int]:
    return _MACHINES[os.uname().machine]


def _program() -> Iterator[_Instruction]:
    column, architecture = _machine()
    absent = (_RETURN, 0, 0, _NO_SUCH_CALL)
    yield from [(_LOAD, 0, 0, _ARCHITECTURE), (_EQUALS, 1, 0, architecture), absent]
    yield from [(_LOAD, 0, 0, _NUMBER), (_ABOVE, 0, 1, _NEWEST_KNOWN), absent]
    for name, numbers in {**_PAUSED, **_ABSENT}.items():
        if isinstance(number := numbers[column], int):
            steps = [absent] if name in _ABSENT else _steps(name)
            yield from [(_EQUALS, 0, len(steps), number), *steps]
    yield (_RETURN, 0, 0, _ALLOW)


def _steps(name: str) -> list[_Instruction]:
    """The filter's instructions for one system call.

    Opening a file to read it, and sending on a connected socket, are never paused.
    """
    pause, allow = (_RETURN, 0, 0, _PAUSE), (_RETURN, 0, 0, _ALLOW)
    if name in ("open", "openat"):
        flags = _ARGUMENTS + 8 * (1 if name == "open" else 2)
        return [(_LOAD, 0, 0, flags), (_HAS_BITS, 0, 1, WRITING), pause, allow]
    if name in ("sendto", "sendmsg"):
        argument, passing = (5, 0) if name == "sendto" else (2, _HANDOVER_FLAGS)
        return [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), (_EQUALS, 1, 0, passing), pause, allow]
    return [pause]


def enter(channel: socket.socket) -> str | None:
    """Confine this process for good, once its supervisor is ready. Return why not, if it fails."""
    if why := channel.recv(1024)[1:].decode():
        return why
    try:
        listener = _install()
    except OSError as error:
        channel.send(b".")
        return f"this kernel or container does not offer seccomp's listener ({error.strerror})"
    handover = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener)
    channel.sendmsg([b"."], [handover], _HANDOVER_FLAGS)
    os.close(listener)
    channel.setblocking(False)
    return None


class Supervisor:
    """The parent of a confined process. If it dies, every paused call fails.

    A decision is None if the call may go ahead. Otherwise it is what the call returns without
    being made, which for an error is the negative of its number.
    """

    def __init__(self, policy: Policy, copies: Copies, channel: socket.socket, child: int) -> None:
        self._policy, self._copies, self._channel, self._child = policy, copies, channel, child
        self._listener = -1  # the descriptor on which paused calls arrive
        self._permits: set[tuple[str, str]] = set()
        self._woken: set[str] = set()  # SQLite databases whose side files only readers needed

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
        (self._listener,) = listeners
        self._channel.setblocking(False)
        for each in (*ends, *listeners, self._channel.fileno()):
            poller.register(each, select.POLLIN)
        while (ready := dict(poller.poll())).keys().isdisjoint(ends):
            self._take_permits()
            if ready.get(self._channel.fileno(), 0) & select.POLLHUP:
                poller.unregister(self._channel)
            if ready.get(self._listener, 0) & select.POLLIN:
                with suppress(OSError):  # its caller has gone meanwhile
                    self._answer_next()

    def _answer_next(self) -> None:
        _ioctl(self._listener, _RECEIVE, data := bytearray(_NOTIFICATION.size))
        identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(data)
        column = _machine()[0]
        name = next(name for name, numbers in _PAUSED.items() if numbers[column] == number)
        try:
            decision = self._decide(Paused(identity, thread, name, arguments))
        except (OSError, ValueError, OverflowError, struct.error):
            decision = -errno.EACCES  # its arguments cannot be read
        reply = (0, 0, _CONTINUE) if decision is None else (max(decision, 0), min(decision, 0), 0)
        _ioctl(self._listener, _ANSWER, bytearray(struct.pack("QqiI", identity, *reply)))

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
        return -errno.EACCES

    def _decide(self, call: Paused) -> int | None:
        places = _PAUSED[call.name][2]
        if call.name.startswith("exec"):
            return self._starting(call, _path(call, *places[0]))
        if call.name == "kill":
            return self._signalling(_signed(call.arguments[0]), call.arguments[1])
        if places:
            flags = call.arguments[_LINK_FLAGS[call.name]] if call.name in _LINK_FLAGS else 0
            follow = call.name in _FOLLOWING_LINKS and not flags & _NO_FOLLOW
            paths = (resolved(_path(call, *place), follow=follow) for place in places)
            decisions = (self._changing(call, path) for path in paths)
        else:
            decisions = (self._sending(call, address) for address in _addresses(call))
        return next((each for each in decisions if each is not None), None)

    def _changing(self, call: Paused, path: str) -> int | None:
        if ("write", path) in self._permits or self._policy.may_write(path):
            return None
        root = path if ("log", path) in self._permits else self._policy.log_or_cache(path)
        if root and not _is_database(re.sub("-(wal|shm)$", "", path)):
            return self._on_copy(call, path, root)
        exists = os.path.lexists(path)
        if call.name.startswith("mkdir") and exists:
            return -errno.EEXIST
        if call.name.startswith(("unlink", "rmdir")) and not exists:
            return -errno.ENOENT
        # SQLite opens a file for writing even to read it, and falls back to read-only. To read in
        # WAL mode it also needs two side files, to which a read-only connection adds no data.
        if call.name.startswith("open") and _is_database(path):
            return self._deny("database", path)
        if path.endswith(("-wal", "-shm")) and _is_database(path[:-4]):
            # An empty log may be another worker's, which cannot remove it while this one reads.
            if path.endswith("-wal") and not (exists and os.path.getsize(path)):
                self._woken.add(path[:-4])
            return None if call.name.startswith(("open", "fch")) else -errno.EACCES
        return self._deny("write", path)

    def _on_copy(self, call: Paused, path: str, root: str) -> int:
        """Run a system call from C code or a program on the copy of a log or cache."""
        try:
            if call.name.startswith("mkdir"):
                os.mkdir(self._copies.to_write(path, root))
                return 0
            if call.name.startswith("open"):
                flags = _signed(call.arguments[1 if call.name == "open" else 2])
                copy = self._copies.to_write(path, root, flags)
                if self._policy.may_write(os.path.realpath(copy)):
                    return self._give(call, os.open(copy, flags | os.O_NONBLOCK, 0o600), flags)
        except (FileExistsError, FileNotFoundError) as error:
            return -(error.errno or errno.EACCES)
        except OSError:
            pass
        return self._deny("cache", path)

    def _give(self, call: Paused, descriptor: int, flags: int) -> int:
        """Move a descriptor to the caller, and return its number there. It needs Linux 5.9."""
        request = struct.pack("QIIII", call.id, 0, descriptor, 0, flags & os.O_CLOEXEC)
        try:
            return _ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request))
        finally:
            os.close(descriptor)

    def _sending(self, call: Paused, address: bytes) -> int | None:
        family = int.from_bytes(address[:2], "little")
        if family in (socket.AF_UNSPEC, socket.AF_NETLINK):
            return None
        if call.name == "bind":
            path = _socket_file(call, address) if family == socket.AF_UNIX else ""
            return self._changing(call, path) if path else None
        if (permit := ("connection", str(call.thread))) in self._permits:
            self._permits.remove(permit)
            return None
        if family == socket.AF_UNIX and (path := _socket_file(call, address)):
            if not os.path.exists(path):
                return -errno.ENOENT
            is_open = _SYSTEM_SOCKETS.match(path) or self._policy.may_write(path)
            return None if is_open else self._deny("connection", path)
        if family not in (socket.AF_INET, socket.AF_INET6):
            return self._deny("connection", "a local service")
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        port = int.from_bytes(address[2:4], "big")
        if (port == _DNS and host in self._name_servers) or self._policy.may_reach(host, port):
            return None
        link = f"/proc/{call.thread}/fd/{call.arguments[0]}"
        if call.name == "connect" and os.getxattr(link, "system.sockprotoname").startswith(b"UDP"):
            return -errno.EACCES  # not reported: the C library does this to sort a name's addresses
        return self._deny("connection", join_address(host, port))

    @cached_property
    def _name_servers(self) -> list[str]:
        with suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
            return re.findall(r"^nameserver\s+([^\s%]+)", file.read(), re.M)
        return []

    def _starting(self, call: Paused, path: str) -> int | None:
        if not os.path.exists(path):  # one try of a search along PATH
            return -errno.ENOENT
        name = os.path.basename(path)
        if ("process", name) in self._permits or name in self._policy.commands:
            return None
        # An allowed program may start others. Unlike a fork, it has its own auxiliary vector.
        with open(f"/proc/{call.thread}/auxv", "rb") as its, open("/proc/self/auxv", "rb") as ours:
            return None if its.read() != ours.read() else self._deny("process", name)

    def _signalling(self, target: int, signal: int) -> int | None:
        process = abs(target)
        if signal == 0 or (process and not os.path.exists(f"/proc/{process}")):
            return None
        while process > 1:
            if (process := parent_of(process)) == os.getpid():
                return None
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

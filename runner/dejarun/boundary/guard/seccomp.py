"""Linux's seccomp filter, which pauses a system call until another process has decided on it.

It needs no privilege and no namespace, and it holds for every thread and process started later.
"""

import errno
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# A sendmsg with just these flags passes, so that the filter's own descriptor can be handed over.
HANDOVER_FLAGS = 0x4084
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column, and AUDIT_ARCH
_SECCOMP = (317, 277)
_PAUSED = {
    "open": (2, None),
    "openat": (257, 56),
    "creat": (85, None),
    "truncate": (76, 45),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rmdir": (84, None),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "connect": (42, 203),
    "bind": (49, 200),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "execve": (59, 221),
    "execveat": (322, 281),
    "kill": (62, 129),
}
# Ways round the calls above. They answer as an old kernel would, and libraries then fall back.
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
_NEWEST_KNOWN = 462  # any later call is absent too, since nobody has checked what it can change

_LOAD, _EQUALS, _ABOVE, _HAS_BITS, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _PAUSE, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_PR_SET_NO_NEW_PRIVS, _SET_FILTER = 38, 1
_NEW_LISTENER, _KEEP_SPECULATION, _IGNORE_SIGNALS = 8, 4, 32
_RECEIVE, _ANSWER, _ADD_DESCRIPTOR, _CONTINUE = 0xC0502100, 0xC0182101, 0x40182103, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")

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


def install() -> int:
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


def receive(listener: int) -> Paused | None:
    """Take the next paused system call, or return None if its caller has gone meanwhile."""
    import fcntl

    try:
        fcntl.ioctl(listener, _RECEIVE, data := bytearray(_NOTIFICATION.size))
    except OSError:
        return None
    identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(data)
    column = _machine()[0]
    name = next(name for name, numbers in _PAUSED.items() if numbers[column] == number)
    return Paused(identity, thread, name, arguments)


def answer(listener: int, call: Paused, error: int, result: int | None = None) -> None:
    """Answer a paused system call. With neither an error nor a result, the call goes ahead."""
    import fcntl

    goes_ahead = not error and result is None
    reply = struct.pack("QqiI", call.id, result or 0, -error, _CONTINUE if goes_ahead else 0)
    with suppress(OSError):  # the caller was killed
        fcntl.ioctl(listener, _ANSWER, reply)


def give(listener: int, call: Paused, descriptor: int, flags: int) -> int:
    """Move a descriptor to the caller, and return its number there. It needs Linux 5.9."""
    import fcntl

    request = struct.pack("QIIII", call.id, 0, descriptor, 0, flags & os.O_CLOEXEC)
    try:
        return int(fcntl.ioctl(listener, _ADD_DESCRIPTOR, bytearray(request)))
    finally:
        os.close(descriptor)


def _machine() -> tuple[int, int]:
    return _MACHINES[os.uname().machine]


def _program() -> Iterator[_Instruction]:
    column, architecture = _machine()
    absent = (_RETURN, 0, 0, _NO_SUCH_CALL)
    yield from [(_LOAD, 0, 0, _ARCHITECTURE), (_EQUALS, 1, 0, architecture), absent]
    yield from [(_LOAD, 0, 0, _NUMBER), (_ABOVE, 0, 1, _NEWEST_KNOWN), absent]
    for name, numbers in {**_PAUSED, **_ABSENT}.items():
        if (number := numbers[column]) is not None:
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
        argument, passing = (5, 0) if name == "sendto" else (2, HANDOVER_FLAGS)
        return [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), (_EQUALS, 1, 0, passing), pause, allow]
    return [pause]

"""Landlock, with which a Linux thread gives up rights for itself and for all that it starts."""

import os
import struct
import sys
from collections.abc import Iterable
from functools import cache

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # on every architecture in use
_PR_SET_NO_NEW_PRIVS = 38
_ASK_VERSION = 1
_PATH_RULE, _PORT_RULE = 1, 2

_WRITE_FILE, _TRUNCATE, _CONNECT_UNIX = 1 << 1, 1 << 14, 1 << 16
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # remove, make or move what is in it
_CONNECT_TCP, _SEND_UDP = 1 << 1, 1 << 3
_ABSTRACT_UNIX, _SIGNAL = 1 << 0, 1 << 1

# The versions of Landlock that first had each. TCP came with Linux 6.7.
_WITH_TCP, _WITH_SCOPES, _WITH_UNIX, _WITH_UDP = 4, 6, 9, 10


@cache
def why_unavailable() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        is_recent = _version() >= _WITH_TCP
    except OSError as error:
        return f"this kernel or container does not offer Landlock ({error.strerror})"
    return None if is_recent else "it needs the Landlock of Linux 6.7 or later"


def restrict(writable: Iterable[str], ports: Iterable[int] | None) -> None:
    """Write only under these paths, and connect only to these ports, unless that is None."""
    version = _version()
    on_files, on_ports, scopes = _WRITE_FILE | _TRUNCATE, 0, _SIGNAL
    if ports is not None:
        on_files |= _CONNECT_UNIX if version >= _WITH_UNIX else 0
        on_ports = _CONNECT_TCP | (_SEND_UDP if version >= _WITH_UDP else 0)
        scopes |= _ABSTRACT_UNIX
    on_folders = on_files | _CHANGE_FOLDER
    handled = struct.pack("QQQ", on_folders, on_ports, scopes if version >= _WITH_SCOPES else 0)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in writable:
            handle = os.open(path, os.O_PATH)
            try:
                rule = struct.pack("=Qi", on_folders if os.path.isdir(path) else on_files, handle)
                _call("syscall", _ADD_RULE, ruleset, _PATH_RULE, rule, 0)
            finally:
                os.close(handle)
        for port in ports or ():
            _call("syscall", _ADD_RULE, ruleset, _PORT_RULE, struct.pack("QQ", on_ports, port), 0)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _version() -> int:
    return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)


def _call(function: str, *arguments: int | bytes) -> int:
    import ctypes

    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

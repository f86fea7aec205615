"""The policy on what a replay or eval may change or reach. The guard and the sandbox share it."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import Literal

from msgspec import Struct

from dejarun.common.results import Finding, Severity
from dejarun.errors import ConfigError

Name = str | os.PathLike[str]
Names = Name | Iterable[Name]

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
LOG_OR_CACHE = re.compile(
    r"(?:^|/)(?:__pycache__|logs?|[^/]*\.log(?:\.[^/]+)?|(?:[^/]*[._-])?caches?(?:[._-][^/]+)?)(?=/|$)",
    re.I,
)
_BYTECODE = re.compile(r"[/\\]__pycache__(?:[/\\][^/\\]+\.pyc(?:\.\d+)?)?$")
_HARMLESS = re.compile(
    r"/dev/(?:null|zero|full|u?random|tty|ptmx|pts/\d+|std\w+|fd/[12]|nvidia.*|dri/.*)$"
    r"|/proc/\d+/|/memfd:"
)
_SQLITE_SIDECAR = re.compile(r"-(?:journal|wal|shm)$")
_SHARED_MEMORY = "/dev/shm"  # where multiprocessing keeps its locks


class Sandbox(Struct, frozen=True):
    """A suite's `sandbox`, `sandbox_paths`, `sandbox_hosts` and `allow_commands`."""

    mode: Literal["on", "required", "off"] = "on"
    paths: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()

    def missing(self, why: str) -> Finding:
        """The finding for a result that was made without the sandbox."""
        if self.mode == "off":
            message = "the sandbox is off, so what the agent does outside its tools can be real"
            remedy = 'To turn it on, leave out "sandbox: false" and --no-sandbox.'
        elif self.mode == "required":
            message = f"the sandbox is required, and there is none: {why}"
            remedy = 'Run it on a system that has one, or leave out "sandbox: required".'
        else:
            message = f"there is no sandbox: {why}"
            remedy = 'The guard does not see what C code does. "sandbox: required" refuses to run.'
        severity: Severity = "breaking" if self.mode == "required" else "notice"
        return Finding("sandbox_unavailable", severity, message, remedy=remedy)


class Policy:
    """A `Sandbox` as it applies to one process, with its temporary and project folders."""

    def __init__(self, sandbox: Sandbox, temporary: list[str], projects: list[str]) -> None:
        self.is_off = sandbox.mode == "off"
        self.commands = sandbox.commands
        bytecode = [sys.pycache_prefix] if sys.pycache_prefix else []
        self._listed = [os.path.realpath(path) for path in (*sandbox.paths, *bytecode)]
        self._temporary = [os.path.realpath(path) for path in (*temporary, _SHARED_MEMORY)]
        self._projects = [os.path.realpath(path) for path in projects]
        self._above = {str(up) for each in self._projects for up in PurePath(each, "_").parents}
        self._hosts = [split_address(entry) for entry in sandbox.hosts]
        self._addresses: dict[str, set[str]] = {}

    def may_write(self, path: str) -> bool:
        """Whether a write may be real. `path` is absolute, with its links resolved."""
        if self.is_off or _HARMLESS.match(path) or _BYTECODE.search(path):
            return True
        is_listed = any(is_within(_SQLITE_SIDECAR.sub("", path), each) for each in self._listed)
        return is_listed or self._is_temporary(path)

    def log_or_cache(self, path: str) -> str | None:
        """The outermost file or folder on this path that is named like a log or a cache."""
        # The names of the folders that hold the project say nothing about a file.
        above = max((each for each in self._above if is_within(path, each)), key=len, default="")
        named = LOG_OR_CACHE.search(path[len(above) :].replace(os.sep, "/"))
        caches = (value for name, value in list(os.environ.items()) if "CACHE" in name)
        roots = [*map(os.path.realpath, filter(os.path.isabs, caches))]
        roots += [path[: len(above) + named.end()]] if named else []
        holders = (each for each in roots if is_within(path, each) and each not in self._above)
        return min(holders, key=len, default=None)

    def _is_temporary(self, path: str) -> bool:
        """Whether a path is in a temporary folder.

        A project that lies in the temporary folder, as a CI checkout may, is not part of it.
        """
        holders = [each for each in self._projects if is_within(path, each)]
        return any(
            is_within(path, folder) and all(is_within(folder, project) for project in holders)
            for folder in self._temporary
        )

    def may_reach(self, host: str, port: int | None) -> bool:
        """Whether the policy allows this server.

        `host` is a name or an address. A look-up may have no port.
        """
        names = [name for name, at in self._hosts if port is None or at in ("*", str(port))]
        host = host.lower().removeprefix("::ffff:")
        return self.is_off or host in names or any(self._is_at(name, host) for name in names)

    def _is_at(self, name: str, address: str) -> bool:
        import socket

        known = self._addresses.setdefault(name, set())
        if address not in known and is_address(address):
            with suppress(OSError, UnicodeError):
                known.update(str(each[4][0]) for each in socket.getaddrinfo(name, None))
        return address in known


def sandbox_of(allow_commands: Names, sandbox_paths: Names, start: Name = ".") -> Sandbox:
    """The sandbox for these arguments of a block or a mark. Raises ConfigError."""
    commands = _names(allow_commands, 'allow_commands takes the names of programs, as in ["git"].')
    paths = _names(sandbox_paths, 'sandbox_paths takes files and folders, as in ["out"].')
    absolute = (os.path.abspath(os.path.join(start, os.path.expanduser(each))) for each in paths)
    return Sandbox(paths=tuple(absolute), commands=commands)


def _names(given: Names, complaint: str) -> tuple[str, ...]:
    try:
        return tuple(map(os.fsdecode, [given] if isinstance(given, str | os.PathLike) else given))
    except TypeError:
        raise ConfigError(complaint) from None


def split_address(entry: str) -> tuple[str, str]:
    host, _, port = entry.rpartition(":")
    return host.strip("[]").lower(), port


def join_address(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdigit()


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def resolved(path: str, *, follow: bool) -> str:
    """The file that a call changes. Removing or renaming a link does not follow it."""
    if _HARMLESS.match(path) and not path.startswith("/proc/"):
        return path
    folder, name = os.path.split(path.rstrip(os.sep) or path)
    if follow or name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)

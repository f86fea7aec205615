"""What the sandbox refused, in words. The kernel itself says only "Permission denied"."""

import errno
import os
import socket
import traceback
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from dejarun.boundary.core.run import Scope
from dejarun.boundary.guard import effects, sandbox
from dejarun.results import Finding

_NOT_WRITABLE = "Do it inside a @dejarun.tool, or list its folder under sandbox_paths."
_NO_NETWORK = 'Connect on first use, inside a @dejarun.tool. Or set "sandbox: false".'
_EITHER = "Do it inside a @dejarun.tool. If it is a write, list its folder under sandbox_paths."
_SQLITE_REFUSALS = ("SQLITE_READONLY", "SQLITE_CANTOPEN")


class _Last:
    """For errors that do not say what they are about."""

    connection: Finding | None = None
    database: str | None = None


def forget_connection() -> None:
    _Last.connection = None


def note_database(path: str) -> None:
    """SQLite's errors name no file."""
    if sandbox.forbids_path(path):
        _Last.database = path


def of_write(scope: Scope | None, path: str) -> None:
    _report(scope, path, _write(path, effects.place()))


def of_connection(scope: Scope | None, target: str) -> None:
    _Last.connection = _denied(f"a connection to {target}{effects.place()}", _NO_NETWORK)
    _report(scope, target, _Last.connection)


def _report(scope: Scope | None, subject: str, finding: Finding) -> None:
    """The kernel is about to refuse this, and the agent may swallow the error."""
    for run in effects.runs_of(scope):
        if not run.findings:
            run.findings.append(run.redacted(finding))
    if effects.is_import(scope):
        effects.note_import(subject, replace(finding, severity="notice"))


def denial(
    error: BaseException, was_recorded: Callable[[str], bool] = lambda text: False
) -> Finding | None:
    """What the sandbox refused, if that is what lies behind this error."""
    for cause in _causes(error, set()) if sandbox.is_on() else ():
        if not was_recorded(str(cause)) and (found := _denial_in(cause)):
            return found
    return None


def _denial_in(error: BaseException) -> Finding | None:
    place = effects.place(list(traceback.walk_tb(error.__traceback__))[::-1])
    said = getattr(error, "stderr", None) or ""
    said = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
    if getattr(error, "sqlite_errorname", "").startswith(_SQLITE_REFUSALS):
        path = _Last.database
        return _write(path, place) if path else None
    if isinstance(error, socket.gaierror) and sandbox.is_offline():
        return _Last.connection or _denied(f"a look-up of a host{place}", _NO_NETWORK)
    if isinstance(error, OSError) and error.errno == errno.EACCES:
        if isinstance(file := error.filename2 or error.filename, str | bytes | os.PathLike):
            path = os.path.realpath(os.fsdecode(file))
            refused = sandbox.forbids_path(path) and (
                os.access(path, os.R_OK) or not os.path.exists(path)
            )
            return _write(path, place) if refused else None
        return _Last.connection or _denied(f"a connection or a write{place}", _EITHER)
    for line in f"{said}\n{error}".splitlines():  # from a program, or a driver written in C
        if os.strerror(errno.EACCES) in line:
            return _denied(f'a connection or a write{place}: "{line.strip()}"', _EITHER)
    return None


def _write(path: str, place: str) -> Finding:
    return _denied(f"a write to {effects.shown(path)}{place}", _NOT_WRITABLE)


def _denied(what: str, remedy: str) -> Finding:
    return Finding("sandbox_denied", "breaking", f"the sandbox denied {what}", remedy=remedy)


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """The innermost first."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for inner in (error.__cause__ or error.__context__, *members):
            yield from _causes(inner, seen)
        yield error

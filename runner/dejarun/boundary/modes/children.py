"""How a replay blocks calls in its child processes, and learns of the calls that they blocked.

The agent may swallow the child's error, so the child also leaves a note in a file. No file exists
until then.
"""

import os
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

_VARIABLE = "DEJARUN_SEALED"
_LONGEST_NOTE = 1000


class Seal(NamedTuple):
    """What a child process must block, and the file in which it reports a blocked call."""

    notes: str  # the file's path
    writes_only: bool = False


def pass_on(seal: Seal | None) -> None:
    """Pass a seal on to the processes that this one starts from now on."""
    if seal is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = f"{os.getpid()} {seal.writes_only:d} {seal.notes}"


def inherited() -> Seal | None:
    parent, writes_only, notes = [*os.environ.get(_VARIABLE, "").split(" ", 2), "", ""][:3]
    return None if parent in ("", str(os.getpid())) else Seal(notes, writes_only == "1")


def own_notes() -> str:
    return _notes_of(os.getpid())


@cache
def _notes_of(pid: int) -> str:
    import tempfile

    try:
        return os.path.join(tempfile.gettempdir(), f"dejarun-blocked-{pid}-{os.urandom(12).hex()}")
    except OSError:
        return ""


def leave_note(notes: str, message: str) -> None:
    if notes and notes != own_notes():
        private = partial(os.open, mode=0o600)
        with suppress(OSError), open(notes, "x", encoding="utf-8", opener=private) as file:
            file.write(message)


def take_note() -> str | None:
    """Read and delete the note of the first call that a child process blocked, if there is one."""
    if not os.access(own_notes(), os.F_OK):
        return None
    try:
        with open(own_notes(), encoding="utf-8", errors="replace") as file:
            message = file.read(_LONGEST_NOTE)
        os.unlink(own_notes())
    except OSError:
        return None
    return message or "a call was blocked in a child process"

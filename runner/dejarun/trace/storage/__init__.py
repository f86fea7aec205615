"""Where traces are kept: a folder or an object store.

A location is a path or a URL, of a folder or of one trace.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from dejarun.trace.events import Trace
from dejarun.trace.reader import parse_trace, read_text, read_trace
from dejarun.trace.storage.folder import TraceFolder, append_line, checked_url, is_url, replace_file

if TYPE_CHECKING:
    from dejarun.trace.storage.remote import RemoteFolder

__all__ = ["TraceFolder", "append_mark", "open", "open_trials", "read", "rewrite", "text"]


def open(location: str | os.PathLike[str]) -> TraceFolder:
    return _remote()(location) if is_url(location) else TraceFolder(location)


def open_trials(traces: str, state: Path) -> TraceFolder:
    """Open the folder of trials' traces. It is in the object store if production's traces are."""
    return open(f"{checked_url(traces)}/trials" if is_url(traces) else state / "trials")


def text(location: str) -> str:
    return _remote().holding(location).text(location) if is_url(location) else read_text(location)


def read(location: str) -> Trace:
    return parse_trace(text(location), location) if is_url(location) else read_trace(location)


def append_mark(location: str, line: bytes) -> None:
    """Append a mark to a trace. `line` is an encoded and redacted `Mark`, with its line end."""
    append = _remote().holding(location).append_mark if is_url(location) else append_line
    append(location, line)


def rewrite(location: str, data: bytes) -> None:
    """Replace a trace with the same run and marks, redacted further."""
    replace = _remote().holding(location).rewrite if is_url(location) else replace_file
    replace(location, data)


def _remote() -> "type[RemoteFolder]":
    from dejarun.trace.storage.remote import RemoteFolder  # a folder on disk needs none of it

    return RemoteFolder

"""Where traces are kept: a folder or an object store.

A location is a path or a URL, of a folder or of one trace.
"""

import os
from pathlib import Path

from dejarun.common.files import write_atomically
from dejarun.errors import TraceError
from dejarun.trace.events import Trace
from dejarun.trace.reader import parse_trace, read_text, read_trace
from dejarun.trace.storage.folder import TraceFolder, append_line, checked_url, copies, is_url

__all__ = ["TraceFolder", "append_mark", "copies", "open", "open_trials", "read", "rewrite", "text"]


def open(location: str | os.PathLike[str]) -> TraceFolder:
    if not is_url(location):
        return TraceFolder(location)
    from dejarun.trace.storage.remote import RemoteFolder

    return RemoteFolder(location)


def open_trials(traces: str, state: Path) -> TraceFolder:
    """Open the folder of trials' traces.

    Where production traces outlive their host, so do those of trials.
    """
    return open(f"{checked_url(traces)}/trials" if is_url(traces) else state / "trials")


def text(location: str) -> str:
    if not is_url(location):
        return read_text(location)
    from dejarun.trace.storage.remote import holder

    folder, run_id = holder(location)
    return folder.text_of(run_id)


def read(location: str) -> Trace:
    return parse_trace(text(location), location) if is_url(location) else read_trace(location)


def append_mark(location: str, line: bytes) -> None:
    """Append a mark to a trace. `line` is an encoded and redacted `Mark`, with its line end."""
    if not is_url(location):
        append_line(location, line)
        return
    from dejarun.trace.storage.remote import holder

    folder, run_id = holder(location)
    folder.append_mark(run_id, line)


def rewrite(location: str, data: bytes) -> None:
    """Put the same run and its marks, redacted further, in the trace's place."""
    if is_url(location):
        from dejarun.trace.storage.remote import holder

        folder, run_id = holder(location)
        folder.rewrite(run_id, data)
        return
    try:
        times = os.stat(location)
        write_atomically(location, data)
        os.utime(location, ns=(times.st_atime_ns, times.st_mtime_ns))  # retention counts from it
    except OSError as error:
        raise TraceError(f"{location}: {error.strerror}. Redacting needs write access.") from None

"""Keeps a folder of traces within `max_disk`, however many processes record to it.

Each finished run adds its size to a total in the folder. Past the high mark, one process measures
the folder and removes traces down to the low mark, so that this is seldom needed.
"""

import math
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from dejarun.errors import TraceError
from dejarun.trace.storage.folder import TOTAL, TraceFolder, id_in_name
from dejarun.trace.storage.summary import read_ends

HIGH, LOW = 0.9, 0.8  # shares of the limit
_LEAST_GROWTH = 0.05  # the least growth between two measurements, as a share of the limit
_STILL_OPEN = 3600.0  # seconds after its last line that a run with no end may yet go on


def add(folder: TraceFolder, size: int) -> float:
    """Count a finished trace in whole blocks. The total is infinite until it has been measured."""
    block = os.statvfs(folder.location).f_frsize if hasattr(os, "statvfs") else 1
    return _change_total(folder, size + -size % (block or 1))


def _change_total(folder: TraceFolder, size: float, *, start: bool = False) -> float:
    path = os.path.join(folder.location, TOTAL)
    try:
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if start else 0), 0o600)
    except FileNotFoundError:
        return math.inf
    with _locked(descriptor, wait=True):
        text = os.read(descriptor, 20).strip()
        if not (start or text.isdigit()):
            return math.inf
        total = max(0, int(text if text.isdigit() else 0) + int(size))
        try:
            os.pwrite(descriptor, b"%-20d" % total, 0)
        except OSError:  # a full disk must not keep traces from being removed
            os.unlink(path)
    return total


def make_room(folder: TraceFolder, limit: int, keep: Collection[str]) -> list[str]:
    """Remove traces until the folder fits its limit, and return them.

    It does nothing while another process is doing so.
    """
    removed: list[str] = []
    with (
        suppress(FileNotFoundError, BlockingIOError),
        _locked(os.open(folder.location, os.O_RDONLY), wait=False),
    ):
        while True:
            before, sizes = _change_total(folder, 0, start=True), folder.sizes()
            for path in surplus(folder, sizes, limit, keep):
                with suppress(FileNotFoundError):
                    os.remove(path)
                    removed.append(path)
                del sizes[path]
            # A folder that is full of what must stay would otherwise be measured after every run.
            left = min(sum(sizes.values()), (HIGH - _LEAST_GROWTH) * limit)
            if _change_total(folder, left - before, start=True) <= HIGH * limit:
                break  # else more runs have ended meanwhile
    return removed


def surplus(
    folder: TraceFolder, sizes: dict[str, int], limit: int, keep: Collection[str]
) -> list[str]:
    """The oldest runs that did not fail, then the oldest that did. Open and kept ones stay."""
    total = sum(sizes.values())
    if total <= HIGH * limit:
        return []
    kept, failed, chosen = set(map(os.path.realpath, keep)), [], []
    watched, still_open = set(folder.policy().watched), 0
    # A name gives the start only to the second.
    for path in sorted(sizes, key=lambda path: (os.path.basename(path)[:15], _changed(path))):
        if total <= LOW * limit:
            break
        if id_in_name(path) in watched or (kept and os.path.realpath(path) in kept):
            continue
        with suppress(OSError, TraceError):
            ends = read_ends(path, with_input=False)
            if ends.end is None and _changed(path) > time.time() - _STILL_OPEN:
                still_open += sizes[path]
            elif ends.summary.status == "failed":
                failed.append(path)
            else:
                chosen.append(path)
                total -= sizes[path]
    # Failures go only if they alone are too many: an open run may yet end well, and go itself.
    total -= still_open
    for path in failed if total > HIGH * limit else ():
        if total > LOW * limit:
            chosen.append(path)
            total -= sizes[path]
    return chosen


def _changed(path: str) -> float:
    with suppress(OSError):
        return os.stat(path).st_mtime
    return 0.0


@contextmanager
def _locked(descriptor: int, *, wait: bool) -> Iterator[None]:
    import fcntl  # not on Windows, where all else here can still be imported

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough, if it was forked
        os.close(descriptor)

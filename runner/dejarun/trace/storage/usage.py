"""Keep a folder of traces within `max_disk`, however many processes record to it.

Each finished run adds its size to a total in the folder. Past the high mark, one process measures
the folder and removes traces down to the low mark, so that this is seldom needed.
"""

import math
import os
import time
from contextlib import suppress

from dejarun.common.files import locked
from dejarun.errors import TraceError
from dejarun.trace.storage.folder import TOTAL, Paths, TraceFolder
from dejarun.trace.storage.summary import read_ends

HIGH, LOW = 0.9, 0.8  # shares of the limit
_LEAST_GROWTH = 0.05  # the least growth between two measurements, as a share of the limit
_STILL_OPEN = 3600.0  # an unfinished run counts as active for this many seconds after a write


def add(folder: TraceFolder, size: int) -> float:
    """Add a trace's size to the folder's total and return that, or infinity if unmeasured."""
    block = os.statvfs(folder.location).f_frsize if hasattr(os, "statvfs") else 1
    with suppress(FileNotFoundError):
        return _change_total(folder, size + -size % (block or 1))
    return math.inf


def _change_total(folder: TraceFolder, size: float, *, start: bool = False) -> float:
    path, flags = os.path.join(folder.location, TOTAL), os.O_RDWR | (os.O_CREAT if start else 0)
    with locked(path, flags, wait=True) as descriptor:
        assert descriptor is not None
        if not ((text := os.read(descriptor, 20).strip()).isdigit() or start):
            return math.inf
        total = max(0, int(text if text.isdigit() else 0) + int(size))
        try:
            os.pwrite(descriptor, b"%-20d" % total, 0)
        except OSError:  # a full disk must not keep traces from being removed
            os.unlink(path)
    return total


def make_room(folder: TraceFolder, limit: int, keep: Paths = ()) -> list[str]:
    """Remove traces until the folder fits its limit, and return them.

    It does nothing while another process is doing so.
    """
    removed: list[str] = []
    with suppress(FileNotFoundError), locked(folder.location) as turn:
        while turn is not None:
            before, sizes = _change_total(folder, 0, start=True), folder.sizes()
            for path in surplus(folder, sizes, limit, keep):
                with suppress(FileNotFoundError):
                    os.remove(path)
                    removed.append(path)
                del sizes[path]
            # Cap the total, or a folder full of protected traces would be measured after each run.
            left = min(sum(sizes.values()), (HIGH - _LEAST_GROWTH) * limit)
            if _change_total(folder, left - before, start=True) <= HIGH * limit:
                break  # else more runs have ended meanwhile
    return removed


def surplus(folder: TraceFolder, sizes: dict[str, int], limit: int, keep: Paths) -> list[str]:
    """Choose what to remove: the oldest runs that did not fail, then the oldest that did."""
    total = sum(sizes.values())
    if total <= HIGH * limit:
        return []
    may_remove, failed, chosen, still_open = folder.removable(keep), [], [], 0
    # A name gives the start only to the second.
    for path in sorted(sizes, key=lambda path: (os.path.basename(path)[:15], _changed(path))):
        if total <= LOW * limit:
            break
        if not may_remove(os.path.basename(path)):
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
    # Remove no failure to make room for open runs, which may succeed and then be removed.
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

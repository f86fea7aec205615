"""The process that empties a spool into the store. Each spool has one at most."""

import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from dejarun.errors import BucketError, DejarunError, TraceError
from dejarun.trace.reader import parse_header
from dejarun.trace.storage.bucket import NoDriver
from dejarun.trace.storage.index import Index
from dejarun.trace.storage.remote import RemoteFolder
from dejarun.trace.storage.spool import FLUSH_SECONDS, NO_DRIVER, Spool
from dejarun.trace.storage.summary import Ends, Summary, read_ends

_POLL = 0.1
_LONGEST_PAUSE = 3.0
_BATCH = 32
_IDLE_SECONDS = 300.0  # exit when idle, so that the next uploader gets a fresh environment
_PRUNE_EVERY = 3600.0


def upload(index: Index, path: Path) -> BucketError | None:
    """Upload a trace, and only then remove its file."""
    try:
        index.upload(path.read_bytes(), _ends(path), stamp=path.name.partition(".")[0])
        path.unlink()
    except FileNotFoundError:
        pass  # dropped from a full spool
    except (TraceError, OSError):
        with suppress(FileNotFoundError):
            path.rename(path.with_suffix(".unreadable"))
    except BucketError as error:
        return error
    return None


def _ends(path: Path) -> Ends:
    try:
        return read_ends(str(path))
    except TraceError:  # damaged, as by a power cut, but worth having if it has a header
        header = parse_header(path.read_bytes().partition(b"\n")[0], str(path))
        run = Summary(header.id, header.agent, header.started, "incomplete", None, {}, str(path))
        return Ends(run, {}, None)


def _send(index: Index, spool: Spool, names: list[str]) -> tuple[int, BucketError | None]:
    """Upload these files. It returns how many went, and an error if any did not."""
    sent, error = 0, None
    for start in range(0, len(names), _BATCH):
        paths = [spool.folder / name for name in names[start : start + _BATCH]]
        errors = [each for each in index.bucket.each(partial(upload, index), paths) if each]
        sent, error = sent + len(paths) - len(errors), errors[0] if errors else error
        if len(errors) == len(paths):
            break
    return sent, error


def _prune_if_due(url: str, spool: Spool, retention: timedelta | None) -> None:
    def prune() -> None:
        with suppress(DejarunError):  # a recorder may well be allowed to write only
            RemoteFolder(url).prune_as_declared(retention, datetime.now(UTC))
        last.touch()

    last = spool.folder / "pruned"
    is_due = not last.exists() or last.stat().st_mtime < time.time() - _PRUNE_EVERY
    if is_due and "prune" not in (thread.name for thread in threading.enumerate()):
        threading.Thread(target=prune, name="prune", daemon=True).start()


def _outlive(parent: int, orphaned: threading.Event) -> None:
    """Exit shortly after the recorder has died.

    A killed recorder flushes nothing, so its uploader goes on for a moment.
    """
    while os.getppid() == parent:
        time.sleep(_POLL)
    orphaned.set()
    time.sleep(FLUSH_SECONDS)
    os._exit(0)


def serve(url: str, spool: Spool, parent: int, retention: timedelta | None) -> None:
    orphaned = threading.Event()
    threading.Thread(target=_outlive, args=(parent, orphaned), daemon=True).start()
    index, pause, last_upload = Index(url), _POLL, time.monotonic()
    while time.monotonic() < last_upload + _IDLE_SECONDS or not spool.problem():
        is_last, names = orphaned.is_set(), spool.waiting()
        if is_last and not names:
            return
        if pause > _POLL:
            random.shuffle(names)  # traces that are always refused must not hold up the rest
        sent, error = _send(index, spool, names)
        if names or pause > _POLL:
            spool.report(str(error) if error else None)
        if sent:
            last_upload = time.monotonic()
            _prune_if_due(url, spool, retention)
        elif time.monotonic() > last_upload + _IDLE_SECONDS and spool.is_empty():
            return
        pause = min(2 * pause, _LONGEST_PAUSE) if error else _POLL
        time.sleep(pause)


def main(url: str, folder: str, parent: str, retention: str) -> int:
    os.closerange(3, 2**16)  # such as the listening socket of the agent's server
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends soon after its recorder does
    spool = Spool(Path(folder))
    try:
        serve(url, spool, int(parent), timedelta(seconds=float(retention)) or None)
    except BucketError as error:
        spool.report(str(error))
        return NO_DRIVER if isinstance(error, NoDriver) else 1
    return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # without waiting for a prune

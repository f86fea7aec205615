"""Start one worker, and end it and all that it started when standard input closes.

Only the job's process holds the other end of that pipe, so it also closes on SIGKILL. A thread
inside the worker could not do this: stuck C code never lets it run.

This file is run as a script, and imports the package only in the worker.
"""

import gc
import os
import signal
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def main(tasks: int, outcomes: int, import_path: str, *confinement: str) -> None:
    """`confinement` is the worker's private temporary folder and its sandbox, if it has one."""
    if (worker := os.fork()) == 0:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        gc.disable()  # importing makes no garbage, and many objects to look through for it
        from dejarun.workers.local.child import serve

        gc.freeze()
        gc.enable()
        serve(tasks, outcomes, import_path, *confinement)
        os._exit(0)
    os.close(tasks)
    os.close(outcomes)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _adopt_orphans()
    os.read(0, 1)
    status = _end(worker)
    _end_orphans()
    if confinement:
        _remove(confinement[0])
    os._exit(status if status >= 0 else 128 - status)


def _end(worker: int) -> int:
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(worker, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def _remove(folder: str) -> None:
    """Here, since the job's process may have been killed."""
    try:
        os.rmdir(folder)
    except OSError:
        import shutil  # which takes longer than all the rest

        shutil.rmtree(folder, ignore_errors=True)


def _adopt_orphans() -> None:
    """Reaches processes that left the worker's group, as MCP servers do. Linux only."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_orphans() -> None:
    with suppress(OSError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there is no child left
            for child in _children():
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(pid))
    return children


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])

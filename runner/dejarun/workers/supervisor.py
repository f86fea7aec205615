"""Run the user's code in a child process, confined, and end all that it started.

Every command that runs an agent against a recording starts it through `supervise`. Run as a
script, this file is a worker: it stops when standard input closes. Only the job's process holds
the other end of that pipe, so it also closes on SIGKILL. A thread inside the worker could not do
this, since stuck C code never lets it run.
"""

import gc

if __name__ == "__main__":
    gc.disable()  # imports create many objects and no garbage, so collecting only wastes time

import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

import msgspec

from dejarun.boundary.guard.denials import Process
from dejarun.boundary.guard.files import Copies
from dejarun.boundary.guard.policy import LOG_OR_CACHE, Policy, Sandbox
from dejarun.boundary.guard.sandbox import Supervisor, enter, libc, parent_of, why_unavailable
from dejarun.workers.child import serve

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def supervise(
    sandbox: Sandbox | None,
    project: str,
    work: Callable[[str | None], int],
    stop: int | None = None,
    on_start: Callable[[], None] = lambda: None,
) -> int:
    """Call `work` in a child, and return its exit status once it ends or `stop` can be read.

    `work` is told why the kernel does not confine it, or None if it does. With no `sandbox`, as for
    a canary's own tools, nothing is blocked.
    """
    is_wanted = sandbox is not None and sandbox.mode != "off"
    why = why_unavailable() if is_wanted else "it is off"
    if sandbox and is_wanted:
        _create_folders(sandbox)
    temporary = _private_folder() if is_wanted else ""
    policy = Policy(sandbox or Sandbox("off"), [temporary] * is_wanted, [project, "."])
    copies = Copies(temporary)
    ours, theirs = (None, None) if why else socket.socketpair(type=socket.SOCK_SEQPACKET)

    def confined() -> int:
        if temporary:
            os.environ["TMPDIR"] = tempfile.tempdir = temporary
            Copies.current = copies
        Process.policy, Process.id = policy if sandbox else None, os.getpid()
        unconfined = enter(theirs) if theirs else why
        Process.channel = theirs.fileno() if theirs and not unconfined else None
        return work(unconfined)

    if why and stop is None:  # there is nothing to supervise
        try:
            return confined()
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # adopt orphans that leave the group, as MCP servers do
    if (child := os.fork()) == 0:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if ours:
            ours.close()
        _exit_with(confined)
    on_start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends the child its own SIGINT
    supervisor = Supervisor(policy, copies, ours, child) if ours else None
    try:
        if supervisor and theirs:
            theirs.close()
            supervisor.serve(stop)
        if stop is not None:
            os.read(stop, 1)
            for kill in (os.kill, os.killpg):
                with suppress(OSError):
                    kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        _end_orphans()
        shutil.rmtree(temporary, ignore_errors=True)
        if supervisor:
            supervisor.tidy()
    return status if status >= 0 else 128 - status


def _private_folder() -> str:
    """A temporary folder. Caches in the shared one, such as a tokenizer's, are linked into it."""
    folder, shared = os.path.realpath(tempfile.mkdtemp(prefix="dejarun-")), tempfile.gettempdir()
    with suppress(OSError):
        for name in filter(LOG_OR_CACHE.search, os.listdir(shared)):
            os.symlink(os.path.join(shared, name), os.path.join(folder, name))
    return folder


def _create_folders(sandbox: Sandbox) -> None:
    """Make the folders that `sandbox_paths` needs. A name with an extension is a file."""
    for path in sandbox.paths:
        with suppress(OSError):  # the agent will meet the same error, and can say more
            os.makedirs(os.path.dirname(path) if os.path.splitext(path)[1] else path, exist_ok=True)


def _exit_with(work: Callable[[], int]) -> None:
    """End the child process with the work's status, never returning to the code that forked it."""
    status = 1
    try:
        status = work()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(status)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            libc("prctl", option, value, 0, 0, 0)


def _end_orphans() -> None:
    with suppress(OSError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there is no child left
            for process in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with suppress(OSError, IndexError):
                    if parent_of(process) == os.getpid():
                        os.kill(process, signal.SIGKILL)
                        os.waitpid(process, 0)


def _worker(job: int, import_path: str, settings: str) -> None:
    sandbox = msgspec.json.decode(settings, type=Sandbox | None)

    def work(unconfined: str | None) -> int:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        serve(job, import_path, unconfined if sandbox else None)
        return 0

    def on_start() -> None:
        os.close(job)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)

    gc.freeze()
    gc.enable()
    os._exit(supervise(sandbox, import_path, work, 0, on_start))


if __name__ == "__main__":
    _worker(int(sys.argv[1]), *sys.argv[2:])

"""Workers that are forked from a process which has already imported dejarun and the libraries.

Each is still a new, confined process that imports the user's code afresh. Only the imports that
every worker repeats are saved. tests/workers, tests/replay and tests/cli start them in full.
"""

import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from dejarun.workers import local, supervisor

_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "DEJARUN_SEALED")


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class Parent:
    """The process that workers are forked from. It starts when the first one is wanted."""

    def __init__(self, *libraries):
        self._libraries, self._env = libraries, dict(os.environ)
        self._lock, self._process = threading.Lock(), None

    @contextmanager
    def in_use(self):
        before = local.subprocess
        local.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": self._start})
        try:
            yield
        finally:
            local.subprocess = before

    def close(self):
        if self._process:
            self._channel.close()
            self._process.wait()

    def _start(self, command, **options):
        if sys.platform != "linux" or _read_at_start(options["env"]) != _read_at_start(self._env):
            return subprocess.Popen(command, **options)
        request = {
            "arguments": [str(each) for each in command[-2:]],
            "env": options["env"],
            "cwd": os.path.abspath(options["cwd"] or "."),
        }
        (their_stdin, stdin), (status, their_status) = os.pipe(), os.pipe()
        with self._lock:
            self._process = self._process or self._launch()
            pipes = [their_stdin, their_status, *options["pass_fds"]]
            socket.send_fds(self._channel, [json.dumps(request).encode()], pipes)
        os.close(their_stdin)
        os.close(their_status)
        return _Forked(stdin, status)

    def _launch(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", __file__, *self._libraries]
            return subprocess.Popen(command, stdin=theirs, env=self._env, start_new_session=True)


class _Forked:
    """As much of `Popen` as the pool uses."""

    def __init__(self, stdin, status):
        self.stdin, self._status, self.returncode = os.fdopen(stdin, "wb"), status, None

    def wait(self):
        if self.returncode is None:
            with open(self._status) as status:
                self.returncode = int(status.read())
        return self.returncode


def _serve(libraries):
    from dejarun.evals.task import run_trial  # noqa: F401
    from dejarun.regression.case import replay_case  # noqa: F401
    from dejarun.workers.child import serve  # noqa: F401

    for name in libraries:
        importlib.import_module(name)
    gc.freeze()
    channel = socket.socket(fileno=os.dup(0))
    while True:
        request, pipes, *_ = socket.recv_fds(channel, 2**20, 4)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not request:
            break
        if os.fork() == 0:
            try:
                channel.close()
                _watch(json.loads(request), *pipes)
            finally:
                os._exit(1)
        for pipe in pipes:
            os.close(pipe)


def _watch(request, stdin, status, job):
    """Fork a worker, and write its exit status when it ends."""
    if (child := os.fork()) == 0:
        os.close(status)
        _become_worker(request, stdin, job)
    for pipe in (stdin, job):
        os.close(pipe)
    os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _become_worker(request, stdin, job):
    os.setsid()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for number, source in enumerate((stdin, nowhere, nowhere)):
        os.dup2(source, number)
    os.close(stdin)
    os.close(nowhere)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    time.tzset()
    tempfile.tempdir = None
    supervisor._worker(job, *request["arguments"])


if __name__ == "__main__":
    _serve(sys.argv[1:])

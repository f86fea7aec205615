"""Workers and commands that are forked from a process which has already imported dejarun.

Each is still a process of its own, with its own arguments, environment, signals and sandbox, and
imports the user's code afresh. Only the imports that all of them repeat are saved. A test about
how a process starts uses the fixture `new_interpreters`.
"""

import fcntl
import gc
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from importlib import import_module
from types import SimpleNamespace

# What dejarun and the tests' agents import only when they first need it.
_LIBRARIES = (
    "anyio._backends._asyncio",
    "concurrent.futures.thread",
    "encodings.idna",
    "h11",
    "httpcore",
    "httpx",
    "time_machine",
    "uvicorn.lifespan.on",
    "uvicorn.loops.auto",
    "uvicorn.protocols.http.auto",
)
_NOT_IMPORTED = ("dejarun.__main__", "dejarun.demo.", "dejarun.pytest_plugin")
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "DEJARUN_SEALED")

_parent = None  # the one in use


def start(command, **options):
    """Start a process as `subprocess.Popen` does. One that runs Python is forked, if it can be."""
    env = options.get("env") or os.environ
    is_plain = command[0] == sys.executable and not options.get("preexec_fn")
    if _parent and is_plain and _parent.suits(env):
        return _Forked(command, **options)
    return subprocess.Popen(command, **options)


class Parent:
    """The process that others are forked from. It starts when the first one is wanted."""

    def __init__(self, *libraries, address=None):
        self._libraries, self._address, self._env = libraries, address, dict(os.environ)
        self._lock, self._process = threading.Lock(), None

    @contextmanager
    def in_use(self):
        global _parent
        from dejarun.workers import local

        forking = SimpleNamespace(**vars(subprocess) | {"Popen": start})
        _parent, local.subprocess = self, forking
        try:
            yield
        finally:
            _parent, local.subprocess = None, subprocess

    def suits(self, env):
        """Whether a new interpreter with this environment would have started as this one did."""
        names = {name for name in (*env, *self._env) if name.startswith(_READ_AT_START)}
        differing = {name for name in names if env.get(name) != self._env.get(name)}
        is_customized = any(os.path.exists(f"{each}/sitecustomize.py") for each in _path(env))
        return sys.platform == "linux" and differing <= {"PYTHONPATH"} and not is_customized

    def connect(self):
        with self._lock:
            self._address = self._address or self._launch()
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect(self._address)
        return connection

    def close(self):
        if self._process:
            self._process.communicate()
            self._folder.cleanup()

    def _launch(self):
        self._folder = tempfile.TemporaryDirectory()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(os.path.join(self._folder.name, "parent"))
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(listener.fileno()), *self._libraries],
                stdin=subprocess.PIPE,  # it ends when this closes
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=self._env,
                start_new_session=True,
            )
            return listener.getsockname()


class _Forked(subprocess.Popen):
    """A process whose id and exit status come from the parent, since it is not our child."""

    def _execute_child(self, command, program, before, close, passed, cwd, env, *options):
        stdin, _, _, stdout, _, stderr = pipes = options[3:9]
        files = {n: n if file == -1 else file for n, file in enumerate((stdin, stdout, stderr))}
        files |= {number: number for number in passed}
        request = {
            "arguments": [os.fspath(each) for each in command[1:]],
            "env": {name: os.fspath(value) for name, value in (env or os.environ).items()},
            "cwd": os.path.abspath(cwd or "."),
            "numbers": list(files),
        }
        self._connection, self._reading = _parent.connect(), threading.Lock()
        socket.send_fds(self._connection, [json.dumps(request).encode()], list(files.values()))
        self._close_pipe_fds(*pipes)
        self.pid = int(self._connection.recv(32))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if not self._reading.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            raise subprocess.TimeoutExpired(self.args, timeout)
        try:
            if self.returncode is None:
                self._connection.settimeout(timeout and max(timeout, 0))
                self.returncode = int(self._connection.recv(32))
                self._connection.close()
        except (TimeoutError, BlockingIOError):
            raise subprocess.TimeoutExpired(self.args, timeout) from None
        finally:
            self._reading.release()
        return self.returncode


def _path(env):
    return filter(None, env.get("PYTHONPATH", "").split(os.pathsep))


def _import_everything(libraries):
    import dejarun

    gc.disable()
    sys.modules["pytest"] = None  # or time_machine would import it
    for name in (*_LIBRARIES, *libraries):
        import_module(name)
    for module in pkgutil.walk_packages(dejarun.__path__, "dejarun."):
        if not module.name.startswith(_NOT_IMPORTED):
            with suppress(ImportError):  # it needs an extra
                import_module(module.name)
    del sys.modules["pytest"]
    gc.freeze()
    gc.enable()


def _serve(listener):
    """Fork for each request, and report each exit. This returns only in the forked process."""
    connections = {}
    exited, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while 0 not in (ready := select.select([0, exited, listener], [], [])[0]):
        if exited in ready:
            os.read(exited, 4096)
            while connections and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with connections.pop(ended[0]) as connection, suppress(OSError):
                    connection.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            connection = listener.accept()[0]
            request, files, *_ = socket.recv_fds(connection, 2**20, 16)
            if not request:  # its sender was killed
                connection.close()
                continue
            if (child := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.close(exited)
                os.close(wakeup)
                for each in (listener, *connections.values()):
                    each.close()
                os.setsid()
                with connection, suppress(OSError):  # from here on, a signal cannot be lost
                    connection.send(b"%d" % os.getpid())
                return json.loads(request), files
            connections[child] = connection
            for file in files:
                os.close(file)
    os._exit(0)


def _take_over(request, files):
    """Give this process the files, folder and environment that were asked for."""
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["numbers"]) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(aside, request["numbers"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:0] = map(os.path.abspath, _path(os.environ))
    time.tzset()
    tempfile.tempdir = None


def _run(arguments):
    """Do what `python` does with these arguments."""
    if arguments[0] == "-P":
        del arguments[0]
    else:
        sys.path.insert(0, "" if arguments[0] in ("-c", "-m") else os.path.dirname(arguments[0]))
    match arguments:
        case ["-c", source, *rest]:
            sys.argv[:] = ["-c", *rest]
            main = sys.modules["__main__"] = type(sys)("__main__")
            exec(compile(source, "<string>", "exec"), vars(main))
        case ["-m", module, *rest]:
            sys.argv[:] = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case _:
            sys.argv[:] = arguments
            runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _import_everything(sys.argv[2:])
    _listener = socket.socket(fileno=int(sys.argv[1]))
    _address = _listener.getsockname()
    _request, _files = _serve(_listener)
    _take_over(_request, _files)
    with Parent(address=_address).in_use():  # for the workers of a daemon
        _run(_request["arguments"])

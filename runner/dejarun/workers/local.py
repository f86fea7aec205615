"""Worker processes on this machine, which are kept for one run of a job."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from queue import LifoQueue
from threading import Lock
from typing import Any

import msgspec
from msgspec.structs import replace

from dejarun.boundary.guard.policy import Sandbox
from dejarun.common.durations import format_duration
from dejarun.workers import interface
from dejarun.workers.interface import STOPPED, Outcome, Task, Workers

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_START_SECONDS = 120
_LONGEST_WAIT = 2_000_000  # seconds; a socket counts its milliseconds in 32 bits
_MAX_OUTCOME_BYTES = 2**30

_Process = subprocess.Popen[bytes]
_Launch = Callable[[int], _Process]  # takes the worker's end of a socket


class LocalWorkers:
    """Opens workers on this machine, which import the user's code from one folder."""

    def __init__(self, import_path: Path, cwd: Path | None = None) -> None:
        self._import_path, self._cwd = import_path.absolute(), cwd

    def __call__(
        self,
        *,
        concurrency: int,
        env: Mapping[str, str] | None = None,
        sandbox: Sandbox | None = None,
    ) -> Workers:
        variables = {**os.environ, **(env or {})}
        settings = json.dumps(msgspec.to_builtins(sandbox))

        def launch(end: int) -> _Process:
            # What the agent prints goes nowhere: it has not been redacted.
            return subprocess.Popen(
                [sys.executable, "-P", _SUPERVISOR, str(end), self._import_path, settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[end],
                env=variables,
                cwd=self._cwd,
                start_new_session=True,
            )

        return _Pool(launch, concurrency, sandbox)


class _Pool(Workers):
    def __init__(self, launch: _Launch, concurrency: int, sandbox: Sandbox | None) -> None:
        super().__init__(concurrency, sandbox)
        is_required = sandbox is not None and sandbox.mode == "required"
        self._workers = [_Worker(launch, is_required) for _ in range(concurrency)]
        self._idle = LifoQueue[_Worker]()  # so that a process starts only if the others are busy
        for worker in self._workers:
            self._idle.put(worker)

    def run(self, task: Task) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.run(task)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        super().close()
        for worker in [self._idle.get() for _ in self._workers]:
            worker.end_process()
            self._idle.put(worker)  # so that a late task gets STOPPED, and does not wait for ever


class _Worker:
    """One worker, for one thread at a time. It starts a process whenever it has none."""

    def __init__(self, launch: _Launch, needs_sandbox: bool) -> None:
        self._launch, self._needs_sandbox = launch, needs_sandbox
        self._lock, self._is_stopped = Lock(), False
        self._process: _Process | None = None
        self._imported: set[str] = set()  # the functions that the process has ready
        self._unconfined = ""  # why it has no sandbox, if it was given one

    def run(self, task: Task) -> Outcome:
        if self._process and self._has_died():
            self.end_process()
        try:
            with self._lock:
                if self._is_stopped:
                    return STOPPED
                self._process = self._process or self._start()
        except (OSError, ValueError) as error:
            return Outcome(failure="unavailable", message=f"no worker could be started: {error}")
        if task.function not in self._imported:  # the import is not part of the task's timeout
            if (outcome := self._ask(task.function, None, _START_SECONDS)).failure:
                return outcome
            self._imported.add(task.function)
            self._unconfined = outcome.unconfined
        if self._unconfined and self._needs_sandbox:
            return Outcome(failure="no_sandbox", message=self._unconfined)
        outcome = self._ask(task.function, task.payload, task.timeout)
        return replace(outcome, unconfined=self._unconfined)

    def stop(self) -> None:
        """Abandon the running task, and take no more. Any thread may call this."""
        with self._lock, suppress(OSError):
            self._is_stopped = True
            if self._process:
                self._socket.shutdown(socket.SHUT_RDWR)

    def end_process(self) -> int:
        """End the process and all that it started, and return its exit status."""
        with self._lock:
            process, self._process, self._imported = self._process, None, set()
        if not (process and process.stdin):
            return 0
        process.stdin.close()
        with self._socket:
            return process.wait()

    def _start(self) -> _Process:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = self._launch(theirs.fileno())
            self._socket = socket.socket(fileno=ours.detach())
        return process

    def _has_died(self) -> bool:
        """Whether an idle process has ended. While it lives there is nothing to read."""
        self._socket.setblocking(False)
        try:
            self._socket.recv(1)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _ask(self, function: str, payload: Any, seconds: float) -> Outcome:
        try:
            request = interface.encode((function, payload))
        except Exception as error:
            return Outcome(failure="raised", message=f"the task could not be sent: {error}")
        try:
            outcome = self._exchange(request, seconds)
        except TimeoutError:
            limit = format_duration(timedelta(seconds=seconds))
            outcome = Outcome(failure="timeout", message=f"no result within {limit}")
        except (EOFError, OSError):
            status = self.end_process()
            return STOPPED if self._is_stopped else _crashed(_cause_of_death(status))
        except (ValueError, TypeError, RecursionError):
            outcome = _crashed("sent a result that cannot be read")
        if outcome.failure in ("timeout", "crashed"):
            self.end_process()
        return outcome

    def _exchange(self, request: bytes, seconds: float) -> Outcome:
        self._socket.settimeout(min(seconds, _LONGEST_WAIT))
        self._socket.sendall(request)
        with self._socket.makefile("rb") as incoming:
            line = incoming.readline(_MAX_OUTCOME_BYTES)
        if len(line) == _MAX_OUTCOME_BYTES:
            return _crashed(f"sent a result of over {_MAX_OUTCOME_BYTES >> 30} GiB")
        if not line.endswith(b"\n"):
            raise EOFError
        return Outcome(**interface.decode(line))


def _crashed(how: str) -> Outcome:
    return Outcome(failure="crashed", message=f"the worker {how}")


def _cause_of_death(status: int) -> str:
    if status - 128 in list(signal.Signals):
        name = signal.Signals(status - 128).name
        return f"was killed by {name}" + (", perhaps for its memory" if name == "SIGKILL" else "")
    return f"exited with status {status}"

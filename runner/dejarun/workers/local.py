"""Workers on this machine, as the job sees them: processes that are kept for one run of it."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from queue import LifoQueue
from typing import Any

import msgspec
from msgspec.structs import replace

from dejarun.boundary.guard.policy import Sandbox
from dejarun.common.durations import format_duration
from dejarun.workers import interface
from dejarun.workers.interface import STOPPED, Outcome, Task, Workers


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
        env = {**os.environ, **(env or {})}
        return _Pool(self._import_path, concurrency, env, sandbox, self._cwd)


class _Pool(Workers):
    """A pool of worker processes, which starts one when a task finds none idle."""

    def __init__(
        self,
        import_path: Path,
        concurrency: int,
        env: Mapping[str, str],
        sandbox: Sandbox | None,
        cwd: Path | None,
    ) -> None:
        super().__init__(concurrency, sandbox)
        self._import_path, self._env, self._count = import_path, env, concurrency
        self._cwd = cwd
        self._idle = LifoQueue[WorkerProcess | None]()
        for _ in range(concurrency):
            self._idle.put(None)
        self._stop, self._trigger_stop = os.pipe()
        self._closed = False

    def run(self, task: Task) -> Outcome:
        process = self._idle.get()
        try:
            if self._closed:
                return STOPPED
            if process and not process.is_ready():
                process.close()
                process = None
            try:
                process = process or WorkerProcess(
                    self._import_path, self._env, self._stop, self._sandbox, self._cwd
                )
            except (OSError, ValueError) as error:
                return Outcome(
                    failure="unavailable", message=f"no worker could be started: {error}"
                )
            return replace(process.run(task), unconfined=process.unconfined)
        finally:
            self._idle.put(process)

    def close(self) -> None:
        self._closed = True
        os.write(self._trigger_stop, b".")
        super().close()
        for process in [self._idle.get() for _ in range(self._count)]:
            if process:
                process.close()
            self._idle.put(None)  # a task that comes late is told so, and not left waiting
        os.close(self._stop)
        os.close(self._trigger_stop)


_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_START_SECONDS = 120
_MAX_OUTCOME_BYTES = 2**30


class _Lost(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class WorkerProcess:
    """A worker process, for one thread. It gives up its task as soon as `stop` can be read."""

    def __init__(
        self,
        import_path: Path,
        env: Mapping[str, str],
        stop: int,
        sandbox: Sandbox | None,
        cwd: Path | None = None,
    ) -> None:
        with ExitStack() as theirs, ExitStack() as ours:
            settings = json.dumps(msgspec.to_builtins(sandbox))
            their_tasks, self._tasks = _pipe(theirs, ours)
            self._outcomes, their_outcomes = _pipe(ours, theirs)
            pipes = (their_tasks, their_outcomes)
            # What the agent prints goes nowhere: it has not been redacted.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", _SUPERVISOR, *map(str, pipes), import_path, settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=pipes,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
            self._pipes = ours.pop_all()
        os.set_blocking(self._tasks, False)
        self._stop = stop
        self._readable = _poller(self._outcomes, select.POLLIN, stop)
        self._writable = _poller(self._tasks, select.POLLOUT, stop)
        self._imported: set[str] = set()
        self._is_sandbox_required = sandbox is not None and sandbox.mode == "required"
        self.unconfined = ""  # why it has no sandbox, if it was given one

    def is_ready(self) -> bool:
        """Whether the worker is still alive.

        An idle worker has nothing to say, so anything to read means that it has died.
        """
        return self._supervisor.returncode is None and not self._readable.poll(0)

    def run(self, task: Task) -> Outcome:
        try:
            if task.function not in self._imported:  # off the task's clock
                if (outcome := self._ask(task.function, None, _START_SECONDS)).failure:
                    return outcome
                self._imported.add(task.function)
                self.unconfined = outcome.unconfined
            if self.unconfined and self._is_sandbox_required:
                return Outcome(failure="no_sandbox", message=self.unconfined)
            return self._ask(task.function, task.payload, task.timeout)
        except _Lost as lost:
            self.close()
            return lost.outcome
        except Exception as error:
            self.close()
            return Outcome(failure="raised", message=f"the task could not be sent: {error}")

    def close(self) -> int:
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()
        status = self._supervisor.wait()
        self._pipes.close()
        return status

    def _ask(self, function: str, payload: Any, seconds: float) -> Outcome:
        request = interface.encode((function, payload))
        deadline = time.monotonic() + seconds
        try:
            self._send(request, deadline)
            outcome = Outcome(**interface.decode(self._receive(deadline)))
        except TimeoutError:
            limit = format_duration(timedelta(seconds=seconds))
            raise _Lost(Outcome(failure="timeout", message=f"no result within {limit}")) from None
        except (EOFError, BrokenPipeError):
            raise _Lost(_crashed(_cause_of_death(self.close()))) from None
        except (ValueError, TypeError, RecursionError):
            raise _Lost(_crashed("sent a result that cannot be read")) from None
        if outcome.failure == "crashed":
            raise _Lost(outcome)
        return outcome

    def _send(self, data: bytes, deadline: float) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._tasks, rest) :]
            except BlockingIOError:
                self._wait(self._writable, deadline)

    def _receive(self, deadline: float) -> bytearray:
        line = bytearray()
        while not line.endswith(b"\n"):
            self._wait(self._readable, deadline)
            if not (chunk := os.read(self._outcomes, 2**16)):
                raise EOFError
            line += chunk
            if len(line) > _MAX_OUTCOME_BYTES:
                raise _Lost(_crashed(f"sent a result of over {_MAX_OUTCOME_BYTES >> 30} GiB"))
        return line

    def _wait(self, poller: "select.poll", deadline: float) -> None:
        # In slices, since poll() takes a 32-bit count of milliseconds.
        while not (ready := poller.poll(min(max(deadline - time.monotonic(), 0), 3600) * 1000)):
            if time.monotonic() >= deadline:
                raise TimeoutError
        if all(descriptor == self._stop for descriptor, _ in ready):
            raise _Lost(STOPPED)


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    reader.callback(os.close, read_end)
    writer.callback(os.close, write_end)
    return read_end, write_end


def _poller(pipe: int, event: int, stop: int) -> "select.poll":
    poller = select.poll()
    poller.register(pipe, event)
    poller.register(stop, select.POLLIN)
    return poller


def _crashed(how: str) -> Outcome:
    return Outcome(failure="crashed", message=f"the worker {how}")


def _cause_of_death(status: int) -> str:
    if status - 128 in list(signal.Signals):
        name = signal.Signals(status - 128).name
        return f"was killed by {name}" + (", perhaps for its memory" if name == "SIGKILL" else "")
    return f"exited with status {status}"

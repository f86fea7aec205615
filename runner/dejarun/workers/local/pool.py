"""Workers on this machine: processes that are kept for one run of a job."""

import os
from collections.abc import Mapping
from pathlib import Path
from queue import LifoQueue

from msgspec.structs import replace

from dejarun.boundary.guard.policy import Sandbox
from dejarun.workers.interface import STOPPED, Outcome, Task, Workers
from dejarun.workers.local.process import WorkerProcess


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
    """A process is started when a task finds none idle."""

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

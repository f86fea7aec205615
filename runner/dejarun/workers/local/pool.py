"""Workers on this machine: processes that are kept for one run of a job."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from queue import LifoQueue

from dejarun.workers.interface import STOPPED, Outcome, Task, Workers
from dejarun.workers.local.process import WorkerProcess


class LocalWorkers:
    """Opens workers on this machine, which import the user's code from one folder."""

    def __init__(self, import_path: Path) -> None:
        self._import_path = import_path.absolute()

    @contextmanager
    def __call__(
        self, *, concurrency: int, env: Mapping[str, str] | None = None
    ) -> Iterator[Workers]:
        with closing(_Pool(self._import_path, concurrency, {**os.environ, **(env or {})})) as pool:
            yield pool


class _Pool(Workers):
    """A process is started when a task finds none idle."""

    def __init__(self, import_path: Path, concurrency: int, env: Mapping[str, str]) -> None:
        super().__init__(concurrency)
        self._import_path, self._env, self._count = import_path, env, concurrency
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
            try:
                process = self._ready(process)
            except (OSError, ValueError) as error:
                process, message = None, f"no worker could be started: {error}"
                return Outcome(failure="unavailable", message=message)
            try:
                return process.run(task)
            except Exception as error:
                process.close()
                return Outcome(failure="raised", message=f"the task could not be sent: {error}")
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

    def _ready(self, process: WorkerProcess | None) -> WorkerProcess:
        if process and process.is_ready():
            return process
        if process:
            process.close()
        return WorkerProcess(self._import_path, self._env, self._stop)

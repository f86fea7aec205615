"""Workers on this machine: processes that are kept for one run of a job."""

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from dejarun.workers.interface import Outcome, Task, Workers
from dejarun.workers.process import STOPPED, WorkerProcess


class LocalWorkers:
    def __init__(self, import_path: Path) -> None:
        self._import_path = import_path.absolute()

    @contextmanager
    def __call__(
        self, *, concurrency: int, env: Mapping[str, str] | None = None
    ) -> Iterator[Workers]:
        with closing(_Pool(self._import_path, concurrency, {**os.environ, **(env or {})})) as pool:
            yield pool


class _Pool:
    """Each thread tends one process, which it starts when it first has a task for it."""

    def __init__(self, import_path: Path, concurrency: int, env: Mapping[str, str]) -> None:
        self._import_path = import_path
        self._env = env
        self._threads = ThreadPoolExecutor(concurrency, thread_name_prefix="dejarun-worker")
        self._processes: dict[int, WorkerProcess] = {}
        self._stop, self._trigger_stop = os.pipe()
        self._closed = False

    def submit(self, task: Task) -> Future[Outcome]:
        try:
            return self._threads.submit(self._run, task)
        except RuntimeError:
            refused = Future[Outcome]()
            refused.set_result(STOPPED)
            return refused

    def close(self) -> None:
        self._closed = True
        os.write(self._trigger_stop, b".")
        self._threads.shutdown()
        for process in self._processes.values():
            process.close()
        os.close(self._stop)
        os.close(self._trigger_stop)

    def _run(self, task: Task) -> Outcome:
        if self._closed:
            return STOPPED
        try:
            process = self._own_process()
        except (OSError, ValueError) as error:
            return Outcome(failure="unavailable", message=f"no worker could be started: {error}")
        try:
            return process.run(task)
        except Exception as error:
            process.close()
            return Outcome(failure="raised", message=f"the task could not be sent: {error}")

    def _own_process(self) -> WorkerProcess:
        thread = threading.get_ident()
        if process := self._processes.get(thread):
            if process.is_ready():
                return process
            process.close()
        process = self._processes[thread] = WorkerProcess(self._import_path, self._env, self._stop)
        return process

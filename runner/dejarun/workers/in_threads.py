"""What local and remote workers share: a thread sees each task through."""

from concurrent.futures import Future, ThreadPoolExecutor

from dejarun.workers.interface import Outcome, Task
from dejarun.workers.local.process import STOPPED


class InThreads:
    def __init__(self, concurrency: int) -> None:
        self._threads = ThreadPoolExecutor(concurrency, thread_name_prefix="dejarun-worker")

    def _run(self, task: Task) -> Outcome:
        raise NotImplementedError

    def run(self, task: Task) -> Outcome:
        return self.submit(task).result()

    def submit(self, task: Task) -> Future[Outcome]:
        try:
            return self._threads.submit(self._run, task)
        except RuntimeError:
            refused = Future[Outcome]()
            refused.set_result(STOPPED)
            return refused

    def close(self) -> None:
        self._threads.shutdown()

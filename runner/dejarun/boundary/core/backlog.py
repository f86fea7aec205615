"""A run's recording work that is too long to do on the agent's event loop."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context

_MOST_BYTES = 64 * 2**20


class Backlog:
    """Steps that a thread takes in order. Only the holder of the run's lock adds one."""

    def __init__(self) -> None:
        self._steps: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._bytes = 0
        self.emptied: Future[None] | None = None  # None while there is nothing to do

    def add(self, step: Callable[[], None], size: int) -> None:
        """The step must not raise."""
        if self._bytes > _MOST_BYTES:  # the agent waits, so that memory stays bounded
            self.wait()
        with self._lock:
            self._steps.append(step)
            self._bytes += size
            if self.emptied:
                return
            self.emptied = emptied = Future[None]()
        emptied.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        thread = threading.Thread(target=self._work, args=[emptied], name="dejarun-recorder")
        try:
            Context().run(thread.start)  # in no run's context, as it is not the agent's thread
        except RuntimeError:  # no new threads while the interpreter shuts down
            self._work(emptied)

    def wait(self) -> None:
        if emptied := self.emptied:
            emptied.result()

    def _work(self, emptied: "Future[None]") -> None:
        while step := self._next():
            step()
        emptied.set_result(None)

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._steps:
                return self._steps.popleft()
            self.emptied, self._bytes = None, 0
            return None

"""Queues of deferred recording work, and the background thread that runs them."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context

from dejarun.errors import raise_if_interrupted

MOST_BYTES = 128 * 2**20  # in all the queues of the process
_OVERHEAD = 1000  # bytes, for the objects around a step's data

Step = Callable[[], None]

_lock = threading.RLock()
_waiting: dict["Queue", None] = {}  # the queues that the thread serves in turn
_bytes = 0
_thread: threading.Thread | None = None


class Queue:
    """One run's steps, in order. A step stays in `steps` until it is done."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.steps: deque[tuple[Step, int]] = deque()
        self.size = 0
        self._turn, self._is_busy = threading.RLock(), False
        self._process = _waiting  # replaced by a fork, so a child skips its parent's work

    def add(self, step: Step, size: int) -> None:
        self._count(size + _OVERHEAD)
        self.steps.append((step, size + _OVERHEAD))

    def drain(self) -> None:
        """Run all the steps on this thread."""
        while self._take_one():
            pass

    def drain_aside(self) -> None:
        """Hand the steps to the background thread, which keeps the process alive until done."""
        global _thread
        with _lock:
            _waiting[self] = None
            if _thread:
                return
            _thread = thread = threading.Thread(target=_work, name="dejarun-recorder", daemon=False)
        try:
            Context().run(thread.start)  # in no run's context, as it is not the agent's thread
        except RuntimeError:  # no new threads while the interpreter shuts down
            _work()

    def clear(self) -> None:
        """Drop the steps of a queue that the thread was never given."""
        self.steps.clear()
        self._count(-self.size)

    def _take_one(self) -> bool:
        if not self.steps or self._process is not _waiting:
            return False
        with self._turn:
            if self._is_busy:  # called from a step that reads its own trace
                return False
            if self.steps:
                step, size = self.steps[0]
                self._is_busy = True
                try:
                    step()
                except Exception as error:  # or every later trace would stay unwritten
                    raise_if_interrupted(error)
                finally:
                    self._is_busy = False
                    self.steps.popleft()
                    self._count(-size)
        return True

    def _count(self, size: int) -> None:
        global _bytes
        with _lock:
            self.size += size
            _bytes += size if self._process is _waiting else 0

    def __del__(self) -> None:  # its run was dropped, and never closed
        if self.size:
            self.clear()


def used() -> float:
    """The share of `MOST_BYTES` that is taken."""
    return _bytes / MOST_BYTES


def settle(name: str = "") -> None:
    """Write what is queued for the run with this id or file, or else for all."""
    with _lock:
        queues = [each for each in _waiting if name in each.run_id or each.run_id in name]
    for queue in queues:
        for _ in range(len(queue.steps)):
            queue._take_one()


def _work() -> None:
    while queues := _unfinished():
        for queue in queues:
            queue._take_one()


def _unfinished() -> list[Queue]:
    global _thread
    with _lock:
        for queue in [each for each in _waiting if not each.steps]:
            del _waiting[queue]
        if not _waiting:
            _thread = None
        return list(_waiting)


def _after_fork() -> None:
    global _lock, _waiting, _bytes, _thread
    _lock, _waiting, _bytes, _thread = threading.RLock(), {}, 0, None


atexit.register(settle)  # for runs in other exit handlers, when nothing waits for the thread
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

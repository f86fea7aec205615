"""A Celery worker on a thread, which passes each ticket's id to a function."""

import os
from collections.abc import Callable, Set
from contextlib import suppress
from threading import Event, Thread
from typing import Any

from celery.concurrency.thread import TaskPool
from celery.worker import state

from dejarun.workers.cluster.broker import TASK, Broker
from dejarun.workers.cluster.tickets import queue_of


class _Threads(TaskPool):  # type: ignore[misc]
    """Wakes Celery's event loop when a slot comes free, which would take it up to a second."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)

    def register_with_event_loop(self, loop: Any) -> None:
        loop.add_reader(self._woken, os.read, self._woken, 4096)

    def on_apply(self, *args: Any, **options: Any) -> Any:
        result = super().on_apply(*args, **options)
        result.f.add_done_callback(lambda future: self.wake())
        return result

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake, b".")


class Consumer:
    """The Celery worker. One to a process, as Celery's state is global."""

    def __init__(self, url: str, slots: int, jobs: Set[str], take: Callable[[str], None]) -> None:
        broker = Broker(url)
        broker.set_default()

        def task(ticket: str) -> None:  # Celery would bind a method to its own object
            take(ticket)

        broker.task(task, name=TASK, shared=False)
        self.ready = Event()
        self._jobs = jobs
        self._worker = broker.WorkController(
            pool_cls=_Threads,
            concurrency=slots,
            queues=[queue_of(job) for job in jobs],
            ready_callback=lambda consumer: self.ready.set(),
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        self._thread = Thread(target=self._worker.start, name="dejarun consumer", daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def follow(self, jobs: Set[str]) -> None:
        consumer = self._worker.consumer
        queues = consumer.app.amqp.queues
        if jobs == self._jobs or not self.ready.is_set():
            return
        for job in jobs - self._jobs:
            # Also for the next connection, in case there is none now.
            queues.select_add(queues[queue_of(job)])
            consumer.call_soon(consumer.add_task_queue, queue_of(job))
        for job in self._jobs - jobs:
            queues.deselect([queue_of(job)])
            consumer.call_soon(consumer.cancel_task_queue, queue_of(job))
        self._jobs = jobs
        self._worker.pool.wake()

    def stop(self) -> None:
        """Take no more. The thread ends once those that were taken have."""
        state.should_stop = 0  # an exit status
        self._worker.pool.wake()

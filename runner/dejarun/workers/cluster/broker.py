"""Celery, set up to carry JSON to one Redis, and a worker of it on a thread.

The agent may have a Celery of its own, whose CELERY_* variables must not redirect this one.
"""

import os
import ssl
from collections.abc import Callable, Set
from contextlib import suppress
from threading import Event, Thread
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from celery import Celery
from celery.concurrency.thread import TaskPool
from celery.loaders.base import BaseLoader
from celery.worker import state

from dejarun.workers.cluster.tickets import SOCKET_SECONDS, queue_of

TASK = "dejarun.take"


class _NoConfigModule(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> None:
        return None


class Broker(Celery):  # type: ignore[misc]
    """The Celery app that queues tickets' ids."""

    def __init__(self, url: str) -> None:
        super().__init__(
            "dejarun", loader=_NoConfigModule, backend="disabled", fixups=[], set_as_current=False
        )
        parts = urlsplit(url)
        self._url = url.partition("?")[0]
        # Left alone, Celery does not check the server's certificate.
        tls: dict[str, Any] = {"ssl_cert_reqs": ssl.CERT_REQUIRED}
        tls |= {key: value for key, value in parse_qsl(parts.query) if key.startswith("ssl_")}
        self.conf.update(
            accept_content=["json"],
            task_serializer="json",
            task_ignore_result=True,
            task_publish_retry=False,
            broker_use_ssl=tls if parts.scheme == "rediss" else None,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            broker_transport_options={
                "socket_timeout": SOCKET_SECONDS,
                "socket_connect_timeout": SOCKET_SECONDS,
                # The agent's own Celery may use the same Redis.
                "unacked_key": "dejarun:unacked",
                "unacked_index_key": "dejarun:unacked_index",
                "unacked_mutex_key": "dejarun:unacked_mutex",
            },
            worker_disable_prefetch=True,  # a task waits for any free slot, not behind a busy one
            worker_enable_prefetch_count_reduction=False,
            worker_enable_remote_control=False,
        )

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(self._url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self._url, **options)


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

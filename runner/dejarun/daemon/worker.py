"""A cluster worker's main loop: it takes tasks, follows the configuration, and drains."""

import logging
import os
import socket
import time
from collections import deque
from contextlib import closing
from pathlib import Path
from threading import Lock

from redis import RedisError

from dejarun.common.text import plural
from dejarun.config import Deployment
from dejarun.daemon.control import Process
from dejarun.daemon.health import log
from dejarun.errors import ConfigError, DejarunError
from dejarun.jobs import admission
from dejarun.workers.cluster import Admitted, Consumer, Slots, Ticket, Tickets

# In seconds.
_TICK = 0.5
_TO_FINISH, _TO_ABANDON = 60, 10


def run(config_path: Path | None, slots: int) -> None:
    """Run a cluster worker until SIGTERM or SIGINT. Raises ConfigError if it cannot start."""
    with closing(Process(config_path)) as process:
        url = _broker_of(process.deployment)
        with closing(Tickets(url)) as tickets:
            _Worker(process, tickets, slots).run(url)


def _broker_of(deployment: Deployment) -> str:
    if not (url := deployment.settings.broker):
        raise ConfigError(
            f'{deployment.file.name} has no "broker", so no work would come. '
            "Add the one that the daemon has, as in: broker: redis://host:6379/0"
        )
    if not (suites := admission.suites_of(deployment)):
        raise ConfigError(f"There is no suite to work on. Add one to {deployment.settings.suites}.")
    if not _served(deployment):
        unset = (text for job in suites.values() for text in admission.unset_for_worker(job))
        raise ConfigError("\n".join(unset))
    return url


def _served(deployment: Deployment) -> set[str]:
    suites = admission.suites_of(deployment)
    return {name for name, job in suites.items() if not admission.unset_for_worker(job)}


class _Worker:
    def __init__(self, process: Process, tickets: Tickets, slots: int) -> None:
        self._process, self._health = process, process.health
        self._tickets, self._count = tickets, slots
        self._slots = Slots(tickets, self._admit, slots, socket.gethostname())
        self._reading = Lock()
        self._runs = deque[str](maxlen=256)
        self._jobs = _served(process.deployment)
        self._announced = False

    def run(self, url: str) -> None:
        self._warn()
        consumer = Consumer(url, self._count, self._jobs, self._slots.take)
        try:
            while not self._process.stops:
                if not consumer.is_alive():
                    raise DejarunError("Celery has stopped. The log above says why.")
                self._tick(consumer)
                time.sleep(_TICK)
        finally:
            self._drain(consumer)
        log("stopped", "Stopped.")

    def _tick(self, consumer: Consumer) -> None:
        with self._reading:
            if self._process.must_reload():
                self._process.reload(self._adopt)
        jobs = self._jobs
        consumer.follow(jobs)
        self._slots.tidy()
        ready, address = consumer.ready.is_set(), self._tickets.address
        try:
            self._tickets.serve(jobs if ready else [])
        except RedisError as error:
            self._health.report("broker_failed", "", f"Redis at {address} cannot be used: {error}")
            return
        self._health.clear("broker_failed")
        if ready and not self._announced:
            self._announced = True
            what = f"{', '.join(sorted(jobs))} from {address}, in {plural(self._count, 'slot')}"
            log("started", f"Working on {what}.", jobs=sorted(jobs), pid=os.getpid())

    def _admit(self, ticket: Ticket) -> Admitted:
        with self._reading:
            if ticket.run not in self._runs:  # the suite may have been edited a moment ago
                self._runs.append(ticket.run)
                self._process.reload(self._adopt)
                job = str(ticket.task.payload.get("job"))
                log("run_joined", f"Working on a run of {job}.", job=job)
        try:
            return admission.admit(self._process.deployment, ticket)
        except ConfigError as error:
            log("task_refused", f"A task was refused: {error}.", logging.WARNING)
            raise

    def _adopt(self, deployment: Deployment, is_news: bool) -> None:
        # Adopt it even if equal: it may be written differently, and tasks must match the text.
        self._process.deployment, self._jobs = deployment, _served(deployment)
        if is_news:
            log("reloaded", f"Reloaded the configuration: {plural(len(self._jobs), 'suite')}.")
            self._warn()

    def _warn(self) -> None:
        for name, job in admission.suites_of(self._process.deployment).items():
            for unset in admission.unset_for_worker(job):
                message = f'{unset} Until then this worker takes no part in "{name}".'
                log("config_warning", message, logging.WARNING)

    def _drain(self, consumer: Consumer) -> None:
        log("draining", "Finishing the tasks in hand. Signal again to leave them to others.")
        consumer.stop()
        for seconds in (_TO_FINISH, _TO_ABANDON):
            self._process.wait_while(consumer.is_alive, seconds)
            self._slots.abandoning.set()
        self._slots.tidy(everything=True)

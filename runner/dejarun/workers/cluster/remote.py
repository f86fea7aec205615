"""Workers on other machines, as a job sees them."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from secrets import token_hex
from threading import Event, Lock
from typing import Any, Protocol

from kombu.exceptions import KombuError
from redis import RedisError

from dejarun.boundary.guard.policy import Sandbox
from dejarun.workers import interface
from dejarun.workers.cluster.broker import TASK, Broker
from dejarun.workers.cluster.tickets import FORMAT, Ticket, Tickets, queue_of
from dejarun.workers.interface import STOPPED, Outcome, Task, Workers

# In seconds.
_LOOK = 0.25
_REMIND = 30
_LEAST_PATIENCE, _MOST_PATIENCE = 10, 120

_MOST_LOSSES = 3  # how often one task may be lost, since it may be what kills its workers


class Concealment(Protocol):
    """Swaps secrets for references on the way to the broker, and back."""

    def hide(self, value: Any) -> Any: ...

    def restore(self, value: Any) -> Any: ...


@dataclass(frozen=True)
class RemoteWorkers:
    """Opens the workers that serve one job on a broker."""

    url: str
    job: str
    env_digest: str
    secrets: Concealment

    def __call__(
        self,
        *,
        concurrency: int,
        env: Mapping[str, str] | None = None,
        sandbox: Sandbox | None = None,
    ) -> Workers:
        """Open the workers.

        `env` is not sent: each worker takes it from its own copy of the suite.
        """
        return _Pool(self, concurrency, sandbox)


class _Pool(Workers):
    """The workers of one job on a broker.

    Each thread sees one task through, so `concurrency` holds however many workers there are.
    """

    def __init__(self, remote: RemoteWorkers, concurrency: int, sandbox: Sandbox | None) -> None:
        super().__init__(concurrency, sandbox)
        self._env_digest, self._mode = remote.env_digest, sandbox.mode if sandbox else "off"
        self._job, self._secrets, self._run_id = remote.job, remote.secrets, token_hex(16)
        self._tickets, self._broker = Tickets(remote.url), Broker(remote.url)
        self._connection: Any = None
        self._sending = Lock()
        self._over = Event()
        self._why_over = STOPPED
        self._ever_served = False

    def close(self) -> None:
        self._over.set()
        super().close()
        self._hang_up()
        self._tickets.close()

    def run(self, task: Task) -> Outcome:
        if self._over.is_set():
            return self._why_over
        ticket = token_hex(16)
        try:
            hidden = Task(task.function, self._secrets.hide(task.payload), task.timeout)
            body = interface.encode(
                Ticket(FORMAT, self._run_id, self._env_digest, hidden, self._mode)
            )
            return self._see_through(ticket, body, task.timeout)
        except Exception as error:
            return Outcome(failure="raised", message=f"the task could not be sent: {error}")
        finally:
            with suppress(RedisError):
                self._tickets.withdraw(ticket)

    def _see_through(self, ticket: str, body: bytes, timeout: float) -> Outcome:
        last_hope = send_at = time.monotonic()
        was_held, losses = False, 0
        while not self._over.is_set():
            try:
                standing, now = self._tickets.still_wanted(ticket, self._job), time.monotonic()
                if standing.held:
                    was_held = True
                elif not standing.finished:
                    if was_held:
                        was_held, losses, send_at = False, losses + 1, now
                    if losses == _MOST_LOSSES:
                        message = f"the task was lost {losses} times, with its worker or with Redis"
                        return Outcome(failure="crashed", message=message)
                    if not standing.posted:  # it is new, or Redis has forgotten it
                        self._tickets.post(ticket, body)
                        send_at = now
                    # A worker may die between getting the id and holding the ticket. A spare id
                    # in the queue is harmless.
                    if standing.served and now >= send_at:
                        self._send(ticket)
                        send_at = now + min(timeout, _REMIND)
                if answer := self._tickets.outcome(ticket, _LOOK):
                    return self._read(answer)
                if standing.served or standing.held:
                    last_hope, self._ever_served = now, True
                trouble = (
                    f'no worker for "{self._job}" is alive on {self._tickets.address}. '
                    "Start one where the suite and its code are: dejarun worker"
                )
            except (RedisError, KombuError, OSError) as error:
                trouble = (
                    f"the broker at {self._tickets.address} cannot be used "
                    f'({str(error).rstrip(".")}). Check Redis, and "broker" in the configuration'
                )
                self._over.wait(_LOOK)
            if time.monotonic() - last_hope > self._patience(timeout):
                # For the whole run, or each of its tasks would wait as long again.
                self._why_over = Outcome(failure="unavailable", message=trouble)
                self._over.set()
        return self._why_over

    def _patience(self, timeout: float) -> float:
        """How long to wait for the cluster.

        It is longer once the run is under way, to sit out a restart.
        """
        longer = min(timeout, _MOST_PATIENCE) if self._ever_served else 0
        return max(longer, _LEAST_PATIENCE)

    def _send(self, ticket: str) -> None:
        with self._sending:
            try:
                self._connection = self._connection or self._broker.connection_for_write()
                self._connection.ensure_connection(max_retries=0)
                self._broker.send_task(
                    TASK,
                    [ticket],
                    queue=queue_of(self._job),
                    connection=self._connection,
                    ignore_result=True,
                )
            except Exception:
                self._hang_up()
                raise

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(RedisError, KombuError, OSError):
                connection.release()

    def _read(self, answer: bytes) -> Outcome:
        try:
            return Outcome(**self._secrets.restore(interface.decode(answer)))
        except (ValueError, TypeError):
            message = "the worker sent a result that cannot be read"
            return Outcome(failure="crashed", message=message)

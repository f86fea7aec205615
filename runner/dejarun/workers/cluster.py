"""Workers on other machines, reached through Redis.

A job posts each task as a ticket in Redis, and Celery queues only the ticket's id. A worker holds
the ticket while one of its local workers runs the task. Every key expires unless its owner keeps
renewing it, so a dead job's traces leave Redis, and a dead worker's task is seen to be free again.
"""

import os
import ssl
import time
from collections.abc import Callable, Iterable, Mapping, Set
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from threading import Event, Lock, Thread
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl, quote, urlsplit

import msgspec
from celery import Celery
from celery.concurrency.thread import TaskPool
from celery.loaders.base import BaseLoader
from celery.worker import state
from kombu.exceptions import KombuError
from msgspec import Struct
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from dejarun.boundary.guard.policy import Sandbox
from dejarun.errors import ConfigError
from dejarun.workers import interface
from dejarun.workers.interface import STOPPED, Outcome, Task, Workers
from dejarun.workers.local import LocalWorkers

FORMAT = 3
_TASK = "dejarun.take"
_MOST_LOSSES = 3  # how often one task may be lost, since it may be what kills its workers
_SPARE_PROCESSES = 2  # kept so that jobs which share a slot need not import their code again

# All of these are in seconds.
_SOCKET_SECONDS = 5
_WANTED_SECONDS, _SERVED_SECONDS, _OUTCOME_SECONDS = 15, 5, 60  # until each kind of key expires
_POLL, _REQUEUE = 0.25, 30  # how often a job polls a ticket, and how often it requeues one
_LEAST_PATIENCE, _MOST_PATIENCE = 10, 120  # how long a job waits when no worker serves it
_RENEW, _SHORTEST_HOLD, _LONGEST_HOLD = 0.5, 3, 10  # how often a hold is renewed, and its length
_IDLE = 30  # how long a worker keeps an unused process

_HOLD = """
if redis.call('exists', KEYS[1]) == 0 then return 0 end
if (redis.call('get', KEYS[2]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('set', KEYS[2], ARGV[1], 'px', ARGV[2])
return 1
"""
_FINISH = """
if redis.call('exists', KEYS[1]) == 0 then return 0 end
redis.call('rpush', KEYS[3], ARGV[1])
redis.call('expire', KEYS[3], ARGV[2])
return redis.call('del', KEYS[1], KEYS[2])
"""


class Ticket(Struct):
    """A task, as it waits in Redis."""

    format: int
    run: str  # only tasks of the same run may share a process
    env: str  # a digest of the suite's "env", which the worker's copy must match
    task: Task
    sandbox: str = "on"  # only the mode; the rules come from the worker's copy of the suite


class Standing(NamedTuple):
    """The state of a ticket in Redis."""

    finished: bool
    posted: bool
    held: bool
    served: bool  # some worker takes this job's tasks


class Tickets:
    """The tickets on one Redis. Threads may share it. Each method raises RedisError."""

    def __init__(self, url: str) -> None:
        try:
            self._redis: Any = Redis.from_url(
                url,
                socket_timeout=_SOCKET_SECONDS,
                socket_connect_timeout=_SOCKET_SECONDS,
                retry=Retry(NoBackoff(), 1),
                max_connections=1024,
            )
            self._redis.connection_pool.make_connection()  # checks the options, and sends nothing
            parts = urlsplit(url)
            self.address = f"{parts.hostname}:{parts.port or 6379}"
        except (ValueError, TypeError, RedisError):
            raise ConfigError(
                '"broker" is not a URL that dejarun takes. Write it like '
                "redis://host:6379/0, with any password percent-encoded, and check its options."
            ) from None

    def close(self) -> None:
        self._redis.close()

    def post(self, ticket: str, body: bytes) -> None:
        self._redis.set(_keys(ticket)[0], body, ex=_WANTED_SECONDS)

    def still_wanted(self, ticket: str, job: str) -> Standing:
        task, holder, outcome = _keys(ticket)
        steps = self._redis.pipeline().exists(outcome).expire(task, _WANTED_SECONDS)
        return Standing(*map(bool, steps.exists(holder).exists(_served(job)).execute()))

    def outcome(self, ticket: str, wait: float) -> bytes | None:
        found = self._redis.blpop([_keys(ticket)[2]], wait)
        return found[1] if found else None

    def withdraw(self, ticket: str) -> None:
        self._redis.delete(*_keys(ticket))

    def serve(self, jobs: Iterable[str]) -> None:
        steps = self._redis.pipeline().ping()
        for job in jobs:
            steps.set(_served(job), 1, ex=_SERVED_SECONDS)
        steps.execute()

    def hold(self, ticket: str, holder: str, seconds: float) -> bool:
        """Take or renew the hold on a ticket.

        Returns False once the ticket is finished, withdrawn or held by another worker.
        """
        return bool(self._redis.eval(_HOLD, 3, *_keys(ticket), holder, max(int(seconds * 1000), 1)))

    def read(self, ticket: str) -> bytes | None:
        body: bytes | None = self._redis.get(_keys(ticket)[0])
        return body

    def finish(self, ticket: str, outcome: bytes) -> None:
        """Store a ticket's outcome, unless it already has one."""
        self._redis.eval(_FINISH, 3, *_keys(ticket), outcome, _OUTCOME_SECONDS)


def _keys(ticket: str) -> list[str]:
    return [f"dejarun:{part}:{ticket}" for part in ("task", "holder", "outcome")]


def _queue_of(job: str) -> str:
    return f"dejarun:queue:{quote(job, errors='surrogatepass')}"


def _served(job: str) -> str:
    return f"{_queue_of(job)}:served"


class _NoConfigModule(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> None:
        return None


class _Broker(Celery):  # type: ignore[misc]
    """The Celery app that queues tickets' ids.

    The agent may have a Celery of its own, whose CELERY_* variables must not redirect this one.
    """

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
                "socket_timeout": _SOCKET_SECONDS,
                "socket_connect_timeout": _SOCKET_SECONDS,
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
    """A thread pool that wakes Celery when a slot is free. Celery alone may take a second."""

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
    """The Celery worker, on a thread. A process has only one, as Celery's state is global."""

    def __init__(self, url: str, slots: int, jobs: Set[str], take: Callable[[str], None]) -> None:
        broker = _Broker(url)
        broker.set_default()

        def task(ticket: str) -> None:  # Celery would bind a method to its own object
            take(ticket)

        broker.task(task, name=_TASK, shared=False)
        self.ready = Event()
        self._jobs = jobs
        self._worker = broker.WorkController(
            pool_cls=_Threads,
            concurrency=slots,
            queues=[_queue_of(job) for job in jobs],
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
            # Select the queue too, so that it is consumed after a reconnection.
            queues.select_add(queues[_queue_of(job)])
            consumer.call_soon(consumer.add_task_queue, _queue_of(job))
        for job in self._jobs - jobs:
            queues.deselect([_queue_of(job)])
            consumer.call_soon(consumer.cancel_task_queue, _queue_of(job))
        self._jobs = jobs
        self._worker.pool.wake()

    def stop(self) -> None:
        """Take no more tickets. The thread ends once the running ones are done."""
        state.should_stop = 0  # an exit status
        self._worker.pool.wake()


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

    Each thread waits for one task, so at most `concurrency` run, however many workers there are.
    """

    def __init__(self, remote: RemoteWorkers, concurrency: int, sandbox: Sandbox | None) -> None:
        super().__init__(concurrency, sandbox)
        self._env_digest, self._mode = remote.env_digest, sandbox.mode if sandbox else "off"
        self._job, self._secrets, self._run_id = remote.job, remote.secrets, token_hex(16)
        self._tickets, self._broker = Tickets(remote.url), _Broker(remote.url)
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
            return self._await_outcome(ticket, body, task.timeout)
        except Exception as error:
            return Outcome(failure="raised", message=f"the task could not be sent: {error}")
        finally:
            with suppress(RedisError):
                self._tickets.withdraw(ticket)

    def _await_outcome(self, ticket: str, body: bytes, timeout: float) -> Outcome:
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
                        send_at = now + min(timeout, _REQUEUE)
                if answer := self._tickets.outcome(ticket, _POLL):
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
                self._over.wait(_POLL)
            if time.monotonic() - last_hope > self._patience(timeout):
                # Give up on the whole run, or each remaining task would wait just as long.
                self._why_over = Outcome(failure="unavailable", message=trouble)
                self._over.set()
        return self._why_over

    def _patience(self, timeout: float) -> float:
        """The seconds to wait for the cluster. A run under way waits longer, for a restart."""
        longer = min(timeout, _MOST_PATIENCE) if self._ever_served else 0
        return max(longer, _LEAST_PATIENCE)

    def _send(self, ticket: str) -> None:
        with self._sending:
            try:
                self._connection = self._connection or self._broker.connection_for_write()
                self._connection.ensure_connection(max_retries=0)
                self._broker.send_task(
                    _TASK,
                    [ticket],
                    queue=_queue_of(self._job),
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


@dataclass(frozen=True)
class Admitted:
    """A task that this worker has agreed to run, and how."""

    task: Task
    import_path: Path
    env: Mapping[str, str]
    sandbox: Sandbox | None
    fit_to_send: Callable[[Outcome], Outcome]


Admit = Callable[[Ticket], Admitted]  # raises ConfigError to refuse


@dataclass
class _Process:
    run: str
    workers: Workers
    last_used: float = 0


class Slots:
    """The local processes in which a cluster worker runs tickets."""

    def __init__(self, tickets: Tickets, admit: Admit, count: int, name: str) -> None:
        self._tickets, self._admit, self._count, self._name = tickets, admit, count, name
        self._lock = Lock()
        self._idle: list[_Process] = []  # oldest first
        self.abandoning = Event()

    def take(self, ticket: str) -> None:
        """Run one ticket.

        Whatever goes wrong here, the hold lapses and the job sends the ticket again.
        """
        hold = _Hold(self._tickets, ticket)
        with suppress(RedisError):
            if not hold.take() or (body := self._tickets.read(ticket)) is None:
                return
            try:
                order = _ticket(body)
                admitted = self._admit(order)
            except ConfigError as error:
                message = f"the worker on {self._name} refused the task: {error}"
                hold.finish(Outcome(failure="unavailable", message=message))
                return
            if outcome := self._run(order.run, admitted, hold):
                hold.finish(admitted.fit_to_send(outcome))
            else:
                hold.give_up()

    def tidy(self, everything: bool = False) -> None:
        """End processes whose run seems to be over."""
        with self._lock:
            fresh = [one for one in self._idle if time.monotonic() - one.last_used < _IDLE]
            kept = [] if everything else fresh[-(self._count + _SPARE_PROCESSES) :]
            ended, self._idle = self._idle[: len(self._idle) - len(kept)], kept
        for process in ended:
            process.workers.close()

    def _run(self, run: str, admitted: Admitted, hold: "_Hold") -> Outcome | None:
        process = self._process(run, admitted)
        future = process.workers.submit(admitted.task)
        if not self._hold_until_done(future, hold, time.monotonic() + admitted.task.timeout):
            process.workers.close()
            return None
        with self._lock:
            process.last_used = time.monotonic()
            self._idle.append(process)
        return future.result()

    def _hold_until_done(self, future: Future[Outcome], hold: "_Hold", deadline: float) -> bool:
        while hold.renew(deadline - time.monotonic()) and not self.abandoning.is_set():
            if wait([future], _RENEW).done:
                return True
        return False

    def _process(self, run: str, admitted: Admitted) -> _Process:
        with self._lock:
            for process in reversed(self._idle):
                if process.run == run:
                    self._idle.remove(process)
                    return process
        local = LocalWorkers(admitted.import_path)
        return _Process(run, local(concurrency=1, env=admitted.env, sandbox=admitted.sandbox))


class _Hold:
    """One worker's hold on a ticket, which lapses unless it is renewed."""

    def __init__(self, tickets: Tickets, ticket: str) -> None:
        self._tickets, self._ticket, self._holder = tickets, ticket, token_hex(8)
        self._until = 0.0

    def take(self, seconds: float = _SHORTEST_HOLD) -> bool:
        until = time.monotonic() + seconds
        if held := self._tickets.hold(self._ticket, self._holder, seconds):
            self._until = until
        return held

    def renew(self, seconds_left: float) -> bool:
        """Renew the hold on a ticket.

        If Redis is unreachable, this returns True only until the last hold expires.
        """
        try:
            return self.take(min(max(seconds_left, _SHORTEST_HOLD), _LONGEST_HOLD))
        except RedisError:
            return time.monotonic() < self._until

    def give_up(self) -> None:
        self.take(0)

    def finish(self, outcome: Outcome) -> None:
        body = interface.encode(outcome)
        while True:
            try:
                return self._tickets.finish(self._ticket, body)
            except RedisError:
                if time.monotonic() > self._until:
                    raise
                time.sleep(_RENEW)


def _ticket(body: bytes) -> Ticket:
    with suppress(ValueError, TypeError, KeyError, msgspec.ValidationError):
        if (plain := interface.decode(body))["format"] == FORMAT:
            return msgspec.convert(plain, Ticket)
    raise ConfigError(f"it is not in format {FORMAT}. Run one version of dejarun everywhere")

"""A cluster worker's side of a ticket: hold it, run its task in a local worker, and answer."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from threading import Event, Lock

import msgspec
from redis import RedisError

from dejarun.boundary.guard.policy import Sandbox
from dejarun.errors import ConfigError
from dejarun.workers import interface
from dejarun.workers.cluster.tickets import FORMAT, Ticket, Tickets
from dejarun.workers.interface import Outcome, Task, Workers
from dejarun.workers.local.pool import LocalWorkers

# In seconds.
_RENEW = 0.5
_SHORTEST_HOLD, _LONGEST_HOLD = 3, 10
_IDLE = 30

_SPARE_PROCESSES = 2  # so that jobs which take turns in a slot are not imported for each task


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
        if not self._outlast(future, hold, time.monotonic() + admitted.task.timeout):
            process.workers.close()
            return None
        with self._lock:
            process.last_used = time.monotonic()
            self._idle.append(process)
        return future.result()

    def _outlast(self, future: Future[Outcome], hold: "_Hold", deadline: float) -> bool:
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
        return _Process(
            run,
            LocalWorkers(admitted.import_path)(
                concurrency=1, env=admitted.env, sandbox=admitted.sandbox
            ),
        )


class _Hold:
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

        Out of Redis's reach, the task goes on only until another worker could be given it.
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

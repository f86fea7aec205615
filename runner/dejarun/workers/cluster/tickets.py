"""What a job and a worker keep in Redis about one task. Celery queues only the ticket's id.

Every key expires unless its owner keeps renewing it. So a dead job's traces leave Redis and its
tasks are dropped, and a dead worker's task is seen to be free again.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from msgspec import Struct
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from dejarun.errors import ConfigError
from dejarun.workers.interface import Task

FORMAT = 3
SOCKET_SECONDS = 5

_WANTED_SECONDS = 15
_SERVED_SECONDS = 5
_OUTCOME_SECONDS = 60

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
    run: str  # the tasks of one run may share a process, and no others may
    env: str  # a digest of the suite's "env", which the worker's copy must match
    task: Task
    sandbox: str = "on"  # its mode: what it admits comes from the worker's copy of the suite


class Standing(NamedTuple):
    """How far a ticket has come."""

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
                socket_timeout=SOCKET_SECONDS,
                socket_connect_timeout=SOCKET_SECONDS,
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


def queue_of(job: str) -> str:
    return f"dejarun:queue:{quote(job, errors='surrogatepass')}"


def _served(job: str) -> str:
    return f"{queue_of(job)}:served"

"""Only one daemon may schedule a deployment's jobs: the one that holds a lock in its database."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from threading import Lock

from dejarun.config import Deployment
from dejarun.errors import ConfigError
from dejarun.store import Store, StoreError

_NAME = "daemon"
# This is shorter than PostgreSQL waits before it frees the lock of a silent host.
_TRUSTED_SECONDS = 10


class Leadership:
    """This daemon's claim to be the one that runs jobs.

    The lock ends with its process, so a killed daemon leaves nothing to clean up.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._asking = Lock()
        self._held = store.hold(_NAME)
        self._confirmed = time.monotonic()
        self._closed = False

    def is_ours(self) -> bool:
        """Whether it led at the last check. This never waits for the database."""
        recent = time.monotonic() - self._confirmed < _TRUSTED_SECONDS
        return self._held is not None and (recent or not self._store.shared)

    def confirm(self) -> bool:
        with self._asking:
            asked = time.monotonic()
            if self._held and self._held.lasts():
                self._confirmed = asked
            else:
                self._let_go()
            return self._held is not None

    def seek(self) -> None:
        with self._asking, suppress(StoreError):  # the daemon's probe reports that
            if not (self._held or self._closed):
                self._confirmed = time.monotonic()
                self._held = self._store.hold(_NAME)

    def close(self) -> None:
        self._closed = True
        if self._asking.acquire(timeout=5):  # else the database hangs, and exiting frees the lock
            self._let_go()
            self._asking.release()

    def _let_go(self) -> None:
        held, self._held = self._held, None
        if held:
            held.release()


@contextmanager
def lead(deployment: Deployment, store: Store) -> Iterator[Leadership]:
    """Try to become the leader.

    A second daemon stands by on PostgreSQL, and is refused on SQLite.
    """
    with closing(Leadership(store)) as leadership:
        if not (leadership.is_ours() or store.shared):
            shared = "this database" if deployment.settings.database else deployment.settings.state
            raise ConfigError(
                f"Another dejarun daemon is already running on {shared}. Stop it first."
            )
        yield leadership

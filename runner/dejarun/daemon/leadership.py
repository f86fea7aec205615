"""Only one daemon may schedule a deployment's jobs."""

from collections.abc import Iterator
from contextlib import contextmanager

from dejarun.config import Deployment
from dejarun.errors import ConfigError
from dejarun.store import Store


@contextmanager
def lead(deployment: Deployment, store: Store) -> Iterator[None]:
    """Held until the block or the process ends, so a killed daemon leaves nothing to clean up."""
    with store.lock("daemon") as taken:
        if not taken:
            shared = "this database" if deployment.settings.database else deployment.settings.state
            raise ConfigError(
                f"Another dejarun daemon is already running on {shared}. Stop it first."
            )
        yield

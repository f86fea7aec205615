"""Workers on other machines, reached through Redis."""

from importlib.util import find_spec

from dejarun.errors import ConfigError


def require_cluster() -> None:
    if not all(map(find_spec, ("celery", "redis"))):
        raise ConfigError(
            'Workers on a "broker" need Celery and its Redis client. Install dejarun with its '
            'cluster extra. In its checkout: pip install ".[cluster]"'
        )

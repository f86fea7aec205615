"""Celery, set up to carry JSON to one Redis whatever the environment says.

The agent may have a Celery of its own, whose CELERY_* variables must not redirect this one.
"""

import ssl
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from celery import Celery
from celery.loaders.base import BaseLoader

from dejarun.workers.cluster.tickets import SOCKET_SECONDS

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

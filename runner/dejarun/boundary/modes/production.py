"""A production run, recorded to the traces folder."""

import logging
import threading
import time
from datetime import UTC, datetime

from dejarun.boundary.core.messages import Ending
from dejarun.boundary.core.settings import settings
from dejarun.boundary.modes.record import RecordRun
from dejarun.errors import ConfigError
from dejarun.redaction.redactor import Redactor
from dejarun.trace import storage
from dejarun.trace.events import Header
from dejarun.trace.sinks import FileSink
from dejarun.trace.storage.location import is_url

_PRUNE_EVERY = 3600.0
_PRUNE_WAIT = 0.05
_next_prune: dict[str, float] = {}


class FolderRecordRun(RecordRun):
    """A run that no block or replay encloses."""

    def __init__(self) -> None:
        super().__init__()
        self._location = settings.traces_location()
        self.start_recorder(self._create, Redactor(settings.redact))

    def _create(self, header: Header) -> FileSink:
        try:
            return storage.open(self._location).create(header, retention=settings.retention)
        except ConfigError as error:  # as an OSError, its reason is logged
            raise OSError(0, f"DEJARUN_TRACES: {error}") from None

    def close(self, block: Ending | None = None) -> None:
        super().close(block)
        if time.monotonic() >= _next_prune.get(self._location, 0) and not is_url(self._location):
            _next_prune[self._location] = time.monotonic() + _PRUNE_EVERY
            _prune_aside(self._location)


def _prune_aside(location: str) -> None:
    """A small folder is done at once; a large one must not hold up the agent's caller."""

    def prune() -> None:
        try:
            storage.open(location).prune_as_declared(settings.retention, datetime.now(UTC))
        except Exception as error:
            logging.getLogger("dejarun").warning("old traces were not removed: %s", error)

    thread = threading.Thread(target=prune, name="dejarun-retention", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no new threads while the interpreter shuts down
        return
    thread.join(_PRUNE_WAIT)

"""The record mode: every call is live, except a write in a dry run."""

import logging
import os
import threading
import time
from datetime import UTC, datetime
from functools import partial

from dejarun.boundary.core.messages import LIVE, Decision, Ending
from dejarun.boundary.core.run import OpenCall, Run
from dejarun.boundary.core.settings import settings
from dejarun.errors import ConfigError, DejarunError
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Header
from dejarun.trace.storage.folder import TraceFolder
from dejarun.trace.storage.location import is_url
from dejarun.trace.writer import FileSink

_PRUNE_EVERY = 3600.0
_PRUNE_WAIT = 0.05
_next_prune: dict[str, float] = {}


class RecordRun(Run):
    def decide(self, call: OpenCall) -> Decision:
        request = call.request
        if request.effect != "write" or not self.dry_run:
            return LIVE
        if request.stub is None:
            remedy = "Give it stub=" if request.tool else "Make it inside a write tool with stub="
            raise DejarunError(
                f"{request.name} is a write, and a dry run has no result for it. {remedy}."
            )
        return Decision("stub", stub=request.stub)


class FileRecordRun(RecordRun):
    def __init__(self, path: str | os.PathLike[str], *, dry_run: bool) -> None:
        super().__init__(dry_run=dry_run)
        self.start_recorder(partial(_create, os.path.abspath(path)), Redactor(settings.redact))


class FolderRecordRun(RecordRun):
    """A production run."""

    def __init__(self) -> None:
        super().__init__()
        self._location = settings.traces_location()
        self.start_recorder(self._create, Redactor(settings.redact))

    def _create(self, header: Header) -> FileSink:
        try:
            return TraceFolder(self._location).create(header, retention=settings.retention)
        except ConfigError as error:  # as an OSError, its reason is logged
            raise OSError(0, f"DEJARUN_TRACES: {error}") from None

    def close(self, block: Ending | None = None) -> None:
        super().close(block)
        if time.monotonic() >= _next_prune.get(self._location, 0) and not is_url(self._location):
            _next_prune[self._location] = time.monotonic() + _PRUNE_EVERY
            _prune_aside(self._location)


def _create(path: str, header: Header) -> FileSink:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return FileSink(path)


def _prune_aside(location: str) -> None:
    """A small folder is done at once; a large one must not hold up the agent's caller."""

    def prune() -> None:
        try:
            TraceFolder(location).prune_as_declared(settings.retention, datetime.now(UTC))
        except Exception as error:
            logging.getLogger("dejarun").warning("old traces were not removed: %s", error)

    thread = threading.Thread(target=prune, name="dejarun-retention", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no new threads while the interpreter shuts down
        return
    thread.join(_PRUNE_WAIT)

"""The daemon's log, and its present problems, which are logged as they start and end.

The log has one line for each event on standard error: JSON, or plain text on a terminal.
"""

import json
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from threading import Lock
from typing import Any, Literal

from dejarun.common.text import printable, shorten
from dejarun.config import Deployment
from dejarun.config.deployment import DeploymentRedactor
from dejarun.errors import DejarunError
from dejarun.receivers.base import timestamp

HealthCode = Literal[
    "database_failed",
    "job_failed",
    "job_late",
    "report_failed",
    "retention_failed",
    "import_failed",
    "delivery_failed",
    "receiver_unset",
    "config_refused",
    "heartbeat_failed",
    "nothing_scheduled",
    "broker_failed",  # a cluster worker's
]
State = Literal["ok", "degraded", "failing"]

_STOPS_RESULTS: frozenset[HealthCode] = frozenset({"database_failed", "job_failed", "job_late"})
_logger = logging.getLogger("dejarun.daemon")

# A webhook's secret is often its path, in a form that no rule could know.
_URL = re.compile(r"\b([a-z][a-z0-9+.-]{0,20}://)(?:[^\s/?#\"']*@)?([^\s/?#\"']*)([^\s\"']*)")


def log(event: str, message: str, level: int = logging.INFO, **fields: object) -> None:
    _logger.log(level, "%s", message, extra={"event": event, "fields": fields})


class Secrets:
    """The secrets of every configuration loaded so far: a run may outlive its own."""

    def __init__(self, deployment: Deployment) -> None:
        self._known: frozenset[str] = frozenset()
        self.learn(deployment)

    def learn(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self.add(*deployment.secrets)

    def add(self, *secrets: str) -> None:
        self._known |= set(filter(None, secrets))

    def hide(self, text: str) -> str:
        # A kept redactor would grow with each value that it saw.
        return _URL.sub(_origin, DeploymentRedactor(self._deployment, also=self._known).text(text))


def _origin(url: re.Match[str]) -> str:
    return url[1] + url[2] + ("/…" if url[3].strip("/.,;:)") else url[3])


class _Lines(logging.Handler):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__()
        self._secrets = secrets

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass  # a full disk or a closed pipe; logging's own complaint would not be redacted

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        fields = {"message": record.getMessage(), **getattr(record, "fields", {})}
        if record.exc_info and record.exc_info[1]:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        # "by" may be an address, which redaction would hide. It is checked where it is given.
        line = {
            "time": timestamp(moment),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", record.name),
            **{
                key: shorten(self._secrets.hide(value), 8000)
                if isinstance(value, str) and key != "by"
                else value
                for key, value in fields.items()
            },
        }
        if sys.stderr.isatty():
            return printable(f"{moment.astimezone():%H:%M:%S} {line['level']:7} {line['message']}")
        return json.dumps(line, default=str)


@contextmanager
def structured_logs(secrets: Secrets) -> Iterator[None]:
    """Write structured logs during the block.

    Libraries are heard from warnings up: below that, httpx logs every URL.
    """
    handler, root = _Lines(secrets), logging.getLogger()
    handler.addFilter(
        lambda record: record.name == _logger.name or record.levelno >= logging.WARNING
    )
    level = _logger.level
    _logger.setLevel(logging.INFO)
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        _logger.setLevel(level)


@dataclass(frozen=True)
class HealthProblem:
    """One thing that is wrong with the daemon."""

    code: HealthCode
    subject: str  # the job or receiver, where there is one
    message: str


def _about(subject: str) -> dict[str, Any]:
    return {"subject": subject} if subject else {}


class Health:
    """The daemon's present problems."""

    def __init__(self, hide: Callable[[str], str]) -> None:
        self._hide = hide
        self._lock = Lock()
        self._problems: dict[tuple[HealthCode, str], HealthProblem] = {}

    def problems(self) -> list[HealthProblem]:
        with self._lock:
            return list(self._problems.values())

    def failures(self) -> list[HealthProblem]:
        """List the problems that stop the daemon from producing results."""
        return [problem for problem in self.problems() if problem.code in _STOPS_RESULTS]

    def state(self) -> State:
        return "failing" if self.failures() else "degraded" if self.problems() else "ok"

    def report(self, code: HealthCode, subject: str, message: str, **fields: object) -> None:
        problem = HealthProblem(code, subject, self._hide(message))
        with self._lock:
            known, self._problems[code, subject] = self._problems.get((code, subject)), problem
        if problem != known:
            log(code, problem.message, logging.ERROR, **_about(subject), **fields)

    def clear(self, code: HealthCode, subject: str = "") -> None:
        with self._lock:
            known = self._problems.pop((code, subject), None)
        if known:
            log("problem_ended", f"No longer so: {known.message}", code=code, **_about(subject))

    def blame(self, code: HealthCode, subject: str, what: str, error: BaseException) -> None:
        if isinstance(error, DejarunError | OSError):
            self.report(code, subject, f"{what}: {error}")
        else:
            lines = "".join(traceback.format_exception(error))
            self.report(code, subject, f"{what}: {error!r}", traceback=lines)

    @contextmanager
    def watching(self, code: HealthCode, what: str) -> Iterator[None]:
        """Turn an error in the block into a problem, which lasts until the block next succeeds."""
        try:
            yield
        except Exception as error:
            self.blame(code, "", what, error)
        else:
            self.clear(code)

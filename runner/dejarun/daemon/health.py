"""What is wrong with the daemon itself. Each problem is logged when it starts and when it ends."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any, Literal

from dejarun.daemon.logs import log
from dejarun.errors import DejarunError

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
        """The problems that keep results from coming."""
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

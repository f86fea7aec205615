"""What a job asks of workers, wherever they run."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from msgspec import Struct

from dejarun.codes import Code
from dejarun.results import Finding, Severity

_FAILURES: dict[str, tuple[Code, str | None]] = {
    "timeout": ("timeout", "If the agent needs longer, raise the suite's timeout."),
    "crashed": ("worker_crashed", None),
    "raised": ("agent_not_run", None),
    "unavailable": ("worker_unavailable", None),
}


class Task(Struct):
    function: str  # "module:name", called with the payload
    # JSON, and whole: a worker may share no disk with the job. "job" names the job that asks,
    # and "agent", "tool", "setup" and "checks" name all the user's code that will be imported.
    payload: dict[str, Any]
    timeout: float  # seconds, from when a worker starts on it


class Outcome(Struct):
    value: Any = None  # what the function returned, as JSON
    failure: Literal["raised", "timeout", "crashed", "unavailable"] | None = None
    message: str = ""  # about the failure; may quote the user's code, so redact before storing


def failure_finding(outcome: Outcome, severity: Severity) -> Finding:
    code, remedy = _FAILURES[outcome.failure or "raised"]
    return Finding(code, severity, outcome.message, remedy=remedy)


class Workers(Protocol):
    def submit(self, task: Task) -> Future[Outcome]:
        """The future never raises, and can be cancelled until a worker takes the task."""

    def run(self, task: Task) -> Outcome:
        """Submit, and wait."""


class OpenWorkers(Protocol):
    def __call__(
        self, *, concurrency: int, env: Mapping[str, str] | None = None
    ) -> AbstractContextManager[Workers]:
        """Workers that import the user's code afresh, and are stopped when the block ends."""

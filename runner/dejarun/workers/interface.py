"""How a job calls a function in a worker, on this machine or another.

The function is at module level and takes one argument, which is sent as JSON according to its
annotations. The argument must be self-contained, since a worker may share no disk with the job. Its
`job` names the calling job, and its `agent`, `setup` and `checks` name all the user's code to
import, so that a cluster worker can check them.
"""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, Protocol, Self, TypeVar, get_type_hints

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.boundary.guard.policy import Sandbox
from dejarun.common.codes import Code
from dejarun.common.results import Finding, Severity
from dejarun.errors import ConfigError

A = TypeVar("A")
R = TypeVar("R")
FailureKind = Literal["raised", "timeout", "crashed", "unavailable", "no_sandbox"]

_FAILURES: dict[FailureKind, tuple[Code, str | None]] = {
    "timeout": ("timeout", "If the agent needs longer, raise the suite's timeout."),
    "crashed": ("worker_crashed", None),
    "raised": ("agent_not_run", None),
    "unavailable": ("worker_unavailable", None),
}


def encode(message: object) -> bytes:
    try:
        return msgspec.json.encode(message) + b"\n"
    except UnicodeEncodeError:  # a lone surrogate, which only the standard library will write
        return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        return json.loads(line)


class Task(Struct):
    """A call, as it travels to a worker."""

    function: str  # "module:name"
    payload: Any
    timeout: float  # seconds, from when a worker starts on it


class Outcome(Struct):
    """A task's result or failure, as a worker sends it back."""

    value: Any = None
    failure: FailureKind | None = None
    message: str = ""
    unconfined: str = ""  # why the worker has no sandbox, if one was asked for


class WorkerFailure(Struct):
    """Why a call in a worker returned nothing."""

    kind: FailureKind
    message: str  # may quote the user's code, so redact before storing

    def finding(self, severity: Severity) -> Finding:
        if self.kind == "no_sandbox":
            return replace(Sandbox("required").missing(self.message), severity=severity)
        code, remedy = _FAILURES[self.kind]
        return Finding(code, severity, self.message, remedy=remedy)


STOPPED = Outcome(failure="unavailable", message="the workers were stopped")


class Workers:
    """The workers of one run of a job. A subclass implements `run`."""

    def __init__(self, concurrency: int, sandbox: Sandbox | None = None) -> None:
        self._sandbox = sandbox
        self._threads = ThreadPoolExecutor(concurrency, thread_name_prefix="dejarun-worker")
        self.notices: list[Finding] = []  # to add to the job's findings

    def call(self, function: Callable[[A], R], argument: A, timeout: float) -> R | WorkerFailure:
        outcome = self.run(Task(reference_to(function), msgspec.to_builtins(argument), timeout))
        if outcome.unconfined and self._sandbox and outcome.failure != "no_sandbox":
            self.notices = [self._sandbox.missing(outcome.unconfined)]
        if outcome.failure:
            return WorkerFailure(outcome.failure, outcome.message)
        result: R = msgspec.convert(outcome.value, types_of(function)[1])
        return result

    def start(
        self, function: Callable[[A], R], argument: A, timeout: float
    ) -> Future[R | WorkerFailure]:
        """Begin a call without waiting for it. It can be cancelled until a worker takes it."""
        return self._threads.submit(self.call, function, argument, timeout)

    def run(self, task: Task) -> Outcome:
        """Run a task and return its outcome. It never raises."""
        raise NotImplementedError

    def submit(self, task: Task) -> Future[Outcome]:
        try:
            return self._threads.submit(self.run, task)
        except RuntimeError:
            refused = Future[Outcome]()
            refused.set_result(STOPPED)
            return refused

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown()


class OpenWorkers(Protocol):
    """A factory that opens the workers for one run of a job."""

    def __call__(
        self,
        *,
        concurrency: int,
        env: Mapping[str, str] | None = None,
        sandbox: Sandbox | None = None,
    ) -> Workers:
        """Open workers that import the user's code afresh. Use the result in a `with` block."""


def reference_to(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__qualname__}"


@cache
def types_of(function: Callable[..., Any]) -> tuple[Any, Any]:
    """The argument type and return type of a worker's function."""
    hints = get_type_hints(function)
    gives = hints.pop("return", Any)
    return next(iter(hints.values()), Any), gives


def require_cluster() -> None:
    if not all(map(find_spec, ("celery", "redis"))):
        raise ConfigError(
            'Workers on a "broker" need Celery and its Redis client. Install dejarun with its '
            'cluster extra. In its checkout: pip install ".[cluster]"'
        )

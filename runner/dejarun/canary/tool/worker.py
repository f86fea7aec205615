"""A `tool:` case, from the worker's side. Nothing that it returns is redacted yet."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import Event, Thread
from typing import Any

import msgspec

from dejarun.boundary.activate import activate, seal_process
from dejarun.boundary.core.declarations import Tool
from dejarun.boundary.harness import invoke
from dejarun.boundary.hooks.frameworks.lookup import find_tool
from dejarun.canary.findings import MAX_BYTES, CaseAborted, failure, no_verdict, too_large
from dejarun.canary.http.client import own_trouble, timed_out
from dejarun.canary.http.fetch import Fetcher, Visit
from dejarun.canary.http.robots_policy import RobotsCache
from dejarun.canary.response.model import LiveResponse, Sample
from dejarun.canary.tool.mode import CanaryMode, redacted_argument, write_refused
from dejarun.codes import Code
from dejarun.errors import ConfigError
from dejarun.net.connections import Deadline, TlsFiles
from dejarun.redaction.redactor import holds_stand_in
from dejarun.trace.codec import decoding, values
from dejarun.trace.events import Raised
from dejarun.trace.view.plain import plain

_DROPPED = ("RemoteProtocolError", "ReadError", "WriteError", "ConnectionError")


class ToolTask(msgspec.Struct):
    """All that a worker needs to try a tool case."""

    job: str
    place: str
    tool: str
    setup: str | None
    recorded: dict[str, Any]  # tagged JSON, from a trace
    classes: dict[str, str]
    overrides: dict[str, Any]
    timeout: float
    obeys_robots: bool
    user_agent: str
    tls: TlsFiles
    cache: RobotsCache
    now: float
    is_read: bool = False  # said by the case, for a tool without a decorator
    allow_methods: tuple[str, ...] = ()


class ToolOutput(msgspec.Struct):
    """What a worker hands back. The answer's value is the tool's result, not yet read."""

    sample: Sample
    cache: RobotsCache


def try_tool(task: ToolTask) -> ToolOutput:
    seal_process("it outlived a canary's call")
    visit = Visit(Deadline(task.timeout), task.obeys_robots)
    fetcher = Fetcher(task.user_agent, task.cache, task.now, Event().wait, tls=task.tls)
    mode, sample = CanaryMode(fetcher, visit, task.allow_methods), visit.sample
    with closing(fetcher):
        try:
            sample.seconds = _within_deadline(task, mode, visit)
            sample.answer = LiveResponse(value=_result(task, mode))
        except ConfigError as error:
            mode.stop = mode.stop or no_verdict("error", "bad_case", f"{task.place}: {error}")
        except CaseAborted as stop:
            mode.stop = mode.stop or stop
    sample.aborted = mode.stop.verdict if mode.stop else None
    sample.responses = [x for x in list(mode.outcomes.values()) if isinstance(x, LiveResponse)]
    return ToolOutput(sample, fetcher.robots_policy.cache())


class ToolCaller:
    """Calls a tool. Raises ConfigError or CaseAborted; what the tool raises is left on the run."""

    def __init__(self, task: ToolTask, run: CanaryMode) -> None:
        self._task, self._run = task, run
        function = find_tool(invoke.load(task.tool), "read" if task.is_read else None)
        if function is None:
            raise ConfigError(
                f'{task.tool} is not marked with @dejarun.tool(effect="read"). '
                'Mark it, or say in the case that it only reads: "effect: read".'
            )
        self._function: Callable[..., Any] = function
        self._tool: Tool = function.__dejarun_tool__  # type: ignore[attr-defined]
        if self._tool.effect != "read":
            raise write_refused(self._tool.name, self._tool.effect)
        self._setup = invoke.load(task.setup) if task.setup else None

    def __call__(self) -> None:
        task, hints = self._task, self._tool.signature.annotations
        arguments = {
            name: decoding.decode(tree, task.classes, hints.get(name))
            for name, tree in task.recorded.items()
        } | task.overrides
        run, setup = self._run, invoke.open_setup(self._setup, arguments)
        error = invoke.call(self._function, partial(self._bind, arguments), setup, self._watched())
        if error and run.ending is None and run.stop is None:  # a wrapper around the tool raised
            raise ConfigError(f"{task.tool} did not run: {error!r}")

    @contextmanager
    def _watched(self) -> Iterator[None]:
        self._run.watching, self._run.ending = True, None
        try:
            yield
        finally:
            self._run.watching = False

    def _bind(self, arguments: dict[str, Any], supplied: Any) -> invoke.Passed:
        task, known = self._task, self._tool.signature
        if supplied is not None and not isinstance(supplied, Mapping):
            if len(known.left_out) != 1:
                raise ConfigError('setup must yield a dict of arguments, as in {"pool": pool}.')
            supplied = dict.fromkeys(known.left_out, supplied)
        given = task.overrides | dict(supplied or {})
        for name, tree in task.recorded.items():
            if name not in given and name in known.parameters and holds_stand_in(tree):
                raise redacted_argument(f'the recorded argument "{name}"')
        signature = inspect.signature(self._function)
        named = {name: x for name, x in (arguments | given).items() if name in signature.parameters}
        extra = {name: x for name, x in given.items() if name not in signature.parameters}
        bound = inspect.BoundArguments(signature, named)
        try:
            bound = signature.bind(*bound.args, **bound.kwargs | extra)
        except TypeError as error:
            raise ConfigError(
                f'{task.tool} cannot be called ({error}). Correct "args" or "setup".'
            ) from None
        return bound.args, bound.kwargs


def _within_deadline(task: ToolTask, mode: CanaryMode, visit: Visit) -> float:
    """On a thread that can be left behind, so that what was seen so far is still reported."""
    imported, done = Event(), Future[float]()

    def work() -> None:
        try:
            with activate(mode):
                call = ToolCaller(task, mode)
                visit.deadline = Deadline(task.timeout)
                imported.set()
                seconds = _call(call, mode, visit.deadline)
            done.set_result(seconds)
        except BaseException as error:
            done.set_exception(mode.stop or error)
        finally:
            imported.set()

    Thread(target=work, daemon=True).start()
    imported.wait()
    try:
        while not done.done():
            left = visit.deadline.left()
            with suppress(TimeoutError):
                done.exception(left)
    except TimeoutError:
        raise timed_out(task.tool, task.timeout) from None
    return done.result()


def _call(call: ToolCaller, mode: CanaryMode, deadline: Deadline) -> float:
    before = deadline.remaining
    call()
    if mode.stop is None and any(error.type in _DROPPED for _, error in _errors(mode)):
        mode.outcomes.clear()
        mode.run.failure = None
        call()
    return before - deadline.remaining


def _errors(mode: CanaryMode) -> list[tuple[str, Raised]]:
    failed = (outcome for outcome in list(mode.outcomes.values()) if isinstance(outcome, tuple))
    return [x for x in failed if x[1].type not in ("Unfinished", "CancelledError")]


def _request_failed(host: str, error: Raised) -> CaseAborted:
    if ours := own_trouble(error.type, error.message, host):
        return ours
    code: Code = "timeout" if "Timeout" in error.type else "unreachable"
    code = "tls_failure" if "SSL" in error.type + error.message else code
    message = f"the tool's request to {host} failed: {error.type}: {error.message}"
    return failure(code, message, "Check the host's status, and the worker's network.")


def _result(task: ToolTask, mode: CanaryMode) -> Any:
    ending = mode.ending
    if mode.stop or ending is None:
        raise mode.stop or ConfigError(f"{task.tool} returned without running the tool.")
    if errors := _errors(mode):  # also if the tool hid it behind a fallback
        raise _request_failed(*errors[0])
    if ending.error or mode.run.failure:
        if (error := ending.error) and (ours := own_trouble("", error.message, task.tool)):
            raise ours
        what = f"raised {error.summary}" if error else f"failed: {mode.run.failure}"
        remedy = "Check the service behind it, and the case's arguments."
        raise failure("tool_raised", f"{task.tool} {what}", remedy)
    if ending.problem:
        raise ConfigError(f"the result of {task.tool} cannot be compared: {ending.problem}.")
    if len(ending.result or b"") > MAX_BYTES:
        raise too_large()
    tree = ending.chunks if ending.result is None else msgspec.json.decode(ending.result)
    return plain(msgspec.json.decode(values.canonical(tree)))

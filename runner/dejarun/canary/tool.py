"""A `tool:` case, which calls one of the agent's read tools in a worker and watches its HTTP."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread
from typing import Any, NamedTuple

import httpx
import msgspec

from dejarun.boundary import harness
from dejarun.boundary.activate import activate, seal_process
from dejarun.boundary.core.call import LIVE, Decision, OpenCall, Response, Scope, StopRun
from dejarun.boundary.core.declarations import Tool
from dejarun.boundary.core.run import SCOPE, Mode, Permits, Run
from dejarun.boundary.hooks.frameworks.lookup import find_tool
from dejarun.canary.cases import Captured, ProbeCase, tls_files
from dejarun.canary.endpoints import endpoint_of, is_call_of
from dejarun.canary.fetch import REDIRECTS, Fetcher, Visit, own_trouble, refuse_private
from dejarun.canary.findings import (
    MAX_BYTES,
    CaseAborted,
    failure,
    no_verdict,
    timed_out,
    too_large,
)
from dejarun.canary.response import LiveResponse, Sample, Sent
from dejarun.canary.robots import RobotsPolicy, RobotsState
from dejarun.common.codes import Code
from dejarun.config.document import shown
from dejarun.errors import ConfigError, TraceError
from dejarun.net.client import Deadline, TlsFiles, host_of
from dejarun.redaction.redactor import holds_stand_in
from dejarun.trace.codec import decoding, values
from dejarun.trace.events import Call, Raised
from dejarun.trace.plain import plain
from dejarun.trace.reader import read_trace
from dejarun.workers.interface import OpenWorkers, WorkerFailure

# Extra seconds for imports and Crawl-delay. The worker enforces the case's own deadline.
_GRACE = 180
_DROPPED = ("RemoteProtocolError", "ReadError", "WriteError", "ConnectionError")


def ask_worker(
    case: ProbeCase, workers: OpenWorkers, robots: RobotsPolicy, captured: Captured
) -> Sample:
    """Have a worker call the case's tool, and return its sample. Raises CaseAborted."""
    spec, call = case.spec, recorded_call(case)
    task = ToolTask(
        place=case.place("tool"),
        tool=spec.tool or "",
        setup=spec.setup,
        recorded=call.args if call else {},
        classes=(call and call.classes) or {},
        overrides=captured.in_value(spec.args),
        is_read=spec.effect == "read",
        allow_methods=tuple(spec.allow_methods),
        timeout=spec.timeout.total_seconds(),
        obeys_robots=spec.robots,
        tls=tls_files(case.job.spec),
        robots=robots.state,
    )
    # A new worker each time: a cache in the tool's module must not answer for the third party.
    with workers(concurrency=1) as pool:
        output = pool.call(try_tool, task, task.timeout + _GRACE)
    if isinstance(output, WorkerFailure):
        if output.kind == "timeout":
            raise timed_out(task.tool, task.timeout)
        message = f"the worker for {spec.tool} gave no answer: {output.message}"
        raise no_verdict("error", "crashed", message, "Call the tool by hand to see why.")
    robots.state = output.robots
    return output.sample


def recorded_call(case: ProbeCase) -> Call | None:
    """The tool's call in the case's trace, or None if it names no trace. Raises CaseAborted."""
    spec = case.spec
    if spec.trace is None:
        return None
    try:
        calls = [x for x in read_trace(spec.trace).calls if is_call_of(spec.tool or "", x)]
    except TraceError as error:
        raise no_verdict("error", "bad_case", f"{case.place('trace')}: {error}") from None
    for call in calls:
        if spec.call in (None, call.n) and isinstance(call.args, dict):
            return call
    which = f"call {spec.call} is no call" if spec.call else "there is no call"
    message = f"{case.place('trace')}: in {shown(spec.trace)}, {which} of {spec.tool}."
    remedy = f"For its calls, run: dejarun traces show {shown(spec.trace)}"
    raise no_verdict("error", "bad_case", message, remedy)


class _Request(NamedTuple):
    """A tool's HTTP request."""

    key: bytes  # identifies the request, or after a redirect the original one
    endpoint: str
    asked: httpx.URL  # before any redirects
    url: httpx.URL


class CanaryMode(Mode):
    """The mode of one tool case, which adds the tool's HTTP to the visit's sample."""

    def __init__(self, fetcher: Fetcher, visit: Visit, methods: tuple[str, ...]) -> None:
        # Sealed, so that a thread or child process that has lost the run cannot write either.
        super().__init__(Permits(write=False, go_live=False, send=methods))
        self.run.max_bytes = MAX_BYTES
        self.watching = False  # not while the tool is imported and set up
        self.stop: CaseAborted | None = None  # kept as well as raised: a tool may swallow anything
        self.ending: OpenCall | None = None
        # By request, so a retry replaces its failure, and a redirect its first hop.
        self.outcomes: dict[bytes, LiveResponse | tuple[str, Raised]] = {}
        self._fetcher, self._visit = fetcher, visit
        self._redirects: dict[httpx.URL, _Request] = {}
        self._watched: dict[int, _Request | None] = {}

    def decide(self, call: OpenCall) -> Decision:
        if self.run.closed:
            raise StopRun("the canary's call has ended")
        try:
            if self.stop is None:
                self._admit(call)
                return LIVE
        except CaseAborted as stop:
            self.stop = stop
        raise StopRun(self.stop.finding.code)

    def _admit(self, call: OpenCall) -> None:
        is_http = call.kind == "http"
        if holds_stand_in([call.tree(), call.headers]):
            raise redacted_argument(f"a call to {call.name}")
        if call.effect != "read":
            raise write_refused(call.name, call.effect)
        if is_http and (self.watching or call.parent):
            self._watched[call.n] = self._admit_http(call)
        elif self.watching and call.kind == "tool" and call.parent is None:
            self._watched[call.n] = None

    def _admit_http(self, call: OpenCall) -> _Request:
        sample, tree = self._visit.sample, call.tree()
        url = httpx.URL(call.url or "")
        sample.sent.append(Sent(str(url), call.headers or [], tree.get("body")))
        # Leave out the host, which the tool's settings may choose differently on each machine.
        method, _, path = endpoint_of(tree["method"], str(url))
        request = _Request(call.args, f"{method} {path}", url, url)
        with _unwatched():
            if former := self._redirects.pop(url, None):
                resolve = partial(self._fetcher.resolve, self._visit.deadline)
                refuse_private(former.url, url, resolve)
                request = former._replace(url=url)
            self._fetcher.admit(url, self._visit)
        return request

    def on_call_end(self, call: OpenCall) -> None:
        if call.n not in self._watched:
            return
        if "max_bytes" in (call.result_problem or ""):
            self.stop = self.stop or too_large()
        if (request := self._watched.pop(call.n)) is None:
            self.ending = call
        elif call.error:
            self.outcomes[request.key] = host_of(request.url), call.error
        elif call.response:
            response = self.outcomes[request.key] = _live(request, call.response)
            if response.status in REDIRECTS and (location := response.headers.get("location")):
                with suppress(httpx.InvalidURL, ValueError):
                    self._redirects[request.url.join(location)] = request


def _live(request: _Request, recorded: Response) -> LiveResponse:
    headers = {name.lower(): value for name, value in recorded.headers}
    response = LiveResponse(
        host_of(request.url), recorded.status, headers, endpoint=request.endpoint
    )
    if isinstance(recorded.body, str):
        headers["content-type"] = f"{response.media_type}; charset=utf-8"
        response.body = recorded.body.encode()
    else:
        response.body = decoding.decode(recorded.body)
    if response.host != host_of(request.asked):
        response.redirected_to = response.host
    return response


@contextmanager
def _unwatched() -> Iterator[None]:
    """Leave the case's run for the block, so that the hooks ignore a fetch of robots.txt."""
    token = SCOPE.set(Scope(Run()))
    try:
        yield
    finally:
        SCOPE.reset(token)


def write_refused(name: str, effect: str) -> CaseAborted:
    what = "a write" if effect == "write" else "a model call"
    message = f"{name} is {what}, so it was not run"
    remedy, method = "Watch a tool that only reads.", name.partition(" ")[0]
    if method in ("PUT", "PATCH", "DELETE"):
        remedy += f' If this request changes nothing, give the case "allow_methods: [{method}]".'
    return no_verdict("error", "write_refused", message, remedy)


def redacted_argument(what: str) -> CaseAborted:
    message = f"{what} holds a stand-in for a redacted value, so it was not sent"
    remedy = 'Give the real value under "args", as a ${VAR}.'
    return no_verdict("inconclusive", "redacted_argument", message, remedy)


class ToolTask(msgspec.Struct):
    """The task that has a worker try a tool case."""

    place: str
    tool: str
    setup: str | None
    recorded: dict[str, Any]  # tagged JSON, from a trace
    classes: dict[str, str]
    overrides: dict[str, Any]
    timeout: float
    obeys_robots: bool
    is_read: bool  # the case's `effect: read`, for a tool without a decorator
    allow_methods: tuple[str, ...]
    tls: TlsFiles
    robots: RobotsState


class ToolOutput(msgspec.Struct):
    """What a worker returns. The answer's value is the tool's result, not yet parsed."""

    sample: Sample
    robots: RobotsState


def try_tool(task: ToolTask) -> ToolOutput:
    """Call a case's tool, in the worker. The sample is not redacted yet."""
    seal_process("it outlived a canary's call")
    visit = Visit(Deadline(task.timeout), task.obeys_robots)
    fetcher = Fetcher(task.robots, task.tls, Event().wait)
    mode, sample = CanaryMode(fetcher, visit, task.allow_methods), visit.sample
    with fetcher:
        try:
            sample.seconds = _within_deadline(task, mode, visit)
            sample.answer = LiveResponse(value=_result(task, mode))
        except ConfigError as error:
            mode.stop = mode.stop or no_verdict("error", "bad_case", f"{task.place}: {error}")
        except CaseAborted as stop:
            mode.stop = mode.stop or stop
    sample.aborted = mode.stop.verdict if mode.stop else None
    sample.responses = [x for x in list(mode.outcomes.values()) if isinstance(x, LiveResponse)]
    return ToolOutput(sample, task.robots)


class ToolCaller:
    """A case's tool and setup, imported and ready to call.

    It raises ConfigError or CaseAborted. What the tool itself raises is left on the run.
    """

    def __init__(self, task: ToolTask, run: CanaryMode) -> None:
        self._task, self._run = task, run
        function = find_tool(harness.load(task.tool), "read" if task.is_read else None)
        if function is None:
            raise ConfigError(
                f'{task.tool} is not marked with @dejarun.tool(effect="read"). '
                'Mark it, or say in the case that it only reads: "effect: read".'
            )
        self._function: Callable[..., Any] = function
        self._tool: Tool = function.__dejarun_tool__  # type: ignore[attr-defined]
        if self._tool.effect != "read":
            raise write_refused(self._tool.name, self._tool.effect)
        self._setup = harness.load(task.setup) if task.setup else None

    def __call__(self) -> None:
        task, hints = self._task, self._tool.signature.annotations
        arguments = {
            name: decoding.decode(tree, task.classes, hints.get(name))
            for name, tree in task.recorded.items()
        } | task.overrides
        run, setup = self._run, harness.open_setup(self._setup, arguments)
        error = harness.call(self._function, partial(self._bind, arguments), setup, self._watched())
        if error and run.ending is None and run.stop is None:  # a wrapper around the tool raised
            raise ConfigError(f"{task.tool} did not run: {error!r}")

    @contextmanager
    def _watched(self) -> Iterator[None]:
        self._run.watching, self._run.ending = True, None
        try:
            yield
        finally:
            self._run.watching = False

    def _bind(self, arguments: dict[str, Any], supplied: Any) -> harness.Passed:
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
    """Call the tool under its deadline.

    It runs on a thread that can be left behind, so that what was seen so far is still reported.
    """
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
    """Call the tool, once more if a connection was dropped, and return the seconds it took."""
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

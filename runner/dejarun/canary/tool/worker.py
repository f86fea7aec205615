"""A `tool:` case, from the worker's side. Nothing that it returns is redacted yet."""

from concurrent.futures import Future
from contextlib import closing, suppress
from threading import Event, Thread
from typing import Any

import msgspec

from dejarun.boundary.activate import activate, seal_process
from dejarun.canary.findings import Stopped, breaking, no_verdict
from dejarun.canary.http.client import timed_out
from dejarun.canary.http.fetch import Fetcher, Visit
from dejarun.canary.http.robots_policy import Memory
from dejarun.canary.http.sockets import Deadline
from dejarun.canary.response import body
from dejarun.canary.tool.call import ToolCall, Wanted
from dejarun.canary.tool.mode import Exchange, Probing
from dejarun.errors import ConfigError
from dejarun.results import Finding, Status
from dejarun.trace.codec import values
from dejarun.trace.view.plain import plain

_DROPPED = ("RemoteProtocolError", "ReadError", "WriteError", "ConnectionError")


class Order(Wanted):
    job: str
    place: str
    timeout: float
    obeys_robots: bool
    user_agent: str
    ca_pem: str | None
    memory: Memory
    now: float


class Report(msgspec.Struct):
    memory: Memory
    robots: list[str]  # the directives of each robots.txt that was consulted
    exchanges: list[Exchange]
    seconds: float = 0.0
    result: Any = None
    stop: tuple[Finding, Status] | None = None


def run(payload: dict[str, Any]) -> Any:
    order = msgspec.convert(payload, Order)
    seal_process("it outlived a canary's call")
    visit = Visit(Deadline(order.timeout), order.obeys_robots, [], [])
    fetcher = Fetcher(order.user_agent, order.memory, order.now, Event().wait, ca=order.ca_pem)
    mode, report = Probing(fetcher, visit), Report(Memory(), [], [])
    with closing(fetcher):
        try:
            report.seconds = _within_deadline(order, mode, visit)
            report.result = _result(order, mode)
        except ConfigError as error:
            mode.stop = mode.stop or no_verdict("error", "bad_case", f"{order.place}: {error}")
        except Stopped as stop:
            mode.stop = mode.stop or stop
    report.stop = (mode.stop.finding, mode.stop.status) if mode.stop else None
    report.memory, report.exchanges = fetcher.manners.memory(), list(mode.exchanges.values())
    report.robots = list({robots.directives for robots in visit.robots})
    return msgspec.to_builtins(report)


def _within_deadline(order: Order, mode: Probing, visit: Visit) -> float:
    """On a thread that can be left behind, so that what was seen so far is still reported."""
    imported, done = Event(), Future[float]()

    def work() -> None:
        try:
            with activate(mode):
                call = ToolCall(order, mode)
                visit.deadline = Deadline(order.timeout)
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
        raise timed_out(order.tool, order.timeout) from None
    return done.result()


def _call(call: ToolCall, mode: Probing, deadline: Deadline) -> float:
    before = deadline.remaining
    call()
    if mode.stop is None and any(_was_dropped(item) for item in mode.exchanges.values()):
        mode.exchanges.clear()
        mode.failure = None
        call()
    return before - deadline.remaining


def _was_dropped(exchange: Exchange) -> bool:
    return exchange.error is not None and exchange.error.type in _DROPPED


def _result(order: Order, mode: Probing) -> Any:
    ending = mode.ending
    if mode.stop or ending is None:
        raise mode.stop or ConfigError(f"{order.tool} returned without running the tool.")
    if ending.error or mode.failure:
        error = ending.error
        what = f"raised {error.summary}" if error else f"failed: {mode.failure}"
        remedy = "Check the service behind it, and the case's arguments."
        raise Stopped(breaking("tool_raised", f"{order.tool} {what}", remedy))
    if ending.problem:
        raise ConfigError(f"the result of {order.tool} cannot be compared: {ending.problem}.")
    if len(ending.result or b"") > body.MAX_BYTES:
        raise body.too_large()
    tree = ending.chunks if ending.result is None else msgspec.json.decode(ending.result)
    return plain(msgspec.json.decode(values.canonical(tree)))

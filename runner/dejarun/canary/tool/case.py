"""A `tool:` case, from the job's side."""

from contextlib import suppress
from typing import Any

import httpx
import msgspec

from dejarun.canary.cases import Case, as_json
from dejarun.canary.endpoints import endpoint_of, is_call_of
from dejarun.canary.findings import Stopped, breaking, no_verdict
from dejarun.canary.http.client import Reply, read_authorities, timed_out
from dejarun.canary.http.fetch import Visit
from dejarun.canary.http.redirects import host_of
from dejarun.canary.http.robots import parse_robots
from dejarun.canary.http.robots_policy import Manners
from dejarun.canary.response.body import check_depth, parse_json
from dejarun.canary.response.observation import Answer, Observation, read_reply, read_text
from dejarun.canary.tool.mode import Exchange
from dejarun.canary.tool.worker import Order, Report
from dejarun.codes import Code
from dejarun.config.yaml.document import shown
from dejarun.errors import TraceError
from dejarun.trace.codec import decoding
from dejarun.trace.events import Call
from dejarun.trace.reader import read_trace
from dejarun.workers.interface import OpenWorkers, Task

# The worker keeps the case's deadline itself. This allows for imports and Crawl-delay.
_GRACE = 180


def ask_worker(case: Case, workers: OpenWorkers, manners: Manners, now: float) -> Report:
    """Raises Stopped."""
    spec, job, call = case.spec, case.job, recorded_call(case)
    order = Order(
        job=job.name,
        place=case.place("tool"),
        tool=spec.tool or "",
        setup=spec.setup,
        recorded=call.args if call else {},
        classes=(call and call.classes) or {},
        overrides=as_json(spec.args),
        timeout=spec.timeout.total_seconds(),
        obeys_robots=spec.robots,
        user_agent=job.spec.user_agent,
        ca_pem=read_authorities(job.spec.ca_file),
        memory=manners.memory(),
        now=now,
    )
    task = Task(
        "dejarun.canary.tool.worker:run", msgspec.to_builtins(order), order.timeout + _GRACE
    )
    # A new worker each time: a cache in the tool's module must not answer for the third party.
    with workers(concurrency=1) as pool:
        outcome = pool.submit(task).result()
    if outcome.failure == "timeout":
        raise timed_out(order.tool, order.timeout)
    if outcome.failure:
        message = f"the worker for {spec.tool} gave no answer: {outcome.message}"
        raise no_verdict("error", "crashed", message, "Call the tool by hand to see why.")
    report = msgspec.convert(outcome.value, Report)
    manners.resume(report.memory)
    return report


def recorded_call(case: Case) -> Call | None:
    """Raises Stopped."""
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


def read_report(case: Case, report: Report, visit: Visit, seen: Observation) -> None:
    """Raises Stopped, with `seen` holding whatever HTTP came first."""
    agent = case.job.spec.user_agent
    visit.robots += [parse_robots(text.encode(), agent) for text in report.robots]
    for exchange in report.exchanges:
        seen.sent += exchange.sent
        seen.fields += exchange.fields
        if exchange.status and not exchange.error:
            visit.replies.append(reply := _reply(exchange))
            answer = read_reply(reply)
            if host_of(reply.url) != host_of(httpx.URL(exchange.asked)):
                answer.redirected_to = host_of(reply.url)
            # No host: a tool's own settings choose that, as a variable may for a URL.
            endpoint = endpoint_of(exchange.method, exchange.asked)
            seen.http.setdefault(f"{endpoint.method} {endpoint.path}", []).append(answer)
    if report.stop and report.stop[0].code != "tool_raised":
        raise Stopped(*report.stop)
    # Also if the tool hid it behind a fallback.
    if failure := next(filter(None, map(_failure, report.exchanges)), None):
        raise failure
    if report.stop:
        raise Stopped(*report.stop)
    seen.answer, seen.seconds = _answer(case, report.result), report.seconds


def _reply(exchange: Exchange) -> Reply:
    headers, content = dict(exchange.headers), exchange.body
    if isinstance(content, str) and "content-type" in headers:
        headers["content-type"] = headers["content-type"].partition(";")[0] + "; charset=utf-8"
    data = content.encode() if isinstance(content, str) else decoding.decode(content)
    return Reply(httpx.URL(exchange.url).copy_with(userinfo=b""), exchange.status, headers, data)


def _failure(exchange: Exchange) -> Stopped | None:
    if (error := exchange.error) is None or error.type in ("Unfinished", "CancelledError"):
        return None
    code: Code = "timeout" if "Timeout" in error.type else "unreachable"
    code = "tls_failure" if "SSL" in error.type + error.message else code
    host = host_of(httpx.URL(exchange.url))
    message = f"the tool's request to {host} failed: {error.type}: {error.message}"
    return Stopped(breaking(code, message, "Check the host's status, and the worker's network."))


def _answer(case: Case, result: Any) -> Answer:
    if case.spec.compare == "text":
        text = result if isinstance(result, str) else msgspec.json.encode(result).decode()
        return read_text(text, case.spec)
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        with suppress(ValueError):  # many tools hand the model JSON as text
            result = parse_json(result.encode())
    check_depth(result)
    return Answer("json", result)

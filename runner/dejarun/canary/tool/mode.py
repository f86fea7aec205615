"""The mode in which a canary calls a tool: reads are live and watched, and all else is refused."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import msgspec

from dejarun.boundary.core.messages import LIVE, Decision, Ending, StopRun
from dejarun.boundary.core.run import SCOPE, OpenCall, Scope
from dejarun.boundary.modes.record import RecordRun
from dejarun.canary.fields import named_values, query_values
from dejarun.canary.findings import Stopped, no_verdict
from dejarun.canary.http.fetch import Fetcher, Visit
from dejarun.canary.http.redirects import STATUSES, refuse_private
from dejarun.canary.response import body
from dejarun.redaction.redactor import holds_stand_in
from dejarun.trace.events import Raised


class Exchange(msgspec.Struct):
    method: str
    asked: str  # the URL before any redirects
    url: str
    sent: list[tuple[str, str]]
    fields: list[tuple[str, str]]
    status: int = 0
    headers: dict[str, str] = {}
    body: Any = ""  # text, or tagged bytes
    error: Raised | None = None


class Probing(RecordRun):
    # Sealed, so that a thread or child process that has lost the run cannot write either.
    sealed = True

    def __init__(self, fetcher: Fetcher, visit: Visit) -> None:
        super().__init__(dry_run=True)
        self.max_bytes = body.MAX_BYTES
        self.watching = False  # not while the tool is imported and set up
        self.stop: Stopped | None = None  # kept as well as raised: a tool may swallow anything
        self.ending: Ending | None = None
        self.exchanges: dict[bytes, Exchange] = {}  # by request, so a retry replaces its failure
        self._fetcher, self._visit = fetcher, visit
        self._redirects: dict[httpx.URL, bytes] = {}
        self._watched: dict[int, tuple[bytes, Exchange] | None] = {}

    def decide(self, call: OpenCall) -> Decision:
        if self.closed:
            raise StopRun("the canary's call has ended")
        try:
            if self.stop is None:
                self._admit(call)
                return LIVE
        except Stopped as stop:
            self.stop = stop
        raise StopRun(self.stop.finding.code)

    def _admit(self, call: OpenCall) -> None:
        request = call.request
        is_http = request.kind == "http"
        if holds_stand_in([request.tree(), request.headers]):
            raise redacted_argument(f"a call to {request.name}")
        if request.effect != "read":
            raise write_refused(request.name, request.effect)
        if is_http and (self.watching or call.parent):
            self._watched[call.n] = self._admit_http(call)
        elif self.watching and request.kind == "tool" and call.parent is None:
            self._watched[call.n] = None

    def _admit_http(self, call: OpenCall) -> tuple[bytes, Exchange]:
        request = call.request
        url, key = httpx.URL(request.url or ""), request.args
        tree = request.tree()
        fields = [*query_values(url), *named_values(tree.get("body"))]
        exchange = Exchange(tree["method"], str(url), str(url), request.headers or [], fields)
        with _unwatched():
            if url in self._redirects:
                key = self._redirects.pop(url)
                first = self.exchanges[key]
                refuse_private(httpx.URL(first.url), url, self._resolve)
                exchange.method, exchange.asked = first.method, first.asked
            self._fetcher.admit(url, self._visit)
        return key, exchange

    def _resolve(self, host: str) -> list[str]:
        return self._fetcher.resolve(host, self._visit.deadline)

    def on_call_end(self, call: OpenCall, ending: Ending) -> None:
        if call.n not in self._watched:
            return
        if "max_bytes" in (ending.problem or ""):
            self.stop = self.stop or body.too_large()
        if (watched := self._watched.pop(call.n)) is None:
            self.ending = ending
            return
        key, exchange = watched
        self.exchanges[key], exchange.error = exchange, ending.error
        if response := ending.response:
            exchange.status, exchange.body = response.status, response.body
            exchange.headers = {name.lower(): value for name, value in response.headers}
        if exchange.status in STATUSES and (location := exchange.headers.get("location")):
            with suppress(httpx.InvalidURL, ValueError):
                self._redirects[httpx.URL(exchange.url).join(location)] = key


@contextmanager
def _unwatched() -> Iterator[None]:
    """The request for robots.txt passes the same hooks as the tool's own."""
    token = SCOPE.set(Scope(RecordRun()))
    try:
        yield
    finally:
        SCOPE.reset(token)


def write_refused(name: str, effect: str) -> Stopped:
    what = "a write" if effect == "write" else "a model call"
    message = f"{name} is {what}, so it was not run"
    return no_verdict("error", "write_refused", message, "Watch a tool that only reads.")


def redacted_argument(what: str) -> Stopped:
    message = f"{what} holds a stand-in for a redacted value, so it was not sent"
    remedy = 'Give the real value under "args", as a ${VAR}.'
    return no_verdict("inconclusive", "redacted_argument", message, remedy)

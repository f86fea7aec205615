"""The mode in which a canary calls a tool: reads are live and watched, and all else is refused."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx

from dejarun.boundary.core.call import LIVE, Decision, OpenCall, Response, Scope, StopRun
from dejarun.boundary.core.run import SCOPE, Mode, Permits, Run
from dejarun.canary.endpoints import endpoint_of
from dejarun.canary.findings import MAX_BYTES, CaseAborted, no_verdict, too_large
from dejarun.canary.http.fetch import STATUSES, Fetcher, Visit, refuse_private
from dejarun.canary.response.model import LiveResponse, Sent
from dejarun.net.client import host_of
from dejarun.redaction.redactor import holds_stand_in
from dejarun.trace.codec import decoding
from dejarun.trace.events import Raised


class _Request(NamedTuple):
    """A tool's HTTP request."""

    key: bytes  # of the first request, if this one follows a redirect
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
        # No host: a tool's own settings choose that, as a variable may for a URL.
        method, _, path = endpoint_of(tree["method"], str(url))
        request = _Request(call.args, f"{method} {path}", url, url)
        with _unwatched():
            if former := self._redirects.pop(url, None):
                refuse_private(former.url, url, self._resolve)
                request = former._replace(url=url)
            self._fetcher.admit(url, self._visit)
        return request

    def _resolve(self, host: str) -> list[str]:
        return self._fetcher.resolve(host, self._visit.deadline)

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
            if response.status in STATUSES and (location := response.headers.get("location")):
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
    """The request for robots.txt passes the same hooks as the tool's own."""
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

"""Fetch a URL politely: robots.txt first, each redirect judged, few requests to a host at once."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from dejarun.canary.findings import MAX_BYTES, CaseAborted, failure, too_large
from dejarun.canary.http import robots
from dejarun.canary.http.client import HttpRequest, Session, as_finding
from dejarun.canary.http.robots_policy import RobotsCache, RobotsPolicy, Wait
from dejarun.canary.response.reading import LiveResponse, Sample
from dejarun.net.client import explain, host_of, origin_of, parse_url
from dejarun.net.connections import Deadline, TlsFiles

MAX_REDIRECTS = 5
STATUSES = (301, 302, 303, 307, 308)

Resolve = Callable[[str], Sequence[str]]  # a host's addresses; none if it is unknown here

# Any other header may be a credential, whatever it is called.
_HARMLESS = ("accept", "accept-encoding", "accept-language", "user-agent")
_NAT64 = ip_network("64:ff9b::/96")


@dataclass(slots=True)
class Visit:
    """One try of a case: its deadline, and the sample that its requests add to."""

    deadline: Deadline
    obeys_robots: bool
    sample: Sample = field(default_factory=Sample)


class Fetcher:
    """Fetches URLs for one run of a job."""

    def __init__(
        self,
        user_agent: str,
        cache: RobotsCache,
        now: float,
        wait: Wait,
        *,
        per_host: int = 1,
        tls: TlsFiles | None = None,
    ) -> None:
        self.robots_policy = RobotsPolicy(user_agent, self._download_robots, cache, now, wait)
        self.headers = {
            "user-agent": user_agent,
            "accept": "*/*",
            "accept-encoding": "gzip, deflate",
        }
        self._client = Session(tls)
        self.cookies = self._client.cookies
        self._per_host = per_host
        self._slots: dict[str, threading.Semaphore] = {}

    def close(self) -> None:
        self._client.close()

    def fetch(self, request: HttpRequest, visit: Visit) -> LiveResponse:
        """Fetch a request and follow its redirects, checking each one first. Raises CaseAborted."""

        def send(request: HttpRequest) -> LiveResponse:
            self.admit(request.url, visit, request.headers.get("host"))
            visit.sample.responses.append(self._send(request, visit.deadline, MAX_BYTES))
            return visit.sample.responses[-1]

        response = self._follow(request, visit.deadline, send)
        if len(response.body) > MAX_BYTES:
            raise too_large()
        if response.host != host_of(request.url):
            response.redirected_to = response.host
        return response

    def admit(self, url: httpx.URL, visit: Visit, site: str | None = None) -> None:
        if visit.obeys_robots:
            rules = self.robots_policy.admit(url, visit.deadline, site)
            visit.sample.robots[origin_of(url)] = rules.directives

    def resolve(self, host: str, deadline: Deadline) -> list[str]:
        try:
            return self._client.network.resolve(host, deadline)
        except OSError as error:
            raise as_finding(
                explain(error, host, False, TlsFiles()), host, deadline.seconds
            ) from None

    def _download_robots(self, request: HttpRequest, deadline: Deadline) -> LiveResponse:
        send = partial(self._send, deadline=deadline, limit=robots.MAX_BYTES)
        return self._follow(
            request._replace(headers=self.headers | request.headers), deadline, send
        )

    def _follow(
        self, request: HttpRequest, deadline: Deadline, send: Callable[[HttpRequest], LiveResponse]
    ) -> LiveResponse:
        for hops in range(MAX_REDIRECTS + 1):
            response = send(request)
            response.redirected_path = request.url.path if hops else None
            if response.status not in STATUSES or "location" not in response.headers:
                return response
            resolve = partial(self.resolve, deadline=deadline)
            request = follow(request, response.status or 0, response.headers["location"], resolve)
        message = f"{response.host} redirected more than {MAX_REDIRECTS} times"
        raise failure("too_many_redirects", message, "Give the final address as the url.")

    def _send(self, request: HttpRequest, deadline: Deadline, limit: int) -> LiveResponse:
        host, started = request.url.host, time.monotonic()
        if host not in self._slots:
            self._slots.setdefault(host, threading.Semaphore(self._per_host))
        with self._slots[host]:
            deadline.extend(time.monotonic() - started)
            return self._client.ask(request, deadline, limit)


def follow(request: HttpRequest, status: int, location: str, resolve: Resolve) -> HttpRequest:
    """The next request. Raises CaseAborted for a redirect that must not be followed."""
    url = _destination(request.url, location)
    if "host" in request.headers and url.host == request.site.host:  # stay with this backend
        is_same_port = url.scheme == request.url.scheme and url.port in (None, request.site.port)
        url = url.copy_with(
            host=request.url.host, port=request.url.port if is_same_port else url.port
        )
    refuse_private(request.url, url, resolve)
    method, headers, body = request.method, request.headers, request.body
    if method != "HEAD" and (status == 303 or (status < 303 and method == "POST")):
        method, body = "GET", b""
        headers = {name: value for name, value in headers.items() if name != "content-type"}
    if host_of(url) != host_of(request.url) or (request.url.scheme, url.scheme) == (
        "https",
        "http",
    ):
        if body:
            raise _refused(f"the request's body would be sent on to {origin_of(url)}")
        kept = (*_HARMLESS, "host") if url.host == request.url.host else _HARMLESS
        headers = {name: value for name, value in headers.items() if name in kept}
    return HttpRequest(method, url, headers, body)


def refuse_private(source: httpx.URL, target: httpx.URL, resolve: Resolve) -> None:
    """Raise CaseAborted if a public host redirects to a private one."""
    if source.host == target.host:
        return
    known = resolve(source.raw_host.decode())
    if known and all(map(_is_private, known)):
        return
    host = target.raw_host.decode()
    named_local = f".{host}".rstrip(".").endswith((".localhost", ".local", ".internal"))
    if named_local or any(map(_is_private, resolve(host))):
        raise _refused(f"{host_of(source)} redirects to the private address {host_of(target)}")


def _destination(source: httpx.URL, location: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        if url := parse_url(str(source.join(location).copy_with(userinfo=b"", fragment=None))):
            return url
    raise _refused(f"{host_of(source)} redirects to something that is not an HTTP URL")


def _is_private(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return not address.is_global or address.is_multicast or address.is_reserved


def _refused(reason: str) -> CaseAborted:
    remedy = "If you trust the new address, give it as the case's url."
    return failure("redirect_refused", f"a redirect was not followed: {reason}", remedy)

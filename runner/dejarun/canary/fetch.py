"""Fetch a URL politely: robots.txt first, each redirect judged, few requests to a host at once."""

import errno
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple

import httpx

from dejarun.canary.findings import (
    MAX_BYTES,
    CaseAborted,
    failure,
    no_verdict,
    timed_out,
    too_large,
)
from dejarun.canary.response import LiveResponse, Sample, unparseable
from dejarun.canary.robots import MAX_ROBOTS_BYTES, RobotsPolicy, RobotsState, Wait
from dejarun.net.client import (
    HOST_IS_DOWN,
    Deadline,
    HttpClient,
    HttpError,
    TlsFiles,
    causes,
    explain,
    host_of,
    origin_of,
    parse_url,
    site_of,
)

MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)

Resolve = Callable[[str], Sequence[str]]  # returns a host's addresses, or none if it is unknown

# Any other header may be a credential, whatever it is called.
_HARMLESS = ("accept", "accept-language", "user-agent")
_NAT64 = ip_network("64:ff9b::/96")
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENOSPC)
_EXHAUSTED_TEXT = re.compile(rf"\[Errno ({'|'.join(map(str, _EXHAUSTED))})\]")
_DENIED = re.compile("denied|prohibited", re.IGNORECASE)  # in Squid's header, and RFC 9209's
_REMEDIES = {
    "unreachable": "Check the host's status, its name, and this machine's network and proxy.",
    "tls": "Tell the host's owner. For a private CA, set ca_file or SSL_CERT_FILE.",
    "client_certificate": "Give one that it trusts, as the job's cert_file and key_file.",
    "proxy": "Check HTTP_PROXY, HTTPS_PROXY, NO_PROXY and the proxy's own rules.",
    "tls_files": "Point it at a PEM file.",
    "bad_request": "Look for a line break or a control character in the case's headers.",
}
# A cookie with no Domain goes only to its own host, and none may claim a suffix such as co.uk.
_COOKIE_POLICY = DefaultCookiePolicy(
    strict_domain=True, strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain
)


class HttpRequest(NamedTuple):
    """A request that a canary sends."""

    method: str
    url: httpx.URL
    headers: dict[str, str]  # names in lower case
    body: bytes = b""

    @property
    def site(self) -> httpx.URL:
        """The URL, with the name from any Host header in place of its address."""
        return site_of(self.url, self.headers.get("host"))


class Cookies:
    """The cookies of one run of a job. A different port counts as a different site."""

    def __init__(self) -> None:
        self._jars: dict[int | None, httpx.Cookies] = {}
        self._lock = threading.Lock()
        self.seen: list[str] = []  # as name=value, for redaction

    def added_to(self, request: HttpRequest) -> dict[str, str]:
        headers = request.headers
        if request.url.port not in self._jars:
            return headers
        bare = httpx.Request("GET", request.site)
        with self._lock:
            self._jars[request.url.port].set_cookie_header(bare)
        both = "; ".join(filter(None, [headers.get("cookie"), bare.headers.get("cookie")]))
        return headers | {"cookie": both} if both else headers

    def keep(self, request: HttpRequest, given: list[str]) -> None:
        site = request.site
        if "." not in site.host:  # the standard library loses a Domain that has no dot
            own = re.compile(rf"(?i);\s*domain\s*=\s*\.?{re.escape(site.host)}\s*(?=;|$)")
            given = [own.sub("", each) for each in given]
        headers = [(b"set-cookie", each.encode()) for each in given]
        response = httpx.Response(200, headers=headers, request=httpx.Request("GET", site))
        with self._lock:
            jar = self._jars.setdefault(request.url.port, httpx.Cookies(CookieJar(_COOKIE_POLICY)))
            jar.extract_cookies(response)
            self.seen += (each.partition(";")[0] for each in given)


@dataclass(slots=True)
class Visit:
    """One attempt at a case: its deadline, and the sample that collects its responses."""

    deadline: Deadline
    obeys_robots: bool
    sample: Sample = field(default_factory=Sample)


class Fetcher(HttpClient):
    """The connections, cookies and robots.txt files of one run of a job.

    Its methods raise CaseAborted where a request fails.
    """

    def __init__(self, robots: RobotsState, tls: TlsFiles, wait: Wait, per_host: int = 1) -> None:
        super().__init__(tls)
        self.robots = RobotsPolicy(robots, self._download_robots, wait)
        self.cookies = Cookies()
        self._per_host = per_host
        self._slots: dict[str, threading.Semaphore] = {}

    def fetch(self, request: HttpRequest, visit: Visit) -> LiveResponse:
        """Fetch a request and follow its redirects, checking each one first."""
        response = self._follow(request, visit, MAX_BYTES)
        if len(response.body) > MAX_BYTES:
            raise too_large()
        if response.host != host_of(request.url):
            response.redirected_to = response.host
        return response

    def admit(self, url: httpx.URL, visit: Visit, site: str | None = None) -> None:
        if visit.obeys_robots:
            rules = self.robots.admit(url, visit.deadline, site)
            visit.sample.robots[origin_of(url)] = rules.directives

    def resolve(self, deadline: Deadline, host: str) -> list[str]:
        try:
            return self.network.resolve(host, deadline)
        except OSError as error:
            why = explain(error, host, False, TlsFiles())
            raise as_finding(why, host, deadline.seconds) from None

    def _download_robots(self, url: httpx.URL, site: str | None, by: Deadline) -> LiveResponse:
        headers = usual_headers(self.robots.state.user_agent) | ({"host": site} if site else {})
        return self._follow(HttpRequest("GET", url, headers), Visit(by, False), MAX_ROBOTS_BYTES)

    def _follow(self, request: HttpRequest, visit: Visit, limit: int) -> LiveResponse:
        for hops in range(MAX_REDIRECTS + 1):
            self.admit(request.url, visit, request.headers.get("host"))
            host, started = request.url.host, time.monotonic()
            if host not in self._slots:
                self._slots.setdefault(host, threading.Semaphore(self._per_host))
            with self._slots[host]:
                visit.deadline.extend(time.monotonic() - started)
                response = self._ask(request, visit.deadline, limit)
            visit.sample.responses.append(response)
            response.redirected_path = request.url.path if hops else None
            if response.status not in REDIRECTS or "location" not in response.headers:
                return response
            resolve = partial(self.resolve, visit.deadline)
            request = follow(request, response.status or 0, response.headers["location"], resolve)
        message = f"{response.host} redirected more than {MAX_REDIRECTS} times"
        raise failure("too_many_redirects", message, "Give the final address as the url.")

    def _ask(
        self, request: HttpRequest, deadline: Deadline, limit: int, retry: bool = True
    ) -> LiveResponse:
        method, url, _, body = request
        headers, host = self.cookies.added_to(request), host_of(url)
        try:
            got = self.send(method, url, headers, body, timeout=deadline, limit=limit)
        except HttpError as error:
            if retry and error.kind != "timeout":
                return self._ask(request, deadline, limit, retry=False)
            raise as_finding(error, host, deadline.seconds) from None
        response = LiveResponse(
            host, got.status, dict(got.headers.items()), got.body, got.seconds, got.certificate_ends
        )
        if refusal := proxy_refusal(response, got.is_proxied):
            raise refusal
        if "set-cookie" in response.headers:
            self.cookies.keep(request, got.headers.get_list("set-cookie"))
        response.flaw = unparseable(got.damage) if got.damage else None
        return response


def usual_headers(user_agent: str) -> dict[str, str]:
    return {"user-agent": user_agent, "accept": "*/*"}


def follow(request: HttpRequest, status: int, location: str, resolve: Resolve) -> HttpRequest:
    """Build the request for a redirect. Raises CaseAborted if it must not be followed."""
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
    is_downgrade = (request.url.scheme, url.scheme) == ("https", "http")
    if is_downgrade or host_of(url) != host_of(request.url):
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


def as_finding(error: HttpError, host: str, seconds: float) -> CaseAborted:
    """Build the error for an unanswered request. The case fails only if the server is at fault."""
    if error.kind == "timeout":
        return timed_out(host, seconds)
    # A name look-up that ran out of file descriptors does not say so, so test for that.
    if ours := own_trouble("", " ".join([*map(str, causes(error)), _why_no_socket()]), host):
        return ours
    message, remedy = str(error), _REMEDIES[error.kind]
    if error.kind in ("proxy", "tls_files", "bad_request"):
        return no_verdict("error", "bad_request", message, remedy)
    return failure("unreachable" if error.kind == "unreachable" else "tls_failure", message, remedy)


def own_trouble(kind: str, text: str, host: str) -> CaseAborted | None:
    """Return an error if an exception shows that this machine or its proxy is at fault.

    It uses the class's name and the message, which are all that a worker hands back.
    """
    if found := _EXHAUSTED_TEXT.search(text):
        message = f"this machine could not ask {host}: {errno.errorcode[int(found[1])]}"
        remedy = "It ran out of open files, memory or disk. Raise its limits, as with ulimit -n."
        return no_verdict("error", "local_trouble", message, remedy)
    if "Proxy" in kind and not HOST_IS_DOWN.search(text):
        return _proxy_problem("refused the connection", host)
    return None


def proxy_refusal(response: LiveResponse, is_proxied: bool = False) -> CaseAborted | None:
    said = (response.headers.get(name, "") for name in ("x-squid-error", "proxy-status"))
    if response.status == 407 or (is_proxied and any(map(_DENIED.search, said))):
        return _proxy_problem(f"answered {response.status}", response.host)
    return None


def _proxy_problem(what: str, host: str) -> CaseAborted:
    message = f"the proxy {what}, so {host} was not asked"
    return no_verdict("error", "bad_request", message, _REMEDIES["proxy"])


def _why_no_socket() -> str:
    try:
        socket.socket().close()
    except OSError as error:
        return str(error)
    return ""

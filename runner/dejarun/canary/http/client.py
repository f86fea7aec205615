"""A canary's requests: with cookies and one retry, and with each failure as a finding."""

import errno
import re
import socket
import threading
from datetime import timedelta
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import NamedTuple

import httpx

from dejarun.canary.findings import CaseAborted, failure, no_verdict
from dejarun.canary.response.reading import LiveResponse, unparseable
from dejarun.common.durations import format_duration
from dejarun.net.client import HOST_IS_DOWN, HttpClient, HttpError, causes, host_of, site_of
from dejarun.net.connections import Deadline, TlsFiles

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
# A cookie without a Domain stays with its very host, and none may claim a suffix such as co.uk.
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
    """The cookies of one run of a job. A canary takes another port for another site."""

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


class Session(HttpClient):
    """The connections and cookies of one run of a job."""

    def __init__(self, tls: TlsFiles | None) -> None:
        super().__init__(tls)
        self.cookies = Cookies()

    def ask(
        self, request: HttpRequest, deadline: Deadline, limit: int, retry: bool = True
    ) -> LiveResponse:
        """Send one request with the session's cookies, and return its response.

        Raises CaseAborted.
        """
        method, url, _, body = request
        headers, host = self.cookies.added_to(request), host_of(url)
        try:
            got = self.send(method, url, headers, body, timeout=deadline, limit=limit)
        except HttpError as error:
            if retry and error.kind != "timeout":
                return self.ask(request, deadline, limit, retry=False)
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


def timed_out(who: str, seconds: float) -> CaseAborted:
    message = f"{who} did not finish within {format_duration(timedelta(seconds=seconds))}"
    return failure("timeout", message, "If it is only slow, raise the case's timeout.")


def as_finding(error: HttpError, host: str, seconds: float) -> CaseAborted:
    """The third party's failure fails the case. Our own leaves it without a verdict."""
    if error.kind == "timeout":
        return timed_out(host, seconds)
    # A failed name look-up does not say that it lacked a file descriptor.
    if ours := own_trouble("", " ".join([*map(str, causes(error)), _why_no_socket()]), host):
        return ours
    message, remedy = str(error), _REMEDIES[error.kind]
    if error.kind in ("proxy", "tls_files", "bad_request"):
        return no_verdict("error", "bad_request", message, remedy)
    return failure("unreachable" if error.kind == "unreachable" else "tls_failure", message, remedy)


def own_trouble(kind: str, text: str, host: str) -> CaseAborted | None:
    """Judges by an exception's class and words, which is all that is known of one in a worker."""
    if found := _EXHAUSTED_TEXT.search(text):
        message = f"this machine could not ask {host}: {errno.errorcode[int(found[1])]}"
        remedy = "It ran out of open files, memory or disk. Raise its limits, as with ulimit -n."
        return no_verdict("error", "local_trouble", message, remedy)
    if "Proxy" in kind and not HOST_IS_DOWN.search(text):
        return _proxy_problem("refused the connection", host)
    return None


def proxy_refusal(response: LiveResponse, is_proxied: bool) -> CaseAborted | None:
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

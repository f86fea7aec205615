"""Why a request got no answer, and whether that is the third party's doing or ours."""

import errno
import re
import socket
import ssl
from collections.abc import Iterator
from datetime import timedelta

import httpx

from dejarun.canary.findings import CaseAborted, failure, no_verdict
from dejarun.canary.response.model import LiveResponse
from dejarun.canary.urls import host_of
from dejarun.durations import format_duration

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENOSPC)
_EXHAUSTED_TEXT = re.compile(rf"\[Errno ({'|'.join(map(str, _EXHAUSTED))})\]")
_DENIED = re.compile("denied|prohibited", re.IGNORECASE)  # in Squid's header, and RFC 9209's
_HOST_IS_DOWN = re.compile(r"\b50[234]\b")  # a proxy's answer to CONNECT


def timed_out(who: str, seconds: float) -> CaseAborted:
    message = f"{who} did not finish within {format_duration(timedelta(seconds=seconds))}"
    return failure("timeout", message, "If it is only slow, raise the case's timeout.")


def connection_failure(error: BaseException, url: httpx.URL, is_proxied: bool) -> CaseAborted:
    host, reason = host_of(url), str(error) or type(error).__name__
    if isinstance(error, httpx.LocalProtocolError):  # its text would quote the header
        remedy = "Look for a line break or a control character in the case's headers."
        return no_verdict("error", "bad_request", "the request is not valid HTTP", remedy)
    # A failed name look-up does not say that it lacked a file descriptor.
    causes = " ".join([*map(str, _causes(error)), _why_no_socket()])
    if ours := own_trouble(type(error).__name__, causes, host):
        return ours
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            why = getattr(cause, "verify_message", None) or cause.reason or cause
            remedy = "Tell the host's owner. For a private CA, set ca_file or SSL_CERT_FILE."
            return failure("tls_failure", f"TLS with {host} failed: {why}", remedy)
    if is_proxied and type(error).__name__ == "ConnectError":
        return _proxy_problem(f"cannot be reached ({reason})", host)
    remedy = "Check the host's status, its name, and this machine's network and proxy."
    return failure("unreachable", f"{host} cannot be reached: {reason}", remedy)


def own_trouble(kind: str, text: str, host: str) -> CaseAborted | None:
    """From an exception's class and words, which is all that is known of one in a worker."""
    if found := _EXHAUSTED_TEXT.search(text):
        message = f"this machine could not ask {host}: {errno.errorcode[int(found[1])]}"
        remedy = "It ran out of open files, memory or disk. Raise its limits, as with ulimit -n."
        return no_verdict("error", "local_trouble", message, remedy)
    if "Proxy" in kind and not _HOST_IS_DOWN.search(text):
        return _proxy_problem("refused the connection", host)
    return None


def proxy_refusal(response: LiveResponse, is_proxied: bool = True) -> CaseAborted | None:
    said = " ".join(response.headers.get(name, "") for name in ("x-squid-error", "proxy-status"))
    if response.status == 407 or (is_proxied and _DENIED.search(said)):
        return _proxy_problem(f"answered {response.status}", response.host)
    return None


def _proxy_problem(what: str, host: str) -> CaseAborted:
    remedy = "Check HTTP_PROXY, HTTPS_PROXY, NO_PROXY and the proxy's own rules."
    return no_verdict("error", "bad_request", f"the proxy {what}, so {host} was not asked", remedy)


def _why_no_socket() -> str:
    try:
        socket.socket().close()
    except OSError as error:
        return str(error)
    return ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__

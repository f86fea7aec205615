"""Whether to follow a redirect, and with what."""

from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple

import httpx

from dejarun.canary.findings import CaseAborted, failure
from dejarun.canary.urls import host_of, is_http, origin_of

MAX_REDIRECTS = 5
STATUSES = (301, 302, 303, 307, 308)

Resolve = Callable[[str], Sequence[str]]  # a host's addresses; none if it is unknown here

# Any other header may be a credential, whatever it is called.
_HARMLESS = ("accept", "accept-encoding", "accept-language", "user-agent")
_NAT64 = ip_network("64:ff9b::/96")


class HttpRequest(NamedTuple):
    """A request that a canary sends."""

    method: str
    url: httpx.URL
    headers: dict[str, str]  # names in lower case
    body: bytes = b""


def follow(request: HttpRequest, status: int, location: str, resolve: Resolve) -> HttpRequest:
    """The next request. Raises CaseAborted for a redirect that must not be followed."""
    url = _destination(request.url, location)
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
        headers = {name: value for name, value in headers.items() if name in _HARMLESS}
    return HttpRequest(method, url, headers, body)


def refuse_private(source: httpx.URL, target: httpx.URL, resolve: Resolve) -> None:
    """Raises CaseAborted if a public host points at a private one."""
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
    try:
        url = source.join(location).copy_with(userinfo=b"", fragment=None)
        usable = is_http(url)
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise _refused(f"{host_of(source)} redirects to something that is not an HTTP URL")
    return url


def _is_private(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return not address.is_global or address.is_multicast or address.is_reserved


def _refused(reason: str) -> CaseAborted:
    remedy = "If you trust the new address, give it as the case's url."
    return failure("redirect_refused", f"a redirect was not followed: {reason}", remedy)

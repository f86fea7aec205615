"""Groups URLs that differ only in their ids into one endpoint."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from dejarun.canary.cases import CAPTURED_HOST, ProbeCase
from dejarun.canary.findings import CaseAborted
from dejarun.canary.shape import is_id
from dejarun.net.mcp_address import address_of
from dejarun.trace.events import Call

_NUMBERED_NAME = re.compile(r"v\d+(\.\d+)*([a-z]+\d*)?|\d\.\d|[a-z]{2,}\d", re.IGNORECASE)
_WRITTEN_HOST = re.compile(r"https?://([^/:}?#$]+)")


class Endpoint(NamedTuple):
    """A method, host and path, with `{id}` in place of each id."""

    method: str
    host: str  # with any port
    path: str

    def __str__(self) -> str:
        return f"{self.method} {self.host}{self.path}"


def endpoint_of(method: str, url: str) -> Endpoint:
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    host = host.removesuffix(":443" if parts.scheme == "https" else ":80")
    segments = ("{id}" if _is_value(unquote(part)) else part for part in parts.path.split("/"))
    return Endpoint(method.upper(), host, "/".join(segments) or "/")


def _is_value(segment: str) -> bool:
    if _NUMBERED_NAME.fullmatch(segment):
        return False
    return any(map(str.isdigit, segment)) or is_id(segment) or "${" in segment or "{{" in segment


def recorded_endpoint(call: Call) -> Endpoint | None:
    if call.kind != "http" or call.effect == "model" or not isinstance(call.args, dict):
        return None
    try:
        return endpoint_of(str(call.args.get("method")), str(call.args.get("url")))
    except ValueError:
        return None


def split_source(source: str) -> tuple[str, str | None]:
    """Split a source such as "track: GET /parcels/{id}" into its tool and endpoint, if any."""
    found = re.fullmatch(r"(.+?): ([A-Z]+ /.*)", source, re.DOTALL)
    return (found[1], found[2]) if found else (source, None)


def is_call_of(tool: str, call: Call) -> bool:
    """Whether a call is to this tool.

    Only the last name is compared, since a tool may be imported from another module.
    """
    name = re.split("[:.]", tool)[-1]
    names = call.name, re.split("[:.]", call.target or "")[-1]
    return call.kind == "tool" and name in names


def recorded_server(call: Call) -> str | None:
    """The address of the MCP server that this call connects to."""
    is_connect = (call.kind, call.name) == ("mcp", "mcp/(connect)")
    return call.args.get("server") or None if is_connect and isinstance(call.args, dict) else None


def watches_server(case: ProbeCase, call: Call) -> bool:
    server = case.spec.mcp
    own = server and address_of(server.url or server.command)
    return own is not None and own == recorded_server(call)


def watches(case: ProbeCase, endpoint: Endpoint) -> bool:
    if case.spec.url is None:
        return False
    try:
        own = endpoint_of(case.spec.method, str(case.url))
    except CaseAborted:
        return False
    if (own.method, own.path) != (endpoint.method, endpoint.path):
        return False
    if case.literal_origin:
        return own.host == endpoint.host
    if own.host == CAPTURED_HOST:
        return True
    # If the origin comes from a variable, it may have differed when the trace was recorded.
    written = _WRITTEN_HOST.findall(str(case.job.written("cases", case.index, "url")))
    return re.sub(r":\d+$", "", endpoint.host) in (case.url.host, *written)

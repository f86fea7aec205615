"""An MCP request as a call: its name, effect and key, and a stub as its result."""

import json
from collections.abc import Mapping
from typing import Any

from dejarun.boundary.core.call import OpenCall, why_not_encoded
from dejarun.boundary.core.settings import settings
from dejarun.net.mcp_address import address_of, whereabouts
from dejarun.trace.codec import values
from dejarun.trace.events import Effect

_PROTOCOL = frozenset(
    {
        "tools/list",
        "prompts/list",
        "resources/list",
        "resources/templates/list",
        "resources/subscribe",
        "resources/unsubscribe",
        "subscriptions/listen",
        "logging/setLevel",
    }
)
_READS = frozenset({"resources/read", "prompts/get", "completion/complete"})


def connecting(server: str | list[str] | None) -> OpenCall:
    request = _request("mcp/(connect)", "read", {"server": address_of(server) if server else ""})
    request.whereabouts = whereabouts(server) if server else None
    return request


def failing(address: str, session: int, *, was_open: bool) -> OpenCall:
    name = "mcp/(connection lost)" if was_open else "mcp/(start)"
    return _request(name, "read", {"server": address, "session": session})


def asking(server: str, method: str, params: Mapping[str, Any] | None) -> OpenCall:
    given = {key: value for key, value in (params or {}).items() if key != "_meta"}
    if method == "tools/call":
        tool, arguments = given.pop("name"), given.pop("arguments", None) or {}
        effect: Effect = "read" if settings.is_mcp_read(server, tool) else "write"
        extras = {f"({key})": value for key, value in given.items()}
        return _request(f"{server}/{tool}", effect, {**arguments, **extras})
    if method in _PROTOCOL:
        return _request(f"{server}/({method})", "read", given)
    is_read = method in _READS or settings.is_mcp_read(server, method)
    return _request(f"{server}/{method}", "read" if is_read else "write", given)


def _request(name: str, effect: Effect, args: dict[str, Any]) -> OpenCall:
    try:
        return OpenCall("mcp", name, effect, values.dump(args))
    except Exception as error:  # recording never breaks the agent
        return OpenCall("mcp", name, effect, b"null", problem=why_not_encoded(error))


def stub_result(method: str, stub: Any) -> Any:
    """A tool's stub is the value that the tool would return, or else a whole MCP result."""
    if method == "tools/call" and not _is_tool_result(stub):
        text = stub if isinstance(stub, str) else json.dumps(stub, default=str)
        structured = stub if isinstance(stub, dict) else {"result": stub}
        stub = {"content": [{"type": "text", "text": text}], "structuredContent": structured}
    return {"resultType": "complete", **stub} if isinstance(stub, dict) else stub


def _is_tool_result(stub: Any) -> bool:
    content = stub.get("content") if isinstance(stub, dict) else None
    return isinstance(content, list) and all(
        isinstance(block, dict) and "type" in block for block in content
    )

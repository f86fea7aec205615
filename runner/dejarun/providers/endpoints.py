"""Which HTTP requests go to a model.

A request that is known here may be sent live in an eval, so a path alone is never enough:
`/v1/messages` also sends text messages, and `/responses` also answers surveys.
"""

import re
from typing import Literal
from urllib.parse import unquote

from dejarun.providers.formats import FORMATS
from dejarun.providers.wire import obj, objects, string

Effect = Literal["model", "read"]

_ENDPOINTS = [endpoint for each in FORMATS for endpoint in each.endpoints]
_MODEL_IN_PATH = re.compile(
    r"/deployments/([^/]+)/|/(?:models|tunedModels|endpoints)/([^/]+):\w+$"
    r"|/model/(.+)/(?:invoke|converse|count-tokens)[\w-]*$"
)
# Fields of a message to a person, which no model API has.
_ADDRESSED = ("to", "recipient", "recipients", "channel", "phone", "email")


def endpoint_effect(method: str, path: str, body: object) -> Effect | None:
    if method.upper() != "POST" or not isinstance(body, dict):
        return None
    if any(field in body for field in _ADDRESSED):
        return None
    bare = _bare(path)
    for endpoint in _ENDPOINTS:
        if bare.endswith(endpoint.endings):
            named = string(body.get("model")) or model_in_path(path) or endpoint.unnamed(body)
            return endpoint.effect if named and endpoint.fits(body) else None
    return None


def model_in_path(path: str) -> str | None:
    found = _MODEL_IN_PATH.search(_bare(path))
    return found[found.lastindex or 0] if found else None


def remote_tools(body: object) -> list[str]:
    """The MCP servers that the provider itself would call, out of reach of any hook."""
    request = obj(body)
    hosted = [tool for tool in objects(request.get("tools")) if tool.get("type") == "mcp"]
    return [
        string(server.get("server_label")) or string(server.get("name")) or "mcp"
        for server in objects(request.get("mcp_servers")) + hosted
        if server.get("require_approval") != "always"
    ]


def _bare(path: str) -> str:
    return unquote(path.partition("?")[0]).rstrip("/")

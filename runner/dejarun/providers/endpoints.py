"""Which HTTP requests go to a model.

A request that is known here may be sent live in an eval, so a path alone is never enough:
`/v1/messages` also sends text messages, and `/responses` also answers surveys.
"""

import re
from collections.abc import Callable
from typing import Literal
from urllib.parse import unquote

from dejarun.providers.wire import Object, obj, objects, string

Effect = Literal["model", "read"]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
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
    for endings, effect, fits in _ENDPOINTS:
        if bare.endswith(endings):
            named = string(body.get("model")) or model_in_path(path) or _names_no_model(bare, body)
            return effect if named and fits(body) else None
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


def _names_no_model(path: str, body: Object) -> bool:
    """Servers with one model, stored prompts and moderation all do without its name."""
    if path.endswith("/responses"):
        return string(obj(body.get("prompt")).get("id")).startswith("pmpt_")
    return path.endswith("/chat/completions") or (
        path.endswith("/v1/moderations") and set(body) == {"input"}
    )


def _conversation(body: Object) -> bool:
    messages = body.get("messages")
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(obj(message).get("role") in _ROLES for message in messages)
    )


def _anthropic(body: Object) -> bool:
    return "max_tokens" in body and _conversation(body)


def _has(*fields: str) -> Callable[[Object], bool]:
    return lambda body: any(isinstance(body.get(field), str | list | dict) for field in fields)


def _responses(body: Object) -> bool:
    if "input" in body:
        return isinstance(body["input"], str | list)
    return _has("previous_response_id", "prompt", "conversation", "instructions")(body)


_ENDPOINTS: tuple[tuple[tuple[str, ...], Effect, Callable[[Object], bool]], ...] = (
    (("/chat/completions", "/api/chat", "/converse", "/converse-stream"), "model", _conversation),
    (("/responses", "/responses/compact"), "model", _responses),
    (("/messages/count_tokens", "/count-tokens:rawPredict"), "read", _conversation),
    (
        ("/messages", ":rawPredict", ":streamRawPredict", "/invoke", "-with-response-stream"),
        "model",
        _anthropic,
    ),
    ((":generateContent", ":streamGenerateContent"), "model", _has("contents")),
    (("/completions", "/api/generate"), "model", _has("prompt")),
    (
        ("/embeddings", "/api/embed", "/moderations", "/responses/input_tokens", "/count-tokens"),
        "read",
        _has("input", "prompt"),
    ),
    (
        (":countTokens", ":embedContent", ":batchEmbedContents"),
        "read",
        _has("contents", "content", "requests", "generateContentRequest"),
    ),
)

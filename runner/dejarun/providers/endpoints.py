"""Which HTTP requests go to a model.

A request that is known here may be sent live in an eval, so a path alone is never enough:
`/v1/messages` also sends text messages, and `/responses` also answers surveys.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal
from urllib.parse import quote, unquote

from dejarun.providers.format import Format
from dejarun.providers.formats import FORMATS
from dejarun.providers.wire import Object, obj, objects, string

Effect = Literal["model", "read"]

_ENDPOINTS = [(each, endpoint) for each in FORMATS for endpoint in each.endpoints]
_MODEL_IN_PATH = re.compile(
    r"/deployments/([^/]+)/|/(?:models|tunedModels|endpoints)/([^/]+):\w+$"
    r"|/model/(.+)/(?:invoke|converse|count-tokens)[\w-]*$"
)
# Fields of a message to a person, which no model API has.
_ADDRESSED = ("to", "recipient", "recipients", "channel", "phone", "email")


def endpoint_effect(
    method: str, path: str, body: object, host: str = "", named_by_user: Iterable[str] = ()
) -> Effect | None:
    if method.upper() != "POST":
        return None
    bare = _bare(path)
    if any(_is_named(pattern, host, bare) for pattern in named_by_user):
        return "model"
    if not isinstance(body, dict) or any(field in body for field in _ADDRESSED):
        return None
    if _is_embedding(bare, body):
        return "read"
    for _, endpoint in _ENDPOINTS:
        if bare.endswith(endpoint.endings):
            named = string(body.get("model")) or model_in_path(path) or endpoint.unnamed(body)
            return endpoint.effect if named and endpoint.fits(body) else None
    return None


def _is_embedding(path: str, body: Object) -> bool:
    """Whether a request asks for embeddings.

    Bedrock and Vertex AI have one path for every kind of model, so there the name decides.
    """
    if path.endswith(("/v1/embed", "/v2/embed")):
        return any(field in body for field in ("texts", "images", "inputs")) and (
            "model" in body or "input_type" in body
        )
    if path.endswith(("/invoke", ":predict")) and (model := model_in_path(path)):
        return "embed" in model.lower() or {"texts", "input_type"} <= body.keys()
    return False


def model_in_path(path: str) -> str | None:
    found = _MODEL_IN_PATH.search(_bare(path))
    return found[found.lastindex or 0] if found else None


def with_model(url: str, body: Object, model: str) -> tuple[str, Object]:
    """The same request, to another model."""
    path, mark, query = url.partition("?")
    if (found := _MODEL_IN_PATH.search(path)) is None:
        return url, body | {"model": model}
    start, end = found.span(found.lastindex or 0)
    url = f"{path[:start]}{quote(model, safe='@')}{path[end:]}{mark}{query}"
    return url, body | {"model": model} if "model" in body else body


def function_names(body: Object) -> list[str]:
    """The tools in a model request that the agent would run. A provider's own has no schema."""
    tools = [*objects(body.get("tools")), *objects(obj(body.get("toolConfig")).get("tools"))]
    found = [*objects(body.get("functions"))]
    for tool in tools:
        inner = tool.get("function") or tool.get("toolSpec") or tool.get("custom")
        found += objects(tool.get("functionDeclarations") or tool.get("function_declarations"))
        if inner or "input_schema" in tool or tool.get("type") in ("function", "custom"):
            found.append(obj(inner) or tool)
    return [name for each in found if (name := string(each.get("name")))]


def format_at(path: str) -> Format | None:
    bare = _bare(path)
    return next((each for each, endpoint in _ENDPOINTS if bare.endswith(endpoint.endings)), None)


def _is_named(pattern: str, host: str, path: str) -> bool:
    """Whether a user's pattern names this endpoint.

    A pattern is the end of a path, or a URL with or without its scheme. It may hold `*`.
    """
    wanted = _bare(re.sub(r"^(?i:POST +)?(?:\w+://)?", "", pattern.strip()))
    if wanted.startswith("/"):
        return fnmatchcase(path, f"*{wanted}")
    return fnmatchcase(f"{host.lower()}{path}", wanted) or fnmatchcase(path, f"*/{wanted}")


def _bare(path: str) -> str:
    return unquote(path.partition("?")[0]).rstrip("/")

"""Which HTTP requests go to a model, and their parts: prompt, model, tools and the rest.

A request that is known here may be sent live in an eval, so a path alone is never enough:
`/v1/messages` also sends text messages, and `/responses` also answers surveys.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from dejarun.common.text import lazy_pattern
from dejarun.providers.format import Format
from dejarun.providers.formats import FORMATS
from dejarun.providers.wire import Object, obj, objects, string, text_of

Effect = Literal["model", "read"]

_ENDPOINTS = [(each, endpoint) for each in FORMATS for endpoint in each.endpoints]
_MODEL_IN_PATH = lazy_pattern(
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


_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
SYSTEM_ROLES = ("system", "developer")
_TURN_FIELDS = ("messages", "input", "contents")
_BLOCK_FIELDS = ("content", "thinking_blocks", "reasoning_details")
_TOOL_FIELDS = ("tools", "functions", "toolConfig")
SCHEMA_FIELDS = (
    *("parametersJsonSchema", "parameters_json_schema", "parameters"),
    *("input_schema", "inputSchema"),
)
# Keywords of a JSON schema whose keys are the user's own names, and those whose values are data.
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("default", "const", "enum", "example", "examples")
_DEEPEST = 100


class RequestParts(Struct, frozen=True):
    """The parts of a request that a change can be blamed on."""

    model: str | None
    system: str
    tools: list[Any]  # the schemas, without descriptions
    descriptions: dict[str, str]  # by "tool" and "tool.parameter"
    rest: Any  # the body without system text, tool descriptions and model


def split_request(path: str, body: Any) -> RequestParts:
    if not isinstance(body, dict):
        return RequestParts(model_in_path(path), "", [], {}, body)
    system: list[str] = []
    descriptions: dict[str, str] = {}
    rest = _take_prompt(body, system, descriptions)
    model = string(rest.pop("model", None)) or model_in_path(path)
    tools = _tools_in(rest)
    return RequestParts(model, "\n\n".join(filter(None, system)), tools, descriptions, rest)


def offered_tools(body: object) -> Iterator[tuple[Object, bool]]:
    """Yield the declaration of each tool in a request, and whether the agent would run it."""
    for tool in _tools_in(obj(body)):
        if inner := tool.get("function") or tool.get("toolSpec") or tool.get("custom"):
            yield obj(inner) or tool, True
        elif tool.get("type") == "namespace":
            yield from offered_tools(tool)
        elif several := tool.get("functionDeclarations") or tool.get("function_declarations"):
            yield from ((each, True) for each in objects(several))
        else:
            yield tool, "input_schema" in tool or tool.get("type") in (None, "function", "custom")


def _tools_in(body: Object) -> list[Object]:
    lists = body.get("tools"), body.get("functions"), obj(body.get("toolConfig")).get("tools")
    return [tool for each in lists for tool in objects(each)]


def without_prompt(body: Any) -> Any:
    """The body without its system text and tool descriptions."""
    return _take_prompt(body, [], {}) if isinstance(body, dict) else body


def last_user_text(body: object) -> str:
    """The text of the user's last turn.

    Tool results, which some formats send in the user's role, do not count.
    """
    request = obj(body)
    for field in _TURN_FIELDS:
        for turn in reversed(objects(request.get(field))):
            if _role(turn, field) == "user" and (text := _turn_text(turn)):
                return text
    return string(request.get("input")) or string(request.get("prompt"))


def earlier_turns(body: object) -> list[tuple[str, str]]:
    """List the role and text of each turn in a request, up to the model's last one."""
    said = [
        (role, _turn_text(turn))
        for field in _TURN_FIELDS
        for turn in objects(obj(body).get(field))
        if (role := _role(turn, field)) in ("user", "assistant")
    ]
    ends = [at for at, (role, _) in enumerate(said, 1) if role == "assistant"]
    return [turn for turn in said[: max(ends, default=0)] if turn[1]]


def count_turns(arguments: object) -> int:
    """How many turns a model call sends, other than system ones. It may be over HTTP or not."""
    body = obj(obj(arguments).get("body") or arguments)
    return sum(not _is_system(turn) for field in _TURN_FIELDS for turn in objects(body.get(field)))


def without_signed_thinking(body: Object, is_spoiled: Callable[[str, str], bool]) -> Object:
    """Drop each signed thinking block for which `is_spoiled(text, signature)` is true."""

    def keeps(block: object) -> bool:
        signed = obj(obj(obj(block).get("reasoningContent")).get("reasoningText")) or obj(block)
        text = string(signed.get("thinking") or signed.get("text"))
        return not (
            text and "signature" in signed and is_spoiled(text, string(signed["signature"]))
        )

    def cleaned(turn: Any) -> Any:
        lists = [key for key in _BLOCK_FIELDS if isinstance(obj(turn).get(key), list)]
        return turn | {key: [*filter(keeps, turn[key])] for key in lists} if lists else turn

    turns = body.get("messages")
    if not isinstance(turns, list):
        return body
    # Providers refuse a turn with no content, as one that held only thinking would now be.
    pairs = ((turn, cleaned(turn)) for turn in turns)
    kept = [
        new for old, new in pairs if new == old or new.get("content") != [] or new.get("tool_calls")
    ]
    return body | {"messages": kept}


def _role(turn: Object, field: str) -> str:
    role = string(turn.get("role") or turn.get("type")) or ("user" if field == "contents" else "")
    return {"model": "assistant", "model_output": "assistant", "user_input": "user"}.get(role, role)


def _turn_text(turn: object) -> str:
    content = turn.get("content", turn.get("parts")) if isinstance(turn, dict) else turn
    return text_of(content, "\n")


def _take_prompt(body: Object, system: list[str], descriptions: dict[str, str]) -> Object:
    rest = dict(body)
    system += [_turn_text(rest.pop(field)) for field in _SYSTEM_FIELDS if field in rest]
    for field in _TURN_FIELDS:
        if isinstance(turns := rest.get(field), list):
            system += [_turn_text(turn) for turn in turns if _is_system(turn)]
            rest[field] = [turn for turn in turns if not _is_system(turn)]
    for field in _TOOL_FIELDS:
        if field in rest:
            rest[field] = _undescribed(rest[field], (), descriptions, _DEEPEST)
    return rest


def _is_system(turn: object) -> bool:
    """Whether a turn is only system text.

    A system turn that declares tools is more than text, and stays.
    """
    return obj(turn).get("role") in SYSTEM_ROLES and "tools" not in obj(turn)


def _undescribed(node: Any, place: tuple[str, ...], found: dict[str, str], depth: int) -> Any:
    if depth and isinstance(node, list):
        return [_undescribed(item, place, found, depth - 1) for item in node]
    if not depth or not isinstance(node, dict):
        return node
    if name := string(node.get("name")):
        place = (*place, name)
    kept = {}
    for key, value in node.items():
        if key == "description" and isinstance(value, str | None):
            if value:
                label = ".".join(place)
                found[label] = f"{found[label]}\n{value}" if label in found else value
        elif key in _NAMED and isinstance(value, dict):
            kept[key] = {
                member: _undescribed(schema, (*place, str(member)), found, depth - 1)
                for member, schema in value.items()
            }
        else:
            kept[key] = value if key in _DATA else _undescribed(value, place, found, depth - 1)
    return kept


VOLATILE = ("prompt_cache_key", "pyd_ai_<uuid>")

_INVENTED_ID = lazy_pattern(r"pyd_ai_[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def normalise_request(body: Any) -> Any:
    """Remove from a request what varies between runs.

    Invented ids are numbered, not dropped: which result answers which call still counts.
    """
    if not isinstance(body, dict):
        return body
    if "prompt_cache_key" in body:
        body = {key: value for key, value in body.items() if key != "prompt_cache_key"}
    try:
        return _numbered(body, {}) if _may_hold_ids(body) else body
    except RecursionError:
        return body


def _may_hold_ids(body: Any) -> bool:
    try:
        return b"pyd_ai_" in msgspec.json.encode(body)
    except (ValueError, TypeError, OverflowError):
        return True


def _numbered(value: Any, seen: dict[str, str]) -> Any:
    if isinstance(value, str):
        return _INVENTED_ID.sub(
            lambda found: seen.setdefault(found[0], f"pyd_ai_{len(seen) + 1}"), value
        )
    if isinstance(value, list):
        return [_numbered(item, seen) for item in value]
    if isinstance(value, dict):
        return {key: _numbered(item, seen) for key, item in value.items()}
    return value

"""A model request, taken apart into prompt, model, tools and the rest."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from dejarun.common.text import lazy_pattern
from dejarun.providers.endpoints import model_in_path
from dejarun.providers.wire import Object, obj, objects, string, text_of

_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
SYSTEM_ROLES = ("system", "developer")
_TURN_FIELDS = ("messages", "input", "contents")
_BLOCK_FIELDS = ("content", "thinking_blocks", "reasoning_details")
_TOOL_FIELDS = ("tools", "functions", "toolConfig")
# In a JSON schema, the keys under these are the user's names, and the values under those are data.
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
    tools = [
        *objects(rest.get("tools")),
        *objects(rest.get("functions")),
        *objects(obj(rest.get("toolConfig")).get("tools")),
    ]
    return RequestParts(model, "\n\n".join(filter(None, system)), tools, descriptions, rest)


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
    """Who said what, up to the model's last turn: the history that a request brings with it."""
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
    """The body without each signed block for whose text and signature `is_spoiled` holds."""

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
# Fields that label or store a request, and that the model never sees.
_LABELS = (
    *("user", "metadata", "labels", "requestMetadata", "safety_identifier", "prompt_cache_key"),
    *("conversation", "container", "thread", "store", "seed"),
)
_DECLARED = ("tools", "functions", "toolConfig", "prompt")
_ID_FIELD = lazy_pattern(r"(?:^|_)id$|[a-z]Id$|[sS]ignature$|^encrypted_")
_PAYLOADS = ("response", "json", "args", "arguments", "input")  # a tool's own data
_MONTH = (
    r"(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
    r"(?:r?uary?|ch|il|ust|t?ember|ober|[eiytz.])?"
)
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_IDS = (
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![^\W_])(?=[a-f]*\d)[0-9a-f]{8,64}(?![^\W_])",
    r"\b(?:call|toolu|tooluse|msg|resp|req|run)_(?=\w*\d)\w{8,}|\b1\d{9}\.\d+",
    r"\b(?=(?:[a-z_]*\d+[a-z]){2})[a-z\d_]{8,64}\b",  # letters and digits, well mixed
)
_TIMES = (
    r"\d{4}-\d\d-\d\dT|\d{4}[-/年]\d\d?[-/月]\d\d?|\b\d\d?[-./]\d\d?[-./](?:20)?\d\d\b",
    r"(?<!\d)\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m\b)?",
    rf"\b(?:{_MONTH} +{_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? \d{{4}})?(?!\w)",
    r"\b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b",
    r"\b(?:mon|tue|wed|thu|fri|sat|sun)(?=,? (?:\d|\w{3} +\d))",
)
_PASSING = lazy_pattern("|".join((*_IDS, *_TIMES)), re.IGNORECASE)


def without_ids(body: Any) -> Any:
    """A request without what differs from trial to trial by itself: ids, times and labels."""
    if not isinstance(body, dict):
        return _masked(body)
    kept = {key: value for key, value in body.items() if key not in _LABELS}
    return {
        key: value if _is_declared(key, value) else _masked(value, key)
        for key, value in kept.items()
    }


def _is_declared(key: str, value: Any) -> bool:
    """Whether this names a model, tools or a stored prompt, whose ids and dates are meant."""
    return key == "model" or (key in _DECLARED and not isinstance(value, str))


def _masked(value: Any, key: str = "", *, is_payload: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            name: _masked(item, name, is_payload=is_payload or name in _PAYLOADS)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_masked(item, is_payload=is_payload) for item in value]
    if not isinstance(value, str):
        return value
    return "…" if not is_payload and _ID_FIELD.search(key) else _PASSING.sub("…", value)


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

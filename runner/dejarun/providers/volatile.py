"""Parts of a model request that frameworks make up afresh in each run."""

import re
from typing import Any

import msgspec

from dejarun.text import lazy_pattern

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

"""Parts of a model request that frameworks make up afresh in each run."""

import re
from typing import Any

import msgspec

VOLATILE = ("prompt_cache_key", "pyd_ai_<uuid>")

_INVENTED_ID = re.compile(r"pyd_ai_[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def normalise_request(body: Any) -> Any:
    """Invented ids are numbered, not dropped: which result answers which call still counts."""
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

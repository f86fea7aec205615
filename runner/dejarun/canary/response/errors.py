"""Failures that a service reports in the body of its answer, and its own words for them."""

import re
from typing import Any

from dejarun.canary.response.model import LiveResponse
from dejarun.canary.response.page import visible_lines
from dejarun.diff import brief

FAILURE_KEYS = ("error", "errors", "ok", "success")
# Where services put their words, the most telling first.
_WORDS = (
    *("error_description", "message", "errormessage", "faultstring", "detail", "error", "errors"),
    *("title", "msg", "description", "reason"),
)
_LONGEST = 4000  # far more than is shown, so that redaction sees each secret whole
_RETIRED = re.compile(
    r"model_not_found|model_decommissioned|^model: |\bmodels?\b.{0,120}"
    r"(deprecated|retired|decommissioned|end of (its )?life|does not exist|not found|no longer)",
    re.IGNORECASE,
)


def failures_in(value: Any) -> dict[str, str]:
    """The top-level keys of a JSON answer that say it failed, and what each says."""
    found = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        # A fraction under "error", or a number under "errors", is a measurement.
        kinds = {"error": (str, dict, list, bool, int), "errors": (str, dict, list)}.get(key, ())
        if (item and type(item) in kinds) or (key in ("ok", "success") and item is False):
            said = _words(item) or _words(value)
            found[key] = (
                f'$.{key} reports a failure: "{said}"' if said else f"$.{key} is {brief(item)}"
            )
    return found


def own_message(response: LiveResponse) -> str:
    """Not yet redacted."""
    if response.kind in ("json", "xml"):
        return _words(response.value)
    if response.is_html:
        return " ".join((visible_lines(response.page(), "title, h1") or [])[:1])[:_LONGEST]
    return " ".join(" ".join(response.value)[:_LONGEST].split()) if response.kind == "text" else ""


def is_retired_model(response: LiveResponse) -> bool:
    said = own_message(response), response.body[:_LONGEST].decode(errors="replace")
    return response.status in (400, 404, 410) and any(map(_RETIRED.search, said))


def _words(value: Any) -> str:
    if isinstance(value, list):
        return _words(value[0]) if value else ""
    if not isinstance(value, dict):
        return " ".join(value[:_LONGEST].split()) if isinstance(value, str) else ""
    named = {key.lower(): item for key, item in value.items()}
    inner = [item for item in value.values() if len(value) == 1 and isinstance(item, dict)]
    return next(filter(None, map(_words, [*(named.get(key) for key in _WORDS), *inner])), "")

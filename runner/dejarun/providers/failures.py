"""A provider's errors, and what can be done about each."""

import re
from typing import Literal

from dejarun.providers.wire import Object, events, less, obj, objects, string

Failure = Literal["retry", "bad_key", "quota"]

# Gemini says "exceeded your current quota" for a minute's limit too, so those words prove nothing.
_SPENT = re.compile(
    r"insufficient[_ ](quota|credits|balance)|billing_(error|hard_limit|not_active)"
    r"|credit balance is too low|specified (workspace )?api usage limits|spend_limit_reached"
)
_DAILY = re.compile(r"per[ _-]?day")  # only under 429: a 400 may quote a schema or the model
_SAID_DELAY = re.compile(r"(?:retry|try again) in (?:(\d+)m(?!s))?(\d+(?:\.\d+)?)(ms|s)\b", re.I)
_BAD_KEY = re.compile(r"invalid_api_key|api_key_invalid|authentication_error|api key (not v|exp)")
_ABOUT_THE_REQUEST = re.compile(
    r"invalid_(request|prompt|image)|context_length|content_(filter|policy)|moderation"
)


def classify_failure(status: int, body_text: str | None) -> Failure | None:
    """None for a success, and for an error that only this request would get."""
    error = next(filter(None, map(error_in, events(body_text or ""))), None)
    if status < 400 and not error:
        return None
    said = repr(less(obj(error), "failed_generation") or body_text).lower()
    if status < 400 and type(code := obj(error).get("code")) is int:
        status = code
    if (
        status == 402
        or (status < 500 and _SPENT.search(said))
        or (status == 429 and _DAILY.search(said))
    ):
        return "quota"
    if status == 401 or _BAD_KEY.search(said):
        return "bad_key"
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return "retry"
    if _ABOUT_THE_REQUEST.search(said):
        return None
    if status == 403:
        return "bad_key"
    return "retry" if status < 400 else None  # the stream broke after a good start


def delay_in_body(body_text: str) -> float | None:
    """The seconds that an error asks for: Gemini's RetryInfo, or else its own words."""
    error = obj(next(filter(None, map(error_in, events(body_text))), None))
    given = [f"retry in {each.get('retryDelay')}" for each in objects(error.get("details"))]
    if found := _SAID_DELAY.search(" ".join([*given, string(error.get("message"))])):
        return int(found[1] or 0) * 60 + float(found[2]) / (1000 if found[3] == "ms" else 1)
    return None


def error_in(event: Object) -> Object | None:
    holders = [event, obj(event.get("response")), *objects(event.get("choices"))]
    for holder in holders:
        if error := holder.get("error"):
            return obj(error) or {"message": str(error)}
    if event.get("type") in ("error", "response.failed") or event.get("object") == "error":
        return event
    return None


def error_message(error: Object) -> str:
    fields = (string(error.get(field)) for field in ("message", "code", "type", "status"))
    return next(filter(None, fields), "the provider reported an error")

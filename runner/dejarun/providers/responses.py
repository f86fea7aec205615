"""Reading a provider's response, whole or streamed: the model's answer, or why there is none."""

import re
from typing import Literal

from msgspec import Struct

from dejarun.common.codes import Code
from dejarun.common.results import Finding
from dejarun.common.text import lazy_pattern, shorten
from dejarun.providers.format import Draft, Reply
from dejarun.providers.formats import FORMATS
from dejarun.providers.wire import (
    Object,
    as_text,
    events,
    first_choice,
    less,
    obj,
    objects,
    parse,
    string,
    total,
)

# "request": the provider refuses this one request. "output": it rejects what the model wrote.
Kind = Literal["retry", "bad_key", "quota", "request", "output"]

# The errors after which no other request to the provider can succeed.
_FATAL: dict[Kind, tuple[Code, str]] = {
    "bad_key": ("bad_key", 'Check the API key: the one that the workers get, or "api_key".'),
    "quota": ("quota_spent", "Check the account's billing and limits."),
}
_OTHER: tuple[Code, None] = ("provider_error", None)

# Gemini says "exceeded your current quota" for a minute's limit too, so those words prove nothing.
_SPENT = lazy_pattern(
    r"insufficient[_ ](quota|credits|balance)|billing_(error|hard_limit|not_active)"
    r"|credit balance is too low|specified (workspace )?api usage limits|spend_limit_reached"
)
_DAILY = lazy_pattern(r"per[ _-]?day")  # only under 429: a 400 may quote a schema or the model
_SAID_DELAY = lazy_pattern(r"(?:retry|try again) in (?:(\d+)m(?!s))?(\d+(?:\.\d+)?)(ms|s)\b", re.I)
_BAD_KEY = lazy_pattern(r"invalid_api_key|api_key_invalid|authentication_error|api key (not v|exp)")
_ABOUT_THE_REQUEST = lazy_pattern(
    r"invalid_(request|prompt|image)|context_length|content_(filter|policy)|moderation"
)
# Errors that say that the model wrote something which the provider could not use.
_ABOUT_THE_OUTPUT = lazy_pattern(
    r"tool_use_failed|json_validate_failed|output_parse_failed"
    r"|model produced invalid sequence|error parsing tool call|failed to parse tool call"
)
# The stop reasons that mean that there is no answer, each with its kind of problem.
_STOPS: dict[str, Kind] = {
    **dict.fromkeys(("error", "timeout", "failed", "server_timeout", "abort"), "retry"),
    "network_error": "retry",
    **dict.fromkeys(("insufficient_system_resource", "reasoning_deadline_exceeded"), "retry"),
    **dict.fromkeys(("cancelled", "content_filter", "content_filtered", "refusal"), "request"),
    **dict.fromkeys(("sensitive", "error_toxic", "error_limit"), "request"),
    **dict.fromkeys(("malformed_model_output", "malformed_tool_use"), "output"),
    **dict.fromkeys(("malformed_function_call", "malformed_response"), "output"),
    **dict.fromkeys(("unexpected_tool_call", "too_many_tool_calls"), "output"),
    "schema_enforcement_failed": "output",
}
_GEMINI_ANSWERS = ("stop", "max_tokens", "continuation", "no_image", "finish_reason_unspecified")
# How a stream of each format begins, and what must follow before it ends.
_STREAMS = (
    ('"message_start"', r'"message_stop"|"stop_reason":\s*"'),
    ('"response.created"', r'"response\.(completed|incomplete|failed)"'),
    ("event: messageStart", r"event: messageStop"),
    ('"chat.completion.chunk"', r'\[DONE\]|"finish_reason":\s*"'),
    ('"message-start"', r'"message-end"'),
    ('data: {"candidates"', r'"finishReason"'),
    ('"done":false', r'"done":\s*true'),
)


class Problem(Struct, frozen=True):
    """Why a provider's response holds no usable answer."""

    kind: Kind
    status: int
    said: str  # the provider's own words
    delay: float | None = None  # the seconds that it asks to wait

    @property
    def is_fatal(self) -> bool:
        return self.kind in _FATAL

    def describe(self) -> str:
        what = "the provider answered"
        if self.kind == "output":
            what = "the model's output was rejected"
        elif self.status < 300:
            what += " with an error"
        what += f" with HTTP {self.status}" if self.status >= 300 else ""
        return f"{what}: {shorten(self.said, 2000)}" if self.said else what

    def finding(self) -> Finding:
        code, remedy = _FATAL.get(self.kind, _OTHER)
        return Finding(code, "notice", self.describe(), remedy=remedy)


def read_reply(body_text: str | None) -> Reply:
    draft = Draft()
    for event in events(body_text or ""):
        if error := _error_in(event):
            draft.reply.error = _message(error) or "the provider reported an error"
        found = next((each for each in FORMATS if each.owns(event)), None)
        draft.reply.known |= found is not None
        (found.read if found else _unknown)(event, draft)
    return draft.finish()


def _unknown(event: Object, draft: Draft) -> None:
    """Read the model and the token counts from a response of no known format, as for embeddings."""
    draft.served(event.get("model"))
    usage = obj(event.get("usage"))
    draft.used(total(usage, "prompt_tokens"), total(usage, "completion_tokens"))


def problem_in(status: int, body_text: str | None, *, read_to_end: bool = False) -> Problem | None:
    """Find the problem in a response, even under a good status or in the middle of a stream.

    Only with `read_to_end` is a stream that lacks its last event taken for an outage.
    """
    body = body_text or ""
    found = events(body)
    if body.startswith("data:"):  # Gemini ends a broken stream with a bare JSON error
        found += objects([parse(body.replace("\r", "").rstrip().rpartition("\n\n")[2])])
    error = next(filter(None, map(_error_in, found)), None)
    if error or status >= 300:
        said = _message(error or next(iter(found), {})) or " ".join(body.split())[:300]
        return Problem(_kind(status, obj(error), body), status, said, _delay_in(obj(error)))
    if stop := next(filter(None, map(_stop_in, found)), None):
        return Problem(stop[0], status, stop[1])
    for start, end in _STREAMS if read_to_end else ():
        if start in body[:1000] and not re.search(end, body):
            return Problem("retry", status, "the stream ended before the answer did")
    return None


def _kind(status: int, error: Object, body: str) -> Kind:
    said = repr(less(error, "failed_generation") or body).lower()
    if status < 400 and type(code := error.get("code")) is int:
        status = code
    is_rejected = _ABOUT_THE_OUTPUT.search(said) or error.get("failed_generation")
    if is_rejected and status not in (401, 402, 429):
        return "output"
    is_spent = (status < 500 and _SPENT.search(said)) or (status == 429 and _DAILY.search(said))
    if is_spent or status == 402:
        return "quota"
    if status == 401 or _BAD_KEY.search(said):
        return "bad_key"
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return "retry"
    if _ABOUT_THE_REQUEST.search(said):
        return "request"
    if status == 403:
        return "bad_key"
    return "retry" if status < 300 else "request"  # the stream broke after a good start


def _stop_in(event: Object) -> tuple[Kind, str] | None:
    """Find a stop reason that means a refusal, an outage or a rejected output, and describe it."""
    if blocked := obj(event.get("promptFeedback")).get("blockReason"):
        why = string(event["promptFeedback"].get("blockReasonMessage"))
        return "request", f"the prompt was blocked ({blocked}). {why}".strip()
    candidate, delta = first_choice(event.get("candidates")), obj(event.get("delta"))
    whole = obj(event.get("response")) or obj(event.get("interaction")) or event
    fields = ("finish_reason", "finishReason", "stop_reason", "stopReason")
    holders = (event, delta, candidate, first_choice(event.get("choices")))
    reasons = [each.get(field) for each in holders for field in fields]
    reasons += [obj(whole.get("incomplete_details")).get("reason")]
    reasons += [whole.get("status")] if "id" in whole else []
    for reason in filter(None, map(string, reasons)):
        kind = _STOPS.get(reason.lower())
        if reason == candidate.get("finishReason") and reason.lower() not in _GEMINI_ANSWERS:
            kind = kind or "request"  # each of Gemini's other reasons names a filter
        if reason == "guardrail_intervened" and obj(event.get("usage")).get("outputTokens") == 0:
            kind = "request"  # otherwise it only edited the model's answer
        if kind:
            details = obj(event.get("stop_details") or delta.get("stop_details"))
            more = candidate.get("finishMessage") or details.get("explanation")
            return kind, f'it stopped for "{reason}". {string(more or delta.get("error"))}'.strip()
    return None


def _delay_in(error: Object) -> float | None:
    """The seconds that an error asks for: Gemini's RetryInfo, or else its own words."""
    given = [f"retry in {each.get('retryDelay')}" for each in objects(error.get("details"))]
    if found := _SAID_DELAY.search(" ".join([*given, string(error.get("message"))])):
        return int(found[1] or 0) * 60 + float(found[2]) / (1000 if found[3] == "ms" else 1)
    return None


def _error_in(event: Object) -> Object | None:
    holders = [event, obj(event.get("response")), obj(event.get("x_groq"))]
    holders += objects(event.get("choices"))
    for holder in holders:
        if error := holder.get("error"):
            return obj(error) or {"message": str(error)}
    if event.get("type") in ("error", "response.failed") or event.get("object") == "error":
        return event
    return None


def _message(error: Object) -> str:
    fields = ("message", "Message", "detail", "code", "type", "status")
    return as_text(next(filter(None, map(error.get, fields)), ""))

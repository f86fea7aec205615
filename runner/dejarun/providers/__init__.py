"""Models' wire formats: which requests go to a model, and what they ask and answer.

Everything here is pure, leaves its arguments unchanged, and accepts any JSON without raising.
"""

from dejarun.providers.endpoints import endpoint_effect
from dejarun.providers.format import Reply, ToolCall, without_thinking
from dejarun.providers.requests import (
    VOLATILE,
    RequestParts,
    last_user_text,
    normalise_request,
    split_request,
    without_prompt,
)
from dejarun.providers.responses import (
    Problem,
    classify_failure,
    delay_in_body,
    problem_in,
    read_reply,
)

__all__ = [
    "VOLATILE",
    "Problem",
    "Reply",
    "RequestParts",
    "ToolCall",
    "classify_failure",
    "delay_in_body",
    "endpoint_effect",
    "last_user_text",
    "normalise_request",
    "problem_in",
    "read_reply",
    "split_request",
    "without_prompt",
    "without_thinking",
]

"""Models' wire formats: which requests go to a model, and what they ask and answer.

Everything here is pure, leaves its arguments unchanged, and accepts any JSON without raising.
"""

from dejarun.providers.format import Reply, ToolCall
from dejarun.providers.requests import (
    VOLATILE,
    RequestParts,
    endpoint_effect,
    last_user_text,
    normalise_request,
    split_request,
    without_prompt,
)
from dejarun.providers.responses import Problem, problem_in, read_reply

__all__ = [
    "VOLATILE",
    "Problem",
    "Reply",
    "RequestParts",
    "ToolCall",
    "endpoint_effect",
    "last_user_text",
    "normalise_request",
    "problem_in",
    "read_reply",
    "split_request",
    "without_prompt",
]

"""Models' wire formats: which requests go to a model, and what they ask and answer.

Everything here is pure, leaves its arguments unchanged, and accepts any JSON without raising.
"""

from dejarun.providers.endpoints import endpoint_effect, remote_tools
from dejarun.providers.failures import classify_failure
from dejarun.providers.reply import Reply, ToolCall
from dejarun.providers.requests import RequestParts, last_user_text, split_request, without_prompt
from dejarun.providers.responses import read_reply
from dejarun.providers.volatile import VOLATILE, normalise_request

__all__ = [
    "VOLATILE",
    "Reply",
    "RequestParts",
    "ToolCall",
    "classify_failure",
    "endpoint_effect",
    "last_user_text",
    "normalise_request",
    "read_reply",
    "remote_tools",
    "split_request",
    "without_prompt",
]

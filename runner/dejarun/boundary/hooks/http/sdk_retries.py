"""The OpenAI and Anthropic SDKs sleep before a retry. Against a recording they need not."""

from functools import wraps
from typing import Any

from dejarun.boundary.core.run import current_scope


def patch(module: Any) -> None:
    client = getattr(module, "BaseClient", None)
    calculate = getattr(client, "_calculate_retry_timeout", None)
    if client is None or calculate is None:
        return  # replays are then only slower

    @wraps(calculate)
    def timeout(*args: Any, **kwargs: Any) -> Any:
        seconds = calculate(*args, **kwargs)
        scope = current_scope()
        return 0.0 if scope and not scope.run.has_live_model else seconds

    client._calculate_retry_timeout = timeout

"""The hook that skips the OpenAI and Anthropic SDKs' sleep before a replayed retry."""

from functools import wraps
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.policy import needs


@needs("BaseClient._calculate_retry_timeout")
def patch(module: Any) -> None:
    calculate = module.BaseClient._calculate_retry_timeout

    @wraps(calculate)
    def timeout(*args: Any, **kwargs: Any) -> Any:
        seconds = calculate(*args, **kwargs)
        scope = current_scope()
        return 0.0 if scope and not scope.run.may.ask_model else seconds

    module.BaseClient._calculate_retry_timeout = timeout

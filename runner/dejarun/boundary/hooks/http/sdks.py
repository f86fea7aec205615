"""What providers' SDKs need in a replay or trial: a key, the real time, and no back-off."""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.policy import Method, intercept


def patch_retries(module: Any) -> None:
    """Skips the sleep before a replayed retry. Without this hook a replay is only slower."""

    def no_wait(scope: Scope, calculate: Method, /, *args: Any, **kwargs: Any) -> Any:
        # It is still called, since it draws from the global `random`.
        return None if scope.run.may.ask_model else lambda: 0 * calculate(*args, **kwargs)

    with suppress(AttributeError):
        intercept(module.BaseClient, "_calculate_retry_timeout", no_wait)


def patch_botocore(module: Any) -> None:
    """AWS refuses a signature that is minutes old, and a trial's clock is at its trace's time."""

    def in_real_time(scope: Scope, _: Method, /, *args: Any, **kwargs: Any) -> None:
        if now := _real_time():
            args[1].context["timestamp"] = now.strftime(module.SIGV4_TIMESTAMP)

    with suppress(AttributeError):  # without it, only a live request is refused
        intercept(module.SigV4Auth, "_modify_request_before_signing", in_real_time)


def patch_google(module: Any) -> None:
    with suppress(AttributeError):
        intercept(module, "utcnow", lambda *_: _real_time if _real_time() else None)


def _real_time() -> datetime | None:
    """The time in UTC, with no zone. None unless a sealed run has set the clock."""
    scope, time_machine = current_scope(), sys.modules.get("time_machine")
    if (
        scope
        and not scope.run.may.go_live
        and time_machine
        and time_machine.escape_hatch.is_travelling()
    ):
        now = datetime.fromtimestamp(time_machine.escape_hatch.time.time(), UTC)
        return now.replace(tzinfo=None)
    return None

"""Hooks that give request signers the real time, while a trial's clock is at its trace's.

AWS and Google refuse a signature that is minutes old.
"""

import sys
from datetime import UTC, datetime
from functools import wraps
from typing import Any

from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.policy import needs


@needs("SigV4Auth._modify_request_before_signing", "SIGV4_TIMESTAMP")
def patch_botocore(module: Any) -> None:
    prepare = module.SigV4Auth._modify_request_before_signing

    @wraps(prepare)
    def prepare_in_real_time(auth: Any, request: Any) -> Any:
        if now := _real_time():
            request.context["timestamp"] = now.strftime(module.SIGV4_TIMESTAMP)
        return prepare(auth, request)

    module.SigV4Auth._modify_request_before_signing = prepare_in_real_time


@needs("utcnow")
def patch_google(module: Any) -> None:
    utcnow = module.utcnow
    module.utcnow = wraps(utcnow)(lambda: _real_time() or utcnow())


def _real_time() -> datetime | None:
    """In UTC, with no zone. None unless a sealed run has set the clock."""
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

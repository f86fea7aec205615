"""Time and chance: real while recording, and the same again in a replay."""

import os
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from random import Random
from typing import Any

from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.core.run import current_scope
from dejarun.boundary.tape import serve


def now() -> datetime:
    """The time, in UTC."""
    moment: datetime = _recorded("now", lambda: datetime.now(UTC))
    return moment


def uuid4() -> uuid.UUID:
    made: uuid.UUID = _recorded("uuid4", uuid.uuid4)
    return made


def rng() -> Random:
    """A new generator. Its seed is in the trace, so never use it for secrets."""
    return Random(_recorded("rng", lambda: os.urandom(16).hex()))


def _recorded(name: str, make: Callable[[], Any]) -> Any:
    scope = current_scope()
    if scope is None:
        return make()
    call = scope.run.begin_call(OpenCall("value", name, "read", b"{}"), scope)
    if not call.is_live:
        return serve.result(call)
    value = make()
    call.returned(value)
    return value

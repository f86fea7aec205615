"""How long to wait before asking a server again."""

import math
import random
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

ATTEMPTS = 4
LONGEST_PAUSE = 60.0
_FIRST_PAUSE = 0.5
_jitter = random.SystemRandom()  # the global generator is the agent's, and may be seeded


def pause_before_retry(
    attempt: int, headers: Mapping[str, str], in_body: float | None = None
) -> float | None:
    """The seconds to wait before a retry, or None to give up.

    The provider is never asked sooner than it allows.
    """
    if attempt >= ATTEMPTS:
        return None
    asked = max((n for n in (retry_after(headers), in_body) if n is not None), default=None)
    if asked is None:
        return _FIRST_PAUSE * 2.0 ** (attempt - 1) * _jitter.uniform(1, 1.5)
    return asked if asked <= LONGEST_PAUSE else None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Read the seconds to wait from a response's Retry-After headers, if it has any."""
    lowered = {name.lower(): value for name, value in headers.items()}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(lowered[name]) * unit):
                return max(seconds, 0.0)
    # A date is read against the server's clock: a worker's may be set to the trace's time.
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        now = parsedate_to_datetime(lowered["date"]) if "date" in lowered else datetime.now(UTC)
        return max((parsedate_to_datetime(lowered["retry-after"]) - now).total_seconds(), 0.0)
    return None

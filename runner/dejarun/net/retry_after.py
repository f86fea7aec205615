"""How long to wait before asking a provider again."""

import math
import random
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

ATTEMPTS = 4
LONGEST_PAUSE = 60.0
_FIRST_PAUSE = 0.5
_jitter = random.SystemRandom()  # the global generator is the agent's, and may be seeded


def pause_before_retry(attempt: int, headers: Mapping[str, str]) -> float | None:
    """Seconds, or None to give up: it is never asked sooner than the provider allows."""
    if attempt >= ATTEMPTS:
        return None
    asked = _retry_after({name.lower(): value for name, value in headers.items()})
    if asked is None:
        return _FIRST_PAUSE * 2.0 ** (attempt - 1) * _jitter.uniform(1, 1.5)
    return max(asked, 0.0) if asked <= LONGEST_PAUSE else None


def _retry_after(headers: dict[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        if not math.isnan(seconds):
            return seconds
    # A date is read against the server's clock: a worker's may be set to the trace's time.
    try:
        then, now = (parsedate_to_datetime(headers[name]) for name in ("retry-after", "date"))
        return (then - now).total_seconds()
    except (KeyError, TypeError, ValueError):
        return None

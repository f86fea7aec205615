"""A worker's clock and time zone, set to those of a trace."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from dejarun.boundary.core.header import ZONE, local_zone
from dejarun.trace.events import Header


@contextmanager
def clock_at(header: Header) -> Iterator[None]:
    """Start this process's clock at the trace's start, in its zone. Only for a worker."""
    zone = os.environ.get("TZ")
    if header.zone != local_zone():
        _set_zone(header.zone if ZONE.fullmatch(header.zone) else "UTC")
    try:
        with _time_machine().travel(header.started.timestamp()):
            yield
    finally:
        if os.environ.get("TZ") != zone:
            _set_zone(zone)


@cache
def _time_machine() -> Any:
    """Import time_machine without letting it import pytest, which doubles a worker's start."""
    hidden = "pytest" not in sys.modules
    if hidden:
        sys.modules["pytest"] = None  # type: ignore[assignment]
    try:
        import time_machine
    finally:
        if hidden:
            del sys.modules["pytest"]
    return time_machine


def _set_zone(zone: str | None) -> None:
    if zone is None:
        os.environ.pop("TZ", None)
    else:
        os.environ["TZ"] = zone
    if sys.platform != "win32":
        time.tzset()

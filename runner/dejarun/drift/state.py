"""What the detector remembers from one run to the next."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from dejarun.errors import ConfigError

Counts = Mapping[str, tuple[int, int]]  # (hits, trials) by case

Stored = TypeVar("Stored")


class Drop(Struct):
    """A fall that is suspected or confirmed."""

    case: str | None  # None for the whole suite
    since: int
    p: float
    # Frozen: a rolling baseline would absorb a lasting drop.
    baseline: dict[str, tuple[int, int]]
    confirmed_in: int | None = None


class Episode(Struct):
    """Runs in a drop that has ended. In a baseline they would hide the next one."""

    case: str | None
    first: int
    last: int


class DriftState(Struct):
    """The open drops, and those that have ended."""

    format: int = 1
    drops: list[Drop] = []
    episodes: list[Episode] = []


def load(stored: Mapping[str, Any] | None, kind: type[Stored], formats: range, what: str) -> Stored:
    """Read stored state, and refuse a format that a later release wrote."""
    if stored and stored.get("format") not in formats:
        raise ConfigError(
            f"{what} has format {stored.get('format')}, and this dejarun reads "
            f"format {formats[-1]}. Upgrade dejarun."
        )
    return msgspec.convert(stored or {}, kind)

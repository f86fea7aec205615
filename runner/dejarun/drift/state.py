"""What the detector remembers from one run to the next."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from dejarun.errors import ConfigError

Counts = Mapping[str, tuple[int, int]]  # (hits, trials) by case

_FORMAT = 1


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

    format: int = _FORMAT
    drops: list[Drop] = []
    episodes: list[Episode] = []


def load(stored: Mapping[str, Any] | None) -> DriftState:
    if not stored:
        return DriftState()
    if stored.get("format") != _FORMAT:
        raise ConfigError(
            f"The drift state has format {stored.get('format')}, and this dejarun reads "
            f"format {_FORMAT}. Upgrade dejarun."
        )
    return msgspec.convert(stored, DriftState)


def dump(state: DriftState) -> dict[str, Any]:
    stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(state))
    return stored

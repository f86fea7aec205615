"""What the detector remembers from one run to the next."""

from collections.abc import Iterable, Mapping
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
    """Runs to leave out of baselines, such as those of a drop that has ended."""

    case: str | None  # None for every case
    first: int
    last: int


class DriftState(Struct):
    """The open drops, and those that have ended."""

    format: int = 1
    drops: list[Drop] = []
    episodes: list[Episode] = []


def covered(episodes: Iterable[Episode], run_id: int, cases: Iterable[str]) -> set[str]:
    """Those of the cases for which this run lies in an episode."""
    scopes = {each.case for each in episodes if each.first <= run_id <= each.last}
    return {case for case in cases if None in scopes or case in scopes} if scopes else set()


def load(stored: Mapping[str, Any] | None, kind: type[Stored], formats: range, what: str) -> Stored:
    """Read stored state, and refuse a format that a later release wrote."""
    if stored and stored.get("format") not in formats:
        raise ConfigError(
            f"{what} has format {stored.get('format')}, and this dejarun reads "
            f"format {formats[-1]}. Upgrade dejarun."
        )
    return msgspec.convert(stored or {}, kind)


def load_state(stored: Mapping[str, Any] | None) -> DriftState:
    return load(stored, DriftState, range(1, 2), "The drift state")


def dump_state(state: DriftState) -> dict[str, Any]:
    stored: dict[str, Any] = msgspec.to_builtins(state)
    return stored

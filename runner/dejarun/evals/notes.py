"""What an eval remembers from one run to the next."""

from typing import Any

import msgspec
from msgspec import Struct, field

from dejarun.errors import ConfigError
from dejarun.store import Store

_KEY = "eval"
_FORMAT = 1


class CaseMemory(Struct):
    versions: dict[str, list[str]] = {}
    tokens: list[float] = []  # a trial's mean, in each recent run
    seconds: list[float] = []


class Memory(Struct):
    versions: dict[str, str] = {}
    cases: dict[str, CaseMemory] = {}


class Notes(Struct):
    format: int = _FORMAT
    seeds: list[str] = []  # the ids of the traces that are cases
    memory: Memory = field(default_factory=Memory)
    states: dict[str, dict[str, Any]] = {}  # the detector's, by signal
    causes: dict[str, tuple[str | None, str]] = {}  # fixed when a drop is confirmed


def load(store: Store, job: str) -> Notes:
    stored = store.note(job, _KEY, {})
    if stored.get("format", _FORMAT) != _FORMAT:
        raise ConfigError(
            f"The history of {job} has format {stored['format']}, and this dejarun reads "
            f"format {_FORMAT}. Upgrade dejarun."
        )
    return msgspec.convert(stored, Notes)


def save(store: Store, job: str, notes: Notes) -> None:
    store.set_note(job, _KEY, msgspec.to_builtins(notes))

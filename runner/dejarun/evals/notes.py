"""What an eval remembers from one run to the next."""

from typing import Any

import msgspec
from msgspec import Struct, field

from dejarun.drift import state
from dejarun.store import Store

_KEY = "eval"


class CaseProfile(Struct):
    """A case's usual versions, token use and latency."""

    versions: dict[str, list[str]] = {}
    tokens: list[float] = []  # a trial's mean, in each recent run
    seconds: list[float] = []


class SuiteProfile(Struct):
    """A suite's versions, and the profile of each case."""

    versions: dict[str, str] = {}
    cases: dict[str, CaseProfile] = {}


class EvalNotes(Struct):
    """An eval's stored state."""

    format: int = 1
    seeds: list[str] = []  # the ids of the traces that are cases
    memory: SuiteProfile = field(default_factory=SuiteProfile)
    states: dict[str, dict[str, Any]] = {}  # the detector's, by signal
    causes: dict[str, tuple[str | None, str]] = {}  # fixed when a drop is confirmed


def load(store: Store, job: str) -> EvalNotes:
    return state.load(store.note(job, _KEY, {}), EvalNotes, range(1, 2), f"The history of {job}")


def save(store: Store, job: str, notes: EvalNotes) -> None:
    store.set_note(job, _KEY, msgspec.to_builtins(notes))

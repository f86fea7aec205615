"""What an eval remembers from one run to the next."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from dejarun.drift import DriftVerdict, state
from dejarun.drift.actions import ActionState
from dejarun.store import Store

_KEY = "eval"
_FORMAT = 2  # 1 had no references, unfit, actions or baseline_from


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

    format: int = _FORMAT
    seeds: list[str] = []  # the ids of the failed traces that are cases
    references: list[str] = []  # the same, of the runs that did not fail
    unfit: list[str] = []  # reference runs that turned out stale
    baseline_from: int = 0  # the first run that counts, since a change was accepted
    actions: ActionState = field(default_factory=ActionState)
    memory: SuiteProfile = field(default_factory=SuiteProfile)
    states: dict[str, dict[str, Any]] = {}  # the detector's, by signal
    causes: dict[str, tuple[str | None, str]] = {}  # by signal and the run that confirmed a drop

    def fix_cause(
        self, path: str, drop: DriftVerdict, cause: str | None, account: str
    ) -> tuple[str | None, str]:
        """The cause as it stood when the drop was confirmed. Its runs will leave the history."""
        return self.causes.setdefault(f"{path} {drop.confirmed_in}", (cause, account))

    def forget_causes(self, path: str, drops: Iterable[DriftVerdict]) -> None:
        """Of this signal's drops other than these."""
        kept = {f"{path} {drop.confirmed_in}" for drop in drops if drop.status == "confirmed"}
        self.causes = {k: v for k, v in self.causes.items() if k in kept or not k.startswith(path)}


def load(store: Store, job: str) -> EvalNotes:
    stored, formats = store.note(job, _KEY, {}), range(1, _FORMAT + 1)
    return replace(state.load(stored, EvalNotes, formats, f"The history of {job}"), format=_FORMAT)


def save(store: Store, job: str, notes: EvalNotes) -> None:
    store.set_note(job, _KEY, msgspec.to_builtins(notes))

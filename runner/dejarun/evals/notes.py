"""What an eval remembers from one run to the next."""

from typing import Any

import msgspec
from msgspec import Struct, field

from dejarun.config import Job
from dejarun.config.specs.suites import EvalSuite
from dejarun.drift.watch import WatchState
from dejarun.errors import ConfigError
from dejarun.store import Store
from dejarun.store.records import EVAL_NOTE

_AGENT_KEY = "agent"
_FORMAT = 3


class CaseProfile(Struct):
    """A case's usual versions, token use and latency."""

    versions: dict[str, list[str]] = {}
    tokens: list[float] = []  # a trial's mean, in each recent run
    seconds: list[float] = []
    first_requests: list[str] = []  # digests of what it sent first, at the start of the baseline


class SuiteProfile(Struct):
    """A suite's versions, and the profile of each case."""

    versions: dict[str, str] = {}
    cases: dict[str, CaseProfile] = {}


class Origin(Struct, array_like=True):
    """The cause and dates of a drop, and the `path` that identifies its finding."""

    cause: str | None
    account: str
    since: str = ""  # a day, in words
    confirmed: str = ""
    path: str = ""


class EvalNotes(Struct):
    """An eval's stored state."""

    format: int = _FORMAT
    seeds: list[str] = []  # the ids of the failed traces that are cases
    references: list[str] = []  # the ids of the reference runs, which did not fail
    unfit: list[str] = []  # reference runs that turned out stale
    baseline_from: int = 0  # the first run that counts, since a change was accepted
    restarts: dict[str, int] = {}  # `baseline_from` for each case that was accepted on its own
    drift: WatchState = field(default_factory=WatchState)
    memory: SuiteProfile = field(default_factory=SuiteProfile)
    causes: dict[str, Origin] = {}  # by signal and the run that confirmed a change


def load(store: Store, job: str) -> EvalNotes:
    return parse(store.note(job, EVAL_NOTE, {}), job)


def parse(stored: dict[str, Any], job: str) -> EvalNotes:
    if stored and stored.get("format") not in range(1, _FORMAT + 1):
        raise ConfigError(
            f"The history of {job} has format {stored.get('format')}, and this dejarun reads "
            f"format {_FORMAT}. Upgrade dejarun."
        )
    return msgspec.convert(stored if "drift" in stored else _upgraded(stored), EvalNotes)


def save(store: Store, job: str, notes: EvalNotes) -> None:
    store.set_note(job, EVAL_NOTE, msgspec.to_builtins(notes))


def agent_name(store: Store, job: Job[EvalSuite]) -> str | None:
    """The name that the job's agent records under, as stored by a run that imported it."""
    names: dict[str, str] = store.note(job.name, _AGENT_KEY, {})
    return names.get(job.spec.agent) if job.spec.agent else ""


def keep_agent_name(store: Store, job: Job[EvalSuite], name: str) -> None:
    if agent_name(store, job) != name:
        store.set_note(job.name, _AGENT_KEY, {job.spec.agent: name})


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade stored notes. Formats 1 and 2 kept the tests of verdicts and of actions apart."""
    actions = stored.get("actions", {})
    groups = {f"first_action.{name}": state for name, state in actions.get("groups", {}).items()}
    # A restart marked the runs before a change that was meant. They stay out of the baseline.
    blips = actions.get("blips", []) + actions.get("restarts", [])
    drift = {"signals": stored.get("states", {}) | groups, "blips": blips}
    return stored | {"format": _FORMAT, "drift": drift}

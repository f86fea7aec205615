"""A configuration, loaded."""

from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path
from typing import Any, Generic, TypeVar

from dejarun.config.specs.fields import JobSpec
from dejarun.config.specs.receivers import ReceiverSpec
from dejarun.config.specs.settings import Settings, time_zone
from dejarun.config.variables import unset_in
from dejarun.config.yaml.complaints import did_you_mean
from dejarun.config.yaml.document import Document, shown
from dejarun.errors import ConfigError
from dejarun.kinds import KINDS
from dejarun.results import Kind

S = TypeVar("S", bound=JobSpec, covariant=True)


@dataclass(frozen=True)
class Job(Generic[S]):
    """A replay suite, eval or canary, with the file that defines it."""

    name: str
    kind: Kind
    spec: S = field(repr=False)
    document: Document = field(repr=False, compare=False)
    unset: tuple[str, ...] = ()  # with any, the spec holds stand-ins and must not run

    @property
    def file(self) -> Path:
        return self.document.file

    @property
    def is_suite(self) -> bool:
        return KINDS[self.kind].is_suite

    @property
    def has_trials(self) -> bool:
        return KINDS[self.kind].has_trials

    def place(self, *keys: str | int) -> str:
        """`file:line` of a key, as in place("cases", 0, "trace")."""
        return self.document.place(*keys)

    def written(self, *keys: str | int) -> Any:
        """What the file holds there, with no variable expanded; None if it holds nothing."""
        node = self.document.root
        for key in keys:
            if (child := node.child(key)) is None:
                return None
            node = child
        return node.written()

    def awaits_a_variable(self, *keys: str | int) -> bool:
        """Whether what the file holds there uses one that is unset."""
        return bool(self.unset and unset_in(self.written(*keys)))


@dataclass(frozen=True)
class Receiver:
    """An entry of `alerts:`."""

    spec: ReceiverSpec
    unset: tuple[str, ...] = ()
    written: dict[str, Any] = field(default_factory=dict, repr=False)  # no variable expanded


@dataclass(frozen=True)
class Deployment:
    """config.yaml and all its jobs."""

    file: Path
    settings: Settings
    jobs: dict[str, Job[Any]]
    receivers: list[Receiver]
    warnings: list[str]
    secrets: tuple[str, ...] = field(repr=False)  # longest first
    written: dict[str, Any] = field(default_factory=dict, repr=False)  # no variable expanded

    @property
    def root(self) -> Path:
        return self.file.parent

    @property
    def zone(self) -> tzinfo:
        return time_zone(self.settings.timezone)

    @property
    def suite_jobs(self) -> list[Job[Any]]:
        return [job for job in self.jobs.values() if job.is_suite]

    @property
    def canary_jobs(self) -> list[Job[Any]]:
        return [job for job in self.jobs.values() if not job.is_suite]

    def job(self, name: str) -> Job[Any]:
        if name in self.jobs:
            return self.jobs[name]
        remedy = did_you_mean(name, self.jobs) if self.jobs else self.how_to_add_a_job
        raise ConfigError(f'There is no job named "{name}". {remedy}')

    @property
    def how_to_add_a_job(self) -> str:
        suites, canaries = shown(self.settings.suites), shown(self.settings.canaries)
        return f"Add a YAML file to {suites}/ or {canaries}/."

"""A loaded configuration: its jobs, the trace files that they name, and its redactor."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path, PurePath
from threading import Lock
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from dejarun.common.results import KINDS, JobResult, Kind, TrialResult
from dejarun.common.text import composed, forms
from dejarun.config.document import Document, shown
from dejarun.config.names import did_you_mean, on_disk, unused
from dejarun.config.specs.fields import JobSpec
from dejarun.config.specs.settings import ReceiverSpec, Settings, time_zone
from dejarun.config.variables import uses_unset
from dejarun.errors import ConfigError, TraceError
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.trace.rewrite import remove_known

S = TypeVar("S", bound=JobSpec, covariant=True)


@dataclass(frozen=True)
class Job(Generic[S]):
    """A replay suite, eval or canary, with the file that defines it."""

    name: str
    kind: Kind
    spec: S = field(repr=False)
    document: Document = field(repr=False, compare=False)
    unset: tuple[str, ...] = ()  # messages about unset variables; with any, it must not run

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
        """Return the value at these keys with no variable expanded, or None."""
        return self.document.written(*keys)

    def awaits_a_variable(self, *keys: str | int) -> bool:
        """Whether the value at these keys uses an unset variable."""
        return bool(self.unset and uses_unset(self.written(*keys)))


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


_MIN_PREFIX = 4  # the fewest characters of a cut-off secret that are worth hiding


class DeploymentRedactor(Redactor):
    """A redactor that knows a deployment's rules and secrets, and `also` these values.

    Make one for each run or message: stand-ins are numbered as they appear. Threads may share
    `text`. Without `personal`, it hides no person's name, and other personal data only if the
    rules ask for that.
    """

    def __init__(
        self, deployment: Deployment, also: Iterable[str] = (), *, personal: bool = True
    ) -> None:
        own = deployment.settings.redact.model_dump()
        super().__init__(
            rules_from(own, None if personal else {"personal": False, "people": False})
        )
        self._lock = Lock()
        self._secrets = (*deployment.secrets, *also)
        for secret in self._secrets:
            self.learn(secret)

    def text(self, text: str) -> str:
        with self._lock:
            self.reserve(text.encode(errors="replace"))
            # A worker may cut a secret short when it quotes one, so hide prefixes before "…" too.
            *cut, last = super().text(text).split("…")
        return "…".join([*map(self._without_half_a_secret, cut), last])

    def trace(self, text: str) -> str:
        """Remove the known secrets from a trace whose worker knew the rules but not the secrets."""
        self.reserve(data := text.encode())
        return remove_known(data, self).decode() if self._secrets else text

    def trial(self, trial: TrialResult) -> TrialResult:
        return replace(trial, findings=self.findings(trial.findings))

    def result(self, result: JobResult) -> JobResult:
        cases = [
            replace(
                case,
                findings=self.findings(case.findings),
                failure=case.failure and self.text(case.failure),
            )
            for case in result.cases
        ]
        summary = result.summary
        if summary:
            versions = {key: self.text(value) for key, value in summary.versions.items()}
            summary = replace(summary, versions=versions)
        findings = self.findings(result.findings)
        return replace(result, findings=findings, cases=cases, summary=summary)

    def _without_half_a_secret(self, text: str) -> str:
        starts = (secret[:n] for secret in self._secrets for n in range(_MIN_PREFIX, len(secret)))
        return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))


def trace_cases(job: Job[Any]) -> list[tuple[str, Path, Any]]:
    """List each case's unique name, file and spec.

    A pattern that matches nothing stays, as a case whose file cannot be read, so that a suite
    never turns green by losing its traces.
    """
    return [(name, path, job.spec.cases[index]) for index, name, path in numbered_cases(job)]


def numbered_cases(job: Job[Any]) -> list[tuple[int, str, Path]]:
    """The cases that `trace_cases` returns, each with the position of its entry in the file."""
    found = [
        (index, *match)
        for index, case in enumerate(job.spec.cases)
        for match in _expand(case.name, case.trace, job.file.parent)
    ]
    # A file that has an entry of its own is not taken a second time by a glob.
    listed = {path for _, _, path, by_glob in found if not by_glob}
    cases: dict[str, tuple[int, Path]] = {}
    for index, name, path, by_glob in found:
        if not (by_glob and path in listed) or _says_more(job.spec.cases[index]):
            cases[unused(name, cases)] = index, path
    return [(index, name, path) for name, (index, path) in cases.items()]


def require_trace(job: Job[Any], case: Any, path: Path) -> None:
    """Raise TraceError, naming the case's line, if its pattern found no file."""
    if os.path.isfile(path):
        return
    index = next(at for at, each in enumerate(job.spec.cases) if each is case)
    keys = ("cases", index, "trace")
    pattern = str(job.written(*keys))
    problem = f'no trace matches "{pattern}". Check the path, which starts from this file.'
    if os.path.isdir(path):
        problem = f'"{pattern}" is a folder. For its traces write "{pattern.rstrip("/")}/*.jsonl".'
    raise TraceError(f"{job.place(*keys)}: {problem}")


def _says_more(case: Any) -> bool:
    return bool(case.model_fields_set - {"trace"})


def _expand(name: str | None, pattern: str, folder: Path) -> Iterator[tuple[str, Path, bool]]:
    plain = os.path.expanduser(pattern.replace("\\", "/"))
    for spelling in (pattern, plain):
        if os.path.isfile(path := on_disk(folder, spelling)):
            yield name or composed(pattern), _absolute(path), False
            return
    for spelling in dict.fromkeys([pattern, plain, *forms(plain)]):
        matches = glob.glob(spelling, root_dir=folder, recursive=True)
        if files := sorted(match for match in matches if not os.path.isdir(folder / match)):
            for file in files:
                label = composed(PurePath(file).as_posix())
                yield f"{name}/{label}" if name else label, _absolute(folder / file), True
            return
    yield name or composed(pattern), _absolute(folder / plain), False


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))

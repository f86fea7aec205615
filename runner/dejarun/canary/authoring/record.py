"""Record or accept baselines. Nothing else changes one."""

from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Literal

from msgspec.structs import replace

from dejarun.canary.baseline.compare import compare
from dejarun.canary.baseline.file import Baseline, NewerFormat, write_baseline
from dejarun.canary.baseline.learn import blind_spots, learn_baseline, refuse_errors, widened
from dejarun.canary.cases import Case, cases_of
from dejarun.canary.findings import Stopped
from dejarun.canary.http.robots_policy import Memory
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import Hider
from dejarun.canary.response.observation import Observation
from dejarun.canary.validate import path_problems, sound_baseline, spec_problems
from dejarun.config import Deployment, Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.context import system_clock
from dejarun.errors import ConfigError
from dejarun.results import Finding, Status
from dejarun.workers.local.pool import LocalWorkers

SAMPLES = 3


@dataclass(frozen=True)
class Options:
    samples: int = SAMPLES
    add: bool = False
    force: bool = False


@dataclass
class Recorded:
    case: str
    file: Path
    action: Literal["recorded", "changed", "unchanged", "refused"]
    findings: list[Finding]  # why it was refused, or what the baseline cannot see
    accepted: list[Finding] = field(default_factory=list)  # how it differs from the one before
    problems: list[str] = field(default_factory=list)  # paths that do not fit the new baseline
    status: Status = "pass"


def record(
    deployment: Deployment,
    job: Job[CanaryJob],
    names: tuple[str, ...] = (),
    options: Options | None = None,
) -> list[Recorded]:
    return record_cases(deployment, job, cases_of(job, names), options or Options())


def record_cases(
    deployment: Deployment,
    job: Job[CanaryJob],
    cases: list[Case],
    options: Options,
    memory: Memory | None = None,
) -> list[Recorded]:
    if job.unset:
        raise ConfigError("\n".join(job.unset))
    refuse_faulty(cases)

    def record_one(case: Case) -> Recorded:
        hider = Hider(case, deployment)
        try:
            return _record(case, prober, hider, options)
        except Stopped as stop:
            findings = [hider.finding(stop.finding)]
            return Recorded(case.name, case.file, "refused", findings, status=stop.status)

    with open_prober(deployment, job, memory or Memory()) as prober:
        return prober.each(cases, record_one)


def open_prober(deployment: Deployment, job: Job[CanaryJob], memory: Memory) -> Prober:
    return Prober(job, LocalWorkers(deployment.root), memory, system_clock(), Event())


def refuse_faulty(cases: list[Case]) -> None:
    if problems := [text for case in cases if not case.job.unset for text in spec_problems(case)]:
        raise ConfigError("\n".join(problems))


def _record(case: Case, prober: Prober, hider: Hider, options: Options) -> Recorded:
    old = _former(case, hider)
    samples: list[Observation] = []
    for _ in range(options.samples):
        seen = prober.observe(case)
        hider.learn_sent(seen)
        if samples and seen.stop and seen.stop.finding.code == "crawl_delay":
            break
        refuse_errors(case, seen, force=options.force)
        samples.append(seen)
    new = learn_baseline(case, samples, hider)
    outcome = Recorded(case.name, case.file, "recorded", [])
    if old:
        last = samples[-1]
        changes = [item for item in compare(case, old, last, hider) if item not in last.warnings]
        new = widened(case, old, new) if options.add else new
        outcome.accepted = [hider.finding(finding) for finding in changes]
        outcome.action = "changed" if changes or _differs(case, old, new) else "unchanged"
    if outcome.action != "unchanged":
        write_baseline(case.file, new)
    remarks = dict.fromkeys([*blind_spots(case, new, samples), *samples[-1].warnings])
    outcome.findings = [hider.finding(finding) for finding in remarks]
    outcome.problems = list(path_problems(case, new))
    return outcome


def _former(case: Case, hider: Hider) -> Baseline | None:
    try:
        return sound_baseline(case, hider)
    except NewerFormat:
        raise
    except Stopped:
        return None


def _differs(case: Case, old: Baseline, new: Baseline) -> bool:
    """Values that are free to change are no reason to rewrite a file under version control."""
    if replace(new, latency_ms=old.latency_ms, answer=old.answer) != old:
        return True
    if case.spec.compare != "shape" or any(path_problems(case, old)):
        return new.answer != old.answer
    return replace(new.answer, sample=old.answer.sample) != old.answer

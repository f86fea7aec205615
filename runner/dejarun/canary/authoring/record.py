"""Record or accept baselines. Nothing else changes one."""

from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Literal

from msgspec.structs import replace

from dejarun.canary.baseline.compare import compare, without_echoes
from dejarun.canary.baseline.file import Baseline, NewerFormat, as_text, write_baseline
from dejarun.canary.baseline.learn import blind_spots, learn_baseline, refuse_errors, widened
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import CaseAborted
from dejarun.canary.http.robots_policy import RobotsCache
from dejarun.canary.login import login_problems
from dejarun.canary.observed.case import record_observed
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response.model import Sample
from dejarun.canary.validate import path_problems, sound_baseline, spec_problems
from dejarun.config import Deployment, Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.context import system_clock
from dejarun.errors import ConfigError
from dejarun.results import Finding, Status
from dejarun.workers.local.pool import LocalWorkers

SAMPLES = 3


@dataclass(frozen=True)
class RecordOptions:
    """The flags of `canary record`."""

    samples: int = SAMPLES
    add: bool = False
    force: bool = False


@dataclass
class RecordedBaseline:
    """What recording did to one case's baseline."""

    case: str
    file: Path
    action: Literal["recorded", "changed", "unchanged", "refused"]
    findings: list[Finding]  # why it was refused, or what the baseline cannot see
    accepted: list[Finding] = field(default_factory=list)  # how it differs from the one before
    problems: list[str] = field(default_factory=list)  # paths that do not fit the new baseline
    status: Status = "pass"


def record_cases(
    deployment: Deployment,
    job: Job[CanaryJob],
    cases: list[ProbeCase],
    options: RecordOptions,
    cache: RobotsCache | None = None,
) -> list[RecordedBaseline]:
    if job.unset:
        raise ConfigError("\n".join(job.unset))
    refuse_faulty(cases)

    def record_one(case: ProbeCase) -> RecordedBaseline:
        redactor = CaseRedactor(case, deployment)
        try:
            if case.spec.observe:
                action, accepted, remarks = record_observed(case, deployment)
                status: Status = "inconclusive" if action == "refused" else "pass"
                return RecordedBaseline(case.name, case.file, action, remarks, accepted, [], status)
            return _record(case, prober, redactor, options)
        except CaseAborted as stop:
            findings = [redactor.finding(stop.finding)]
            return RecordedBaseline(case.name, case.file, "refused", findings, status=stop.status)

    with open_prober(deployment, job, cache or RobotsCache()) as prober:
        try:
            prober.log_in()
        except CaseAborted as stop:
            return [
                RecordedBaseline("login", job.file, "refused", [stop.finding], status=stop.status)
            ]
        return prober.each(cases, record_one)


def open_prober(deployment: Deployment, job: Job[CanaryJob], cache: RobotsCache) -> Prober:
    return Prober(deployment, job, LocalWorkers(deployment.root), cache, system_clock(), Event())


def refuse_faulty(cases: list[ProbeCase]) -> None:
    jobs = {case.job.name: case.job for case in cases if not case.job.unset}
    problems = [text for job in jobs.values() for text in login_problems(job)]
    problems += [text for case in cases if not case.job.unset for text in spec_problems(case)]
    if problems:
        raise ConfigError("\n".join(problems))


def _record(
    case: ProbeCase, prober: Prober, redactor: CaseRedactor, options: RecordOptions
) -> RecordedBaseline:
    old = _former(case, redactor)
    samples: list[Sample] = []
    for _ in range(options.samples):
        sample = prober.sample(case)
        redactor.learn_sent(sample)
        if samples and sample.aborted and sample.aborted.finding.code == "crawl_delay":
            break
        refuse_errors(case, sample, force=options.force)
        samples.append(sample)
    new = learn_baseline(case, samples, redactor)
    outcome = RecordedBaseline(case.name, case.file, "recorded", [])
    if old:
        last = samples[-1]
        changes = [item for item in compare(case, old, last, redactor) if item not in last.warnings]
        changes = changes if old.reads_xml or not new.reads_xml else []  # only the reading is new
        new = widened(case, old, new) if options.add else new
        outcome.accepted = [redactor.finding(finding) for finding in without_echoes(changes)]
        is_new = changes or replace(new, latency_ms=old.latency_ms) != old
        outcome.action = "changed" if is_new else "unchanged"
    if outcome.action != "unchanged":
        write_baseline(case.file, as_text(new))
    remarks = dict.fromkeys([*blind_spots(case, new, samples), *samples[-1].warnings])
    outcome.findings = [redactor.finding(finding) for finding in remarks]
    outcome.problems = list(
        path_problems(case, new, samples[-1].answer and samples[-1].answer.value)
    )
    return outcome


def _former(case: ProbeCase, redactor: CaseRedactor) -> Baseline | None:
    try:
        return sound_baseline(case, redactor)
    except NewerFormat:
        raise
    except CaseAborted:
        return None

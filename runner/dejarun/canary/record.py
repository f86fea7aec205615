"""Records a canary's baselines, and writes a new case for a URL."""

import dataclasses
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec.structs import replace

from dejarun.canary.compare import compare, without_echoes
from dejarun.canary.baseline import Baseline, NewerFormat, as_text, write_baseline
from dejarun.canary.baseline import (
    OPENAPI_BLINDNESS,
    blind_spots,
    is_openapi,
    learn_baseline,
    refuse_errors,
    widened,
)
from dejarun.canary.cases import ProbeCase, cases_of, slug
from dejarun.canary.findings import CaseAborted, notice
from dejarun.canary.robots import RobotsCache
from dejarun.canary.login import login_problems
from dejarun.canary.observed.case import record_observed
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import Sample
from dejarun.canary.validate import path_problems, sound_baseline, spec_problems
from dejarun.common.results import Finding, Status
from dejarun.config import Deployment, Job
from dejarun.config.binding import bind
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.document import (
    append_case,
    decode,
    parse_document,
    read_bytes,
    shown,
    with_case,
)
from dejarun.config.specs.canary import CanaryJob
from dejarun.errors import ConfigError
from dejarun.redaction.names import is_credential_name
from dejarun.runtime.context import system_clock
from dejarun.workers.local import LocalWorkers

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


_NEW_JOB = b"schedule: every 15m\ncases:\n"
_VARIABLE = re.compile(r"\$\{[^}]*\}|\{\{[^}]*\}\}")
_LONG_VALUE = re.compile(r"(?<![^ =])[^ =;,]{12,}=*(?:[;,]|$)")  # beside a variable, as in a cookie


def add_url(
    deployment: Deployment, entry: dict[str, Any], job_name: str | None, options: RecordOptions
) -> tuple[Path, RecordedBaseline]:
    """Add a case for a URL, and record its baseline.

    The job's file changes only if the baseline was recorded.
    """
    _refuse_credentials(deployment, entry)
    host, path = _split(entry["url"])
    file = job_file(deployment, job_name or slug(host))
    taken = case_names(deployment, file)
    if entry.get("name") in taken:
        raise ConfigError(
            f'{shown(file)} already has a case "{entry["name"]}". Give another --name.'
        )
    entry = {"name": unused(slug(path) if path.strip("/") else "home", taken), **entry}
    if "selector" in entry or "ignore_text" in entry:
        entry.setdefault("compare", "text")
    deployment, case = _draft(deployment, file, entry)
    remarks = []
    with open_prober(deployment, case.job, RobotsCache()) as prober:
        answer = None
        if not {"compare", "same", "ignore"} & entry.keys():
            with suppress(CaseAborted):  # recording reports it
                prober.log_in()
                answer = prober.sample(case).answer
        if answer and answer.kind == "text" and answer.is_html:
            entry["compare"] = "text"
        elif answer and is_openapi(answer):
            entry["compare"] = "exact"
            remarks = [
                notice(
                    "little_to_compare", f'{OPENAPI_BLINDNESS}, so the case has "compare: exact"'
                )
            ]
        deployment, case = _draft(deployment, file, entry)
    existed = case.file.exists()
    [recorded] = record_cases(
        deployment, case.job, [case], options, prober.fetcher.robots_policy.cache()
    )
    if recorded.problems:
        if not existed:
            case.file.unlink()
        raise ConfigError("\n".join([*recorded.problems, "Nothing was added."]))
    if recorded.action != "refused":
        write_case(file, entry)
        recorded.findings += remarks
    return file, recorded


def job_file(deployment: Deployment, name: str) -> Path:
    if job := deployment.jobs.get(name):
        if job.is_suite:
            raise ConfigError(f'"{name}" is a suite. Name a canary job with --job.')
        return job.file
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise ConfigError(f'"{name}" cannot name a job file. Use letters, digits and hyphens.')
    return deployment.settings.canaries / f"{name}.yaml"


def case_names(deployment: Deployment, file: Path) -> list[str]:
    job = deployment.jobs.get(file.stem)
    return [case.name for case in cases_of(job)] if job else []


def write_case(file: Path, entry: dict[str, Any]) -> None:
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(_NEW_JOB)
    except OSError as error:
        raise ConfigError(f"{shown(file)} cannot be written ({error.strerror}).") from None
    append_case(file, entry)


def unused(name: str, taken: Collection[str]) -> str:
    candidates = (f"{name}-{n}" if n > 1 else name for n in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)


def _split(url: str) -> tuple[str, str]:
    """The host and path as written, for names."""
    named = re.sub(r"\$\{(\w+)[^}]*\}", r"\1", url)
    try:
        parts = urlsplit(named if "://" in named else f"//{named}")
    except ValueError:
        raise ConfigError("That is not a URL. Write it like https://host/path.") from None
    return parts.hostname or "", parts.path


def _refuse_credentials(deployment: Deployment, entry: dict[str, Any]) -> None:
    redactor = DeploymentRedactor(deployment)
    url = _written_out(entry["url"])
    places = ["the URL"] if redactor.text(url) != url else []
    for name, value in entry.get("headers", {}).items():
        is_secret = (
            is_credential_name(name) or redactor.headers({name: value})[name.lower()] != value
        )
        if is_secret and (not _VARIABLE.search(value) or _LONG_VALUE.search(_written_out(value))):
            places.append(f"the {name} header")
    if places:
        raise ConfigError(
            f"A secret in {' and '.join(places)} would be written to the job file. Put it in a "
            "variable, between single quotes: --header 'Authorization: Bearer ${API_TOKEN}'"
        )


def _written_out(text: str) -> str:
    """The text with each variable replaced by its default."""
    return _VARIABLE.sub(lambda found: found[0][2:-1].partition(":-")[2], text)


def _draft(
    deployment: Deployment, file: Path, entry: dict[str, Any]
) -> tuple[Deployment, ProbeCase]:
    """The case as it would load, had it been added."""
    edited = with_case(read_bytes(file) if file.exists() else _NEW_JOB, file, entry)
    document = parse_document(decode(edited, file), file)
    bound = bind(document, CanaryJob)
    if bound.spec is None or bound.problems or bound.unset:
        problems = bound.problems + [message for _, message in bound.unset]
    else:
        case = cases_of(Job(file.stem, "canary", bound.spec, document))[-1]
        if not (problems := list(spec_problems(case))):
            secrets = (*deployment.secrets, *bound.secrets)
            return dataclasses.replace(deployment, secrets=secrets), case
    raise ConfigError("\n".join([*problems, "Nothing was added."]))

"""Record a canary's baselines, and write a new case for a URL."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec.structs import replace

from dejarun.canary.baseline import (
    Baseline,
    Expected,
    NewerFormat,
    as_text,
    learn_baseline,
    pins,
    refuse_errors,
    usable_baseline,
    value_changes,
    write_baseline,
)
from dejarun.canary.cases import ProbeCase, cases_of, slug
from dejarun.canary.compare import compare, without_echoes
from dejarun.canary.findings import CaseAborted, notice
from dejarun.canary.observed.case import record_observed
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import DATA, LiveResponse, Sample
from dejarun.canary.robots import RobotsState
from dejarun.canary.validate import login_problems, path_problems, spec_problems
from dejarun.common.paths import format_path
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
from dejarun.config.names import unused
from dejarun.config.specs.canary import CanaryJob
from dejarun.errors import ConfigError
from dejarun.redaction.names import is_credential_name
from dejarun.runtime.context import system_clock
from dejarun.workers.local import LocalWorkers

_NEW_JOB = b"schedule: every 15m\ncases:\n"
_VARIABLE = re.compile(r"\$\{[^}]*\}|\{\{[^}]*\}\}")
_LONG_VALUE = re.compile(r"(?<![^ =])[^ =;,]{12,}=*(?:[;,]|$)")  # beside a variable, as in a cookie
_OPENAPI_BLINDNESS = (
    "in an OpenAPI document, shape misses most breaking changes, such as a newly required "
    "parameter or a narrowed enum"
)


@dataclass(frozen=True)
class RecordOptions:
    """The flags of `canary record`."""

    samples: int = 3
    add: bool = False
    force: bool = False


@dataclass
class RecordedBaseline:
    """The outcome of recording one case's baseline."""

    case: str
    file: Path
    action: Literal["recorded", "changed", "unchanged", "refused"]
    findings: list[Finding]  # why it was refused, or what the baseline cannot see
    accepted: list[Finding] = field(default_factory=list)  # how it differs from the one before
    problems: list[str] = field(default_factory=list)  # paths that do not fit the new baseline
    status: Status = "pass"


def record_cases(
    deployment: Deployment, job: Job[CanaryJob], cases: list[ProbeCase], options: RecordOptions
) -> list[RecordedBaseline]:
    """Record the cases' baselines. The caller has checked them with `refuse_faulty`."""
    with closing(_prober(deployment, job)) as prober:
        if refused := _log_in(prober, job):
            return [refused]
        return prober.each(cases, lambda case: _record(case, prober, options))


def _prober(deployment: Deployment, job: Job[CanaryJob]) -> Prober:
    robots = RobotsState(job.spec.user_agent, system_clock().timestamp())
    return Prober(deployment, job, LocalWorkers(deployment.root), robots, Event())


def _log_in(prober: Prober, job: Job[CanaryJob]) -> RecordedBaseline | None:
    if (refused := prober.log_in()) is None:
        return None
    return RecordedBaseline("login", job.file, "refused", [refused.finding], status=refused.status)


def refuse_faulty(cases: list[ProbeCase]) -> None:
    """Raise ConfigError if one of the cases, or its job's login, cannot be sent."""
    jobs = {case.job.name: case.job for case in cases if not case.job.unset}
    problems = [text for job in jobs.values() for text in login_problems(job)]
    problems += [text for case in cases if not case.job.unset for text in spec_problems(case)]
    if problems:
        raise ConfigError("\n".join(problems))


def _record(case: ProbeCase, prober: Prober, options: RecordOptions) -> RecordedBaseline:
    redactor = CaseRedactor(case, prober.deployment)
    try:
        if case.spec.observe:
            action, accepted, remarks = record_observed(case, prober.deployment)
            return RecordedBaseline(case.name, case.file, action, remarks, accepted)
        return _record_probed(case, prober, redactor, options)
    except CaseAborted as stop:
        findings = [redactor.finding(stop.finding)]
        return RecordedBaseline(case.name, case.file, "refused", findings, status=stop.status)


def _record_probed(
    case: ProbeCase, prober: Prober, redactor: CaseRedactor, options: RecordOptions
) -> RecordedBaseline:
    try:
        old = usable_baseline(case, redactor)
    except NewerFormat:
        raise
    except CaseAborted:
        old = None
    samples: list[Sample] = []
    for _ in range(options.samples):
        sample = prober.sample(case, redactor)
        if samples and sample.aborted and sample.aborted.finding.code == "crawl_delay":
            break
        refuse_errors(case, sample, force=options.force)
        samples.append(sample)
    new, last = learn_baseline(case, samples, redactor), samples[-1]
    outcome = RecordedBaseline(case.name, case.file, "recorded", [])
    if old:
        changes = [item for item in compare(case, old, last, redactor) if item not in last.warnings]
        changes = changes if old.reads_xml or not new.reads_xml else []  # only the parsing changed
        new = _widened(old, new) if options.add else new
        outcome.accepted = [redactor.finding(finding) for finding in without_echoes(changes)]
        is_new = changes or replace(new, latency_ms=old.latency_ms) != old
        outcome.action = "changed" if is_new else "unchanged"
    if outcome.action != "unchanged":
        write_baseline(case.file, as_text(new))
    assert samples[0].answer and last.answer
    remarks = [*_blind_spots(case, new, samples[0].answer, last.answer), *last.warnings]
    outcome.findings = [redactor.finding(finding) for finding in dict.fromkeys(remarks)]
    outcome.problems = list(path_problems(case, new, last.answer.value))
    return outcome


def _widened(old: Baseline, new: Baseline) -> Baseline:
    """Merge two baselines to allow whatever either allows. Pinned values come from the new one."""

    def both(before: Expected | None, after: Expected) -> Expected:
        if before is None or before.body != after.body:
            return after
        return replace(
            after,
            looks_like_error=before.looks_like_error or after.looks_like_error,
            failures=sorted({*before.failures, *after.failures}),
            media_types=sorted({*before.media_types, *after.media_types}),
            redirects_to=sorted({*before.redirects_to, *after.redirects_to}),
            shape=before.tree.merged(after.tree).written() if after.body in DATA else {},
        )

    http = old.http | {name: both(old.http.get(name), item) for name, item in new.http.items()}
    answer, latency_ms = both(old.answer, new.answer), max(old.latency_ms, new.latency_ms)
    return replace(new, latency_ms=latency_ms, answer=answer, http=dict(sorted(http.items())))


def _blind_spots(
    case: ProbeCase, baseline: Baseline, first: LiveResponse, last: LiveResponse
) -> Iterator[Finding]:
    """Notices of where this baseline will miss a change, or raise a false alarm."""
    by_shape, shape = case.holds_no_sample, baseline.answer.shape
    if case.spec.mcp:
        return
    if by_shape and _is_openapi(last):
        yield notice("little_to_compare", _OPENAPI_BLINDNESS, 'To see them: "compare: exact"')
        return
    if by_shape and last.kind not in DATA and case.spec.method != "HEAD":
        better = "text" if last.is_html else "exact"
        message = "the body is not JSON or XML, so only its status and media type are watched"
        yield notice("little_to_compare", message, f'To watch its content: "compare: {better}"')
    if by_shape and shape.get("$") in ("string", "null"):
        what = "nothing" if shape["$"] == "null" else "plain text"
        message = f"the answer is {what}, so an error message in its place would pass"
        yield notice("little_to_compare", message, 'To watch its content: "compare: text"')
    for path, types in shape.items():
        if "array" in types and last.kind == "json" and f"{path}[*]" not in shape:
            message = f"{path} was empty, so nothing is known of its items"
            remedy = f"When it has some: {case.command} --add"
            yield notice("little_to_compare", message, remedy, path=path)
    if last.kind in DATA:
        fixed = pins(case, first.value) if by_shape else first.value
        for change in value_changes(case, fixed, last.value)[:5]:
            place = format_path(change.path)
            remedy = 'This case will keep failing until you unpin it or list it under "ignore".'
            yield notice("unsteady", f"{place} differs between samples", remedy, path=place)
    elif not by_shape and first.value != last.value:
        remedy = 'This case will keep failing. Narrow it with "selector" or "ignore_text".'
        yield notice("unsteady", "the body differs between samples", remedy)


def _is_openapi(answer: LiveResponse) -> bool:
    if answer.kind == "json":
        keys = answer.value.keys() if isinstance(answer.value, dict) else set()
    else:  # YAML
        keys = set(re.findall(r"""^["']?(\w+)["']?:""", answer.text(), re.MULTILINE))
    return bool(keys & {"openapi", "swagger"} and keys & {"paths", "webhooks", "components"})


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
        name = entry["name"]
        raise ConfigError(f'{shown(file)} already has a case "{name}". Give another --name.')
    entry = {"name": unused(slug(path) if path.strip("/") else "home", taken, "{}-{}"), **entry}
    if "selector" in entry:
        entry.setdefault("compare", "text")
    deployment, case = _draft(deployment, file, entry)
    remarks, existed = [], case.file.exists()
    with closing(_prober(deployment, case.job)) as prober:
        if refused := _log_in(prober, case.job):
            return file, refused
        if not {"compare", "same", "ignore"} & entry.keys():
            answer = prober.sample(case, CaseRedactor(case, deployment)).answer
            if answer and answer.kind == "text" and answer.is_html:
                entry["compare"] = "text"
            elif answer and _is_openapi(answer):
                entry["compare"] = "exact"
                message = f'{_OPENAPI_BLINDNESS}, so the case has "compare: exact"'
                remarks = [notice("little_to_compare", message)]
        recorded = _record(_draft(deployment, file, entry)[1], prober, options)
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
        is_hidden = redactor.headers({name: value})[name.lower()] != value
        is_spelt_out = not _VARIABLE.search(value) or _LONG_VALUE.search(_written_out(value))
        if is_spelt_out and (is_hidden or is_credential_name(name)):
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
    """Load the case as if it had been added, with a deployment that knows its secrets."""
    edited = with_case(read_bytes(file) if file.exists() else _NEW_JOB, file, entry)
    document = parse_document(decode(edited, file), file)
    bound = bind(document, CanaryJob)
    if bound.spec is None or bound.problems or bound.unset:
        problems = bound.problems + [message for _, message in bound.unset]
    else:
        case = cases_of(Job(file.stem, "canary", bound.spec, document))[-1]
        if not (problems := [*login_problems(case.job), *spec_problems(case)]):
            secrets = (*deployment.secrets, *bound.secrets)
            return dataclasses.replace(deployment, secrets=secrets), case
    raise ConfigError("\n".join([*problems, "Nothing was added."]))

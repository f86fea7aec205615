"""One run of a canary job."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import count

import msgspec
from msgspec.structs import replace

from dejarun.canary.baseline.compare import compare
from dejarun.canary.baseline.file import Baseline
from dejarun.canary.cases import ProbeCase, cases_of
from dejarun.canary.findings import CaseAborted, no_verdict, notice
from dejarun.canary.http.robots_policy import recall
from dejarun.canary.impact.assess import BreakingChange, assess_impact
from dejarun.canary.impact.edits import Edit, edits_for, old_evidence
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response.model import Sample
from dejarun.canary.validate import path_problems, spec_problems, usable_baseline
from dejarun.config import Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.context import JobContext
from dejarun.durations import format_duration
from dejarun.results import CaseResult, Finding, JobResult, Status

MOST_FINDINGS = 50
_LARGE = 50_000  # bytes
_ROBOTS_NOTE = "robots.1"  # the number is the note's format


def run(job: Job[CanaryJob], context: JobContext) -> JobResult:
    deployment, now = context.deployment, context.clock()
    cases = cases_of(job, context.selection.cases if context.selection else ())
    cache = recall(context.store.note(job.name, _ROBOTS_NOTE, {}), now.timestamp())
    done = count(1)
    edits: dict[str, list[Edit | None]] = {}
    redactors = {case.name: CaseRedactor(case, deployment) for case in cases}

    def check(case: ProbeCase) -> CaseResult:
        redactor = redactors[case.name]
        status, findings, edits[case.name] = _check(case, prober, redactor)
        context.progress(next(done), len(cases))
        return CaseResult(case.name, status, _presented(case, findings, redactor))

    with Prober(deployment, job, context.workers, cache, now, context.stopping) as prober:
        try:
            prober.log_in()
        except CaseAborted as stop:
            return JobResult(job.name, "canary", stop.status, [stop.finding], [])
        results = prober.each(cases, check)
    if copies := prober.fetcher.robots_policy.cache().copies:
        context.store.set_note(job.name, _ROBOTS_NOTE, msgspec.to_builtins(copies))
    failed = {result.name for result in results if result.status == "fail"}
    resting = old_evidence(deployment, [case for case in cases if case.name in failed])
    changes = [
        BreakingChange(case, result, edits[case.name], resting[case.name], redactors[case.name])
        for case, result in zip(cases, results, strict=True)
        if case.name in failed
    ]
    for change in changes:
        change.result.old_evidence = [each.name for each in change.resting]
    assess_impact(job.name, changes, results, context)
    return JobResult.of(job.name, "canary", results)


def _check(
    case: ProbeCase, prober: Prober, redactor: CaseRedactor
) -> tuple[Status, list[Finding], list[Edit | None]]:
    try:
        baseline = usable_baseline(case, redactor)
        if problems := [*spec_problems(case), *path_problems(case, baseline)]:
            return "error", [notice("bad_case", problem) for problem in problems], []
        sample = prober.sample(case, baseline.reads_xml)
        redactor.learn_sent(sample)
        findings = _compared_in_time(case, baseline, sample, redactor)
        findings += [sample.aborted.finding] if sample.aborted else []
        if any(finding.severity == "breaking" for finding in findings):
            return "fail", findings, edits_for(case, findings, sample, redactor)
    except CaseAborted as stop:
        return stop.status, [stop.finding], []
    except Exception as error:  # one case's surprise must not cost the others their verdicts
        message = f"dejarun could not finish this case: {type(error).__name__}: {error}"
        return "error", [notice("crashed", message, "Please report this as a bug.")], []
    return sample.aborted.status if sample.aborted else "pass", findings, []


def _compared_in_time(
    case: ProbeCase, baseline: Baseline, sample: Sample, redactor: CaseRedactor
) -> list[Finding]:
    """A large answer is compared on a thread that can be left behind. Raises CaseAborted."""
    if sum(len(each.body) for each in (*sample.responses, sample.answer) if each) < _LARGE:
        return compare(case, baseline, sample, redactor)
    pool = ThreadPoolExecutor(1, "dejarun-compare")
    work = pool.submit(compare, case, baseline, sample, copy(redactor))
    pool.shutdown(wait=False)
    try:
        return work.result(max(0, case.spec.timeout.total_seconds() - sample.seconds))
    except TimeoutError:
        message = (
            f"the answer was not redacted and compared within {format_duration(case.spec.timeout)}"
        )
        remedy = "Raise the case's timeout, or watch a smaller answer."
        raise no_verdict("error", "timeout", message, remedy) from None


def _presented(case: ProbeCase, findings: list[Finding], redactor: CaseRedactor) -> list[Finding]:
    ordered = sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "breaking")
    shown = [_with_command(case, redactor.finding(finding)) for finding in ordered[:MOST_FINDINGS]]
    if left_out := len(ordered) - len(shown):
        shown[-1] = replace(shown[-1], message=f"{shown[-1].message} (and {left_out:,} more)")
    return shown


def _with_command(case: ProbeCase, finding: Finding) -> Finding:
    if finding.severity == "breaking" and finding.remedy:
        remedy = f"{finding.remedy}\nIf you change the case, accept its answer: {case.command}"
    elif finding.severity == "breaking":
        remedy = f"Once your agent copes with this, accept it: {case.command}"
    elif finding.code in ("robots_changed", "usage_signal", "origin_changed"):
        remedy = f"{finding.remedy or ''}\nTo accept it: {case.command}".lstrip()
    else:
        return finding
    return replace(finding, remedy=remedy, accept=case.command)

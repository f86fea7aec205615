"""One run of a canary job."""

from itertools import count

import msgspec
from msgspec.structs import replace

from dejarun.canary.baseline.compare import compare
from dejarun.canary.cases import ProbeCase, cases_of
from dejarun.canary.evidence import old_evidence
from dejarun.canary.findings import CaseAborted, notice
from dejarun.canary.http.robots_policy import recall
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.validate import path_problems, spec_problems, usable_baseline
from dejarun.config import Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.context import JobContext
from dejarun.results import CaseResult, Finding, JobResult, Status

MOST_FINDINGS = 50
_ROBOTS_NOTE = "robots.1"  # the number is the note's format


def run(job: Job[CanaryJob], context: JobContext) -> JobResult:
    deployment, now = context.deployment, context.clock()
    cases = cases_of(job, context.selection.cases if context.selection else ())
    cache = recall(context.store.note(job.name, _ROBOTS_NOTE, {}), now.timestamp())
    done = count(1)

    def check(case: ProbeCase) -> CaseResult:
        redactor = CaseRedactor(case, deployment)
        status, findings = _check(case, prober, redactor)
        context.progress(next(done), len(cases))
        return CaseResult(case.name, status, _presented(case, findings, redactor))

    with Prober(job, context.workers, cache, now, context.stopping) as prober:
        results = prober.each(cases, check)
    copies = prober.fetcher.robots_policy.cache().copies
    context.store.set_note(job.name, _ROBOTS_NOTE, msgspec.to_builtins(copies))
    failed = {result.name for result in results if result.status == "fail"}
    resting = old_evidence(deployment, [case for case in cases if case.name in failed])
    for result in results:
        result.old_evidence = resting.get(result.name, [])
    return JobResult.of(job.name, "canary", results)


def _check(case: ProbeCase, prober: Prober, redactor: CaseRedactor) -> tuple[Status, list[Finding]]:
    try:
        baseline = usable_baseline(case, redactor)
        if problems := [*spec_problems(case), *path_problems(case, baseline)]:
            return "error", [notice("bad_case", problem) for problem in problems]
        sample = prober.sample(case)
        redactor.learn_sent(sample)
        findings = compare(case, baseline, sample, redactor)
    except CaseAborted as stop:
        return stop.status, [stop.finding]
    except Exception as error:  # one case's surprise must not cost the others their verdicts
        message = f"dejarun could not finish this case: {type(error).__name__}: {error}"
        return "error", [notice("crashed", message, "Please report this as a bug.")]
    if sample.aborted:
        findings.append(sample.aborted.finding)
    if any(finding.severity == "breaking" for finding in findings):
        return "fail", findings
    return sample.aborted.status if sample.aborted else "pass", findings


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

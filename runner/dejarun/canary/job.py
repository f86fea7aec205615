"""One run of a canary job."""

from itertools import count

import msgspec
from msgspec.structs import replace

from dejarun.canary.baseline.compare import compare
from dejarun.canary.cases import Case, cases_of
from dejarun.canary.evidence import old_evidence
from dejarun.canary.findings import Stopped, notice
from dejarun.canary.http.robots_policy import recall
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import Hider
from dejarun.canary.validate import misconfigured, path_problems, spec_problems, usable_baseline
from dejarun.config import Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.context import JobContext
from dejarun.results import CaseResult, Finding, JobResult, Status

MOST_FINDINGS = 50
_ROBOTS_NOTE = "robots.1"  # the number is the note's format


def run(job: Job[CanaryJob], context: JobContext) -> JobResult:
    deployment, now = context.deployment, context.clock()
    cases = cases_of(job, context.selection.cases if context.selection else ())
    memory = recall(context.store.note(job.name, _ROBOTS_NOTE, {}), now.timestamp())
    done = count(1)

    def check(case: Case) -> CaseResult:
        hider = Hider(case, deployment)
        status, findings = _check(case, prober, hider)
        context.progress(next(done), len(cases))
        return CaseResult(case.name, status, _presented(case, findings, hider))

    with Prober(job, context.workers, memory, now, context.stopping) as prober:
        results = prober.each(cases, check)
    copies = prober.fetcher.manners.memory().copies
    context.store.set_note(job.name, _ROBOTS_NOTE, msgspec.to_builtins(copies))
    failed = {result.name for result in results if result.status == "fail"}
    resting = old_evidence(deployment, [case for case in cases if case.name in failed])
    for result in results:
        result.old_evidence = resting.get(result.name, [])
    return JobResult.of(job.name, "canary", results)


def _check(case: Case, prober: Prober, hider: Hider) -> tuple[Status, list[Finding]]:
    try:
        reads_values = case.spec.compare != "shape" or case.spec.same or case.spec.ignore
        baseline = usable_baseline(case, hider, sample=bool(reads_values))
        if problems := [*spec_problems(case), *path_problems(case, baseline)]:
            return "error", misconfigured(problems)
        seen = prober.observe(case)
        hider.learn_sent(seen)
        findings = compare(case, baseline, seen, hider)
    except Stopped as stop:
        return stop.status, [stop.finding]
    except Exception as error:  # one case's surprise must not cost the others their verdicts
        message = f"dejarun could not finish this case: {type(error).__name__}: {error}"
        return "error", [notice("crashed", message, "Please report this as a bug.")]
    if seen.stop:
        findings.append(seen.stop.finding)
    if any(finding.severity == "breaking" for finding in findings):
        return "fail", findings
    return seen.stop.status if seen.stop else "pass", findings


def _presented(case: Case, findings: list[Finding], hider: Hider) -> list[Finding]:
    ordered = sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "breaking")
    shown = [_with_command(case, hider.finding(finding)) for finding in ordered[:MOST_FINDINGS]]
    if left_out := len(ordered) - len(shown):
        shown[-1] = replace(shown[-1], message=f"{shown[-1].message} (and {left_out:,} more)")
    return shown


def _with_command(case: Case, finding: Finding) -> Finding:
    if finding.severity == "breaking" and finding.remedy:
        remedy = f"{finding.remedy}\nIf you change the case, accept its answer: {case.command}"
    elif finding.severity == "breaking":
        remedy = f"Once your agent copes with this, accept it: {case.command}"
    elif finding.code in ("robots_changed", "usage_signal", "origin_changed"):
        remedy = f"{finding.remedy or ''}\nTo accept it: {case.command}".lstrip()
    else:
        return finding
    return replace(finding, remedy=remedy)

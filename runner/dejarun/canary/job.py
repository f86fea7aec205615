"""One run of a canary job."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import count

import msgspec
from msgspec.structs import replace

from dejarun.canary.accepting import Outcome, changes_in, keep_changes
from dejarun.canary.compare import compare, without_echoes
from dejarun.canary.baseline import Baseline
from dejarun.canary.cases import ProbeCase, cases_of
from dejarun.canary.findings import CaseAborted, no_verdict, notice
from dejarun.canary.robots import recall
from dejarun.canary.impact import BreakingChange, assess_impact
from dejarun.canary.impact import edit_for, old_evidence
from dejarun.canary.observed.case import check_observed
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import Sample
from dejarun.canary.validate import path_problems, spec_problems, usable_baseline
from dejarun.common.durations import format_duration
from dejarun.common.results import CaseResult, Finding, JobResult
from dejarun.config import Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.runtime.context import JobContext

MOST_FINDINGS = 50
_LARGE = 50_000  # bytes
_ROBOTS_NOTE = "robots.1"  # the number is the note's format


def run(job: Job[CanaryJob], context: JobContext) -> JobResult:
    deployment, now = context.deployment, context.clock()
    cases = cases_of(job, context.selection.cases if context.selection else ())
    cache = recall(context.store.note(job.name, _ROBOTS_NOTE, {}), now.timestamp())
    done = count(1)
    outcomes: dict[str, Outcome] = {}
    redactors = {case.name: CaseRedactor(case, deployment) for case in cases}

    def check(case: ProbeCase) -> CaseResult:
        redactor = redactors[case.name]
        outcome = outcomes[case.name] = _check(case, context, prober, redactor)
        context.progress(next(done), len(cases))
        if not context.keep:  # nothing would be there to accept from
            outcome.changes = []
        return CaseResult(case.name, outcome.status, _presented(case, outcome, redactor))

    with Prober(deployment, job, context.workers, cache, now, context.stopping) as prober:
        try:
            prober.log_in()
        except CaseAborted as stop:
            return JobResult(job.name, "canary", stop.status, [stop.finding], [])
        results = prober.each(cases, check)
        requests = prober.redactor().anonymous([case.described for case in cases])
    for result, request in zip(results, requests, strict=True):
        result.request = request
    if copies := prober.fetcher.robots_policy.cache().copies:
        context.store.set_note(job.name, _ROBOTS_NOTE, msgspec.to_builtins(copies))
    keep_changes(context.store, job, outcomes)
    failed = [pair for pair in zip(cases, results, strict=True) if pair[1].status == "fail"]
    resting = old_evidence(deployment, [(case, outcomes[case.name].findings) for case, _ in failed])
    changes = [
        BreakingChange(
            case, result, outcomes[case.name].edits, resting[case.name], redactors[case.name]
        )
        for case, result in failed
    ]
    for change in changes:
        change.result.old_evidence = [each.name for each in change.resting]
    assess_impact(job.name, changes, results, context)
    return JobResult.of(job.name, "canary", results)


def _check(case: ProbeCase, context: JobContext, prober: Prober, redactor: CaseRedactor) -> Outcome:
    try:
        if case.spec.observe:
            return check_observed(case, context, redactor)
        return _probe(case, prober, redactor)
    except CaseAborted as stop:
        return Outcome(stop.status, [stop.finding])
    except Exception as error:  # one case's surprise must not cost the others their verdicts
        message = f"dejarun could not finish this case: {type(error).__name__}: {error}"
        return Outcome("error", [notice("crashed", message, "Please report this as a bug.")])


def _probe(case: ProbeCase, prober: Prober, redactor: CaseRedactor) -> Outcome:
    baseline = usable_baseline(case, redactor)
    if problems := [*spec_problems(case), *path_problems(case, baseline)]:
        return Outcome("error", [notice("bad_case", problem) for problem in problems])
    is_json = baseline.answer.body == "json" and not baseline.http
    sample = prober.sample(case, baseline.reads_xml or is_json)
    redactor.learn_sent(sample)
    findings = _compared_in_time(case, baseline, sample, redactor)
    if not (findings or sample.aborted):
        return Outcome("pass", [])
    findings += [sample.aborted.finding] if sample.aborted else []
    outcome = Outcome(sample.aborted.status if sample.aborted else "pass", without_echoes(findings))
    outcome.changes = changes_in(case, baseline, sample, findings, redactor)
    for finding in outcome.findings:
        if finding.severity == "breaking":
            values = [] if case.spec.mcp else sample.values_from(finding.source)
            outcome.status = "fail"
            outcome.edits.append(edit_for(finding, values, redactor, finding.source))
    return outcome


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


def _presented(case: ProbeCase, outcome: Outcome, redactor: CaseRedactor) -> list[Finding]:
    ordered = sorted(dict.fromkeys(outcome.findings), key=lambda x: x.severity != "breaking")
    ids = {finding: change.id for change in outcome.changes for finding in change.findings}
    shown = [
        _with_command(case, redactor.finding(finding), ids.get(finding))
        for finding in ordered[:MOST_FINDINGS]
    ]
    if left_out := len(ordered) - len(shown):
        shown[-1] = replace(shown[-1], message=f"{shown[-1].message} (and {left_out:,} more)")
    for change in outcome.changes:  # from here on they are stored
        change.findings = [finding for finding in shown if finding.change == change.id]
    return shown


def _with_command(case: ProbeCase, finding: Finding, change: str | None) -> Finding:
    is_breaking = finding.severity == "breaking"
    if change is None:
        if not is_breaking or case.spec.observe:
            return finding
        remedy = f"If you change the case or expect this answer, record it: {case.command}"
        return replace(finding, remedy=f"{finding.remedy or ''}\n{remedy}".lstrip())
    command = (
        f"dejarun alerts accept {shlex.quote(f'{case.job.name}/{case.name}')} --change {change}"
    )
    lead = "Once your agent copes with this, accept it" if is_breaking else "To accept it"
    remedy = f"{finding.remedy or ''}\n{lead}: {command}".lstrip()
    return replace(finding, remedy=remedy, accept=command, change=change)

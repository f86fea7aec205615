"""One run of a canary job."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import copy
from itertools import count

import msgspec
from msgspec.structs import replace

from dejarun.canary.accepting import Outcome, changes_in, keep_changes
from dejarun.canary.baseline import Baseline, usable_baseline
from dejarun.canary.cases import ProbeCase, cases_of
from dejarun.canary.compare import compare, without_echoes
from dejarun.canary.findings import CaseAborted, no_verdict, notice
from dejarun.canary.impact import FailingCase, assess_impact, edit_for
from dejarun.canary.observed.case import check_observed
from dejarun.canary.probe import Prober
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import Sample
from dejarun.canary.robots import RobotsState
from dejarun.canary.validate import login_problems, path_problems, spec_problems
from dejarun.common.durations import format_duration
from dejarun.common.results import CaseResult, Finding, JobResult
from dejarun.config import Job
from dejarun.config.specs.canary import CanaryJob
from dejarun.runtime.context import JobContext

MOST_FINDINGS = 50
_LARGE = 50_000  # bytes
_ROBOTS_NOTE = "robots.1"  # the number is the note's format


def run(job: Job[CanaryJob], context: JobContext) -> JobResult:
    if problems := [notice("bad_case", problem) for problem in login_problems(job)]:
        return JobResult(job.name, "canary", "error", problems, [])
    deployment, store = context.deployment, context.store
    cases = cases_of(job, context.selection.cases if context.selection else ())
    robots = RobotsState(job.spec.user_agent, context.clock().timestamp())
    robots.recall(store.note(job.name, _ROBOTS_NOTE, {}))
    done = count(1)
    outcomes: dict[str, Outcome] = {}
    failing: list[FailingCase] = []

    def check(case: ProbeCase) -> CaseResult:
        redactor = CaseRedactor(case, deployment)
        outcome = outcomes[case.name] = _check(case, context, prober, redactor)
        context.progress(next(done), len(cases))
        if not context.keep:  # the changes would not be stored, so cannot be accepted
            outcome.changes = []
        result = CaseResult(case.name, outcome.status, _presented(case, outcome, redactor))
        if outcome.status == "fail":
            failing.append(FailingCase(case, result, outcome.findings, outcome.edits, redactor))
        return result

    with closing(Prober(deployment, job, context.workers, robots, context.stopping)) as prober:
        if refused := prober.log_in():
            return JobResult(job.name, "canary", refused.status, [refused.finding], [])
        results = prober.each(cases, check)
    requests = prober.redactor().anonymous([case.described for case in cases])
    for result, request in zip(results, requests, strict=True):
        result.request = request
    if copies := prober.fetcher.robots.state.copies:
        store.set_note(job.name, _ROBOTS_NOTE, msgspec.to_builtins(copies))
    keep_changes(store, job, outcomes)
    assess_impact(job.name, sorted(failing, key=lambda each: each.case.index), results, context)
    return JobResult.of(job.name, "canary", results)


def _check(case: ProbeCase, context: JobContext, prober: Prober, redactor: CaseRedactor) -> Outcome:
    try:
        if case.spec.observe:
            return check_observed(case, context, redactor)
        return _probe(case, prober, redactor)
    except CaseAborted as stop:
        return Outcome(stop.status, [stop.finding])
    except Exception as error:  # one case's crash must not lose the others' results
        message = f"dejarun could not finish this case: {type(error).__name__}: {error}"
        return Outcome("error", [notice("crashed", message, "Please report this as a bug.")])


def _probe(case: ProbeCase, prober: Prober, redactor: CaseRedactor) -> Outcome:
    baseline = usable_baseline(case, redactor)
    if problems := [*spec_problems(case), *path_problems(case, baseline)]:
        return Outcome("error", [notice("bad_case", problem) for problem in problems])
    is_json = baseline.answer.body == "json" and not baseline.http
    sample = prober.sample(case, redactor, baseline.reads_xml or is_json)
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
    """Compare, using a thread that can time out if the answer is large. Raises CaseAborted."""
    if sum(len(each.body) for each in (*sample.responses, sample.answer) if each) < _LARGE:
        return compare(case, baseline, sample, redactor)
    pool = ThreadPoolExecutor(1, "dejarun-compare")
    work = pool.submit(compare, case, baseline, sample, copy(redactor))
    pool.shutdown(wait=False)
    try:
        return work.result(max(0, case.spec.timeout.total_seconds() - sample.seconds))
    except TimeoutError:
        limit = format_duration(case.spec.timeout)
        message = f"the answer was not redacted and compared within {limit}"
        remedy = "Raise the case's timeout, or watch a smaller answer."
        raise no_verdict("error", "timeout", message, remedy) from None


def _presented(case: ProbeCase, outcome: Outcome, redactor: CaseRedactor) -> list[Finding]:
    """The findings as they are stored: redacted, the breaking ones first, each with a command."""
    ordered = sorted(dict.fromkeys(outcome.findings), key=lambda x: x.severity != "breaking")
    ids = {finding: change.id for change in outcome.changes for finding in change.findings}
    shown = [
        _with_command(case, redactor.finding(finding), ids.get(finding))
        for finding in ordered[:MOST_FINDINGS]
    ]
    if left_out := len(ordered) - len(shown):
        shown[-1] = replace(shown[-1], message=f"{shown[-1].message} (and {left_out:,} more)")
    for change in outcome.changes:  # these are stored too, so must be redacted
        change.findings = [finding for finding in shown if finding.change == change.id]
    return shown


def _with_command(case: ProbeCase, finding: Finding, change: str | None) -> Finding:
    is_breaking = finding.severity == "breaking"
    if change is None:
        if not is_breaking or case.spec.observe:
            return finding
        remedy = f"If you change the case or expect this answer, record it: {case.command}"
        return replace(finding, remedy=f"{finding.remedy or ''}\n{remedy}".lstrip())
    target = shlex.quote(f"{case.job.name}/{case.name}")
    command = f"dejarun alerts accept {target} --change {change}"
    lead = "Once your agent copes with this, accept it" if is_breaking else "To accept it"
    remedy = f"{finding.remedy or ''}\n{lead}: {command}".lstrip()
    return replace(finding, remedy=remedy, accept=command, change=change)

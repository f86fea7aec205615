"""Run a live eval."""

from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from dejarun.common.results import CaseResult, Finding, JobResult, worst
from dejarun.common.text import plural
from dejarun.config import Job
from dejarun.config.specs.evals import EvalSuite
from dejarun.evals import notes, tally
from dejarun.evals.cases.prepare import PreparedCase, listed_cases, seeded_cases, select
from dejarun.evals.dispatch import Dispatched, Dispatcher, FinishedTrial
from dejarun.evals.history.review import EvalHistory
from dejarun.evals.trials import open_trial_runner
from dejarun.runtime.context import JobContext

_MOST_UNFIT = 500
_FAULTS_OF_A_CASE = ("check_error", "judge_error", "unknown_name", "agent_not_run")


def run(job: Job[EvalSuite], context: JobContext) -> JobResult:
    suite, kept = job.spec, notes.load(context.store, job.name)
    history = EvalHistory(job, context, kept)
    # The workers stop first, which frees the threads that wait for them.
    with (
        ThreadPoolExecutor(suite.concurrency) as threads,
        open_trial_runner(job, context) as runner,
    ):
        agent = runner.agent_name()
        if isinstance(agent, Finding):
            open_drops, _ = history.add([], [], {})
            silence = Finding("no_verdict", "notice", "no trial could be run")
            result = JobResult.of(job.name, "eval", [], [agent, *open_drops, silence])
            return replace(result, status=worst([result.status, "error"]))
        notes.keep_agent_name(context.store, job, agent)
        cases, findings = cases_of(job, context, agent, kept)
        dispatcher = Dispatcher(suite, context, threads, runner)
        dispatcher.run(cases)
        done = dispatcher.done

        def tallied(trials: dict[str, list[FinishedTrial]]) -> list[CaseResult]:
            ran = (case for case in cases if case.name in trials)
            return [tally.case_result(c, trials[c.name], suite.min_pass_rate) for c in ran]

        def retry(names: set[str]) -> list[CaseResult]:
            dispatcher.run_fresh([case for case in cases if case.name in names])
            return tallied(done.fresh)

        results = tallied(done.trials)
        compared, versions = history.add(cases, results, done.trials, retry)
    stale = (c.trace for c in cases if c.reference and c.obstacle)
    kept.unfit = [*kept.unfit, *(trace.header.id for trace in stale if trace)][-_MOST_UNFIT:]
    if results and not (context.selection or context.stopping.is_set()):
        notes.save(context.store, job.name, kept)
        runner.lender.save()
    fatal = any(trial.report.fatal for trials in done.trials.values() for trial in trials)
    findings = [*filter(None, [done.stopped]), *compared, *findings, *runner.workers.notices]
    deciding = _deciding(results)
    findings += _no_verdict(deciding, done, fatal=fatal) + _usage_unknown(suite, done)
    summary = tally.summary(suite, cases, done, versions)
    summary.direct = suite.provider is not None
    status = JobResult.of(job.name, "eval", deciding, findings).status
    status = worst([status, "error" if fatal else "pass"])
    return JobResult(job.name, "eval", status, findings, results, summary)


def _deciding(results: list[CaseResult]) -> list[CaseResult]:
    """The cases that give the job its status. Reference runs do only where there is no other."""
    if judged := [case for case in results if not case.reference]:
        return judged
    return [case for case in results if case.status == "pass"] or [
        replace(case, status="inconclusive") for case in results
    ]


def cases_of(
    job: Job[EvalSuite], context: JobContext, agent: str, kept: notes.EvalNotes
) -> tuple[list[PreparedCase], list[Finding]]:
    """The listed and seeded cases that the run selects, and notices on seeding."""
    cases, findings = listed_cases(job), list[Finding]()
    if job.spec.seed:
        seeded, findings = seeded_cases(job, context, job.spec.seed, agent, cases, kept)
        cases += seeded
    elif not cases:
        remedy = 'Add "cases", or "seed: {}".'
        findings.append(Finding("empty_job", "notice", "the suite has no cases", remedy=remedy))
    if context.selection:
        cases = select(cases, context.selection.cases, job.name)
    return cases, findings


def _no_verdict(results: list[CaseResult], done: Dispatched, *, fatal: bool) -> list[Finding]:
    """A notice if the run, or a case in it, could reach no verdict.

    An empty suite does not count: it has a finding and an alert of its own.
    """
    judged = sum(case.status in ("pass", "fail") for case in results)
    statuses = [trial.result.status for trials in done.trials.values() for trial in trials]
    broken = statuses.count("error") * 2 > len(statuses)
    stale = sum(case.status in ("stale", "error") for case in results) * 2 > len(results)
    unwatched = [case for case in results if _cannot_be_judged(case, done)]
    # A direct eval only watches the failures that it cannot judge, and owes no verdict on them.
    is_owed = done.stopped or not all(case.reference and case.failed_at for case in results)
    if not results or ((judged or not is_owed) and not (fatal or broken or stale or unwatched)):
        return []
    reasons = [*filter(None, [done.stopped])] + [
        replace(finding, message=f"{case.name}: {finding.message}") if unwatched else finding
        for case in unwatched or results
        if case.status not in ("pass", "fail")
        for finding in case.findings[:1]
    ]
    message = f"{judged} of {plural(len(results), 'case')} reached a verdict"
    detail = "\n".join(list(dict.fromkeys(reason.message for reason in reasons))[:3])
    if fatal and done.stopped:
        message, detail = f"{message}: {done.stopped.message}", ""
    return [Finding("no_verdict", "notice", message, detail=detail or None)]


def _cannot_be_judged(case: CaseResult, done: Dispatched) -> bool:
    """Whether a fault of the case itself keeps it from a verdict.

    Nobody would otherwise hear that it is no longer watched. Seeds come and go by themselves.
    """
    if case.status in ("stale", "error"):
        return case.copies is None
    trials = done.trials[case.name]
    return bool(trials) and all(trial.erred_with(_FAULTS_OF_A_CASE) for trial in trials)


def _usage_unknown(suite: EvalSuite, done: Dispatched) -> list[Finding]:
    reports = [trial.report for trials in done.trials.values() for trial in trials]
    uncounted = sum(report.uncounted for report in reports)
    if not uncounted or not (suite.budget.tokens or suite.prices):
        return []
    message = f"budget and cost leave out {plural(uncounted, 'model call')} with no token count"
    remedy = 'For an OpenAI stream, send "stream_options": {"include_usage": true}.'
    return [Finding("usage_unknown", "notice", message, remedy=remedy)]

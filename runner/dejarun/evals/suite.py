"""One run of an eval, and its trials added up into a result."""

import shlex
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from msgspec.structs import replace

from dejarun.common.results import (
    WORST_FIRST,
    CaseResult,
    DeadEnd,
    EvalSummary,
    Finding,
    JobResult,
    Status,
    TrialCounts,
    worst,
)
from dejarun.common.text import plural
from dejarun.config import Job
from dejarun.config.specs.suites import EvalSuite
from dejarun.drift import pass_k, wilson
from dejarun.evals import notes, protocol, sent
from dejarun.evals.cases import PreparedCase, listed_cases, seeded_cases, select
from dejarun.evals.history import EvalHistory
from dejarun.evals.trials import Dispatcher, FinishedTrial, open_trial_runner
from dejarun.runtime.context import JobContext
from dejarun.trace.storage.folder import id_in_name

_MOST_UNFIT = 500
_FAULTS_OF_A_CASE = ("check_error", "judge_error", "unknown_name", "agent_not_run")
_MOST_FINDINGS = 5
_LARGEST_K = 10
_MOST_DEAD_ENDS = 5
_WOULD_HELP = {
    "miss": 'Answer it with "borrow" or "fakes", or let it run with "on_miss".',
    "write": 'Answer it with "fakes", a case\'s "stubs", or the tool\'s own stub=.',
}
_STRAYED = (
    "write_blocked",
    "network_blocked",
    "remote_tools",
    "timeout",
    "worker_crashed",
    "process_blocked",
    "sandbox_denied",
)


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
        done = Dispatcher(suite, context, threads, runner)
        done.run(cases)

        def tallied(trials: dict[str, list[FinishedTrial]]) -> list[CaseResult]:
            ran = (case for case in cases if case.name in trials)
            return [_case_result(c, trials[c.name], suite.min_pass_rate) for c in ran]

        def retry(names: set[str]) -> list[CaseResult]:
            done.run_fresh([case for case in cases if case.name in names])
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
    findings += _no_verdict(deciding, done, history, fatal=fatal) + _usage_unknown(suite, done)
    summary = _summary(suite, cases, done, versions)
    status = JobResult.of(job.name, "eval", deciding, findings).status
    status = worst([status, "error" if fatal else "pass"])
    return JobResult(job.name, "eval", status, findings, results, summary)


def _deciding(results: list[CaseResult]) -> list[CaseResult]:
    """The cases that decide the job's status. Reference runs count only if there is no other."""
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


def _no_verdict(
    results: list[CaseResult], done: Dispatcher, history: EvalHistory, *, fatal: bool
) -> list[Finding]:
    """A notice if the run, or a case in it, could reach no verdict.

    An empty suite does not count: it has a finding and an alert of its own.
    """
    judged = sum(case.status in ("pass", "fail") for case in results)
    statuses = [trial.result.status for trials in done.trials.values() for trial in trials]
    broken = statuses.count("error") * 2 > len(statuses)
    stale = sum(case.status in ("stale", "error") for case in results) * 2 > len(results)
    unwatched = [case for case in results if _cannot_be_judged(case, done, history)]
    # No verdict is expected if every case is a failure that a direct eval can only watch.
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


def _cannot_be_judged(case: CaseResult, done: Dispatcher, history: EvalHistory) -> bool:
    """Whether a fault of the case itself, or an error that lasts, keeps it from a verdict.

    Without a notice, nobody would learn that the case is no longer checked. A seeded case counts
    only for a fault of its own, since seeding replaces cases.
    """
    if case.status in ("stale", "error"):
        return case.copies is None
    trials = done.trials[case.name]
    if {trial.result.status for trial in trials} != {"error"}:
        return False
    is_lasting = case.copies is None and history.has_been_erring(case.name)
    return is_lasting or all(trial.erred_with(_FAULTS_OF_A_CASE) for trial in trials)


def _usage_unknown(suite: EvalSuite, done: Dispatcher) -> list[Finding]:
    reports = [trial.report for trials in done.trials.values() for trial in trials]
    uncounted = sum(report.uncounted for report in reports)
    if not uncounted or not (suite.budget.tokens or suite.prices):
        return []
    message = f"budget and cost leave out {plural(uncounted, 'model call')} with no token count"
    remedy = 'For an OpenAI stream, send "stream_options": {"include_usage": true}.'
    return [Finding("usage_unknown", "notice", message, remedy=remedy)]


def _case_result(
    case: PreparedCase, trials: list[FinishedTrial], min_pass_rate: float
) -> CaseResult:
    counts = _count(trials)
    findings = _distinct_findings(case, trials)
    status = _status(counts, min_pass_rate)
    if case.obstacle:
        status, findings = case.obstacle[0], [case.obstacle[1]]
    elif not trials:
        findings = [Finding("not_run", "notice", "the run stopped before this case had a trial")]
    elif status != "fail":
        findings = [replace(finding, severity="notice") for finding in findings]
    if case.unjudged and not case.obstacle:
        findings = [case.unjudged, *(each for each in findings if each != case.unjudged)]
    if case.known_failing:
        status, findings = _known_failing(status, findings)
    notices = [] if case.obstacle else protocol.notices(case.controls)
    judged = [] if case.watch_only else trials
    failed = case.trace if case.trace and case.trace.status == "failed" else None
    return CaseResult(
        case.name,
        status,
        findings + [each for each in notices if each not in findings],
        trace=case.location,
        trials=None if case.reference else _count(judged),
        strayed=sum(trial.erred_with(_STRAYED) for trial in judged),
        definition=case.definition,
        copies=case.copies,
        failure=failed.reason if failed else None,
        failed_at=failed.header.started if failed else None,
        known_failing=case.known_failing,
        reference=case.reference,
        actions=dict(Counter(trial.report.action for trial in trials if trial.report.action)),
        opening=case.opening,
        requests=sent.case_digests(trial.report.requests for trial in trials),
    )


def _summary(
    suite: EvalSuite,
    cases: list[PreparedCase],
    done: Dispatcher,
    versions: dict[str, str],
) -> EvalSummary:
    """The totals of a run.

    Fresh trials, and cases that are only watched, add to the cost but not to the pass counts.
    """
    by_case = done.trials
    usual = [trial for each in by_case.values() for trial in each]
    trials = usual + [trial for each in done.fresh.values() for trial in each]
    judged = [by_case[case.name] for case in cases if not case.watch_only]
    counts = _count(trial for each in judged for trial in each)
    verdicts = counts.passed + counts.failed
    rates = [(each.passed, each.passed + each.failed) for each in map(_count, judged)]
    chances = (pass_k(rates, k) for k in range(1, _LARGEST_K + 1))
    asked = sum(trial.result.input_tokens for trial in trials)
    received = sum(trial.result.output_tokens for trial in trials)
    cached = sum(trial.report.cached_tokens for trial in trials)
    fakes_sent = sum(trial.report.fake_tokens[0] for trial in trials)
    fakes_received = sum(trial.report.fake_tokens[1] for trial in trials)
    prices = suite.prices
    return EvalSummary(
        trials=counts,
        pass_rate=counts.passed / verdicts if verdicts else None,
        interval=wilson(counts.passed, verdicts) if verdicts else None,
        pass_k=[chance for chance in chances if chance is not None],
        input_tokens=asked,
        output_tokens=received,
        cost=prices.cost(asked + fakes_sent, received + fakes_received, cached) if prices else None,
        seconds_per_trial=fmean(trial.result.seconds for trial in usual) if usual else None,
        versions=versions,
        pass_threshold=suite.min_pass_rate,
        watched=sum(any(trial.report.action for trial in each) for each in by_case.values()),
        idle_passes=sum(c.controls.doing_nothing == "pass" and not c.obstacle for c in cases),
        cached_tokens=cached,
        fake_tokens=fakes_sent + fakes_received,
        dead_ends=_dead_ends(usual),
        direct=suite.provider is not None,
        fresh_trials=len(trials) - len(usual),
    )


def _dead_ends(trials: list[FinishedTrial]) -> list[DeadEnd]:
    open_ended = (trial.report for trial in trials if trial.result.status == "inconclusive")
    ends = Counter(report.ended_at for report in open_ended if report.ended_at)
    return [
        DeadEnd(tool, count, _WOULD_HELP[why])
        for (why, tool), count in ends.most_common(_MOST_DEAD_ENDS)
    ]


def _count(trials: Iterable[FinishedTrial]) -> TrialCounts:
    seen = Counter(trial.result.status for trial in trials)
    return TrialCounts(seen["pass"], seen["fail"], seen["inconclusive"], seen["error"])


def _status(counts: TrialCounts, min_pass_rate: float) -> Status:
    verdicts = counts.passed + counts.failed
    if not verdicts or verdicts < counts.inconclusive + counts.error:
        return "inconclusive"
    return "fail" if counts.passed / verdicts < min_pass_rate else "pass"


def _distinct_findings(case: PreparedCase, trials: list[FinishedTrial]) -> list[Finding]:
    ordered = sorted(trials, key=lambda t: (WORST_FIRST.index(t.result.status), t.result.number))
    first: dict[str, Finding] = {}
    for trial in ordered:
        if trial.report.fatal:  # said once, for the whole job
            continue
        for finding in trial.result.findings:
            if not (first or finding.remedy) and trial.result.trace:
                # Name the trace by its id, which works wherever this job ran.
                name = shlex.quote(id_in_name(trial.result.trace) or trial.result.trace)
                finding = replace(finding, remedy=f"To see how: dejarun traces diff {name}")
            first.setdefault(finding.message, finding)
    return list(first.values())[:_MOST_FINDINGS]


def _known_failing(status: Status, findings: list[Finding]) -> tuple[Status, list[Finding]]:
    if status == "pass":
        message, remedy = "this case passes now", "Remove its known_failing."
        return status, [Finding("now_passing", "notice", message, remedy=remedy), *findings]
    if status != "fail":
        return status, findings
    notices = [replace(finding, severity="notice") for finding in findings]
    return "pass", [Finding("known_failing", "notice", "this case fails, as is known"), *notices]

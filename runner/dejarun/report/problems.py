"""Follows a job's runs, and collects what broke, what recovered and what was noticed."""

import math
from collections import Counter
from collections.abc import Iterator
from copy import copy
from datetime import datetime
from typing import NamedTuple

from dejarun.alerts.oncall import AcceptanceView
from dejarun.common.results import KINDS, CaseResult, Finding, JobResult
from dejarun.report.model import KnownFailure, Notice, Problem, ProblemState
from dejarun.store import Acceptance, Incident, StoredRun

BROKEN = ("fail", "stale")
# These findings are not listed as notices, but shown with the gap or the trials they explain.
_SHOWN_ELSEWHERE = ("no_verdict", "history_too_short", "known_failing", "interrupted")
_OF_EVAL_CASES = (
    "recurrence",
    "needs_expectation",
    "now_passing",
    "passes_by_doing_nothing",
    "own_failure_passes",
)

_NoticeKey = tuple[str | None, str, str | None, int]


class _Act(NamedTuple):
    run: int
    at: datetime
    is_undo: bool
    acceptance: Acceptance


class ProblemLog:
    """The problems in one job's runs.

    An eval's problem is its confirmed drift: single cases fail by chance on most nights.
    """

    def __init__(self, acceptances: list[Acceptance], since: datetime) -> None:
        self._open: dict[str | None, Problem] = {}
        self._closed: dict[str | None, Problem] = {}
        self._past: dict[str | None, Problem] = {}  # closed, in the period or before
        self._symptoms: dict[str | None, set[tuple[str, str | None]]] = {}
        self._accepted: list[Problem] = []  # accepted problems whose cases have failed again since
        self._since = since
        # Each accept and undo, with the run that it followed.
        acts = [_Act(one.run, one.at, False, one) for one in acceptances]
        acts += [_Act(one.undone_after, one.undone, True, one) for one in acceptances if one.undone]
        self._acts = sorted(acts, key=lambda act: act[:3])
        self._before_accepting: dict[str, Problem] = {}

    def add(self, run: StoredRun, covered: bool) -> None:
        self._act_before(run.id)
        if run.result is None:
            if run.status == "pass":
                for name in list(self._open):
                    self._close(name, run.started, covered, "resolved")
            return
        result = run.result
        cases: dict[str | None, CaseResult] = {None: _job_as_case(result)}
        if not KINDS[result.kind].has_trials:
            cases |= {case.name: case for case in result.cases}
        for name, case in cases.items():
            if case.status in BROKEN:
                self._fail(name, case, run, covered)
        for name in list(self._open):
            if name in cases and cases[name].status == "pass":
                self._close(name, run.started, covered, "resolved")
            elif name not in cases and result.cases and run.state == "finished":
                self._close(name, run.started, covered, "removed")

    def abandon(self, at: datetime) -> None:
        """Close the open problems of a job that has left the configuration."""
        self._act_before(math.inf)
        for name, problem in list(self._open.items()):
            self._close(name, at, problem.failures > 0, "removed")

    def problems(self, incidents: list[Incident]) -> list[Problem]:
        """List the job's problems. An alert supplies its problem's start, owner and state."""
        self._act_before(math.inf)
        for one in incidents:
            if one.status not in BROKEN or one.state != "firing":
                continue
            problem = self._open.get(one.case)
            if problem is None and one.case in self._past:  # `resolve_after` wants more passes
                self._closed.pop(one.case, None)
                problem = self._open[one.case] = self._past[one.case]
                problem.state = "new" if problem.state == "transient" else "ongoing"
            if problem:
                problem.since, problem.until, problem.passes = one.since, None, one.passes
                problem.acked, problem.acked_by = one.acked is not None, one.acked_by
        return [*self._open.values(), *self._closed.values(), *self._accepted]

    def _act_before(self, run_id: float) -> None:
        while self._acts and self._acts[0].run < run_id:
            _, at, is_undo, one = self._acts.pop(0)
            problem = self._open.get(one.case)
            if not is_undo and problem and one.leaves(problem.findings) != problem.findings:
                self._before_accepting[one.id] = copy(problem)
                if left := one.leaves(problem.findings):
                    problem.findings = left
                else:
                    problem.accepted = AcceptanceView.of(one)
                    self._close(one.case, at, at > self._since, "accepted")
            elif is_undo and (was := self._before_accepting.pop(one.id, None)):
                self._closed.pop(one.case, None)
                self._accepted = [
                    p for p in self._accepted if p.accepted and p.accepted.id != one.id
                ]
                if problem is None or problem.run == was.run:
                    self._open[one.case] = was

    def _fail(self, name: str | None, case: CaseResult, run: StoredRun, covered: bool) -> None:
        if name not in self._open:
            self._symptoms[name] = set()
            fresh = Problem(
                run.job, run.kind, name, "ongoing", case.status, run.started, None, 0, run.id, []
            )
            was = self._closed.pop(name, fresh)
            # An accepted problem stays in the report, beside the new failure.
            self._accepted += [was] * (was.state == "accepted")
            self._open[name] = fresh if was.state == "accepted" else was
        problem = self._open[name]
        breaking = [finding for finding in case.findings if finding.severity == "breaking"]
        problem.findings = breaking or case.findings
        symptoms = {(finding.code, finding.path) for finding in problem.findings}
        in_a_new_way = not self._symptoms[name] or not symptoms <= self._symptoms[name]
        self._symptoms[name] |= symptoms
        if covered and in_a_new_way:
            problem.state = "new"
        problem.status, problem.run, problem.until = case.status, run.id, None
        problem.old_evidence = case.old_evidence
        problem.impact, problem.impact_detail = case.impact, case.impact_detail
        problem.failures += covered

    def _close(self, name: str | None, at: datetime, covered: bool, how: ProblemState) -> None:
        problem = self._past[name] = self._open.pop(name)
        if covered:
            problem.state = "transient" if (problem.state, how) == ("new", "resolved") else how
            problem.until = at
            self._closed[name] = problem


def _job_as_case(result: JobResult) -> CaseResult:
    breaking = [finding for finding in result.findings if finding.severity == "breaking"]
    if KINDS[result.kind].has_trials:  # a spent quota is no evidence about the model
        breaking = [finding for finding in breaking if finding.is_drift]
    if breaking and result.status in BROKEN:
        return CaseResult("", "fail", breaking)
    judged = any(case.status in ("pass", *BROKEN) for case in result.cases)
    return CaseResult("", "pass" if judged else "inconclusive", [])


class NoticeLog:
    """The notices in one job's runs."""

    def __init__(self) -> None:
        self._before: dict[_NoticeKey, Finding] = {}
        self._seen: dict[_NoticeKey, Notice] = {}

    def add(self, run: StoredRun, covered: bool) -> None:
        if run.result is None or not run.result.cases:
            return
        found = dict(_keyed_notices(run.result))
        if not covered:
            self._before = found
            return
        for notice in self._seen.values():
            notice.current = False
        for key, finding in found.items():
            was = self._before.get(key)
            # Compare the diff, as a message holds counts and days that change by themselves.
            new = was is None or was.detail != finding.detail or "served_model" in finding.code
            self._seen[key] = Notice(
                run.job, run.kind, key[0], finding, new, True, run.started, run.id
            )

    def notices(self, acceptances: list[Acceptance]) -> list[Notice]:
        for notice in self._seen.values():
            for one in acceptances:
                follows = one.case == notice.case and one.run >= notice.run and not one.undone
                if follows and not one.leaves([notice.finding]):
                    notice.accepted, notice.current = AcceptanceView.of(one), False
        return list(self._seen.values())


def _keyed_notices(result: JobResult) -> Iterator[tuple[_NoticeKey, Finding]]:
    counts: Counter[tuple[str | None, str, str | None]] = Counter()
    for case, finding in _notices(result):
        if finding.severity == "notice" and finding.code not in _SHOWN_ELSEWHERE:
            key = (case, finding.code, finding.path)
            counts[key] += 1
            yield (*key, counts[key]), finding


def _notices(result: JobResult) -> Iterator[tuple[str | None, Finding]]:
    yield from ((None, finding) for finding in result.findings)
    for case in result.cases:
        for finding in case.findings:
            if finding.code in _OF_EVAL_CASES or (
                not KINDS[result.kind].has_trials and case.status in ("pass", "fail")
            ):
                yield case.name, finding


def known_failures(run: StoredRun) -> Iterator[KnownFailure]:
    for case in run.result.cases if run.result else ():
        trials, is_from_production = case.trials, case.failure is not None or case.copies
        if trials and is_from_production and trials.failed > trials.passed:
            counts = trials.failed, trials.failed + trials.passed
            reason = case.failure or case.name
            yield KnownFailure(run.job, case.name, reason, case.failed_at, *counts, run.id)

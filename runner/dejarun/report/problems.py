"""Follow a job's runs, and keep what broke, what recovered and what was noticed."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from dejarun.kinds import KINDS
from dejarun.report.model import Notice, Problem, ProblemState
from dejarun.results import CaseResult, Finding, JobResult
from dejarun.store import Incident, StoredRun

BROKEN = ("fail", "stale")
# These explain a missing verdict, or a case's trials, and are shown with those.
_NOT_NEWS = ("no_verdict", "history_too_short", "known_failing", "interrupted")
_OF_EVAL_CASES = (
    "recurrence",
    "needs_expectation",
    "now_passing",
    "passes_by_doing_nothing",
    "own_failure_passes",
)

_NoticeKey = tuple[str | None, str, str | None, int]


class ProblemLog:
    """The problems in one job's runs.

    An eval's problem is its confirmed drift: single cases fail by chance on most nights.
    """

    def __init__(self) -> None:
        self._open: dict[str | None, Problem] = {}
        self._closed: dict[str | None, Problem] = {}
        self._past: dict[str | None, Problem] = {}  # closed, in the period or before
        self._symptoms: dict[str | None, set[tuple[str, str | None]]] = {}

    def add(self, run: StoredRun, covered: bool) -> None:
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
        """The job has left the configuration."""
        for name, problem in list(self._open.items()):
            self._close(name, at, problem.failures > 0, "removed")

    def problems(self, incidents: list[Incident]) -> list[Problem]:
        """A problem's alert, if it has one, says since when, who has it, and if it is over."""
        for one in incidents:
            if one.status not in BROKEN:
                continue
            problem = self._open.get(one.case)
            if one.resolution == "accepted" and problem and problem.run <= (one.run or 0):
                self._close(one.case, one.resolved or one.since, True, "resolved")
            if one.state != "firing":
                continue
            if problem is None and one.case in self._past:  # `resolve_after` wants more passes
                self._closed.pop(one.case, None)
                problem = self._open[one.case] = self._past[one.case]
                problem.state = "new" if problem.state == "transient" else "ongoing"
            if problem:
                problem.since, problem.until, problem.passes = one.since, None, one.passes
                problem.acked, problem.acked_by = one.acked is not None, one.acked_by
        return [*self._open.values(), *self._closed.values()]

    def _fail(self, name: str | None, case: CaseResult, run: StoredRun, covered: bool) -> None:
        if name not in self._open:
            self._symptoms[name] = set()
            fresh = Problem(
                run.job, run.kind, name, "ongoing", case.status, run.started, None, 0, run.id, []
            )
            self._open[name] = self._closed.pop(name, fresh)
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
            # Messages hold counts and days that move by themselves. A diff does not.
            new = was is None or was.detail != finding.detail or "served_model" in finding.code
            self._seen[key] = Notice(
                run.job, run.kind, key[0], finding, new, True, run.started, run.id
            )

    def notices(self) -> list[Notice]:
        return list(self._seen.values())


def _keyed_notices(result: JobResult) -> Iterator[tuple[_NoticeKey, Finding]]:
    counts: Counter[tuple[str | None, str, str | None]] = Counter()
    for case, finding in _notices(result):
        if finding.severity == "notice" and finding.code not in _NOT_NEWS:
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

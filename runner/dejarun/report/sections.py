"""The report sorted under its headings, for the HTML and the Markdown alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from dejarun.alerts.overview import cause_of
from dejarun.codes import Code
from dejarun.config.specs.settings import time_zone
from dejarun.report.model import DriftReport, Notice, Problem
from dejarun.report.trends import total
from dejarun.results import Finding

_MOST_REMEDIES = 5
_OWN_SECTIONS = ("recurrence", "needs_expectation")


@dataclass
class ProblemGroup:
    """Problems of one job that broke in the same way."""

    first: Problem
    others: list[Problem] = field(default_factory=list)


@dataclass
class NoticeGroup:
    """One finding, and the cases of a job that have it."""

    first: Notice
    cases: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)  # a command may name its case

    @property
    def finding(self) -> Finding:
        lines = list(dict.fromkeys(self.remedies))
        more = ["and likewise for the other cases"] if lines[_MOST_REMEDIES:] else []
        return replace(self.first.finding, remedy="\n".join(lines[:_MOST_REMEDIES] + more))


class Sections:
    """What goes under each heading."""

    def __init__(self, report: DriftReport) -> None:
        self.zone = time_zone(report.timezone)
        self.causes = _by_cause(report.problems)
        self.gaps = report.gaps
        self.evals = [job for job in report.jobs if job.points]
        self.recurrences = _remarks(report, "recurrence")
        self.unexpected = _remarks(report, "needs_expectation")
        rest = [
            remark for remark in _remarks(report) if remark.first.finding.code not in _OWN_SECTIONS
        ]
        self.canary_notices = [remark for remark in rest if remark.first.kind == "canary"]
        self.notices = [remark for remark in rest if remark.first.kind != "canary"]
        self.canary_diffs = [
            (problem, finding)
            for problem in report.problems
            for finding in problem.findings
            if problem.kind == "canary" and finding.detail and problem.state != "resolved"
        ]
        self.old_evidence = [
            p for p in report.problems if p.old_evidence and (p.is_open or p.accepted)
        ]
        self.spenders = [job for job in report.jobs if job.spend_in_all and job.spend_in_all.trials]
        self.spend = total(job.spend for job in self.spenders if job.spend)
        self.spend_in_all = total(job.spend_in_all for job in self.spenders if job.spend_in_all)


def is_steady(nights: Sequence[str | None]) -> bool:
    return all(status in (None, "pass") for status in nights)


def _by_cause(problems: list[Problem]) -> list[ProblemGroup]:
    groups: dict[object, list[Problem]] = defaultdict(list)
    for problem in problems:
        cause = cause_of(problem.kind, problem.findings)
        alike = problem.job, problem.state, problem.status, problem.impact_detail, cause
        accepter = problem.accepted and problem.accepted.by
        groups[*alike, accepter, problem.acked, problem.acked_by, problem.passes].append(problem)
    return [ProblemGroup(first, others) for first, *others in groups.values()]


def _remarks(report: DriftReport, code: Code | None = None) -> list[NoticeGroup]:
    groups: dict[object, NoticeGroup] = {}
    for notice in report.notices:
        finding = notice.finding
        if code in (None, finding.code):
            standing = notice.new, notice.current, notice.accepted and notice.accepted.by
            key = (notice.job, standing, finding.code, finding.message, finding.detail)
            remark = groups.setdefault(key, NoticeGroup(notice))
            remark.remedies += (finding.remedy or "").splitlines()
            remark.cases += [notice.case] if notice.case else []
    return list(groups.values())

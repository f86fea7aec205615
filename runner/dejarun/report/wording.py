"""The words and headings that every form of the report shares."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo

from msgspec.structs import replace

from dejarun.alerts.overview import AcceptanceView, AlertView, cause_of
from dejarun.common.codes import Code
from dejarun.common.results import Finding, JobResult, Question
from dejarun.common.text import plural
from dejarun.config.specs.settings import time_zone
from dejarun.report.model import DriftReport, KnownFailure, Notice, Problem, ProblemState
from dejarun.report.period import total

SUBJECTS: dict[Question, str] = {"code": "our code", "model": "the model", "world": "the world"}
STATES: dict[ProblemState, str] = {
    "new": "New",
    "ongoing": "Still open",
    "transient": "Came and went",
    "accepted": "Accepted",
    "resolved": "Resolved",
    "removed": "Removed",
}
VERSIONS = {
    "prompt": "prompt",
    "tool_schema": "tool schemas",
    "model": "requested model",
    "served_model": "served model",
}


# One runs to the end of its line, or of the brackets that it stands in.
_COMMAND = re.compile(r"((?:^|(?<=: ))dejarun [a-z].*$|(?<=\()dejarun [a-z][^)\n]*)", re.MULTILINE)


def day(at: date) -> str:
    return f"{at.day} {at:%b}"


def moment(at: datetime, zone: tzinfo) -> str:
    local = at.astimezone(zone)
    return f"{day(local)} {local:%H:%M}"


def place(job: str, case: str | None) -> str:
    return job if case is None else f"{job} / {case}"


def listed(words: list[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def some(names: list[str], limit: int = 3) -> str:
    rest = [f"{len(names) - limit:,} more"] if len(names) > limit else []
    return listed([*names[:limit], *rest])


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "."


def span(problem: Problem, zone: tzinfo) -> str:
    since = moment(problem.since, zone)
    if problem.accepted:
        return f"since {since}, {acceptance(problem.accepted, zone)}"
    text = f"{since} to {moment(problem.until, zone)}" if problem.until else f"since {since}"
    if problem.state in ("new", "transient"):
        text += f", {plural(problem.failures, 'failed run')}"
    if problem.passes:
        text += f", passed the last {plural(problem.passes, 'run')}"
    return f"{text}, {_acknowledged(problem.acked_by)}" if problem.acked else text


def acceptance(one: AcceptanceView, zone: tzinfo) -> str:
    text = f"accepted by {one.by or 'someone'} on {moment(one.at, zone)}"
    if one.undone:
        return f"{text}, undone by {one.undone_by or 'someone'} on {moment(one.undone, zone)}"
    return f"{text}, and it still breaks the agent" if one.impact == "breaks" else text


def extent(one: KnownFailure, now: datetime, zone: tzinfo) -> str:
    """How often a known failure happens, and how old it is."""
    text = f"{one.failed:,} of {plural(one.judged, 'trial')} in the last run"
    if one.since is None:
        return text
    since = one.since.astimezone(zone).date()
    days = (now.astimezone(zone).date() - since).days
    age = f"{plural(days, 'day')} ago" if days > 0 else "today"
    return f"{text}; seen in production {age}, on {day(since)}"


def action(name: str) -> str:
    """A model's first action, as a result names it, in words."""
    said = {"text": "answered in text", "nothing": "gave an empty answer"}
    return said.get(name) or f"asked for {name.removeprefix('call ')}"


def standing(alert: AlertView, zone: tzinfo) -> str:
    """Who has it, and what holds it back or open."""
    parts = [_acknowledged(alert.acked_by)] if alert.acked else []
    parts += [acceptance(alert.accepted, zone)] if alert.accepted else []
    if alert.silenced_until:
        by = f" by {alert.silenced_by}" if alert.silenced_by else ""
        why = f" ({alert.silence_reason})" if alert.silence_reason else ""
        parts.append(f"silenced{by} until {moment(alert.silenced_until, zone)}{why}")
    if alert.passes and alert.state == "firing":
        parts.append(f"passed the last {plural(alert.passes, 'run')}")
    return ", ".join(parts)


def why_as_a_whole(result: JobResult | None) -> str:
    """Why a job failed as a whole, as it can even though each of its cases passes."""
    own = [each for each in result.findings if each.severity == "breaking"] if result else []
    if result and any(each.is_drift for each in own):
        unjudged = [each.message for each in result.findings if each.code == "no_verdict"]
        return f"{unjudged[0]} (and drift is still open)" if unjudged else "because of drift"
    return f"because of {own[0].code.replace('_', ' ')}" if own else ""


def _acknowledged(by: str | None) -> str:
    return f"acknowledged by {by}" if by else "acknowledged"


def with_commands(text: str) -> list[tuple[str, bool]]:
    """The text in pieces, and whether each is a command."""
    return [(piece, bool(index % 2)) for index, piece in enumerate(_COMMAND.split(text))]


def only_watching(cases: int) -> str:
    return f"no pass rate, as it only watches the model's first action, in {plural(cases, 'case')}"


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

"""The report as Markdown, for a pull request, a CI summary or a pager."""

from collections.abc import Iterator

from msgspec.structs import replace

from dejarun.alerts.wording import NO_AGENT
from dejarun.common.results import IMPACTS, Finding
from dejarun.common.text import block, code, plural, shorten, table, words
from dejarun.report import wording
from dejarun.report.model import DriftReport, JobView, Spend
from dejarun.report.wording import NoticeGroup, Sections, is_steady

_MOST_ROWS = 25
_SIGNS = {"pass": ".", "fail": "x", "stale": "s", "error": "!", "inconclusive": "?", None: " "}


def render(report: DriftReport) -> str:
    parts = Sections(report)
    written = report.written.astimezone(parts.zone)
    lines = [f"# Drift report, {wording.day(written)} {written.year}", ""]
    lines += [f"> {words(report.label)}", ""] if report.label else []
    lines += [f"**{words(report.headline)}**", ""]
    period = " to ".join(wording.moment(at, parts.zone) for at in (report.since, report.written))
    lines += [f"{period}, {words(report.timezone)}", ""]
    lines += table(
        ["Did it change?", "Answer", "Evidence"],
        (
            [
                wording.SUBJECTS[answer.question].capitalize(),
                answer.verdict,
                f"{words(answer.evidence)} {code(answer.lead or '')}",
            ]
            for answer in report.answers
        ),
    )
    sections = {
        "Warnings": (f"- {words(warning)}" for warning in report.warnings),
        "Problems": _problems(parts),
        "Known failures that still happen": _known_failures(report, parts),
        "Open alerts": _alerts(report, parts),
        "Did not run, or reached no verdict": _gaps(parts),
        "Pass rates": (line for job in parts.evals for line in _pass_rate(job, parts)),
        "Cases by night": _grids(report),
        "Recurrences": _remarks(parts.recurrences, parts),
        "Canary notices and robots.txt": _remarks(parts.canary_notices, parts),
        "Replay cases resting on old evidence": _old_evidence(parts),
        "Failures that need an expectation": _remarks(parts.unexpected, parts),
        "Other notices": _remarks(parts.notices, parts),
        "Tokens spent": _tokens(parts),
    }
    for heading, body in sections.items():
        if content := list(body):
            lines += ["", f"## {heading}", "", *content]
    return "\n".join(lines).rstrip() + "\n"


def _problems(parts: Sections) -> Iterator[str]:
    for cause in parts.causes:
        problem = cause.first
        where = code(wording.place(problem.job, problem.case))
        span = words(wording.span(problem, parts.zone))
        yield f"- **{wording.STATES[problem.state]}** {where}, {span}"
        if problem.impact and problem.impact_detail:
            yield f"  - **{IMPACTS[problem.impact]}:** {code(problem.impact_detail)}"
        for finding in problem.findings[:_MOST_ROWS]:
            finding = finding if problem.is_open else replace(finding, remedy=None)
            yield from _finding(finding, brief=not problem.failures and not problem.is_open)
        for other in cause.others[:_MOST_ROWS]:
            said = code(other.findings[0].message) if other.findings else other.status
            span = words(wording.span(other, parts.zone))
            yield f"  - Also {code(other.case or '')}, {span}: {said}"
        if rest := cause.others[_MOST_ROWS:]:
            yield f"  - and {plural(len(rest), 'more case')}"


def _known_failures(report: DriftReport, parts: Sections) -> Iterator[str]:
    for one in report.known_failures:
        extent = wording.extent(one, report.written, parts.zone)
        where = code(wording.place(one.job, one.case))
        yield f"- {code(shorten(one.reason, 200))} ({where}): {extent}"


def _alerts(report: DriftReport, parts: Sections) -> list[str]:
    rows = [
        [
            code(one.id[:8]),
            code(wording.place(one.job, one.case)),
            wording.moment(one.since, parts.zone),
            words(wording.standing(one, parts.zone) or one.standing),
            code(shorten(one.why, 120)),
            code(one.accept or ""),
        ]
        for one in report.alerts
    ]
    return table(["Id", "Alert", "Since", "State", "Why", "To accept"], rows) if rows else []


def _gaps(parts: Sections) -> Iterator[str]:
    for gap in parts.gaps:
        yield f"- {code(gap.job)} {gap.message}"
        for finding in gap.findings:
            yield from _finding(finding)


def _remarks(remarks: list[NoticeGroup], parts: Sections) -> Iterator[str]:
    for remark in remarks:
        cases = wording.some([code(case) for case in remark.cases], _MOST_ROWS)
        where = f"{code(remark.first.job)} {cases}".rstrip()
        if accepted := remark.first.accepted:
            yield f"- **Accepted** {where}, {words(wording.acceptance(accepted, parts.zone))}"
        else:
            yield f"- {'**New** ' * remark.first.new}{where}"
        yield from _finding(remark.finding, brief=bool(accepted))


def _finding(finding: Finding, *, brief: bool = False) -> Iterator[str]:
    yield f"  - {code(finding.message)}"
    if not brief and (below := "\n".join(filter(None, [finding.detail, finding.remedy]))):
        yield from (f"    {line}" for line in block(below))


def _old_evidence(parts: Sections) -> Iterator[str]:
    for problem in parts.old_evidence:
        cases = wording.some([code(case) for case in problem.old_evidence], _MOST_ROWS)
        yield f"- {code(wording.place(problem.job, problem.case))} fails, and underlies {cases}"


def _pass_rate(job: JobView, parts: Sections) -> Iterator[str]:
    last = job.points[-1]
    rate = wording.only_watching(last.watched) if job.only_watches else "no verdict"
    if last.rate is not None and last.interval:
        rate = "{:.0%} (95% interval {:.0%} to {:.0%})".format(last.rate, *last.interval)
    yield f"- {code(job.name)}: {rate} in the run of {wording.moment(last.at, parts.zone)}"
    if last.direct:
        yield f"  - {NO_AGENT}"
    if last.pass_threshold and not job.only_watches:
        yield f"  - A case passes if {last.pass_threshold:.0%} of its trials do."
    if job.failing:
        yield f"  - Failing: {wording.some([code(case) for case in job.failing], _MOST_ROWS)}"
    for point in job.points:
        for name, (was, now) in point.changes.items():
            if name in wording.VERSIONS:
                day = wording.day(point.at.astimezone(parts.zone))
                yield f"  - {day}: {wording.VERSIONS[name]} from {code(was)} to {code(now)}"


def _grids(report: DriftReport) -> Iterator[str]:
    lines = []
    for job in report.jobs:
        rows = [row for row in job.cases if not is_steady(row.nights)][:_MOST_ROWS]
        named = [(job.nights, f"{job.name} ({plural(len(job.cases), 'case')})")]
        named += [(row.nights, f"  {row.case}") for row in rows]
        for nights, name in named:
            signs = "".join(_SIGNS[status] for status in nights)
            lines.append(f"|{signs}| {name}".replace("\n", " "))
    if lines:
        first, last = (wording.day(report.nights[end]) for end in (0, -1))
        key = ", ".join(f"`{sign}` {status}" for status, sign in _SIGNS.items() if status)
        yield f"{first} to {last}: {key}. Cases that always passed are left out."
        yield from ["", *block("\n".join(lines))]


def _tokens(parts: Sections) -> Iterator[str]:
    def row(name: str, spend: Spend) -> list[str]:
        counts = (spend.trials, spend.input_tokens, spend.output_tokens)
        return [
            name,
            *(f"{n:,}" for n in counts),
            "" if spend.cost is None else f"{spend.cost:.2f}",
        ]

    if rows := [row(code(job.name), job.spend) for job in parts.spenders if job.spend]:
        rows.append(row("All nights shown", parts.spend_in_all))
        yield from table(["Eval", "Trials", "Input", "Output", "Cost"], rows)

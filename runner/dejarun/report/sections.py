"""The report's sections, laid out once for its HTML, its Markdown and the live pages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import tzinfo

from msgspec.structs import replace

from dejarun.alerts.oncall import cause_of
from dejarun.alerts.wording import NO_AGENT
from dejarun.common import document
from dejarun.common.document import (
    ALL,
    Block,
    Effect,
    Folded,
    Item,
    Line,
    Names,
    Section,
    Span,
    Table,
    Verbatim,
    findings,
)
from dejarun.common.text import plural, shorten
from dejarun.config.specs.settings import time_zone
from dejarun.report import wording
from dejarun.report.model import DriftReport, JobView, Notice, Problem, ProblemState, Spend
from dejarun.report.wording import case_id, day, moment, place, segment

_STATES: dict[ProblemState, str] = {
    "new": "New",
    "ongoing": "Still open",
    "transient": "Came and went",
    "accepted": "Accepted",
    "resolved": "Resolved",
    "removed": "Removed",
}
_SIGNS = {"pass": ".", "fail": "x", "stale": "s", "error": "!", "inconclusive": "?", None: " "}
_MOST_REMEDIES = 5
_IN_MARKDOWN = 100  # how long any list may be, since Markdown cannot fold it


class Sections:
    """A report's sections, in the groups that a page arranges. Empty ones are left out.

    With `live`, they link to the pages' buttons, where a saved report would give a command.
    """

    def __init__(self, report: DriftReport, *, live: bool = False) -> None:
        self._report, self._live = report, live
        self.zone = time_zone(report.timezone)

    def problems(self) -> Iterator[Section]:
        report = self._report
        groups: dict[object, list[Problem]] = defaultdict(list)
        for one in report.problems:
            alike = (
                one.job,
                one.state,
                one.status,
                one.impact_detail,
                cause_of(one.kind, one.findings),
            )
            handling = one.accepted and one.accepted.by, one.acked, one.acked_by, one.passes
            groups[alike, handling].append(one)
        yield from _listed("problems", "Problems", [self._problem(*x) for x in groups.values()], 12)
        known = [
            Item(
                (shorten(one.reason, 200), "bold quote"),
                [_subject(one.job, one.case, one.run)],
                aside=wording.extent(one, report.written, self.zone),
            )
            for one in report.known_failures
        ]
        yield from _listed("known", "Known failures that still happen", known, 5)
        if report.alerts:
            yield Section(f"Open alerts ({len(report.alerts):,})", [self._alerts()], "alerts")

    def gaps(self) -> Iterator[Section]:
        items = []
        for gap in self._report.gaps:
            title: Line = [Span(gap.job, "bold", f"/jobs/{segment(gap.job)}"), f" {gap.message}"]
            why = findings(gap.findings, detail=gap.blinds, remedy=gap.blinds)
            tone = "inconclusive" if gap.blinds or gap.reason == "missed" else ""
            items.append(Item(title, [why], (gap.reason.replace("_", " ").capitalize(), tone)))
        yield from _listed("gaps", "Did not run, or reached no verdict", items)

    def notices(self) -> Iterator[Section]:
        groups: dict[object, list[Notice]] = defaultdict(list)
        for one in self._report.notices:
            standing = one.new, one.current, one.accepted and one.accepted.by
            said = one.finding.code, one.finding.message, one.finding.detail
            groups[one.job, standing, said].append(one)
        under: dict[str, list[Item]] = defaultdict(list)
        for alike in groups.values():
            code, is_canary = alike[0].finding.code, alike[0].kind == "canary"
            topic = "canary" if is_canary else "other"
            topic = code if code in ("recurrence", "needs_expectation") else topic
            under[topic].append(self._notice(alike))
        resting = [*map(_old_evidence, self._report.resting)]
        yield from _listed("recurrences", "Recurrences", under["recurrence"])
        yield from _listed("canaries", "Canary notices and robots.txt", under["canary"])
        yield from _listed("old-evidence", "Replay cases resting on old evidence", resting)
        unexpected = under["needs_expectation"]
        yield from _listed("expectations", "Failures that need an expectation", unexpected)
        yield from _listed("notices", "Other notices", under["other"])
        yield from self._tokens()

    def _problem(self, first: Problem, *others: Problem) -> Item:
        """Lay out the problems of one job that broke in the same way."""
        is_current = first.is_open or first.accepted
        below: list[Block] = [Effect(first.impact, first.impact_detail)] if is_current else []
        detail = first.state != "resolved"
        below.append(findings(first.findings, detail=detail, remedy=first.is_open))
        if first.accepted and self._live:
            how = "What to commit, and how" if first.accepted.file else "How"
            below.append(Span(f"{how} to undo it", link=f"/alerts#accepted-{first.accepted.id}"))
        rest = [
            Item(
                (one.case or "", "code"),
                [findings(one.findings[:1], detail=detail, remedy=False)],
                aside=wording.span(one, self.zone),
            )
            for one in others
        ]
        title = _subject(first.job, first.case, first.run)
        title += [(f" and {plural(len(others), 'more case')}", "dim")] if others else []
        tag, span = (_STATES[first.state], first.state), wording.span(first, self.zone)
        return Item(title, [*below, Folded(rest, 0, "case")], tag, span)

    def _alerts(self) -> Table:
        rows: list[list[Line]] = [
            [
                (one.id[:8], "code"),
                Span(place(one.job, one.case), "quote", f"/alerts#alert-{one.id}"),
                moment(one.since, self.zone),
                [
                    (one.standing, f"tag {one.standing}"),
                    f" {wording.standing(one, self.zone)}".removeprefix(f" {one.standing}"),
                ],
                [(shorten(one.why, 120), "dim quote"), " ", _command(one.accept, self._live)],
            ]
            for one in self._report.alerts
        ]
        classes = "wide", "text", "when", "text", "wide text"
        return Table(("Id", "Alert", "Since", "State", "Why"), rows, 8, classes)

    def _notice(self, alike: list[Notice]) -> Item:
        """Lay out one finding, with the cases of a job that have it."""
        first, cases = alike[0], [one.case for one in alike if one.case]
        # A command in a remedy may name its case, so each case's is kept.
        lines = [
            *dict.fromkeys(x for one in alike for x in (one.finding.remedy or "").splitlines())
        ]
        more = ["and likewise for the other cases"] if lines[_MOST_REMEDIES:] else []
        finding = replace(first.finding, remedy="\n".join(lines[:_MOST_REMEDIES] + more))
        below: list[Block] = [findings([finding], remedy=first.current)]
        below += [Names(cases)] if cases[1:] else []
        title = _subject(first.job, first.case if len(cases) == 1 else None, first.run)
        if first.accepted:
            return Item(title, below, "Accepted", wording.acceptance(first.accepted, self.zone))
        tag = "Gone again" if not first.current else ("New", "notice") if first.new else "As before"
        return Item(title, below, tag, moment(first.seen, self.zone))

    def _tokens(self) -> Iterator[Section]:
        spent = [
            (job.name, job.spend, job.spend_in_all)
            for job in self._report.jobs
            if job.spend and job.spend_in_all and job.spend_in_all.trials
        ]
        if spent[1:]:
            totals = (sum(column, Spend()) for column in [*zip(*spent, strict=True)][1:])
            spent.append(("Total", next(totals), next(totals)))
        rows = [
            [
                name,
                *(f"{count:,}" for count in (now.trials, now.input_tokens, now.output_tokens)),
                f"{in_all.input_tokens + in_all.output_tokens:,}",
                *("" if each.cost is None else f"{each.cost:.2f}" for each in (now, in_all)),
            ]
            for name, now, in_all in spent
        ]
        if rows:
            nights, width = f"in {len(self._report.nights)} nights", 7 if rows[-1][-1] else 5
            headings = ["Eval", "Trials", "Input", "Output", f"Tokens {nights}"]
            headings += ["Cost", f"Cost {nights}"]
            classes = "text", "wide figure", *["figure"] * 4, "wide figure"
            table = Table(headings[:width], [row[:width] for row in rows], ALL, classes)
            since = f" since {moment(self._report.since, self.zone)}"
            yield Section(["Tokens spent", (since, "dim")], [table], "tokens")


def _listed(name: str, title: str, items: Sequence[Item], limit: int = 8) -> list[Section]:
    return [Section(title, [Folded(items, limit, "item")], name)] if items else []


def _command(text: str | None, live: bool) -> document.Part:
    return (text, "code command") if text and not live else ""


def _subject(job: str, case: str | None, run: int) -> list[document.Part]:
    """Name a job or one of its cases, with a link to a run of it."""
    if not case:
        return [Span(job, "bold quote", f"/runs/{run}")]
    link = f"/runs/{run}#case-{case_id(case)}"
    return [Span(job, "bold quote", link), (" / ", "dim"), Span(case, "quote", link)]


def replay_cases(names: Sequence[str]) -> Names:
    """List "job/case" names, each with a link to that case's trace."""
    parts = (name.partition("/") for name in names)
    links = (f"/jobs/{segment(job)}/cases/{case_id(case)}" for job, _, case in parts)
    return Names([Span(name, link=link) for name, link in zip(names, links, strict=True)])


def _old_evidence(problem: Problem) -> Item:
    cases = plural(len(problem.old_evidence), "case was", "cases were")
    text = f"It answered differently when {cases} recorded, so a pass says nothing of production."
    below: list[Block] = [text, replay_cases(problem.old_evidence)]
    return Item(_subject(problem.job, problem.case, problem.run), below)


def markdown(report: DriftReport) -> str:
    """The report as Markdown, for a pull request, a CI summary or a pager."""
    parts = Sections(report)
    written = report.written.astimezone(parts.zone)
    period = " to ".join(moment(at, parts.zone) for at in (report.since, report.written))
    answers: list[list[Line]] = [
        [
            wording.SUBJECTS[answer.question].capitalize(),
            answer.verdict,
            [f"{answer.evidence} ", (answer.lead or "", "quote")],
        ]
        for answer in report.answers
    ]
    rates = [_pass_rate(job, parts.zone) for job in report.jobs if job.points]
    blocks: list[Block] = [
        report.label or "",
        (report.headline, "bold"),
        f"{period}, {report.timezone}",
        Table(["Did it change?", "Answer", "Evidence"], answers),
        *_listed("warnings", "Warnings", [*map(Item, report.warnings)]),
        *parts.problems(),
        *parts.gaps(),
        *_listed("pass-rates", "Pass rates", rates),
        *([_grid(report)] if report.jobs else []),
        *parts.notices(),
    ]
    whole = Section(f"Drift report, {day(written)} {written.year}", blocks)
    return document.as_markdown([whole], _IN_MARKDOWN, level=1) + "\n"


def _pass_rate(job: JobView, zone: tzinfo) -> Item:
    last = job.points[-1]
    rate = wording.only_watching(last.watched) if job.only_watches else "no verdict"
    if last.rate is not None and last.interval:
        rate = "{:.0%} (95% interval {:.0%} to {:.0%})".format(last.rate, *last.interval)
    below: list[Block] = [NO_AGENT] if last.direct else []
    if last.pass_threshold and not job.only_watches:
        below.append(f"A case passes if {last.pass_threshold:.0%} of its trials do.")
    if job.failing:
        below.append(["Failing: ", (document.some(job.failing, _IN_MARKDOWN), "quote")])
    for point in job.points:
        for name, (was, now) in point.changes.items():
            if name in wording.VERSIONS:
                what = f"{day(point.at.astimezone(zone))}: {wording.VERSIONS[name]} from "
                below.append([what, (was, "quote"), " to ", (now, "quote")])
    return Item([(job.name, "quote"), f": {rate} in the run of {moment(last.at, zone)}"], below)


def _grid(report: DriftReport) -> Section:
    lines = []
    for job in report.jobs:
        rows = [row for row in job.cases if not wording.is_steady(row.nights)][:25]
        named = [(job.nights, f"{job.name} ({plural(len(job.cases), 'case')})")]
        for nights, name in [*named, *((row.nights, f"  {row.case}") for row in rows)]:
            lines.append(document.flat(f"|{''.join(_SIGNS[each] for each in nights)}| {name}"))
    key = ", ".join(f'"{sign}" {status}' for status, sign in _SIGNS.items() if status)
    span = f"{day(report.nights[0])} to {day(report.nights[-1])}"
    legend = f"{span}: {key}. Cases that always passed are left out."
    return Section("Cases by night", [legend, Verbatim("\n".join(lines), ALL)])

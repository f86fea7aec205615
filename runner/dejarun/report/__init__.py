"""The drift report: one model of what changed, written as HTML, Markdown and JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from dejarun.common.text import plural, printable, shorten
from dejarun.config import Deployment
from dejarun.config.specs.settings import time_zone
from dejarun.report import html, markdown
from dejarun.report.archive import Archive
from dejarun.report.builder import ReportBuilder
from dejarun.report.model import DriftReport
from dejarun.report.period import next_period, remember
from dejarun.report.wording import SUBJECTS, extent
from dejarun.store import Store
from dejarun.store.tables import to_json

__all__ = ["WrittenReport", "prune_reports", "write_report"]

_MOST_NAMED = 5


@dataclass(frozen=True)
class WrittenReport:
    """A report's three files, and what it says in short."""

    html: Path
    markdown: Path
    json: Path
    headline: str
    summary: str  # plain text, a few lines, with third parties' words in it
    quiet: bool


def write_report(
    deployment: Deployment,
    store: Store,
    now: datetime,
    label: str | None = None,
    troubles: Sequence[str] = (),
) -> WrittenReport:
    """Write the report for the period since the last one.

    Raises OSError if it cannot be written. The next report then covers this period too.
    """
    period = next_period(store, now)
    builder = ReportBuilder(deployment, store, now, period, troubles=troubles)
    report = builder.report
    report.label = label
    archive = Archive(deployment)
    name = archive.new_id(now)
    site = deployment.settings.web.site
    page = archive.save(name, "html", html.render_report(report, site))
    text = archive.save(name, "md", markdown.render(report))
    data = archive.save(name, "json", to_json(report) + "\n")  # last: it is what lists the report
    remember(store, period, now, builder.reported)
    summary = _summary(report, f"{site}/reports/{name}" if site else None)
    return WrittenReport(page, text, data, report.headline, summary, report.quiet)


def prune_reports(deployment: Deployment, now: datetime) -> int:
    return Archive(deployment).prune(now - deployment.settings.report.retention)


def _summary(report: DriftReport, link: str | None) -> str:
    """The report in a few lines, for a terminal or a chat message."""
    lines = [f"{report.headline} ({report.label})" if report.label else report.headline]
    if not report.quiet:
        for answer in report.answers:
            subject = SUBJECTS[answer.question].capitalize()
            lines.append(f"{subject}: {answer.verdict.lower()}. {answer.evidence}")
            lines += [f"  {answer.lead}"] if answer.lead else []
        zone, known = time_zone(report.timezone), report.known_failures
        for one in known[:_MOST_NAMED]:
            reason = shorten(" ".join(one.reason.split()), 120)
            lines.append(
                f"Still happens: {reason} ({one.job}, {extent(one, report.written, zone)})"
            )
        if rest := known[_MOST_NAMED:]:
            lines.append(f"  and {plural(len(rest), 'more known failure')}")
        lines += report.warnings
    lines += [link] if link else []
    return "\n".join(printable(line).replace("\n", " ") for line in lines)

"""The report in a few lines, for a terminal or a chat message."""

from dejarun.report.model import DriftReport
from dejarun.report.wording import SUBJECTS
from dejarun.text import printable


def summarise(report: DriftReport, link: str | None) -> str:
    lines = [f"{report.headline} ({report.label})" if report.label else report.headline]
    if not report.quiet:
        for answer in report.answers:
            subject = SUBJECTS[answer.question].capitalize()
            lines.append(f"{subject}: {answer.verdict.lower()}. {answer.evidence}")
            lines += [f"  {answer.lead}"] if answer.lead else []
        lines += report.warnings
    lines += [link] if link else []
    return "\n".join(printable(line).replace("\n", " ") for line in lines)

"""The words that the report and the live pages share."""

import hashlib
import re
from collections.abc import Sequence
from datetime import date, datetime, tzinfo
from urllib.parse import quote

from dejarun.alerts.oncall import AcceptanceView, AlertView
from dejarun.common.results import JobResult, Question
from dejarun.common.text import plural
from dejarun.report.model import KnownFailure, Problem

SUBJECTS: dict[Question, str] = {"code": "our code", "model": "the model", "world": "the world"}
VERSIONS = {
    "prompt": "prompt",
    "tool_schema": "tool schemas",
    "model": "requested model",
    "served_model": "served model",
}


# A command runs to the end of its line, or to the closing bracket around it.
_COMMAND = re.compile(r"((?:^|(?<=: ))dejarun [a-z].*$|(?<=\()dejarun [a-z][^)\n]*)", re.MULTILINE)


def day(at: date) -> str:
    return f"{at.day} {at:%b}"


def moment(at: datetime, zone: tzinfo) -> str:
    local = at.astimezone(zone)
    return f"{day(local)} {local:%H:%M}"


def place(job: str, case: str | None) -> str:
    return job if case is None else f"{job} / {case}"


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
    """Describe a model's first action, given its name in `CaseResult.actions`."""
    said = {"text": "answered in text", "nothing": "gave an empty answer"}
    return said.get(name) or f"asked for {name.removeprefix('call ')}"


def standing(alert: AlertView, zone: tzinfo) -> str:
    """Say who acknowledged, accepted or silenced an alert, and whether it passes again."""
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
    """Say why a job failed as a whole, which it can even if each of its cases passes."""
    own = [each for each in result.findings if each.severity == "breaking"] if result else []
    if result and any(each.is_drift for each in own):
        unjudged = [each.message for each in result.findings if each.code == "no_verdict"]
        return f"{unjudged[0]} (and drift is still open)" if unjudged else "because of drift"
    return f"because of {own[0].code.replace('_', ' ')}" if own else ""


def _acknowledged(by: str | None) -> str:
    return f"acknowledged by {by}" if by else "acknowledged"


def with_commands(text: str) -> list[tuple[str, bool]]:
    """Split a text into pieces, each with whether it is a command."""
    return [(piece, bool(index % 2)) for index, piece in enumerate(_COMMAND.split(text))]


def only_watching(cases: int) -> str:
    return f"no pass rate, as it only watches the model's first action, in {plural(cases, 'case')}"


def is_steady(nights: Sequence[str | None]) -> bool:
    return all(status in (None, "pass") for status in nights)


def case_id(name: str) -> str:
    """A case's id in URLs.

    A case is often named by its trace's path, which has no place in a URL.
    """
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]


def segment(text: str) -> str:
    """Text as one segment of a URL's path."""
    return quote(text, safe="", errors="replace")

"""Alerts as plain text for people."""

import shlex
from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import Any, Protocol

import msgspec

from dejarun.common.codes import Code
from dejarun.common.document import Block, Effect, as_text, findings, some, with_remedy
from dejarun.common.durations import format_duration
from dejarun.common.results import IMPACTS
from dejarun.common.text import one_line, plural, printable, shorten
from dejarun.receivers.base import Notification, timestamp
from dejarun.store import Alert, Message

SAMPLE: Code = "test"  # the code of an alert that has no incident behind it
NO_AGENT = "No agent ran, so this tests the model and not your code."  # the note on a direct eval

_TROUBLES = {"stale": "stale", "error": "unable to run", "inconclusive": "reaching no verdict"}
_ONLY_IF_KNOWN = ("impact", "impact_detail", "run", "link")
_MOST_CASES = 10
_MOST_REMEDIES = 3
_WIDTH = 1400  # enough for ten names and a message


def moment(time: datetime, zone: tzinfo) -> str:
    return f"{time.astimezone(zone):%Y-%m-%d %H:%M %Z}"


class _Subject(Protocol):
    @property
    def job(self) -> str: ...
    @property
    def case(self) -> str | None: ...


def subject(about: _Subject) -> str:
    return about.job if about.case is None else f"{about.job}/{about.case}"


def notification(message: Message, zone: tzinfo, site: str | None = None) -> Notification:
    """Render a message for its receiver. `site` is the base URL of the web pages."""
    link = None
    data: dict[str, Any] = {"id": message.id, "state": "report", "at": timestamp(message.created)}
    if message.alerts:
        first = message.alerts[0]
        data = msgspec.to_builtins(first) | {
            "since": timestamp(first.since),
            "at": timestamp(first.at),
        }
        link = data["link"] = f"{site}/runs/{first.run}" if site and first.run else None
        data = {key: data[key] for key in data if data[key] or key not in _ONLY_IF_KNOWN}
    elif activity := message.activity:
        data |= msgspec.to_builtins(activity) | {
            "until": activity.until and timestamp(activity.until)
        }
    else:
        data["summary"] = message.summary or ""
    words = title(message), _headline(message), _body(message, zone) + (f"\n{link}" if link else "")
    return Notification(message.id, message.thread, *words, data)


def title(message: Message) -> str:
    if activity := message.activity:
        return one_line(f"{subject(activity)} was {activity.state} by {activity.by or 'someone'}")
    if not message.alerts:
        return "dejarun drift report"
    first, count = message.alerts[0], len(message.alerts)
    who = subject(first) if count == 1 else f"{plural(count, 'case')} of {first.job}"
    be = "is" if count == 1 else "are"
    are_alike = all(alert.status == first.status for alert in message.alerts)
    trouble = _TROUBLES.get(first.status, "failing") if are_alike else "failing"
    news = {
        "opened": f"{who} {be} {trouble}",
        "changed": f"{who} {be} {trouble} in a new way",
        "reminder": f"{who} {be} still {trouble}",
        "recovered": f"Resolved: {who} recovered",
        "removed": f"Resolved: {who} {be} no longer checked",
        "accepted": f"Resolved: the change in {who} was accepted",
        "replaced": f"Replaced by a newer alert: {who}",
    }
    if first.case is None and first.status in _TROUBLES:  # its cases or its drift may still fail
        news["recovered"] = f"Resolved: {who} is no longer {trouble}"
    if first.status == "pass":  # a notice, which a failing case can have too
        have = "has" if count == 1 else "have"
        news["opened"] = f"{who} {have} a notice"
        news["changed"] = f"{who} {have} a notice that is new, or a week from its date"
        news["recovered"] = f"Resolved: {who} no longer {have} a notice"
    has_impact = first.state == "firing" and first.impact not in (None, "unknown")
    lead = f"{IMPACTS[first.impact]}: " if has_impact and first.impact else ""
    return one_line(lead + news[first.reason])


def _headline(message: Message) -> str:
    if message.activity:
        return title(message)
    if not message.alerts:
        return one_line(f"{title(message)}: {message.summary}")
    first = message.alerts[0]
    if first.state == "resolved" or not first.findings:
        return title(message)
    return f"{title(message)}: {one_line(first.findings[0].message)}"


def _body(message: Message, zone: tzinfo) -> str:
    if activity := message.activity:
        until = f" Until {moment(activity.until, zone)}." if activity.until else ""
        return one_line(f"{title(message)}.{until} {activity.reason or ''}", 1000)
    if not message.alerts:
        return printable(message.summary or "")
    firing = message.alerts[0].state == "firing"
    return "\n".join((_firing if firing else _resolved)(message.alerts, zone))


def _resolved(alerts: list[Alert], zone: tzinfo) -> Iterator[str]:
    if len(alerts) > 1:
        yield _some([subject(alert) for alert in alerts])
    since = min(alert.since for alert in alerts)
    yield f"It lasted {format_duration(abs(alerts[0].at - since))}, from {moment(since, zone)}."


def _firing(alerts: list[Alert], zone: tzinfo) -> Iterator[str]:
    first = alerts[0]
    impacts = dict.fromkeys((one.impact, one.impact_detail) for one in alerts if one.impact_detail)
    blocks: list[Block] = [Effect(*each) for each in [*impacts][:_MOST_REMEDIES]]
    blocks += _cases(alerts) if alerts[1:] else [findings(first.findings, remedy=False)]
    for line in as_text(blocks):
        yield shorten(printable("".join(each.text for each in line)), _WIDTH)
    yield ""
    yield f"Since: {moment(min(alert.since for alert in alerts), zone)}"
    if resting := sorted({name for alert in alerts for name in alert.old_evidence}):
        yield f"Replay cases that rest on it: {_some(resting)}"
    if first.runbook:
        yield f"Runbook: {one_line(first.runbook, 1000)}"
    yield from _remedies(alerts)
    if first.kind != "daemon" and not any(finding.code == SAMPLE for finding in first.findings):
        target = first.incident[:8] if len(alerts) == 1 else shlex.quote(first.job)
        yield f"To acknowledge: dejarun alerts ack {one_line(target)}"


def _cases(alerts: list[Alert]) -> Iterator[str]:
    """Yield one line for each distinct message, naming the cases that have it."""
    names: dict[str, list[str]] = {}
    for alert in alerts:
        said = alert.findings[0].message if alert.findings else alert.status
        more = f" (and {len(alert.findings) - 1} more)" if len(alert.findings) > 1 else ""
        names.setdefault(one_line(said) + more, []).append(alert.case or alert.job)
    groups = list(names.items())
    for said, cases in groups[:_MOST_CASES]:
        yield f"{_some(cases)}: {said}"
    if rest := [case for _, cases in groups[_MOST_CASES:] for case in cases]:
        yield f"also {_some(rest)}"


def _remedies(alerts: list[Alert]) -> list[str]:
    """Pick a few remedies, followed by a few commands that accept a change."""
    found = [finding for alert in alerts for finding in alert.findings]
    found.sort(key=lambda finding: not finding.remedy)  # specific remedies before generic ones
    lines = {
        one_line(text, 1000): bool(finding.accept and finding.accept in text)
        for finding in map(with_remedy, found)
        for text in (finding.remedy or "").splitlines()
    }
    commands = [text for text, accepts in lines.items() if accepts]
    advice = [text for text, accepts in lines.items() if text and not accepts]
    shown = [*advice[:_MOST_REMEDIES], *commands[:_MOST_REMEDIES]]
    return [*shown, "(and likewise for the rest)"] if len(commands) > _MOST_REMEDIES else shown


def _some(names: list[str]) -> str:
    return some([one_line(name, 100) for name in names], _MOST_CASES)

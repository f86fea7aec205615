"""A message in each receiver's own format. Pure."""

import base64
import hmac
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import msgspec

from dejarun.alerts import wording
from dejarun.config.specs.receivers import AlertmanagerSpec, PagerDutySpec, signing_key
from dejarun.store import Message
from dejarun.text import printable, shorten

_SLACK_SECTION = 3000
_SLACK_SECTIONS = 48  # of 50 blocks
_PAGERDUTY_SUMMARY = 1024
_LONGEST_DETAILS = 20_000
# Alertmanager takes an alert that expires for one that recovered. This outlasts a weekly cron.
_ALERTMANAGER_LIFE = timedelta(days=8)
_MARKUP = re.compile(r"<(?=[^\s=])|(?<![\w.+-])@(?=\w)|@(?=everyone|here|channel)|\](?=\()")


def inert(text: str) -> str:
    """A zero-width space keeps chat services from reading a mention, a link or a tag."""
    return _MARKUP.sub("\\g<0>\u200b", text)


def webhook(message: Message) -> dict[str, Any]:
    if not message.alerts:
        return {
            "id": message.id,
            "state": "report",
            "at": _time(message.created),
            "summary": message.summary,
        }
    (alert,) = message.alerts
    return {**msgspec.to_builtins(alert), "since": _time(alert.since), "at": _time(alert.at)}


def webhook_headers(
    message_id: str, body: bytes, secret: str | None, now: datetime
) -> dict[str, str]:
    """As Standard Webhooks specifies."""
    timestamp = str(int(now.timestamp()))
    headers = {"webhook-id": message_id, "webhook-timestamp": timestamp}
    if secret:
        signed = f"{message_id}.{timestamp}.".encode() + body
        digest = hmac.digest(signing_key(secret), signed, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
    return headers


def slack(message: Message, zone: tzinfo) -> dict[str, Any]:
    def plain(kind: str, text: str) -> dict[str, Any]:
        return {"type": kind, "text": {"type": "plain_text", "text": text, "emoji": False}}

    sections = list(_slack_sections(wording.body(message, zone)))[:_SLACK_SECTIONS]
    blocks = [plain("header", _slack_text(wording.title(message), 150))]
    blocks += [plain("section", text) for text in sections]
    runbook = message.alerts[0].runbook if message.alerts else None
    if runbook and re.fullmatch(r"https?://[^\s<>|]{1,500}", runbook):
        link = {"type": "mrkdwn", "text": f"<{runbook.replace('&', '&amp;')}|Open the runbook>"}
        blocks.append({"type": "context", "elements": [link]})
    return {
        "text": _slack_text(wording.headline(message), _SLACK_SECTION),
        "blocks": blocks,
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _slack_text(text: str, limit: int) -> str:
    escaped = inert(text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"))
    return re.sub("&[a-z]*…$", "…", shorten(escaped, limit))


def _slack_sections(text: str) -> Iterator[str]:
    section = ""
    for line in text.splitlines():
        escaped = _slack_text(line, _SLACK_SECTION)
        if len(section) + len(escaped) > _SLACK_SECTION and section.strip():
            yield section.strip()
            section = ""
        section += f"{escaped}\n"
    if section.strip():
        yield section.strip()


def pagerduty(message: Message, spec: PagerDutySpec, zone: tzinfo) -> dict[str, Any]:
    first = message.alerts[0]
    event: dict[str, Any] = {
        "routing_key": spec.routing_key,
        "dedup_key": f"dejarun-{message.thread}",
        "event_action": "trigger" if first.state == "firing" else "resolve",
    }
    if first.state == "resolved":
        return event
    # Its limit is counted in bytes.
    summary = inert(wording.headline(message)).encode()[:_PAGERDUTY_SUMMARY].decode(errors="ignore")
    event["client"] = "dejarun"
    event["payload"] = {
        "summary": summary,
        "source": wording.line(first.job, 255),
        "severity": spec.severity,
        "timestamp": _time(first.at),
        "class": first.kind,
        "custom_details": {"id": message.id, "details": _details(message, zone)},
    }
    if first.runbook and first.runbook.startswith(("https://", "http://")):
        event["links"] = [{"href": first.runbook, "text": "Runbook"}]
    return event


def alertmanager(
    message: Message, spec: AlertmanagerSpec, zone: tzinfo, now: datetime
) -> dict[str, Any]:
    (alert,) = message.alerts
    labels = {
        "alertname": "Dejarun",
        **spec.labels,
        "job": wording.line(alert.job),
        "case": wording.line(alert.case or ""),
        "kind": alert.kind,
        "alert_id": message.thread,
    }
    annotations = {
        "summary": inert(wording.headline(message)),
        "description": _details(message, zone),
        "runbook_url": printable(alert.runbook or ""),
    }
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {name: value for name, value in annotations.items() if value},
        "startsAt": _time(min(alert.since, now)),
        "endsAt": _time(now + _ALERTMANAGER_LIFE if alert.state == "firing" else now),
    }


def _details(message: Message, zone: tzinfo) -> str:
    return shorten(inert(wording.body(message, zone)), _LONGEST_DETAILS)


def _time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

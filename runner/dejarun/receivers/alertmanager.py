"""Prometheus's Alertmanager."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from dejarun.common.spec import HttpUrl
from dejarun.common.text import one_line, printable
from dejarun.receivers.base import Failure, Headers, HttpReceiver, Notification, inert, timestamp

_PATH = "/api/v2/alerts"
# Alertmanager treats an expired alert as resolved, so this must outlast a weekly schedule.
_LIFE = timedelta(days=8)


def _labels(labels: dict[str, str]) -> dict[str, str]:
    for name in labels:
        allowed = re.sub(r"^(?![a-zA-Z_])|[^a-zA-Z0-9_]", "_", name)
        if name != allowed:
            raise ValueError(f'Alertmanager refuses a label named "{name}". Write {allowed}.')
    return labels


class AlertmanagerSpec(HttpReceiver):
    """An Alertmanager, which does its own grouping and reminding."""

    groups, keeps_state, forgets = False, True, True

    type: Literal["alertmanager"]
    url: HttpUrl = Field(repr=False)
    headers: Headers = Field({}, repr=False)
    labels: Annotated[dict[str, str], AfterValidator(_labels)] = Field(default_factory=dict)

    def send(self, notifications: Sequence[Notification]) -> Failure | None:
        address, mark, query = self.url.partition("?")
        url = address.rstrip("/").removesuffix(_PATH) + _PATH + mark + query
        failure = self.post(url, [self._alert(news) for news in notifications], self.headers)
        if failure and failure.is_too_large and (half := len(notifications) // 2):
            first, second = self.send(notifications[:half]), self.send(notifications[half:])
            return first or second
        return failure

    def _alert(self, news: Notification) -> dict[str, Any]:
        alert, now = news.data, datetime.now(UTC)  # it compares these times with its own clock
        labels = {
            "alertname": "Dejarun",
            **self.labels,
            "job": one_line(alert["job"]),
            "case": one_line(alert["case"] or ""),
            "kind": alert["kind"],
            "alert_id": news.thread,
        }
        annotations = {
            "summary": inert(news.headline),
            "description": news.details,
            "runbook_url": printable(alert["runbook"] or ""),
        }
        return {
            "labels": {name: value for name, value in labels.items() if value},
            "annotations": {name: value for name, value in annotations.items() if value},
            "startsAt": min(alert["since"], timestamp(now)),
            "endsAt": timestamp(now + _LIFE if alert["state"] == "firing" else now),
        }

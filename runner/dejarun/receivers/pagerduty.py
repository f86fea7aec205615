"""PagerDuty's Events API, version 2."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from dejarun.common.spec import HttpUrl
from dejarun.common.text import one_line
from dejarun.receivers.base import Failure, HttpReceiver, Notification, Secret, inert

_SUMMARY_BYTES = 1024


class PagerDutySpec(HttpReceiver):
    """A PagerDuty service."""

    keeps_state = True

    type: Literal["pagerduty"]
    routing_key: Secret = Field(repr=False)
    url: HttpUrl = "https://events.pagerduty.com/v2/enqueue"
    severity: Literal["critical", "error", "warning", "info"] = "error"

    def send(self, notifications: Sequence[Notification]) -> Failure | None:
        (news,), alert = notifications, notifications[0].data
        event: dict[str, Any] = {
            "routing_key": self.routing_key,
            "dedup_key": f"dejarun-{news.thread}",
            "event_action": "resolve",
        }
        if alert["state"] == "firing":
            event |= {"event_action": "trigger", "client": "dejarun"}
            event["payload"] = {
                "summary": inert(news.headline).encode()[:_SUMMARY_BYTES].decode(errors="ignore"),
                "source": one_line(alert["job"], 255),
                "severity": self.severity,
                "timestamp": alert["at"],
                "class": alert["kind"],
                "custom_details": {"id": news.id, "details": news.details},
            }
            if (alert["runbook"] or "").startswith(("https://", "http://")):
                event["links"] = [{"href": alert["runbook"], "text": "Runbook"}]
        return self.post(self.url, event)

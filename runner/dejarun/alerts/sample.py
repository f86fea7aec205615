"""A made-up incident, to prove that a receiver is reached."""

from datetime import datetime

from dejarun.alerts.announcing import alert_about, message_to
from dejarun.alerts.incidents import new_id
from dejarun.alerts.outbox import Sender
from dejarun.alerts.routing import Route
from dejarun.alerts.wording import SAMPLE
from dejarun.config.specs.fields import AlertPolicy
from dejarun.results import Finding
from dejarun.store import Incident


def send_sample(sender: Sender, route: Route, now: datetime) -> str | None:
    """Fire and resolve it, past the outbox. The error, if either was not taken."""
    finding = Finding(
        SAMPLE, "notice", 'This is a test, from "dejarun alerts test". Nothing is wrong.'
    )
    incident = Incident(
        new_id(), "dejarun", "canary", "case", "test", "firing", "fail", now, [finding], revision=1
    )
    firing = message_to(route, [alert_about(incident, "opened", AlertPolicy(), now)], now)
    recovery = alert_about(incident, "recovered", AlertPolicy(), now)
    resolved = message_to(route, [recovery], now, firing.thread)
    failure = sender.attempt(route, firing) or sender.attempt(route, resolved)
    return failure.error if failure else None

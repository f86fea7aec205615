"""What a person on call can do: acknowledge an alert, silence it, or test a receiver."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TypeVar

from msgspec.structs import replace

from dejarun.alerts.announcing import alert_about, message_to
from dejarun.alerts.incidents import IncidentTracker, new_id
from dejarun.alerts.outbox import Sender
from dejarun.alerts.routing import Route, covers, fits, holds_back
from dejarun.alerts.wording import SAMPLE, subject
from dejarun.common.results import Finding
from dejarun.config import Deployment
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.specs.fields import AlertPolicy
from dejarun.errors import ConfigError
from dejarun.store import Acceptance, Incident, Silence, Store
from dejarun.store.records import Activity

Record = TypeVar("Record", Incident, Acceptance)

_SHORTEST_ID = 4
_SAME_REQUEST = timedelta(minutes=1)


def acknowledge(
    store: Store, deployment: Deployment, target: str, now: datetime, by: str | None = None
) -> list[Incident]:
    """Acknowledge the target's open alerts. Each stays with whoever acknowledged it first."""
    tracker, acked = IncidentTracker(deployment), []
    job, _, case = target.partition("/")
    alert = by_id(store, target, store.open_incidents())
    with store.alert_tables(write=True) as tables:
        chosen = [
            one
            for one in tables.incidents("firing")
            if (one.id == alert.id if alert else covers(job, case or None, one))
        ]
        if not chosen:
            raise ConfigError(f'No open alert fits "{target}". See: dejarun alerts list')
        for one in chosen:
            if not one.acked:
                tables.save_incident(one := replace(one, acked=now, acked_by=by))
                activity = Activity("acknowledged", one.job, one.case, by, one.id)
                tracker.queue_activity(tables, activity, now, one)
            acked.append(one)
    return acked


def silence(
    store: Store,
    deployment: Deployment,
    target: str,
    now: datetime,
    length: timedelta,
    reason: str | None,
    by: str | None = None,
) -> Silence:
    """Add a silence.

    An alert's id silences that alert alone. The same request twice makes one silence.
    """
    job, _, case = target.partition("/")
    reason = reason and DeploymentRedactor(deployment).text(reason)
    added = Silence(new_id(), job, case or None, now + length, reason, by)
    if alert := by_id(store, target, store.open_incidents()):
        added = replace(added, job=alert.job, case=alert.case, incident=alert.id)
    elif not any(fits(name, job) for name in deployment.jobs):
        deployment.job(job)  # raises, and suggests a name
    with store.alert_tables(write=True) as tables:
        for one in tables.silences(now):
            is_recent = abs(one.until - added.until) < _SAME_REQUEST
            if is_recent and one == replace(added, id=one.id, until=one.until):
                return one
        tables.add_silence(added)
        activity = Activity(
            "silenced", added.job, added.case, by, added.incident, added.until, reason
        )
        IncidentTracker(deployment).queue_activity(tables, activity, now)
    return added


def fits_no_case(store: Store, silence: Silence) -> bool:
    """Whether a silence names a case that none of its jobs has run.

    That is not an error, since a case may be silenced before its first run.
    """
    if silence.case is None or silence.incident:
        return False
    runs = [
        run
        for job in store.jobs()
        if fits(job, silence.job)
        for run in store.history(job, limit=1, finished=True)
    ]
    names = [case.name for run in runs if run.result for case in run.result.cases]
    return bool(names) and not any(fits(name, silence.case) for name in names)


def end_silence(
    store: Store, deployment: Deployment, target: str, now: datetime, by: str | None = None
) -> list[Silence]:
    """End the silences that a target names.

    `target` is a silence's id, an alert's id, or JOB or JOB/CASE as the silence has it.
    """
    job, _, case = target.partition("/")
    alert = by_id(store, target, store.open_incidents())
    with store.alert_tables(write=True) as tables:
        lasting, known = tables.silences(now), tables.silences(None)
        chosen = (
            [one for one in lasting if (one.job, one.case) == (job, case or None)]
            or [one for one in lasting if alert and holds_back(one, alert)]
            or [one for one in known if _starts(one.id, target) or _starts(one.incident, target)]
        )
        if not chosen:
            raise ConfigError(f'There is no silence on "{target}". See: dejarun alerts list')
        for one in (each for each in chosen if each in lasting):
            tables.end_silence(one)
            activity = Activity("unsilenced", one.job, one.case, by, one.incident)
            IncidentTracker(deployment).queue_activity(tables, activity, now)
    return chosen


def send_sample(sender: Sender, route: Route, now: datetime) -> str | None:
    """Fire and resolve a made-up alert, past the outbox. Gives the error if either is not taken."""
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


def by_id(store: Store, target: str, records: Sequence[Record]) -> Record | None:
    """The record whose id starts with the target, unless the target is a job's name."""
    found = [one for one in records if _starts(one.id, target)]
    if not found or target in store.jobs():
        return None
    if len(found) > 1:
        names = ", ".join(map(subject, found))
        raise ConfigError(f'"{target}" fits several alerts ({names}). Give more of the id.')
    return found[0]


def _starts(whole: str | None, prefix: str) -> bool:
    return len(prefix) >= _SHORTEST_ID and (whole or "").startswith(prefix)

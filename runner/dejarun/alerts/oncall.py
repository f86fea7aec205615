"""The views of alerts for a person on call, and ways to acknowledge, silence and test them.

The commands, the API, the pages and the report all show the same views.
"""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dejarun.alerts.incidents import IncidentTracker, new_id
from dejarun.alerts.outbox import Sender
from dejarun.alerts.routing import (
    Route,
    alert_about,
    covers,
    fits,
    holds_back,
    message_to,
    silence_on,
)
from dejarun.alerts.wording import SAMPLE, subject, title
from dejarun.common.results import Finding, Impact, Status
from dejarun.config import Deployment
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.specs.fields import AlertPolicy
from dejarun.errors import ConfigError
from dejarun.store import Acceptance, Incident, Silence, Store
from dejarun.store.records import Activity, IncidentState, MessageState, Reason, Source, Topic

Record = TypeVar("Record", Incident, Acceptance)

_SHORTEST_ID = 4
_SAME_REQUEST = timedelta(minutes=1)
_RECENT = timedelta(days=7)

Standing = Literal["firing", "acked", "silenced", "notice", "resolved", "removed", "accepted"]


class AcceptanceView(Struct):
    """A change that someone accepted."""

    id: str
    job: str
    case: str | None
    at: datetime
    by: str | None
    findings: list[Finding]
    impact: Impact | None  # as found by the last run before it
    impact_detail: str | None
    file: str | None  # the baseline to commit
    undone: datetime | None
    undone_by: str | None

    @classmethod
    def of(cls, one: Acceptance) -> "AcceptanceView":
        return cls(*(getattr(one, name) for name in cls.__struct_fields__))


class AlertView(Struct):
    """One alert."""

    id: str
    state: IncidentState
    job: str
    case: str | None
    kind: Source
    status: Status
    since: datetime
    resolved: datetime | None
    acked: datetime | None
    findings: list[Finding]
    silenced_until: datetime | None
    topic: Topic
    acked_by: str | None
    silenced_by: str | None
    silence_reason: str | None
    resolution: Reason | None
    passes: int  # passes in a row since it last failed; `resolve_after` of them resolve it
    impact: Impact | None
    impact_detail: str | None
    run: int | None
    runbook: str | None
    accept: str | None  # the command that accepts the change
    accepted: AcceptanceView | None = None  # what closed it, if its resolution is "accepted"
    silence: str | None = None  # the id of the silence that holds it back
    old_evidence: list[str] = []

    @property
    def standing(self) -> Standing:
        if self.state == "resolved":
            return self.resolution if self.resolution in ("removed", "accepted") else "resolved"
        if self.silenced_until:
            return "silenced"
        return "acked" if self.acked else "notice" if self.topic == "notice" else "firing"

    @property
    def why(self) -> str:
        return self.findings[0].message if self.findings else self.status

    @property
    def changes(self) -> list[str]:
        """The ids of the acceptable changes in this alert."""
        return changes_in(self.findings)


class SilenceView(Struct):
    """A silence that has not ended."""

    job: str
    case: str | None
    until: datetime
    reason: str | None
    by: str | None
    id: str
    alert: str | None  # the id of the only alert that it covers


class UndeliveredView(Struct):
    """A message that has not reached its receiver."""

    id: str
    receiver: str
    state: MessageState
    created: datetime
    attempts: int
    error: str | None
    title: str


class Overview(Struct, omit_defaults=True):
    """Alerts, silences, undelivered messages and accepted changes."""

    alerts: list[AlertView]
    silences: list[SilenceView]
    undelivered: list[UndeliveredView]
    accepted: list[AcceptanceView]  # newest first
    next: str | None = None  # in the API: the `before` of the next page


def overview(
    store: Store, deployment: Deployment, now: datetime, *, everything: bool = False
) -> Overview:
    """List the open alerts. `everything` adds resolved ones, and records over a week old."""
    incidents = store.open_incidents() + (store.resolved_incidents() if everything else [])
    silences = store.silences(now)
    lost = (x for x in store.undeliverable_messages() if everything or now - x.created < _RECENT)
    accepted = sorted(store.acceptances(), key=lambda one: one.at, reverse=True)
    return Overview(
        views(incidents, silences, deployment, accepted),
        [SilenceView(x.job, x.case, x.until, x.reason, x.by, x.id, x.incident) for x in silences],
        [
            UndeliveredView(x.id, x.receiver, x.state, x.created, x.attempts, x.error, title(x))
            for x in (*store.waiting_messages(), *lost)
        ],
        [AcceptanceView.of(x) for x in accepted if everything or now - x.at < _RECENT],
    )


def views(
    incidents: Sequence[Incident],
    silences: Sequence[Silence],
    deployment: Deployment,
    acceptances: Sequence[Acceptance] = (),
) -> list[AlertView]:
    by_time = sorted(acceptances, key=lambda each: each.at)
    closed_by = {one.id: AcceptanceView.of(each) for each in by_time for one in each.incidents}

    def view(one: Incident) -> AlertView:
        is_open, job = one.state == "firing", deployment.jobs.get(one.job)
        silence = silence_on(one, silences) if is_open else None
        changes = changes_in(one.findings) if is_open else []
        pinned = [word for change in changes for word in ("--change", change)]
        shared = set(AlertView.__struct_fields__) & set(Incident.__struct_fields__)
        return AlertView(
            **{name: getattr(one, name) for name in shared},
            silenced_until=silence.until if silence else None,
            silenced_by=silence.by if silence else None,
            silence_reason=silence.reason if silence else None,
            runbook=job.spec.alert.runbook if job else None,
            accept=shlex.join(["dejarun", "alerts", "accept", subject(one), *pinned])
            if pinned
            else None,
            accepted=closed_by.get(one.id) if one.resolution == "accepted" else None,
            silence=silence.id if silence else None,
        )

    return [view(one) for one in incidents]


def changes_in(findings: Sequence[Finding]) -> list[str]:
    return list(dict.fromkeys(one.change for one in findings if one.change))


def by_cause(alerts: Sequence[AlertView]) -> list[list[AlertView]]:
    """Group a job's alerts that have the same cause, acknowledgement and silence."""
    groups: dict[object, list[AlertView]] = defaultdict(list)
    for one in alerts:
        handling = one.standing, one.acked_by, one.silenced_by, one.silence_reason, one.passes
        cause = cause_of(one.kind, one.findings)
        groups[one.job, one.topic, one.status, one.impact, cause, *handling].append(one)
    return list(groups.values())


def cause_of(kind: Source, findings: Sequence[Finding]) -> tuple[object, ...]:
    """Return a key that is equal for the cases of a job that broke in the same way."""
    if kind == "canary":  # its cases are different endpoints, so the messages must match too
        return tuple((one.code, one.message) for one in findings)
    return tuple((one.code, one.cause) for one in findings[:1])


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

    `target` is a silence's id, an alert's id, or JOB or JOB/CASE as the silence has it. By an id,
    one that has ended already counts too: several alerts may share it, and a click may come twice.
    """
    job, _, case = target.partition("/")
    alert = by_id(store, target, store.open_incidents() + store.resolved_incidents())
    with store.alert_tables(write=True) as tables:
        lasting, known = tables.silences(now), tables.silences(None)
        chosen = (
            [one for one in lasting if (one.job, one.case) == (job, case or None)]
            or [one for one in known if alert and holds_back(one, alert)]
            or [
                one for one in known if id_starts(one.id, target) or id_starts(one.incident, target)
            ]
        )
        if not chosen:
            raise ConfigError(f'There is no silence on "{target}". See: dejarun alerts list')
        for one in (each for each in chosen if each in lasting):
            tables.end_silence(one)
            activity = Activity("unsilenced", one.job, one.case, by, one.incident)
            IncidentTracker(deployment).queue_activity(tables, activity, now)
    return chosen


def send_sample(sender: Sender, route: Route, now: datetime) -> str | None:
    """Send a test alert and its resolution without the outbox. Return the error, if any."""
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
    found = [one for one in records if id_starts(one.id, target)]
    if not found or target in store.jobs():
        return None
    if len(found) > 1:
        names = ", ".join(map(subject, found))
        raise ConfigError(f'"{target}" fits several alerts ({names}). Give more of the id.')
    return found[0]


def id_starts(whole: str | None, prefix: str) -> bool:
    return len(prefix) >= _SHORTEST_ID and (whole or "").startswith(prefix)

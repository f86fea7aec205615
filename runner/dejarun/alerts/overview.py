"""Alerts as they are shown: one view for `alerts list`, the API, the pages and the report."""

import shlex
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from dejarun.alerts.routing import silence_on
from dejarun.alerts.wording import subject, title
from dejarun.config import Deployment
from dejarun.results import Finding, Impact, Status
from dejarun.store import Incident, Silence, Store
from dejarun.store.records import IncidentState, MessageState, Reason, Source, Topic

_RECENT = timedelta(days=7)

Standing = Literal["firing", "acked", "silenced", "notice", "resolved", "removed", "accepted"]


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
    passes: int  # in a row since it last failed; `resolve_after` of them resolve it
    impact: Impact | None
    impact_detail: str | None
    run: int | None
    runbook: str | None
    accept: str | None  # the command that makes this the new normal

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


class SilenceView(Struct):
    """A silence that has not ended."""

    job: str
    case: str | None
    until: datetime
    reason: str | None
    by: str | None


class UndeliveredView(Struct):
    """A message that its receiver has not taken."""

    id: str
    receiver: str
    state: MessageState
    created: datetime
    attempts: int
    error: str | None
    title: str


class Overview(Struct, omit_defaults=True):
    """Alerts, silences and undelivered messages."""

    alerts: list[AlertView]
    silences: list[SilenceView]
    undelivered: list[UndeliveredView]
    next: str | None = None  # in the API: the `before` of the next page


def overview(
    store: Store, deployment: Deployment, now: datetime, *, everything: bool = False
) -> Overview:
    """With `everything`, also resolved alerts and old undelivered messages."""
    incidents = store.open_incidents() + (store.resolved_incidents() if everything else [])
    silences = store.silences(now)
    lost = (x for x in store.undeliverable_messages() if everything or now - x.created < _RECENT)
    return Overview(
        views(incidents, silences, deployment),
        [SilenceView(x.job, x.case, x.until, x.reason, x.by) for x in silences],
        [
            UndeliveredView(x.id, x.receiver, x.state, x.created, x.attempts, x.error, title(x))
            for x in (*store.waiting_messages(), *lost)
        ],
    )


def views(
    incidents: Sequence[Incident], silences: Sequence[Silence], deployment: Deployment
) -> list[AlertView]:
    def view(one: Incident) -> AlertView:
        is_open, job = one.state == "firing", deployment.jobs.get(one.job)
        silence = silence_on(one, silences) if is_open else None
        can_accept = is_open and one.kind != "replay" and any(f.accept for f in one.findings)
        shared = set(AlertView.__struct_fields__) & set(Incident.__struct_fields__)
        return AlertView(
            **{name: getattr(one, name) for name in shared},
            silenced_until=silence.until if silence else None,
            silenced_by=silence.by if silence else None,
            silence_reason=silence.reason if silence else None,
            runbook=job.spec.alert.runbook if job else None,
            accept=f"dejarun alerts accept {shlex.quote(subject(one))}" if can_accept else None,
        )

    return [view(one) for one in incidents]

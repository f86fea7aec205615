"""The records that the store keeps: runs, incidents, messages, silences and acceptances."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct, field

from dejarun.common.results import Finding, Impact, JobResult, Kind, Status

RunState = Literal["running", "finished", "interrupted"]
Topic = Literal["case", "job", "drift", "verdict", "notice"]
IncidentState = Literal["pending", "firing", "resolved"]
Reason = Literal["opened", "changed", "reminder", "recovered", "removed", "replaced", "accepted"]
Source = Literal[Kind, "daemon"]
MessageState = Literal["waiting", "delivered", "rejected", "orphaned"]

EVAL_NOTE = "eval"  # the name of the note in which an eval keeps what it remembers


class StoredRun(Struct, frozen=True):
    """One run of a job, and its result if that was asked for."""

    id: int
    job: str
    kind: Kind
    started: datetime
    finished: datetime | None
    state: RunState
    ad_hoc: bool
    status: Status | None  # None until there is a result
    result: JobResult | None = None


class LastSent(Struct, frozen=True):
    """The last message that one receiver was sent about an incident."""

    revision: int
    thread: str
    at: datetime
    reminders: int = 0


class Incident(Struct, frozen=True, omit_defaults=True):
    """One period of failure of a case or a job. Users know it as an alert."""

    id: str
    job: str
    kind: Source
    topic: Topic
    case: str | None  # None when it is about the whole job
    state: IncidentState  # pending until it has failed `after` times in a row
    status: Status
    since: datetime  # the first result that was not a pass
    findings: list[Finding]
    old_evidence: list[str] = []
    opened: datetime | None = None
    resolved: datetime | None = None
    resolution: Reason | None = None
    acked: datetime | None = None
    failures: int = 0
    passes: int = 0  # in a row, since the last failure
    revision: int = 0  # raised each time it breaks in a new way
    symptoms: list[str] = []  # the ways in which it has broken
    last_sent: dict[str, LastSent] = field(default={}, name="told")  # by receiver
    acked_by: str | None = None
    impact: Impact | None = None
    impact_detail: str | None = None
    run: int | None = None  # the last run that changed it


class Alert(Struct, frozen=True):
    """One update about an incident, such as that it opened or was resolved."""

    id: str
    state: Literal["firing", "resolved"]
    job: str
    case: str | None
    kind: Source
    since: datetime
    findings: list[Finding]
    incident: str
    reason: Reason
    status: Status
    at: datetime
    old_evidence: list[str] = []
    runbook: str | None = None
    accept: str | None = None  # the command that accepts the change
    impact: Impact | None = None
    impact_detail: str | None = None
    run: int | None = None


class Activity(Struct, frozen=True):
    """What a person did about an alert."""

    state: Literal["acknowledged", "silenced", "unsilenced"]
    job: str
    case: str | None
    by: str | None
    incident: str | None = None
    until: datetime | None = None
    reason: str | None = None


class Message(Struct, frozen=True, omit_defaults=True):
    """One request to a receiver: alerts with a common cause, a report's summary or an activity."""

    id: str
    receiver: str
    receiver_type: str
    created: datetime
    alerts: list[Alert] = []
    thread: str = ""  # pairs a firing message with its resolution
    summary: str | None = None
    state: MessageState = "waiting"
    attempts: int = 0
    refusals: int = 0
    due: datetime | None = None  # when to retry; None until an attempt has failed
    error: str | None = None
    activity: Activity | None = None


class Silence(Struct, frozen=True):
    """A time during which the incidents that it covers send nothing new."""

    id: str
    job: str  # a glob
    case: str | None  # a glob, or None for the whole job
    until: datetime
    reason: str | None = None
    by: str | None = None
    incident: str | None = None  # the only alert that it covers, if it was set by id


class Acceptance(Struct, frozen=True, omit_defaults=True):
    """The record that a person accepted a change, with all that an undo needs."""

    id: str
    job: str
    kind: Kind
    case: str | None  # None for an eval, which is accepted whole
    at: datetime
    by: str | None
    run: int  # the job's last run at the time
    changes: list[str]  # the `change` ids that were named
    findings: list[Finding]  # what was shown
    impact: Impact | None = None
    impact_detail: str | None = None
    file: str | None = None  # the baseline to commit
    edit: Any = None  # the baseline's text, or the eval's notes, before and after
    incidents: list[Incident] = []  # the incidents that it closed or changed, as they were
    undone: datetime | None = None
    undone_by: str | None = None
    undone_after: int = 0  # the job's last run at that time

    def leaves(self, findings: list[Finding]) -> list[Finding]:
        """The findings that this acceptance does not cover."""

        def identity(one: Finding) -> tuple[str | None, ...]:
            # The figures in the message of a drop move from run to run.
            words = () if self.kind == "eval" else (one.message, one.detail)
            return one.code, one.path, *words

        shown = set(map(identity, self.findings))
        return [f for f in findings if f.change not in self.changes and identity(f) not in shown]

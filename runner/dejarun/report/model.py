"""The data model of a drift report, which is saved as JSON and rendered as pages."""

from datetime import date, datetime
from typing import Literal

from msgspec import Struct

from dejarun.alerts.oncall import AcceptanceView, AlertView
from dejarun.common.results import Finding, Impact, Kind, Question, Status, TrialCounts

FORMAT = 2  # format 1 had no "accepted" state

# "transient" began and ended within the period; "removed" left the configuration unresolved.
ProblemState = Literal["new", "ongoing", "transient", "accepted", "resolved", "removed"]
GapReason = Literal["overdue", "no_verdict", "interrupted", "missed", "recovered", "idle"]


class Answer(Struct):
    """Whether our code, the model or the world changed."""

    question: Question
    changed: Literal["yes", "no", "unknown"]
    verdict: str  # two or three words
    evidence: str
    lead: str | None = None  # the first finding behind the verdict
    job: str | None = None  # the job with the evidence
    run: int | None = None


class Problem(Struct):
    """A case that failed, or an eval's drift."""

    job: str
    kind: Kind
    case: str | None  # None when it is about the whole job
    state: ProblemState
    status: Status
    since: datetime
    until: datetime | None
    failures: int  # how many runs in the period failed
    run: int  # the last one that failed
    findings: list[Finding]
    old_evidence: list[str] = []
    acked: bool = False
    acked_by: str | None = None
    passes: int = 0  # passes in a row, while its alert waits for more
    impact: Impact | None = None
    impact_detail: str | None = None
    accepted: AcceptanceView | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("new", "ongoing")


class Notice(Struct):
    """A finding that broke nothing."""

    job: str
    kind: Kind
    case: str | None
    finding: Finding
    new: bool  # the last run before the period did not have it
    current: bool  # the newest run has it
    seen: datetime  # when it was last seen
    run: int
    accepted: AcceptanceView | None = None


class KnownFailure(Struct):
    """A failure from production that most trials of an eval's last run repeated."""

    job: str
    case: str
    reason: str
    since: datetime | None  # when it happened in production
    failed: int
    judged: int
    run: int


class Gap(Struct):
    """A stretch for which a job has no verdict."""

    job: str
    kind: Kind
    reason: GapReason
    message: str
    findings: list[Finding] = []

    @property
    def blinds(self) -> bool:
        """Whether the gap leaves the job's present state unknown."""
        return self.reason in ("overdue", "no_verdict", "interrupted")


class Point(Struct):
    """One run of an eval, on its chart."""

    run: int
    at: datetime
    trials: TrialCounts
    rate: float | None
    interval: tuple[float, float] | None
    drift: Literal["suspect", "confirmed"] | None
    changes: dict[str, tuple[str, str]]  # versions that differ from the run before
    watched: int = 0  # cases whose first action was read
    idle_passes: int = 0
    pass_threshold: float | None = None
    direct: bool = False  # no agent ran


class Row(Struct):
    """One case, on the grid of nights."""

    case: str
    nights: list[Status | None]  # the worst of each night
    runs: list[int | None] = []  # the run behind each night's status


class Spend(Struct):
    """The tokens and money that trials used."""

    trials: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None

    def __add__(self, other: "Spend") -> "Spend":
        costs = [each.cost for each in (self, other) if each.cost is not None]
        return Spend(
            self.trials + other.trials,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            sum(costs) if costs else None,
        )


class JobView(Struct):
    """Everything that a report shows about one job."""

    name: str
    kind: Kind
    schedule: str | None
    next_run: datetime | None
    running: bool
    last_run: int | None
    last_started: datetime | None
    last_status: Status | Literal["interrupted"] | None
    runs: int  # in the period
    checked: int  # cases with a verdict in the period's newest run
    failing: list[str]  # cases that failed in that run
    nights: list[Status | None]
    cases: list[Row]
    unusable: list[str] = []  # cases that were stale, or could not run, in that run
    points: list[Point] = []
    spend: Spend | None = None  # in the period
    spend_in_all: Spend | None = None  # over all the nights
    night_runs: list[int | None] = []

    @property
    def only_watches(self) -> bool:
        """Whether it is an eval of reference runs alone, which have no pass rate."""
        is_judged = any(point.trials != TrialCounts() for point in self.points)
        return not is_judged and any(point.watched for point in self.points)


class DriftReport(Struct):
    """One period's report."""

    format: int
    written: datetime
    since: datetime
    first: bool  # there was no earlier report to count from
    timezone: str
    label: str | None
    headline: str
    quiet: bool
    answers: list[Answer]
    warnings: list[str]
    problems: list[Problem]
    gaps: list[Gap]
    notices: list[Notice]
    nights: list[date]
    jobs: list[JobView]
    alerts: list[AlertView] = []  # the open alerts
    known_failures: list[KnownFailure] = []  # oldest first

    @property
    def resting(self) -> list[Problem]:
        """List the open or accepted problems that affect the recordings of replay cases."""
        return [one for one in self.problems if one.old_evidence and (one.is_open or one.accepted)]

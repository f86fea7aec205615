"""The kinds of job, and the results and findings that they give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Self

from msgspec import Struct, field

from dejarun.common.codes import Code

Kind = Literal["replay", "eval", "canary"]
Status = Literal["fail", "stale", "error", "inconclusive", "pass"]
Severity = Literal["breaking", "notice"]
Impact = Literal["breaks", "changes", "none", "unknown"]  # what a changed answer does to the agent

WORST_FIRST: tuple[Status, ...] = ("fail", "stale", "error", "inconclusive", "pass")

IMPACTS: dict[Impact, str] = {
    "breaks": "Breaks the agent",
    "changes": "Changes what the model sees",
    "none": "No effect on the recorded cases",
    "unknown": "Effect on the agent unknown",
}

DRIFT: tuple[Code, ...] = ("drift_confirmed", "behaviour_changed")
SUSPECTED: tuple[Code, ...] = ("drift_suspect", "behaviour_suspect")
# Descriptions of the causes of drift that are on the user's side.
OUR_CAUSES = {
    "model": "requested model",
    "prompt": "prompt",
    "tool_schema": "tool schemas",
    "request": "requests",
    "code": "code",
}
NOTHING_TO_SEED: Code = "nothing_to_seed"  # the only code with which an empty job is healthy


def worst(statuses: Iterable[Status]) -> Status:
    """The worst of the statuses. With none it is "inconclusive", never a pass."""
    return min(statuses, key=WORST_FIRST.index, default="inconclusive")


class CaseRate(Struct, frozen=True):
    """A case's rate before a drop, and since."""

    case: str
    before: float
    after: float


class Finding(Struct, frozen=True, omit_defaults=True):
    """One thing that a job found, with what to do about it."""

    code: Code
    severity: Severity
    message: str  # one line
    path: str | None = None
    cause: str | None = None
    detail: str | None = None  # several lines, such as a diff
    remedy: str | None = None
    accept: str | None = None  # the command that accepts this change; the remedy gives it too
    change: str | None = None  # the id of the change, as used in `accept`
    call: int | None = None  # the number of the trial's call that it is about
    source: str | None = None  # in a canary, the tool that answered, or the endpoint in it
    traces: tuple[str, ...] = ()  # the ids of a production run before the change, and one after
    date: datetime | None = None  # the deadline that it warns of, such as a sunset
    rates: tuple[CaseRate, ...] = ()  # the rates of a drop's cases, the largest fall first

    @property
    def is_drift(self) -> bool:
        return self.code in DRIFT and self.severity == "breaking"

    def describe(self) -> str:
        below = f"{self.detail or ''}\n{self.remedy or ''}".splitlines()
        # Indent, so that text quoted from a trace cannot pass for a line of dejarun's own.
        first = self.message.replace("\n", "\n  ")
        return "\n".join([first, *(f"  {line}" for line in below if line)])


class TrialResult(Struct, omit_defaults=True):
    """The result of one trial of an eval's case."""

    case: str
    number: int
    status: Status
    findings: list[Finding]
    trace: str | None = None  # where the trial's own trace is kept
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    action: str | None = None  # the model's first live action, as in `CaseResult.actions`
    fresh: bool = False  # an extra trial to confirm a drop, left out of counts and rates


class TrialCounts(Struct):
    """How many trials ended with each status."""

    passed: int = field(default=0, name="pass")
    failed: int = field(default=0, name="fail")
    inconclusive: int = 0
    error: int = 0


class CaseResult(Struct, omit_defaults=True):
    """The result of one case in one run of a job."""

    name: str
    status: Status
    findings: list[Finding]
    trace: str | None = None  # the location of the case's trace
    request: str | None = None  # what a canary asked for, redacted
    trials: TrialCounts | None = None
    strayed: int = 0  # how many trials the agent caused to error, as by a blocked write
    definition: str | None = None  # an eval case's history restarts when this changes
    copies: int | None = None  # failed traces that a seeded case stands for
    failure: str | None = None  # why the case's recorded run failed, if it did
    failed_at: datetime | None = None
    known_failing: bool = False
    old_evidence: list[str] = []  # "job/case" of replay cases that depend on a failing canary
    impact: Impact | None = None
    impact_detail: str | None = None  # the exception, the difference, or why it is not known
    reference: bool = False  # seeded from a run that did not fail; only its first action is watched
    # Trials by the model's first live action: "text", "nothing", or "call " and the tools.
    actions: dict[str, int] = {}
    opening: str | None = None  # a digest; the history of `actions` restarts when it changes
    requests: dict[str, list[str]] = {}  # digests of requests sent, keyed by the earlier answers

    @property
    def saw_nothing(self) -> bool:
        """Whether this is an observed case whose agent had no new run to compare."""
        return any(finding.code == "nothing_observed" for finding in self.findings)


class DeadEnd(Struct):
    """A tool at which trials ended without a verdict."""

    tool: str
    trials: int
    remedy: str


class EvalSummary(Struct):
    """The totals of one run of an eval."""

    trials: TrialCounts
    pass_rate: float | None  # counts only the trials that reached a verdict
    interval: tuple[float, float] | None  # Wilson, 95%
    pass_k: list[float]  # pass^1, pass^2, ...
    input_tokens: int
    output_tokens: int
    cost: float | None
    seconds_per_trial: float | None
    # Keyed by prompt, tool_schema, release, model, served_model and fingerprint.
    versions: dict[str, str]
    pass_threshold: float | None = None  # the share of its trials that a case must pass
    watched: int = 0  # cases whose first action was read
    idle_passes: int = 0  # cases that a model which does nothing would pass
    cached_tokens: int = 0  # how many of the input tokens were cached
    fake_tokens: int = 0  # used by fakes; in the cost, but not in the counts above
    dead_ends: list[DeadEnd] = []  # the most frequent first
    fresh_trials: int = 0  # extra trials to confirm a drop; counted only in tokens and cost
    direct: bool = False  # no agent ran, so it tests the model and not the user's code


class JobResult(Struct, omit_defaults=True):
    """The result of one run of a job."""

    job: str
    kind: Kind
    status: Status
    findings: list[Finding]
    cases: list[CaseResult]
    summary: EvalSummary | None = None

    @classmethod
    def of(
        cls,
        job: str,
        kind: Kind,
        cases: Sequence[CaseResult],
        findings: Sequence[Finding] = (),
        summary: EvalSummary | None = None,
    ) -> Self:
        broken = any(finding.severity == "breaking" for finding in findings)
        status = "fail" if broken else worst(case.status for case in cases)
        return cls(job, kind, status, list(findings), list(cases), summary)

    @property
    def is_idle(self) -> bool:
        codes = {finding.code for finding in self.findings}
        return self.status == "inconclusive" and NOTHING_TO_SEED in codes

    @classmethod
    def not_run(cls, job: str, kind: Kind, *reasons: Finding) -> Self:
        return cls(job, kind, "error", list(reasons), [])


def exit_status(results: Sequence[JobResult], *, undelivered: bool = False) -> int:
    status = worst(result.status for result in results)
    if status in ("fail", "stale"):
        return 1
    return 0 if status == "pass" and not undelivered else 3


Question = Literal["code", "model", "world"]


@dataclass(frozen=True)
class JobKind:
    """What the rest of dejarun needs to know about one kind of job."""

    noun: str
    question: Question  # what a failure shows to have changed
    module: str  # has `run(job, context)`; imported late, as a command seldom needs all three
    is_suite: bool = True  # its cases are traces of an agent, and cluster workers may run them
    has_trials: bool = False  # its cases fail by chance, so only drift counts against it


KINDS: dict[Kind, JobKind] = {
    "replay": JobKind("replay suite", "code", "dejarun.regression.suite"),
    "eval": JobKind("live eval", "model", "dejarun.evals.suite", has_trials=True),
    "canary": JobKind("canary", "world", "dejarun.canary.job", is_suite=False),
}

"""What passes between an eval job and its workers."""

from typing import Any, Literal

from msgspec import Struct

from dejarun.boundary.modes.fallbacks import Fallbacks, MissPolicy
from dejarun.boundary.modes.live_model import ModelSwap
from dejarun.boundary.modes.trial import EarlyEnd
from dejarun.expect import Assessment, Observation, assess
from dejarun.expect.repeats import Mistake
from dejarun.expect.spelling import Vocabulary
from dejarun.redaction.redactor import Redactor
from dejarun.results import Status


class CasePlan(Struct):
    """One case, as a worker needs it."""

    trace: str  # the whole text
    source: str
    from_turn: int = 1
    turns: int | None = None
    stubs: list[dict[str, Any]] = []
    expect: list[dict[str, Any]] = []
    implied: bool = False  # `expect` comes from the trace's marks, and the outcome counts too
    marked: list[Mistake] = []  # the wrong calls of its trace
    watch_only: bool = False  # nothing is expected: only the model's first action is wanted

    def assess(
        self, seen: Observation, redactor: Redactor | None = None, known: Vocabulary | None = None
    ) -> Assessment:
        assessment = assess(self.expect, seen, redactor, known, self.marked)
        if self.implied and assessment.status != "fail" and (seen.error or seen.failure):
            return assess([], seen)
        return assessment


class Controls(Struct):
    """A case's status on two runs that it ought to fail. None where only a judge could say."""

    own_failure: Status | None = None  # also None if its trace did not fail
    doing_nothing: Status | None = None


class SuiteCode(Struct):
    """The user's code that a worker imports for a job."""

    job: str
    agent: str | None  # None in a direct eval
    setup: str | None
    checks: list[str]
    fakes: str | None


class LoadedAgent(Struct, omit_defaults=True):
    """The name that the agent records under, or which code cannot be imported and why."""

    name: str = ""
    reference: str = ""
    problem: str = ""


class SentTrial(Struct):
    """A direct trial whose requests have been answered."""

    trace: str  # the whole text
    halt: EarlyEnd | None


class TrialTask(SuiteCode):
    """One trial for a worker to run."""

    plan: CasePlan
    dry_run: bool
    on_miss: MissPolicy | dict[str, MissPolicy]
    max_misses: int | None
    real_clock: bool
    redact: dict[str, Any]
    allow_commands: list[str]
    allow_hosted_tools: list[str]
    fallbacks: Fallbacks
    model: ModelSwap | None = None
    sent: SentTrial | None = None  # a worker then only judges it
    with_controls: bool = False  # a worker tries them where they need the user's checks


class TrialReport(Assessment, omit_defaults=True):
    """A worker's account of one trial."""

    trace: str | None = None  # the whole text
    fatal: bool = False  # no other trial can do better: a bad key or a spent quota
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    fake_tokens: tuple[int, int] = (0, 0)  # in and out, apart from the agent's
    uncounted: int = 0  # answers that came with no token count
    seconds: float = 0.0
    model_seconds: float = 0.0
    versions: dict[str, str] = {}
    requests: dict[str, str] = {}  # digests of what it sent, by the answers before
    action: str | None = None  # the model's first live one, if it answered
    ended_at: tuple[Literal["miss", "write"], str] | None = None  # the tool that had no answer
    controls: Controls | None = None

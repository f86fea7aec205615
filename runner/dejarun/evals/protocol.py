"""What passes between an eval job and its workers."""

from typing import Any, Literal

from msgspec import Struct

from dejarun.expect import Assessment


class CasePlan(Struct):
    """One case, as a worker needs it."""

    trace: str  # the whole text
    source: str
    from_turn: int = 1
    turns: int | None = None
    stubs: list[dict[str, Any]] = []
    expect: list[dict[str, Any]] = []
    implied: bool = False  # `expect` comes from the trace's marks, and the outcome counts too


class SuiteCode(Struct):
    """The user's code that a worker imports for a job."""

    job: str
    agent: str
    setup: str | None
    checks: list[str]


class LoadedAgent(Struct, omit_defaults=True):
    """The name that the agent records under, or which code cannot be imported and why."""

    name: str = ""
    reference: str = ""
    problem: str = ""


class TrialTask(SuiteCode):
    """One trial for a worker to run."""

    plan: CasePlan
    dry_run: bool
    on_miss: Literal["inconclusive", "fail", "live"]
    max_misses: int | None
    real_clock: bool
    redact: dict[str, Any]


class TrialReport(Assessment, omit_defaults=True):
    """A worker's account of one trial."""

    trace: str | None = None  # the whole text
    fatal: bool = False  # no other trial can do better: a bad key or a spent quota
    input_tokens: int = 0
    output_tokens: int = 0
    uncounted: int = 0  # answers that came with no token count
    seconds: float = 0.0
    model_seconds: float = 0.0
    versions: dict[str, str] = {}

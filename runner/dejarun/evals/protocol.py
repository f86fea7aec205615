"""What passes between an eval job and its workers, and the control runs of a case."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from dejarun.boundary.modes.fallbacks import Fallbacks, MissPolicy
from dejarun.boundary.modes.live_model import ModelSwap
from dejarun.boundary.modes.trial import EarlyEnd
from dejarun.common.results import Finding, Status
from dejarun.common.text import map_strings
from dejarun.expect import Assessment, Observation, assess, observe
from dejarun.expect.observation import ObservedCall, ObservedTurn
from dejarun.expect.repeats import Mistake
from dejarun.expect.spelling import Vocabulary
from dejarun.providers import Reply
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Trace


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
    is_direct: bool = False

    @property
    def last_turn(self) -> int | None:
        return self.from_turn + self.turns - 1 if self.turns else None

    def assess(
        self, seen: Observation, redactor: Redactor | None = None, known: Vocabulary | None = None
    ) -> Assessment:
        assessment = assess(self.expect, seen, redactor, known, self.marked)
        if self.implied and assessment.status != "fail" and (seen.error or seen.failure):
            return assess([], seen)
        return assessment


class Controls(Struct):
    """A case's status on two runs that it ought to fail. It is None if that takes a judge."""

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
    with_controls: bool = False  # whether the worker runs the controls, which need checks
    with_seen: bool = False  # whether the report gives what the checks saw


class TrialReport(Assessment, omit_defaults=True):
    """A worker's account of one trial."""

    trace: str | None = None  # the whole text
    fatal: bool = False  # no other trial can do better: a bad key or a spent quota
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    fake_tokens: tuple[int, int] = (0, 0)  # the input and output tokens that fakes used
    uncounted: int = 0  # answers that came with no token count
    seconds: float = 0.0
    model_seconds: float = 0.0
    versions: dict[str, str] = {}
    requests: dict[str, str] = {}  # digests of its requests, keyed as sent.py describes
    action: str | None = None  # the model's first live action, if it answered
    ended_at: tuple[Literal["miss", "write"], str] | None = None  # the tool that had no answer
    controls: Controls | None = None
    seen: Observation | None = None

    def add_tokens(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            self.input_tokens += reply.input_tokens or 0
            self.output_tokens += reply.output_tokens or 0
            self.cached_tokens += reply.cached_tokens or 0


_FAREWELL = "Goodbye."

DOING_NOTHING = Finding(
    "passes_by_doing_nothing",
    "notice",
    "a model that does nothing would pass this case",
    remedy='Say what it should do: "calls" or "says" in its expect, or traces mark --expect.',
)
OWN_FAILURE = Finding(
    "own_failure_passes",
    "notice",
    "the recorded failure would pass this case, so it cannot show a recurrence",
    remedy='Give it an expectation that the failure breaks, or "turns" that reach the failure.',
)


def try_controls(plan: CasePlan, trace: Trace) -> Controls:
    """Judge the case's control runs.

    This runs the case's checks, so only a worker may call it for a case that has one.
    """
    seen = recorded_run(plan, trace)
    again = _status(plan, seen) if trace.status == "failed" else None
    return Controls(again, _status(plan, _doing_nothing(seen, plan)))


def notices(controls: Controls) -> list[Finding]:
    found = ((controls.own_failure, OWN_FAILURE), (controls.doing_nothing, DOING_NOTHING))
    return [finding for status, finding in found if status == "pass"]


def _status(plan: CasePlan, seen: Observation) -> Status | None:
    assessment = plan.assess(seen)
    return None if assessment.rubrics else assessment.status


def recorded_run(plan: CasePlan, trace: Trace) -> Observation:
    """The recorded run, as a trial would see it: with new call ids, and up to its last turn."""
    seen, last = observe(trace, plan.from_turn), plan.last_turn
    ids = {ask.id for turn in seen.turns for ask in turn.asked if ask.id}

    def renewed(args: Any, chosen: Any) -> Any:
        own = repr(chosen)  # an id as short as "1" may be a value of the model's, too
        return map_strings(args, lambda s: f"{s}-new" if s in ids and repr(s) not in own else s)

    calls = [replace(call, args=renewed(call.args, call.asked)) for call in seen.calls]
    if last is None or not (plan.is_direct or any(turn.number > last for turn in seen.turns)):
        return replace(seen, calls=calls)
    turns = [turn for turn in seen.turns if turn.number <= last]
    calls = [call for call in calls if call.turn <= last]
    if plan.is_direct:  # no code runs, and the last turn's calls get no answer
        calls = [c for c in calls if c.turn < last and (c.asked is not None or not c.turn)]
        asks = (ask for turn in turns if turn.number == last for ask in turn.asked)
        calls += [ObservedCall(a.name, a.arguments, turn=last, asked=a.arguments) for a in asks]
    said = [turn.said for turn in turns if turn.said]
    return Observation(seen.input, turns, calls, said, None, None, None, "turns")


def _doing_nothing(seen: Observation, plan: CasePlan) -> Observation:
    """A run in which the model does nothing.

    The calls that come before the first turn are the code's, and are made all the same.
    """
    turn = ObservedTurn(plan.from_turn, seen.turns[0].heard if seen.turns else "", _FAREWELL, [])
    calls = [call for call in seen.calls if call.turn == 0]
    return Observation(seen.input, [turn], calls, [_FAREWELL], _FAREWELL, None, None, "returned")

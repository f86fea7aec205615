"""A live eval's file."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from dejarun.boundary.modes.fallbacks import MissPolicy
from dejarun.common.durations import parse_duration
from dejarun.config.specs.expectations import CallPattern, Expectation, JudgeSpec, ProviderSpec
from dejarun.config.specs.fields import Conflict, Duration, Name, Reference, Spec
from dejarun.config.specs.suite import SuiteSpec, TraceCase


class Stub(CallPattern):
    """An answer for the calls that fit a pattern."""

    result: Any

    def plain(self) -> dict[str, Any]:
        """The stub as plain data.

        A case's history is kept under a digest of this, so a key that is not used stays out.
        """
        return self.model_dump(mode="json", exclude=None if self.any_order else {"any_order"})


class Seed(Spec):
    """Which of the agent's traces become cases."""

    agent: Name | None = Field(None, description="Whose. By default the suite's, or else all.")
    failed_within: Duration = parse_duration("30d")
    max_cases: int = Field(50, ge=1)
    reference: int = Field(10, ge=0, description="Runs that did not fail, to watch for a change.")


class Budget(Spec):
    """What one run may spend."""

    tokens: int | None = Field(default=None, ge=1)
    time: Duration | None = None


class Prices(Spec):
    """What tokens cost."""

    input: float = Field(ge=0, description="For a million input tokens.")
    output: float = Field(ge=0, description="For a million output tokens.")
    cached_input: float | None = Field(
        None, ge=0, description="For a million input tokens read from the provider's cache."
    )

    def cost(self, sent: int, received: int, cached: int) -> float:
        """The price of these tokens. `sent` includes `cached`."""
        cached_price = self.input if self.cached_input is None else self.cached_input
        return ((sent - cached) * self.input + cached * cached_price + received * self.output) / 1e6


class EvalCase(TraceCase):
    """One case of an eval."""

    from_turn: int | None = Field(None, ge=1, description="The first live model request.")
    turns: int | None = Field(None, ge=1, description="Judge after this many live turns.")
    stubs: list[Stub] = Field([], description="Answers that come before the recording's.")
    expect: list[Expectation] = Field([])
    known_failing: bool = False


class EvalSuite(SuiteSpec):
    """A suite of `kind: eval`. With `provider` in place of `agent`, it is a direct eval."""

    kind: Literal["eval"]
    agent: Reference | None = Field(  # type: ignore[assignment]
        None, description="The entry point, as module:name."
    )
    provider: ProviderSpec | None = None
    turns: int | None = Field(None, ge=1, description="For each case that gives none.")
    repeat: int = Field(3, ge=1, le=10_000, description="Trials of each case in a run.")
    min_pass_rate: float = Field(0.5, gt=0, le=1)
    on_miss: MissPolicy | dict[str, MissPolicy] = Field(
        "inconclusive", description="For a read with no answer: one policy, or one for each tool."
    )
    max_misses: int | None = Field(None, ge=0, description="Live reads allowed in one trial.")
    seed: Seed | None = Field(None, description="Make cases of the agent's failed traces.")
    budget: Budget = Budget()
    prices: Prices | None = None
    judge: JudgeSpec | None = None
    cases: list[EvalCase] = Field([])

    @property
    def reads_may_go_live(self) -> bool:
        policies = self.on_miss.values() if isinstance(self.on_miss, dict) else [self.on_miss]
        return "live" in policies

    @model_validator(mode="after")
    def _runs_an_agent_or_asks_a_provider(self) -> Self:
        if self.agent and self.provider:
            message = 'An agent calls its own model. Drop "provider", or "agent" for a direct eval.'
            raise Conflict(message, ("provider",), other="agent")
        if not (self.agent or self.provider):
            message = (
                'An eval needs "agent: module:name", or "provider: {url: ...}" to send the '
                "recorded requests with no agent."
            )
            raise Conflict(message, ("kind",), other="provider")
        needs_code = {"setup": self.setup, "fakes": self.fakes, "borrow": self.borrow}
        for key, value in (needs_code | {"on_miss": self.reads_may_go_live}).items():
            if value and self.provider:
                message = f'A direct eval runs no tool, so "{key}" needs "agent". Use "stubs".'
                raise Conflict(message, (key,), other="provider")
        if self.provider and not (self.cases or self.seed):
            return self.model_copy(update={"seed": Seed.model_validate({})})
        return self

    @model_validator(mode="after")
    def _misses_are_bounded(self) -> Self:
        if self.reads_may_go_live and self.max_misses is None:
            message = '"on_miss: live" needs "max_misses": the live reads a trial may make.'
            raise Conflict(message, ("on_miss",), other="max_misses")
        if not self.reads_may_go_live and self.max_misses is not None:
            message = '"max_misses" applies only with "on_miss: live". Set that, or drop it.'
            raise Conflict(message, ("max_misses",), other="on_miss")
        return self

    @model_validator(mode="after")
    def _rubrics_have_a_judge(self) -> Self:
        rubrics = [
            ("cases", index, "expect", number)
            for index, case in enumerate(self.cases)
            for number, each in enumerate(case.expect)
            if each.judge
        ]
        if rubrics and self.judge is None:
            message = 'A case has a "judge" rubric. Add "judge: {url: ..., model: ...}".'
            raise Conflict(message, *rubrics, other="judge")
        return self

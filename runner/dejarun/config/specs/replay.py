"""A replay suite's file."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dejarun.config.specs.expectations import Expectation, JudgeSpec
from dejarun.config.specs.fields import Conflict
from dejarun.config.specs.suite import SuiteSpec, TraceCase


class ReplayCase(TraceCase):
    """A case of a replay suite."""

    mode: Literal["strict", "loose"] = "strict"
    max_misses: int | None = Field(
        default=None, ge=0, description="Calls that a loose replay may miss."
    )
    expect: list[Expectation] = Field(
        default=[], description="Judges the case in place of the recorded outcome."
    )

    @model_validator(mode="after")
    def _misses_are_bounded(self) -> Self:
        if self.mode == "loose" and self.max_misses is None:
            message = '"mode: loose" needs "max_misses": how many calls may miss the trace.'
            raise Conflict(message, ("mode",), other="max_misses")
        if self.mode == "strict" and self.max_misses is not None:
            message = '"max_misses" applies only with "mode: loose". Set that, or drop it.'
            raise Conflict(message, ("max_misses",), other="mode")
        return self


class ReplaySuite(SuiteSpec):
    """A suite that replays traces against today's code."""

    kind: Literal["replay"]
    prompt_change: Literal["fail", "notice"] = Field(
        default="fail", description="What a change to system text or tool descriptions does."
    )
    judge: JudgeSpec | None = None
    cases: list[ReplayCase] = Field(default=[])

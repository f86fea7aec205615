"""What replay suites and live evals have in common."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dejarun.config.specs.fields import (
    Duration,
    Environment,
    JobSpec,
    Name,
    Reference,
    Spec,
    TracePattern,
)
from dejarun.text import composed


class TraceCase(Spec):
    """A case that rests on a trace."""

    name: Annotated[Name, AfterValidator(composed)] | None = None
    trace: TracePattern = Field(description="A trace file or a glob, relative to this file.")


class SuiteSpec(JobSpec):
    """The keys of any suite. A subclass adds `kind`, `judge` and `cases`."""

    agent: Reference = Field(description="The entry point, as module:name.")
    setup: Reference | None = Field(
        default=None,
        description="A context manager that takes the input and yields ignored arguments.",
    )
    dry_run: bool = Field(
        default=False, description="Answer writes from the trace. None ever runs."
    )
    timeout: Duration = Field(default=timedelta(minutes=5), description="For one case or trial.")
    concurrency: int = Field(default=2, ge=1, le=256, description="Worker processes.")
    env: Environment = Field(default={}, description="Variables set in the workers.")
    clock: Literal["trace", "real"] = Field(
        default="trace", description="Whether a worker's clock starts at the trace's start."
    )

"""The keys that all suites share, and a replay suite's file."""

import re
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dejarun.boundary.guard.policy import Sandbox
from dejarun.common.durations import parse_duration
from dejarun.common.text import composed
from dejarun.config.specs.expectations import Expectation, JudgeSpec
from dejarun.config.specs.fields import (
    Conflict,
    Duration,
    Environment,
    JobSpec,
    Name,
    OneOrMore,
    Reference,
    RelativePath,
    Spec,
    TracePattern,
)


class Borrow(Spec):
    """Which missed reads are answered from the agent's other traces."""

    tools: OneOrMore[str] = Field(min_length=1, description="Names or globs of read tools.")
    within: Duration = Field(parse_duration("7d"), description="The age of the oldest trace.")
    tag: str | None = Field(None, description="Only traces with the case's value of this tag.")


def _program(name: str) -> str:
    if len(name.split()) > 1 and not name.startswith("/"):
        raise ValueError(f'"{name}" is no program. Give its name alone, as in {name.split()[0]}.')
    return name


def host_and_port(entry: str) -> str:
    found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):(?:([1-9]\d{0,4})|\*)", entry.strip())
    if not found or int(found[1] or 1) >= 2**16:
        raise ValueError("give a host and its port, as in db.internal:5432 or [::1]:6379.")
    return found[0]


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
    allow_commands: OneOrMore[Annotated[Name, AfterValidator(_program)]] = Field(
        default=[], description="Programs that the agent may start outside any tool."
    )
    allow_hosted_tools: OneOrMore[Name] = Field(
        default=[], description="Types of provider-run tool that a live request may offer."
    )
    borrow: Borrow | None = Field(
        default=None, description="Answer a live model's missed reads from other traces."
    )
    fakes: Reference | None = Field(
        default=None, description="Makes an object whose methods answer a live model's tools."
    )
    sandbox: bool | Literal["required"] = Field(
        default=True, description="Stop all that the agent would change outside its tools."
    )
    sandbox_paths: OneOrMore[RelativePath] = Field(
        default=[], description="Files and folders that are written for real, from this file."
    )
    sandbox_hosts: OneOrMore[Annotated[str, AfterValidator(host_and_port)]] = Field(
        default=[], description="Each host:port that a setup, an import or a native client reaches."
    )

    def confinement(self) -> Sandbox:
        return Sandbox(
            "required" if self.sandbox == "required" else "on" if self.sandbox else "off",
            tuple(map(str, self.sandbox_paths)),
            tuple(self.sandbox_hosts),
            tuple(self.allow_commands),
        )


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

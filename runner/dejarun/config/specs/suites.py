"""The keys of a replay suite or an eval, and of what their cases expect."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dejarun.boundary.guard.policy import Sandbox
from dejarun.boundary.modes.fallbacks import MissPolicy
from dejarun.common.spec import Conflict, Duration, OneOrMore, Spec
from dejarun.common.text import composed
from dejarun.config.specs.fields import (
    Environment,
    JobSpec,
    Name,
    Reference,
    RelativePath,
    TracePattern,
    checked_by,
)

AnyOrder = Annotated[
    bool | None,
    Field(description="Whether a list in `args` fits in any order. In a prohibition it does."),
]


class _Abbreviable(Spec):
    """A mapping that may be shortened to the value of its first key."""

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {next(iter(cls.model_fields)): value}


class CallPattern(_Abbreviable):
    """A tool, and arguments that a call to it must have."""

    tool: Name
    args: dict[str, Any] = Field({}, description="Matched as a nested subset.")
    any_order: AnyOrder = None


class CallLimit(_Abbreviable):
    """The most calls that may fit a pattern."""

    count: int = Field(ge=0)
    tool: Name | None = None
    args: dict[str, Any] = Field({}, description="Matched as a nested subset.")
    any_order: AnyOrder = None


def _check_regex(regex: str) -> None:
    try:
        re.compile(composed(regex))  # in the form in which it is matched
    except re.error as error:
        raise ValueError(f'"{regex}" is not a regular expression: {error}.') from None


class Phrase(_Abbreviable):
    """A text or regular expression to look for."""

    text: Name | None = None
    regex: Annotated[Name, checked_by(_check_regex)] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.text is None) == (self.regex is None):
            raise ValueError('Give a phrase, or {regex: "..."}.')
        return self


class Expectation(Spec):
    """One item of `expect`."""

    calls: CallPattern | None = None
    never_calls: CallPattern | None = None
    calls_in_order: Annotated[list[CallPattern], Field(min_length=1)] | None = None
    max_calls: CallLimit | None = None
    says: Phrase | None = None
    never_says: Phrase | None = None
    check: Reference | None = None
    judge: Name | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        kinds = type(self).model_fields
        given = [kind for kind in kinds if getattr(self, kind) is not None]
        if not given:
            raise ValueError(f"This expectation is empty. Give one of: {', '.join(kinds)}.")
        if len(given) > 1:
            raise ValueError(f'{" and ".join(given)} share one item. Start each with its own "- ".')
        return self

    def plain(self) -> dict[str, Any]:
        """The form that `dejarun.expect.assess` takes."""
        return self.model_dump(mode="json", exclude_defaults=True)


def _check_base_url(url: str) -> None:
    if not url.startswith(("http://", "https://")) and "${" not in url:  # or an unset variable
        raise ValueError("Give an http:// or https:// URL, such as https://api.openai.com/v1.")


class ProviderSpec(Spec):
    """Where a direct eval sends its requests. Without `model`, each uses its recorded model."""

    model: Name | None = None
    api: Literal["openai", "anthropic"] = "openai"
    url: Annotated[str, checked_by(_check_base_url)]  # the base URL, as the provider's SDK takes it
    api_key: str | None = Field(None, repr=False)
    timeout: Duration = timedelta(minutes=1)


class JudgeSpec(ProviderSpec):
    """The model that rules on `judge` rubrics."""

    model: Name


class Borrow(Spec):
    """Which missed reads are answered from the agent's other traces."""

    tools: OneOrMore[str] = Field(min_length=1, description="Names or globs of read tools.")
    within: Duration = Field(timedelta(days=7), description="The age of the oldest trace.")
    tag: str | None = Field(None, description="Only traces with the case's value of this tag.")


def _check_program(name: str) -> None:
    if len(name.split()) > 1 and not name.startswith("/"):
        raise ValueError(f'"{name}" is no program. Give its name alone, as in {name.split()[0]}.')


def host_and_port(entry: str) -> str:
    found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):(?:([1-9]\d{0,4})|\*)", entry.strip())
    if not found or int(found[1] or 1) >= 2**16:
        raise ValueError("give a host and its port, as in db.internal:5432 or [::1]:6379.")
    return found[0]


class TraceCase(Spec):
    """The keys of any case that is made from a trace."""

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
    allow_commands: OneOrMore[Annotated[Name, checked_by(_check_program)]] = Field(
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

    def conflicts(self) -> Iterator[Conflict]:
        if self.mode == "loose" and self.max_misses is None:
            message = '"mode: loose" needs "max_misses": how many calls may miss the trace.'
            yield Conflict(message, ("mode",), "max_misses")
        if self.mode == "strict" and self.max_misses is not None:
            message = '"max_misses" applies only with "mode: loose". Set that, or drop it.'
            yield Conflict(message, ("max_misses",), "mode")


class ReplaySuite(SuiteSpec):
    """A suite that replays traces against today's code."""

    kind: Literal["replay"]
    prompt_change: Literal["fail", "notice"] = Field(
        default="fail", description="What a change to system text or tool descriptions does."
    )
    judge: JudgeSpec | None = None
    cases: list[ReplayCase] = Field(default=[])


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
    failed_within: Duration = timedelta(days=30)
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
    def _direct_eval_has_cases(self) -> Self:
        is_empty = self.provider and not (self.cases or self.seed)
        return self.model_copy(update={"seed": Seed.model_validate({})}) if is_empty else self

    def conflicts(self) -> Iterator[Conflict]:
        if self.agent and self.provider:
            message = 'An agent calls its own model. Drop "provider", or "agent" for a direct eval.'
            yield Conflict(message, ("provider",), "agent")
        elif self.provider:
            needs_code = {"setup": self.setup, "fakes": self.fakes, "borrow": self.borrow}
            for key, value in (needs_code | {"on_miss": self.reads_may_go_live}).items():
                if value:
                    message = f'A direct eval runs no tool, so "{key}" needs "agent". Use "stubs".'
                    yield Conflict(message, (key,), "provider")
        elif not self.agent:
            message = (
                'An eval needs "agent: module:name", or "provider: {url: ...}" to send the '
                "recorded requests with no agent."
            )
            yield Conflict(message, ("agent",), "provider")
        if self.reads_may_go_live and self.max_misses is None:
            message = '"on_miss: live" needs "max_misses": the live reads a trial may make.'
            yield Conflict(message, ("on_miss",), "max_misses")
        if not self.reads_may_go_live and self.max_misses is not None:
            message = '"max_misses" applies only with "on_miss: live". Set that, or drop it.'
            yield Conflict(message, ("max_misses",), "on_miss")
        rubrics = (
            ("cases", index, "expect", number)
            for index, case in enumerate(self.cases)
            for number, each in enumerate(case.expect)
            if each.judge
        )
        if self.judge is None and (first := next(rubrics, None)):
            message = 'A case has a "judge" rubric. Add "judge: {url: ..., model: ...}".'
            yield Conflict(message, first, "judge")

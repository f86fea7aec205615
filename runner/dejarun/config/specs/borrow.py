"""A suite's `borrow` key."""

from pydantic import Field

from dejarun.durations import parse_duration
from dejarun.spec import Duration, OneOrMore, Spec


class Borrow(Spec):
    """Which missed reads are answered from the agent's other traces."""

    tools: OneOrMore[str] = Field(min_length=1, description="Names or globs of read tools.")
    within: Duration = Field(parse_duration("7d"), description="The age of the oldest trace.")
    tag: str | None = Field(None, description="Only traces with the case's value of this tag.")

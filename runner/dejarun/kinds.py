"""The kinds of job, and what sets each apart."""

from dataclasses import dataclass
from typing import Literal

from dejarun.results import Kind

Question = Literal["code", "model", "world"]


@dataclass(frozen=True)
class JobKind:
    """What the rest of dejarun needs to know about one kind of job."""

    noun: str
    question: Question  # a failure says that this has changed
    module: str  # has `run(job, context)`; imported late, as a command seldom needs all three
    is_suite: bool = True  # its cases are traces of an agent, and cluster workers may run them
    has_trials: bool = False  # its cases fail by chance, so only drift counts against it


KINDS: dict[Kind, JobKind] = {
    "replay": JobKind("replay suite", "code", "dejarun.regression.suite"),
    "eval": JobKind("live eval", "model", "dejarun.evals.suite", has_trials=True),
    "canary": JobKind("canary", "world", "dejarun.canary.job", is_suite=False),
}

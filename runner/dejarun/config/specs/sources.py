"""`traces.sources`, and the rules that say which of their scores are failures."""

import operator
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field

from dejarun.config.specs.fields import Schedule
from dejarun.spec import HttpUrl, Label, OneOrMore, Spec

_RULE = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>)\s*([^<>=!]+?)\s*")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}
_TRUTHS = {"true": 1.0, "false": 0.0}


class ScoreRule(NamedTuple):
    """A score's name, a comparison and a value."""

    name: str
    comparison: str
    value: float | str

    @classmethod
    def parse(cls, text: str) -> "ScoreRule":
        """Parse a rule that compares a score with a value. Raises ValueError."""
        if not (found := _RULE.fullmatch(text)) or re.search("[<>=]", found[1]):
            raise ValueError(
                f'"{text}" is not a rule. Give a score\'s name, a comparison and a value, '
                "as in 'user-feedback < 1' or 'verdict = wrong'."
            )
        rule = cls(found[1].strip("\"'"), found[2], _comparable(found[3].strip("\"'")))
        if isinstance(rule.value, str) and rule.comparison[0] in "<>":
            raise ValueError(f'"{found[3]}" is not a number such as 0.5. For a label, use = or !=.')
        return rule

    def fails(self, name: str, value: float | None, label: str) -> bool:
        given = [
            each for each in (value, _comparable(label) if label else None) if each is not None
        ]
        alike = (each for each in given if isinstance(each, str) == isinstance(self.value, str))
        compare = _COMPARISONS[self.comparison]
        return name == self.name and any(compare(each, self.value) for each in alike)


def _comparable(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return _TRUTHS.get(text.casefold(), text.casefold())


def _checked(rule: str) -> str:
    ScoreRule.parse(rule)
    return rule


ScoreRules = OneOrMore[Annotated[str, AfterValidator(_checked)]]


class _Source(Spec):
    url: HttpUrl
    failed: ScoreRules = Field(default=[], description="Such as: user-feedback < 1")
    agent: Label | None = Field(default=None, description="File every run under this agent.")
    schedule: Schedule = "every 1h"


class LangfuseSource(_Source):
    """A Langfuse project, which its keys name."""

    type: Literal["langfuse"]
    public_key: str = Field(repr=False)
    secret_key: str = Field(repr=False)


class LangSmithSource(_Source):
    """A LangSmith tracing project."""

    type: Literal["langsmith"]
    project: str
    api_key: str = Field(repr=False)
    workspace: str | None = Field(default=None, description="Its id, if the key has several.")


Source = LangfuseSource | LangSmithSource

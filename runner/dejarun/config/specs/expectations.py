"""What a case expects of a run, and the model that judges a rubric."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from dejarun.common.text import composed
from dejarun.config.specs.fields import Duration, Reference, Spec

Text = Annotated[str, Field(min_length=1)]
AnyOrder = Annotated[
    bool | None,
    Field(description="Whether a list in `args` fits in any order. In a prohibition it does."),
]


class _Abbreviable(Spec):
    """A mapping that may be written as the bare value of its first key."""

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {next(iter(cls.model_fields)): value}


class CallPattern(_Abbreviable):
    """A tool, and arguments that a call to it must have."""

    tool: Text
    args: dict[str, Any] = Field({}, description="Matched as a nested subset.")
    any_order: AnyOrder = None


class CallLimit(_Abbreviable):
    """The most calls that may fit a pattern."""

    count: int = Field(ge=0)
    tool: Text | None = None
    args: dict[str, Any] = Field({}, description="Matched as a nested subset.")
    any_order: AnyOrder = None


class Phrase(_Abbreviable):
    """A text or regular expression to look for."""

    text: Text | None = None
    regex: Text | None = None

    @field_validator("regex")
    @classmethod
    def _compiles(cls, regex: str | None) -> str | None:
        try:
            re.compile(composed(regex or ""))  # as it is matched
        except re.error as error:
            raise ValueError(f'"{regex}" is not a regular expression: {error}.') from None
        return regex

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
    judge: Text | None = None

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


class ProviderSpec(Spec):
    """Where a direct eval sends its requests. Without `model`, each asks its recorded one."""

    model: Text | None = None
    api: Literal["openai", "anthropic"] = "openai"
    url: str  # the base URL, as the provider's SDK takes it
    api_key: str | None = Field(None, repr=False)
    timeout: Duration = timedelta(minutes=1)

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        # A value that still holds ${VAR} is reported as unset, by the loader.
        if not url.startswith(("http://", "https://")) and "${" not in url:
            raise ValueError("Give an http:// or https:// URL, such as https://api.openai.com/v1.")
        return url


class JudgeSpec(ProviderSpec):
    """The model that rules on `judge` rubrics."""

    model: Text

"""A canary job: requests and tool calls to compare with their baselines."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dejarun.config.specs.fields import (
    Conflict,
    Duration,
    JobSpec,
    Label,
    OneOrMore,
    Reference,
    RelativePath,
    Spec,
)
from dejarun.paths import parse_path

Compare = Literal["shape", "exact", "text"]

SAFE_METHODS = ("GET", "HEAD")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_URL_KEYS = ("method", "headers", "body", "effect")
_TOOL_KEYS = ("trace", "args", "setup", "call")
_TEXT_KEYS = ("selector", "ignore_text")


def _path(text: str) -> str:
    parse_path(text)
    return text


def _token(text: str) -> str:
    if not _TOKEN.fullmatch(text):
        raise ValueError(f'"{text}" holds a character that HTTP does not allow in a name.')
    return text


_Paths = OneOrMore[Annotated[str, AfterValidator(_path)]]
_Token = Annotated[str, AfterValidator(_token)]


class CanaryCase(Spec):
    """One entry of `cases`."""

    name: Label | None = None

    url: str | None = None
    method: Annotated[_Token, AfterValidator(str.upper)] = "GET"
    headers: dict[_Token, str] = Field(default_factory=dict)
    body: Any = None  # text is sent as it is, anything else as JSON
    effect: Literal["read", "write"] | None = None

    tool: Reference | None = None
    trace: RelativePath | None = None
    call: int | None = Field(None, ge=1)  # its number in the trace; by default the tool's first
    args: dict[str, Any] = Field(default_factory=dict)
    setup: Reference | None = None

    compare: Compare = "shape"
    same: _Paths = Field(default_factory=list)
    ignore: _Paths = Field(default_factory=list)
    selector: str | None = None
    ignore_text: OneOrMore[str] = Field(default_factory=list)
    timeout: Duration = timedelta(seconds=30)
    robots: bool = True

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.url is None) == (self.tool is None):
            raise ValueError('A canary case needs either "url" or "tool", and not both.')
        if self.url is None:
            self._refuse(_URL_KEYS, 'a "url" case', "url")
        else:
            self._refuse(_TOOL_KEYS, 'a "tool" case', "tool")
        if self.call is not None and self.trace is None:
            message = '"call" counts the calls of a trace. Give "trace" too.'
            raise Conflict(message, ("call",), other="trace")
        if self.compare == "text":
            owner = '"compare: shape" or "exact" (use "ignore_text")'
            self._refuse(("same", "ignore"), owner, "compare")
        else:
            self._refuse(_TEXT_KEYS, '"compare: text"', "compare")
        return self

    @model_validator(mode="after")
    def _is_a_read(self) -> Self:
        if self.effect == "write":
            message = "A canary runs again and again, so it never writes. Watch a read."
            raise Conflict(message, ("effect",), other="effect")
        if self.method not in SAFE_METHODS and self.effect is None:
            raise Conflict(
                f"{self.method} may change something. "
                'If this request only reads, say so with "effect: read".',
                ("method",),
                other="effect",
            )
        return self

    def _refuse(self, keys: tuple[str, ...], owner: str, other: str) -> None:
        for key in keys:
            if key in self.model_fields_set and getattr(self, key):
                raise Conflict(f'"{key}" belongs only to {owner}.', (key,), other=other)


class CanaryJob(JobSpec):
    """A file under canaries/."""

    kind: Literal["canary"] = "canary"
    user_agent: str = "dejarun"
    concurrency: int = Field(8, ge=1, le=64)
    per_host: int = Field(2, ge=1, le=64)
    ca_file: RelativePath | None = None  # trusted as well as the usual authorities
    cases: list[CanaryCase] = Field(default_factory=list)

"""A canary job: requests and tool calls to compare with their baselines."""

import re
import shlex
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dejarun.common.paths import parse_path
from dejarun.common.spec import Conflict, Duration, Label, OneOrMore, Spec
from dejarun.config.specs.fields import (
    Environment,
    JobSpec,
    Name,
    Reference,
    RelativePath,
    checked_by,
    compile_pattern,
)

SAFE_METHODS = ("GET", "HEAD")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# The keys that only some kinds of case take.
_KINDS_OF_KEY = {
    **dict.fromkeys(("method", "body"), ("url",)),
    **dict.fromkeys(("trace", "args", "setup", "call", "allow_methods"), ("tool",)),
    **dict.fromkeys(("compare", "same", "absent", "effect"), ("url", "tool")),
    "headers": ("url", "mcp"),
    "tools": ("observe",),
}


def _check_token(text: str) -> None:
    if not _TOKEN.fullmatch(text):
        raise ValueError(f'"{text}" holds a character that HTTP does not allow in a name.')


def _check_capture(name: str) -> None:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f'"{name}" cannot stand in {{{{…}}}}. Use letters, digits, - and _.')


_Paths = OneOrMore[Annotated[str, checked_by(parse_path)]]
_Patterns = OneOrMore[Annotated[str, checked_by(compile_pattern)]]
_Capture = Annotated[str, checked_by(_check_capture)]
_Token = Annotated[str, checked_by(_check_token)]
_Method = Annotated[_Token, AfterValidator(str.upper)]


def _words(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


class McpServer(Spec):
    """The MCP server that a case lists, given by its URL or its command."""

    url: str | None = None
    headers: dict[_Token, str] = Field(default_factory=dict)
    command: Annotated[list[str], BeforeValidator(_words)] = Field(default_factory=list)
    env: Environment = Field({}, description="Variables for the command.")

    @model_validator(mode="after")
    def _is_in_one_place(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError('An MCP server needs either "url" or "command", and not both.')
        if (self.url and self.env) or (self.command and self.headers):
            raise ValueError('"headers" go with "url", and "env" goes with "command".')
        return self


class Observe(Spec):
    """The agent whose tool results a case watches in production traces."""

    agent: Name = Field(description="The agent's name, as `dejarun traces list` shows it.")
    tools: OneOrMore[Name] = Field([], description="Globs. By default, all.")


class LoginRequest(Spec):
    """One request of a canary's login."""

    url: str
    method: _Method | None = Field(None, description="POST with a form or a body, else GET.")
    headers: dict[_Token, str] = Field(default_factory=dict)
    form: dict[str, str] | None = None
    body: Any = None
    capture: dict[_Capture, str] = Field(
        {},
        description="Names for {{name}}, each with a JSON path, a form field's name or a selector.",
    )
    timeout: Duration = timedelta(seconds=30)
    robots: bool | None = Field(None, description="By default, true if it is for any case.")

    def conflicts(self) -> Iterator[Conflict]:
        if self.form is not None and self.body is not None:
            yield Conflict('Give "form" or "body", and not both.', ("form",), "body")


class CanaryCase(Spec):
    """One case of a canary."""

    name: Label | None = None

    url: str | None = None
    method: _Method = "GET"
    headers: dict[_Token, str] = Field(default_factory=dict)
    body: Any = None  # text is sent as it is, anything else as JSON
    effect: Literal["read", "write"] | None = None

    tool: Reference | None = None
    trace: RelativePath | None = None
    call: int | None = Field(None, ge=1)  # its number in the trace; by default the tool's first
    args: dict[str, Any] = Field(default_factory=dict)
    setup: Reference | None = None
    allow_methods: OneOrMore[_Method] = Field(
        [], description="Those of PUT, PATCH and DELETE that the tool may send."
    )

    mcp: McpServer | None = None

    observe: Observe | None = None
    tools: OneOrMore[Name] = Field([], description="As `observe.tools`.")

    compare: Literal["shape", "exact", "text"] = "shape"
    same: _Paths = Field(default_factory=list)
    absent: _Paths = Field(default_factory=list)
    ignore: _Paths = Field(default_factory=list)
    selector: str | None = None
    ignore_text: _Patterns = Field(default_factory=list)
    timeout: Duration = timedelta(seconds=30)
    robots: bool = True

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.url, self.tool, self.mcp, self.observe)) != 1:
            raise ValueError(
                'A canary case needs either "url" or "tool" or "mcp" or "observe", and only one.'
            )
        return self

    def conflicts(self) -> Iterator[Conflict]:
        for key in sorted(key for key in self.model_fields_set if getattr(self, key)):
            kinds, owner = _KINDS_OF_KEY.get(key, ()), None
            if kinds and all(getattr(self, kind) is None for kind in kinds):
                owner = 'a "{}" case'.format('" or "'.join(kinds)), kinds[0]
            elif key in ("same", "absent", "ignore") and self.compare == "text":
                owner = '"compare: shape" or "exact" (use "ignore_text")', "compare"
            elif key in ("selector", "ignore_text") and self.compare != "text":
                owner = '"compare: text"', "compare"
            if owner:
                yield Conflict(f'"{key}" belongs only to {owner[0]}.', (key,), owner[1])
        if self.call is not None and self.trace is None:
            message = '"call" counts the calls of a trace. Give "trace" too.'
            yield Conflict(message, ("call",), "trace")
        if self.effect == "write":
            message = "A canary runs again and again, so it never writes. Watch a read."
            yield Conflict(message, ("effect",), "effect")
        if self.method not in SAFE_METHODS and self.effect is None:
            remedy = 'If this request only reads, say so with "effect: read".'
            yield Conflict(f"{self.method} may change something. {remedy}", ("method",), "effect")


class CanaryJob(JobSpec):
    """A file under canaries/."""

    kind: Literal["canary"] = "canary"
    user_agent: str = "dejarun"
    concurrency: int = Field(8, ge=1, le=64)
    per_host: int = Field(2, ge=1, le=64)
    ca_file: RelativePath | None = None  # trusted as well as the usual authorities
    cert_file: RelativePath | None = Field(None, description="A client certificate, as PEM.")
    key_file: RelativePath | None = Field(None, description="Its key, if not in cert_file.")
    login: OneOrMore[LoginRequest] = Field([], description="Requests to send before the cases.")
    cases: list[CanaryCase] = Field(default_factory=list)

    def conflicts(self) -> Iterator[Conflict]:
        if self.key_file and not self.cert_file:
            message = '"key_file" is the key of a client certificate. Give "cert_file" too.'
            yield Conflict(message, ("key_file",), "cert_file")

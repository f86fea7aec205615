"""The lines of a trace. Values in them are tagged JSON (see `values`), already redacted."""

import os
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal
from zlib import crc32

from msgspec import Struct, ValidationError, convert

_UNSAMPLED = "0000"


def new_id(*, sampled: bool = True) -> str:
    made = os.urandom(8).hex()
    if not sampled:
        return made[:12] + _UNSAMPLED
    return new_id() if made.endswith(_UNSAMPLED) else made


def why_missing(run_id: str) -> str | None:
    """Explain that sampling left a run without a trace, or return None if it did not."""
    if len(run_id) != 16 or not run_id.endswith(_UNSAMPLED):
        return None
    return (
        f"Run {run_id} has no trace: sampling keeps only a share of the runs that do not fail. "
        "Raise sample or DEJARUN_SAMPLE, or call dejarun.current_run().keep() in a run that may "
        "be marked later."
    )


FORMAT = 3

# "local" is a tool that runs again in every mode.
Effect = Literal["read", "write", "model", "local"]
# "value" is now(), uuid4() or rng(); "agent" is a block's second or later agent call; "memory" is
# a load from a framework's store.
CallKind = Literal["tool", "http", "mcp", "value", "agent", "memory"]
RunStatus = Literal["ok", "failed", "cancelled", "incomplete"]


class Imported(Struct, omit_defaults=True):
    """Where an imported run came from, and how much of its model requests the export held."""

    source: str
    at: datetime
    fidelity: Literal["exact", "rebuilt", "unusable"]
    missing: list[str] = []


class Header(Struct, tag="header"):
    """The first line: what was running, and under which rules."""

    format: int
    id: str
    agent: str | None
    started: datetime
    zone: str = "UTC"
    release: str | None = None
    prompt_hash: str | None = None
    model: str | None = None
    model_version: str | None = None
    tool_schema_hash: str | None = None
    tools: dict[str, str] = {}
    ignored: list[str] = []
    redaction: dict[str, Any] = {}
    origin: str | None = None  # the trace that a trial or refresh started from
    imported: Imported | None = None


class Raised(Struct, omit_defaults=True):
    """An exception."""

    type: str
    module: str
    message: str
    args: Any = None
    attributes: Any = None

    @property
    def summary(self) -> str:
        """The exception's type and message.

        For a group it gives the members' messages, since the group's own only counts them.
        """
        members = "; ".join(sorted(f"{each.type}: {each.message}" for each in self._members()))
        return f"{self.type}: {members or self.message}"

    def _members(self) -> list["Raised"]:
        if not self.type.endswith("ExceptionGroup"):
            return []
        try:
            members = convert(self.args[1], list[Raised])
        except (TypeError, LookupError, ValidationError):
            return []
        return [leaf for each in members for leaf in each._members() or [each]]


class Input(Struct, tag="input", omit_defaults=True):
    """The agent's arguments."""

    agent: str
    arguments: dict[str, Any]  # by parameter name
    positional: list[str] = []  # names passed by position; "*name" is the variadic one
    keywords: str | None = None  # the name of the ** parameter
    classes: dict[str, str] = {}  # the module of each class named in the values

    def as_passed(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split decoded arguments into those passed by position and those passed by name."""
        kwargs = dict(arguments)
        args: list[Any] = []
        for name in self.positional:
            value = kwargs.pop(name.removeprefix("*"), None)
            args += value or [] if name.startswith("*") else [value]
        extra = kwargs.pop(self.keywords or "", {})
        return tuple(args), kwargs | extra


class Usage(Struct, omit_defaults=True):
    """The model that answered, and the tokens that it counted."""

    model: str | None = None
    fingerprint: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class Call(Struct, tag="call", omit_defaults=True, gc=False):
    """One finished call.

    An HTTP call is named "METHOD /path" if it is a model call and "METHOD host/path" if not.
    Its `args` are {"method", "url", "body"}, where a JSON body is parsed and a model call's
    "url" is only the path. Its `result` is {"status", "headers", "body"}, where the body is
    the decompressed text, or tagged bytes if it is not UTF-8. An MCP call is named
    "server/tool". A generator's `result` is the list of its chunks.
    """

    n: int  # counted from 1, in the order that calls began
    kind: CallKind
    name: str
    effect: Effect
    args: Any
    result: Any = None
    error: Raised | None = None
    ms: float = 0.0
    until: int = 0  # the last call that began before this one ended, if any did
    turn: int = 0  # the model turn in which it began, counting itself
    lane: int = 0  # the thread or task
    parent: int = 0
    attempt: int = 1
    source: Literal["live", "recorded", "stub", "blocked"] = "live"
    stream: Literal["whole", "closed"] | None = None  # "closed": the caller stopped reading
    # What a plain function handed back for its caller to await or iterate.
    returns: Literal["coroutine", "generator", "async_generator"] | None = None
    failure: str | None = None  # the reason given to fail() inside it
    request: dict[str, Any] | None = None  # its "url", "headers" or "command": not matched on
    usage: Usage | None = None
    schema: str | None = None  # the tool's hash, where the header does not give it
    target: str | None = None  # a tool's "module:qualified.name"
    sets: dict[str, Any] | None = None
    classes: dict[str, str] | None = None
    sets_order: int = 0  # higher for `sets` that were read later
    returned: Any = None  # a generator's return value
    sends: bool = False  # whether the trace holds all that was sent or thrown into this generator
    instance: str | None = None  # tells apart the objects that a method is called on
    borrowed: str | None = None  # the trace that its result came from, if not the original


def is_mcp_upkeep(kind: CallKind, name: str) -> bool:
    """Whether a call is an MCP client's own handshake or listing, such as "crm/(tools/list)"."""
    return kind == "mcp" and name.endswith(")") and "/(" in name


def is_incidental(call: Call) -> bool:
    """Whether a call is a memory load or a local tool, which a replay may skip or reorder."""
    return call.kind == "memory" or call.effect == "local"


def response_text(call: Call) -> str:
    """The body of an HTTP call's response, or "" if there is none or it is not text."""
    body = call.result.get("body") if call.kind == "http" and call.result else None
    return body if isinstance(body, str) else ""


class Begin(Struct, tag="begin"):
    """A line written before a write or model call, so a killed run shows what was under way."""

    n: int
    kind: CallKind
    name: str
    effect: Effect
    args: Any = None


class Message(Struct, tag="message", omit_defaults=True):
    """Part of a model request, stored once. The reader puts it back."""

    id: int
    value: Any
    inputs: list[int] = []  # the numbers of the input texts that it has a `placeholder` for


def placeholder(number: int) -> str:
    """The placeholder for one of the input's texts, which are numbered in order from 0."""
    return f"\u27eainput text {number}\u27eb"


class Tags(Struct, tag="tags"):
    """Labels from `dejarun.tag()`."""

    labels: dict[str, str]


class Mark(Struct, tag="mark", omit_defaults=True):
    """A line that marks a run as failed after it has ended."""

    reason: str
    call: int | None = None
    at: datetime | None = None
    match: list[str] = []  # paths of the arguments that made the call wrong
    expect: list[dict[str, Any]] = []  # what a right run does, as an eval's case would say it
    withdraws: bool = False  # takes back the earlier marks: those at `call`, or all
    by: str | None = None  # who made it
    of: str | None = None  # the `id` of the only mark that a withdrawal takes back

    @property
    def id(self) -> str:
        """A short id, computed from the fields that redaction does not change."""
        return f"{crc32(f'{self.at or self.reason} {self.call}'.encode()):08x}"


class End(Struct, tag="end", omit_defaults=True):
    """The last line of a run that ended."""

    status: Literal["ok", "failed", "cancelled"]
    calls: int  # call lines written, so that a lost line is noticed
    result: Any = None  # the agent's; a generator's is the list of its chunks
    error: Raised | None = None
    failure: str | None = None  # the reason given to fail()
    stream: Literal["whole", "closed"] | None = None
    incomplete: str | None = None  # why the recording is not whole
    ms: float = 0.0
    tags: dict[str, str] = {}  # repeated here, so that a listing reads only both ends of a file
    returned: Any = None  # a generator's return value
    unseen: list[str] = []  # where it connected outside any call, as "host:port"


Event = Header | Input | Begin | Message | Call | Tags | Mark | End


class Trace(Struct):
    """One run, as read from its file."""

    source: str  # where it was read from, for messages
    header: Header
    input: Input | None
    calls: list[Call]  # by `n`
    end: End | None
    tags: dict[str, str]
    marks: list[Mark]
    unfinished: list[Begin]
    problem: str | None  # why it is torn or incomplete; such a trace is shown, never replayed
    data: bytes = b""  # the file, as UTF-8
    end_order: list[int] = []  # the calls' numbers, in the order that they ended

    @property
    def status(self) -> RunStatus:
        return run_status(self.end, self.marks, torn=self.problem is not None)

    @property
    def reason(self) -> str | None:
        return failure_reason(self.end, self.marks)

    def writes(self) -> set[int]:
        """Return the numbers of the writes, and of the calls that have a write inside."""
        found: set[int] = set()
        for call in reversed(self.calls):
            if call.effect == "write" or call.n in found:
                found.update((call.n, call.parent))
        return found

    def schema_of(self, call: Call) -> str | None:
        return call.schema or self.header.tools.get(call.name)


def standing(marks: Iterable[Mark]) -> list[Mark]:
    """The marks that were not withdrawn."""
    kept: list[Mark] = []
    for mark in marks:
        if mark.of:
            kept = [each for each in kept if each.id != mark.of]
        elif mark.withdraws:
            kept = [each for each in kept if mark.call not in (None, each.call)]
        else:
            kept.append(mark)
    return kept


def run_status(end: End | None, marks: list[Mark], *, torn: bool = False) -> RunStatus:
    if standing(marks) or (end and end.status == "failed"):
        return "failed"
    return "incomplete" if end is None or end.incomplete or torn else end.status


def failure_reason(end: End | None, marks: list[Mark]) -> str | None:
    if marks := standing(marks):
        return marks[-1].reason
    if end is None or end.status != "failed":
        return None
    return end.error.summary if end.error else end.failure

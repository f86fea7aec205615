"""The record of a call: what it asks, what its mode decided, and how it ended."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Raw, Struct

from dejarun.boundary.core.declarations import Tool
from dejarun.errors import raise_if_interrupted
from dejarun.net.compression import NotDecompressed
from dejarun.trace import sizes
from dejarun.trace.codec import exceptions, values
from dejarun.trace.events import Call, CallKind, Effect, Raised, Usage

Run = Any  # the class in `run.py`, which imports this module

# The error of a call that was still under way when its run ended.
UNFINISHED = Raised("Unfinished", "dejarun", "the call had not returned when the run ended")
_CANCELLATIONS = ("CancelledError", "Cancelled", "KeyboardInterrupt")


class StopRun(BaseException):
    """Ends a run from inside a call. It is not an Exception, so that agents do not catch it."""


class Scope(Struct, frozen=True):
    """The run, and the call in it, that the running code belongs to."""

    run: Run
    parent: "OpenCall | None" = None
    in_agent: bool = False


class Decision(Struct, frozen=True):
    """A mode's decision on a call. To block one, the mode raises."""

    source: Literal["live", "recorded", "stub"]
    recorded: Call | None = None
    stub: Callable[[], Any] | None = None
    rerun: bool = False  # run the body, with the calls inside it answered from `recorded`
    body: bytes | None = None  # JSON, to send in place of a live HTTP request's own
    url: str | None = None  # to use in place of a live HTTP request's own


LIVE = Decision("live")


class Response(Struct):
    """An HTTP response, not yet redacted."""

    status: int
    headers: list[tuple[str, str]]
    body: Any  # text, or tagged bytes


class Receiver(Protocol):
    """The object or server that a call is made on, of which there may be several alike."""

    @property
    def code(self) -> str:
        """What the trace keeps of it."""

    def rival_for(self, code: str | None) -> str | None:
        """How the recorded one differs, or None if this can be taken for it."""


class OpenCall(Struct, eq=False):
    """A call of a tool, a server or an agent. Its values are encoded, and not yet redacted.

    The caller fills in the request, `Run.begin_call` numbers it, and one of the methods below ends
    it. Calls that are made in its body are its children.
    """

    kind: CallKind
    name: str
    effect: Effect
    args: bytes  # tagged JSON
    tool: Tool | None = None
    stub: Callable[[], Any] | None = None
    url: str | None = None
    headers: list[tuple[str, str]] | None = None
    problem: str | None = None  # why the arguments could not be encoded
    body_keys: tuple[str, ...] = ()  # an HTTP model request's keys, in the order sent
    whereabouts: dict[str, Any] | None = None  # where an MCP server is; calls are not matched on it
    instance: Receiver | None = None
    read_sets: Callable[[], dict[str, Any]] | None = None
    write_sets: Callable[[dict[str, Any], Callable[..., bool]], None] | None = None
    abandon: Callable[[], None] | None = None  # ends a stream that was left open

    run: Run = None
    parent: "OpenCall | None" = None
    n: int = 0
    turn: int = 0
    lane: int = 0
    attempt: int = 1
    worker: Any = None
    began: float = 0.0
    is_awaited: bool = False  # its body runs on an event loop
    answer: Decision | None = None  # stays None if the call is blocked
    failure: str | None = None  # the reason given to fail() inside it
    learned: int = 0  # `Redactor.learned` when the next two fields were redacted
    logged_args: Raw | None = None
    logged_request: dict[str, Any] | None = None

    ended: bool = False
    size: int = 0  # the bytes of result so far
    result: bytes | None = None
    pieces: list[bytes] | None = None  # a stream's chunks so far, which take less room encoded
    chunks: list[Any] | None = None  # the same, once it has ended
    returned_value: bytes | None = None  # what a generator returned
    response: Response | None = None
    parse: Callable[[], None] | None = None  # fills in the response, which may take long
    error: Raised | None = None
    stream: Literal["whole", "closed"] | None = None
    cancelled: bool = False
    returns: Literal["coroutine", "generator", "async_generator"] | None = None
    usage: Usage | None = None
    sets: dict[str, Any] | None = None
    classes: dict[str, str] = {}
    result_problem: str | None = None  # why its result could not be encoded

    def tree(self) -> Any:
        return msgspec.json.decode(self.args)

    @property
    def has_sends(self) -> bool:
        """Whether what is sent or thrown into this call's generator is a call of its own."""
        recorded = self.answer and self.answer.recorded
        is_tool = self.kind == "tool" and self.effect != "local"
        return is_tool and (recorded.sends if recorded else not self.run.tape)

    @property
    def is_live(self) -> bool:
        return self.answer is not None and self.answer.source == "live"

    @property
    def scope(self) -> Scope:
        """The scope of the call's body. Calls inside a local tool belong to the tool's caller."""
        return Scope(self.run, self.parent if self.effect == "local" else self, True)

    def returned(self, value: Any) -> None:
        if not self.ended:
            self.result = self._dump(value)
            self.end()

    def raised(self, error: BaseException) -> None:
        if self.ended:
            return
        self.cancelled = type(error).__name__ in _CANCELLATIONS
        try:
            self.error = exceptions.describe(error, self.classes)
        except Exception as failure:
            self.error = Raised(type(error).__name__, type(error).__module__, "")
            if isinstance(failure, sizes.OverLimit):
                self.result_problem = str(failure)
        if self.pieces is not None:
            self.stream, self.chunks = "whole", self._streamed()
        self.end()

    def yielded(self, chunk: Any) -> None:
        if self.result_problem is None and self.pieces is not None:
            self.pieces.append(self._dump(chunk))
            if self.size > self.run.max_bytes:
                self.result_problem = f"a stream passed max_bytes ({self.run.max_bytes:,})"
                self.pieces.clear()
            elif len(self.pieces) > sizes.MAX_EVENTS:
                self.result_problem = f"a stream holds over {sizes.MAX_EVENTS:,} chunks"
                self.pieces.clear()

    def stream_ended(self, how: Literal["whole", "closed"], returned: Any = None) -> None:
        if not self.ended:
            self.stream, self.cancelled, self.chunks = how, how == "closed", self._streamed()
            self.returned_value = None if returned is None else self._dump(returned)
            self.end()

    def end(self) -> None:
        """Report the call as its fields now stand. Only the first report counts."""
        self.run.end_call(self)

    def complete(self) -> None:
        parse, self.parse = self.parse, None
        if parse:
            parse()

    def _streamed(self) -> list[Any]:
        data, self.pieces = b"[%b]" % b",".join(self.pieces or ()), None
        try:
            if len(data) > sizes.MAX_EVENTS:
                sizes.check_stream(data, rb"\n")
            chunks: list[Any] = msgspec.json.decode(data)
        except Exception as error:  # recording never breaks the agent
            self.result_problem, chunks = why_not_encoded(error), []
        return chunks

    def _dump(self, value: Any) -> bytes:
        try:
            data = values.dump(value, self.classes)
        except Exception as error:  # recording never breaks the agent
            if self.effect != "local":  # a local tool's result is never replayed
                self.result_problem = why_not_encoded(error)
            if self.kind != "agent" or self.pieces is not None:  # else it has ended in time
                raise_if_interrupted(error)
            return b"null"
        self.size += len(data)
        return data


class Outcome(OpenCall):
    """How a block ended, which is its run's outcome unless an agent gave one."""

    kind: CallKind = "agent"
    name: str = ""
    effect: Effect = "read"
    args: bytes = b"{}"

    def end(self) -> None:
        self.ended = True


def why_not_encoded(error: Exception) -> str:
    if isinstance(error, values.Unencodable | NotDecompressed | sizes.OverLimit):
        return str(error)
    return f"a value raised {type(error).__name__} while it was being encoded"

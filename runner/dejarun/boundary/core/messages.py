"""The data of one call: its request, a mode's decision on it, and how it ended."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from dejarun.boundary.core.declarations import Tool
from dejarun.net.compression import NotDecompressed
from dejarun.trace import sizes
from dejarun.trace.codec import values
from dejarun.trace.events import Call, CallKind, Effect, Raised, Usage

# Stands as the error of a call that was still under way when its run ended.
UNFINISHED = Raised("Unfinished", "dejarun", "the call had not returned when the run ended")


class StopRun(BaseException):
    """Ends a run from inside a call. Not an Exception, so that agents let it pass."""


class Request(Struct, gc=False):
    """What a call asks, whether of a tool, an HTTP server or an MCP server."""

    kind: CallKind
    name: str  # not redacted
    effect: Effect
    args: bytes  # tagged JSON, not redacted
    tool: Tool | None = None
    stub: Callable[[], Any] | None = None
    url: str | None = None
    headers: list[tuple[str, str]] | None = None
    problem: str | None = None  # why the arguments could not be encoded
    body_keys: tuple[str, ...] = ()  # of a model request over HTTP, as sent
    whereabouts: dict[str, Any] | None = None  # of an MCP server; not matched on

    def tree(self) -> Any:
        return msgspec.json.decode(self.args)


class Decision(Struct, frozen=True):
    """A mode's decision on a call. To block one, the mode raises."""

    source: Literal["live", "recorded", "stub"]
    recorded: Call | None = None
    stub: Callable[[], Any] | None = None
    rerun: bool = False  # run the body, with the calls inside it answered from `recorded`
    body: bytes | None = None  # JSON, to send in place of a live HTTP request's own
    url: str | None = None  # likewise


LIVE = Decision("live")


class Response(Struct):
    """An HTTP response, not yet redacted."""

    status: int
    headers: list[tuple[str, str]]
    body: Any  # text, or tagged bytes


class Ending(Struct, gc=False):
    """How a call or an agent ended. Values are encoded and not yet redacted."""

    result: bytes | None = None
    chunks: list[Any] | None = None
    response: Response | None = None
    error: Raised | None = None
    stream: Literal["whole", "closed"] | None = None
    cancelled: bool = False
    returns: Literal["coroutine", "generator", "async_generator"] | None = None
    usage: Usage | None = None
    sets: dict[str, Any] | None = None
    classes: dict[str, str] | None = None
    problem: str | None = None  # why it could not be encoded
    returned: bytes | None = None  # a generator's return value


class CallData:
    """What is known of a call while it is under way: all that the recorder needs of it."""

    def __init__(self, request: Request, n: int, parent: "CallData | None") -> None:
        self.request, self.n, self.parent = request, n, parent
        self.turn, self.lane, self.attempt = 0, 0, 1
        self.answer: Decision | None = None  # stays None if the call is blocked
        self.began = perf_counter()
        self.logged_args: Raw | None = None
        self.logged_request: dict[str, Any] | None = None
        self.failure: str | None = None

    @property
    def is_live(self) -> bool:
        return self.answer is not None and self.answer.source == "live"


def why_not_encoded(error: Exception) -> str:
    if isinstance(error, values.Unencodable | NotDecompressed | sizes.OverLimit):
        return str(error)
    return f"a value raised {type(error).__name__} while it was being encoded"

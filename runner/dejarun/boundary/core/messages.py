"""One call at the boundary, of any kind, from its request to its end."""

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Raw, Struct

from dejarun.boundary.core.scope import Scope
from dejarun.net.compression import NotDecompressed
from dejarun.trace import sizes
from dejarun.trace.codec import exceptions, values
from dejarun.trace.events import Call, CallKind, Effect, Raised, Usage

if TYPE_CHECKING:
    from dejarun.boundary.api.tool import Tool
    from dejarun.boundary.core.run import Run

# Stands as the error of a call that was still under way when its run ended.
UNFINISHED = Raised("Unfinished", "dejarun", "the call had not returned when the run ended")


class Stop(BaseException):
    """Ends a run from inside a call. Not an Exception, so that agents let it pass."""


class Request(Struct, gc=False):
    kind: CallKind
    name: str  # not redacted
    effect: Effect
    args: bytes  # tagged JSON, not redacted
    tool: "Tool | None" = None
    stub: Callable[[], Any] | None = None
    url: str | None = None
    headers: list[tuple[str, str]] | None = None
    problem: str | None = None  # why the arguments could not be encoded
    body_keys: tuple[str, ...] = ()  # of a model request over HTTP, as sent

    def tree(self) -> Any:
        return msgspec.json.decode(self.args)


class Answer(Struct, frozen=True):
    """A mode's decision on a call. To block one, the mode raises."""

    source: Literal["live", "recorded", "stub"]
    recorded: Call | None = None
    stub: Callable[[], Any] | None = None
    rerun: bool = False  # run the body, with the calls inside it answered from `recorded`


LIVE = Answer("live")


class Response(Struct):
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


class Activity:
    """Something whose body runs in a scope, and whose end is reported once."""

    __slots__ = ("_size", "chunks", "classes", "ended", "problem", "returns", "run")

    def __init__(self, run: "Run") -> None:
        self.run = run
        self.ended = False
        self.classes: dict[str, str] = {}
        self.chunks: list[bytes] | None = None  # encoded, which takes far less memory
        self.problem: str | None = None
        self.returns: Literal["coroutine", "generator", "async_generator"] | None = None
        self._size = 0

    @property
    def scope(self) -> Scope:
        return Scope(self.run)

    def returned(self, value: Any) -> None:
        self.end(Ending(self._dump(value)))

    def raised(self, error: BaseException) -> None:
        cancelled = type(error).__name__ in ("CancelledError", "Cancelled", "KeyboardInterrupt")
        try:
            raised = exceptions.describe(error, self.classes)
        except Exception as failure:
            raised = Raised(type(error).__name__, type(error).__module__, "")
            if isinstance(failure, sizes.OverLimit):
                self.problem = str(failure)
        stream: Literal["whole"] | None = None if self.chunks is None else "whole"
        self.end(Ending(None, self._streamed(), None, raised, stream, cancelled))

    def yielded(self, chunk: Any) -> None:
        if self.problem is None and self.chunks is not None:
            data = self._dump(chunk)
            self._size += len(data)
            self.chunks.append(data)
            if self._size > self.run.max_bytes:
                self.problem = f"a stream passed max_bytes ({self.run.max_bytes:,})"
                self.chunks.clear()
            elif len(self.chunks) > sizes.MAX_EVENTS:
                self.problem = f"a stream holds over {sizes.MAX_EVENTS:,} chunks"
                self.chunks.clear()

    def _streamed(self) -> list[Any] | None:
        if not self.chunks:
            return self.chunks
        try:
            data = b"[%b]" % b",".join(self.chunks)
            if len(data) > sizes.MAX_EVENTS:
                sizes.check_stream(data, rb"\n")
            chunks: list[Any] = msgspec.json.decode(data)
        except Exception as error:  # recording never breaks the agent
            self.problem, chunks = why_not_encoded(error), []
        return chunks

    def stream_ended(self, how: Literal["whole", "closed"], returned: Any = None) -> None:
        ending = Ending(chunks=self._streamed() or [], stream=how, cancelled=how == "closed")
        ending.returned = None if returned is None else self._dump(returned)
        self.end(ending)

    def end(self, ending: Ending) -> None:
        if not self.ended:
            self.ended = True
            ending.classes, ending.returns = self.classes or None, self.returns
            ending.problem = ending.problem or self.problem
            self._report(ending)

    def _report(self, ending: Ending) -> None:
        raise NotImplementedError

    def _dump(self, value: Any) -> bytes:
        try:
            return values.dump(value, self.classes)
        except Exception as error:  # recording never breaks the agent
            self.problem = why_not_encoded(error)
            return b"null"


class OpenCall(Activity):
    __slots__ = (
        "abandon",
        "answer",
        "attempt",
        "began",
        "failure",
        "lane",
        "logged_args",
        "logged_request",
        "n",
        "parent",
        "read_sets",
        "request",
        "turn",
        "write_sets",
    )  # fmt: skip

    def __init__(self, scope: Scope, request: Request, n: int) -> None:
        Activity.__init__(self, scope.run)
        self.request, self.n, self.parent = request, n, scope.parent
        self.turn, self.lane, self.attempt = 0, 0, 1
        self.answer: Answer | None = None  # stays None if the call is blocked
        self.began = perf_counter()
        self.logged_args: Raw | None = None
        self.logged_request: dict[str, Any] | None = None
        self.read_sets: Callable[[], dict[str, Any]] | None = None
        self.write_sets: Callable[[dict[str, Any], Callable[..., bool]], None] | None = None
        self.failure: str | None = None
        self.abandon: Callable[[], None] | None = None  # ends a stream that was left open

    @property
    def scope(self) -> Scope:
        return Scope(self.run, self, True)

    @property
    def is_live(self) -> bool:
        return self.answer is not None and self.answer.source == "live"

    def _report(self, ending: Ending) -> None:
        if not self.read_sets:
            self.run.end_call(self, ending)
            return
        with self.run.lock:  # so that calls end in the order that their sets were read
            try:
                ending.sets = values.encode(self.read_sets(), self.classes)
                ending.classes = self.classes or None
            except Exception as error:
                ending.problem = why_not_encoded(error)
            self.run.end_call(self, ending)


def why_not_encoded(error: Exception) -> str:
    if isinstance(error, values.Unencodable | NotDecompressed | sizes.OverLimit):
        return str(error)
    return f"a value raised {type(error).__name__} while it was being encoded"

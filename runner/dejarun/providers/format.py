"""The interface of a provider's wire format, and the Reply that each format reads."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct

from dejarun.common.text import lazy_pattern
from dejarun.providers.wire import Object, obj, objects, parse, string

UNDER_WAY = ("queued", "in_progress")
# The types of the blocks in which a model thinks, in every format.
THINKING = ("thinking", "redacted_thinking", "reasoning", "reasoning.text", "thought")
_TAGS = "think|thinking|thought|reasoning|seed:think"
_OPENS = lazy_pattern(rf"<(?:{_TAGS})>|\[THINK\]|<\|channel\|>analysis", re.IGNORECASE)
_CLOSES = lazy_pattern(
    rf"</(?:{_TAGS})>\s*|\[/THINK\]\s*|<\|channel\|>final<\|message\|>", re.IGNORECASE
)


def without_thinking(text: str) -> str:
    """Remove the model's thinking, in tags such as <think>, from a text.

    A chat template may hold the opening tag, and a token limit may cut off the closing one.
    """
    *closed, last = _CLOSES.split(text)
    if closed and not _OPENS.search(closed[0]):
        del closed[0]
    return "".join(_OPENS.split(part, maxsplit=1)[0] for part in [*closed, last])


class ToolCall(Struct, frozen=True):
    """A call that the model asked for."""

    id: str  # empty where the provider gives none
    name: str
    arguments: Any  # parsed; the model's own text where that is not JSON
    hosted: bool = False  # the provider runs it, so the agent's code never does


class Reply(Struct):
    """A model's answer, whatever its wire format."""

    model: str | None = None
    fingerprint: str | None = None
    input_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # thinking included
    text: str = ""  # without thinking
    tool_calls: list[ToolCall] = []
    error: str | None = None
    cached_tokens: int | None = None  # the part of `input_tokens` that was read from a cache
    known: bool = False  # whether it came in a format that is read here
    is_compaction: bool = False  # it only gives back a shorter history, and answers nothing
    pending: str | None = None  # the id to poll, while a background request is unanswered


class DraftCall(Struct):
    """A tool call whose arguments may still be arriving."""

    id: str = ""
    name: str = ""
    arguments: Any = None
    pieces: list[str] = []
    hosted: bool = False

    def finish(self) -> ToolCall:
        arguments = "".join(self.pieces) or self.arguments
        if isinstance(arguments, str) and (parsed := parse(arguments.strip() or "{}")) is not None:
            arguments = parsed
        return ToolCall(self.id, self.name, {} if arguments is None else arguments, self.hosted)


class Draft:
    """A reply that is being read."""

    def __init__(self) -> None:
        self.reply = Reply()
        self.texts: list[str] = []
        self.calls: list[DraftCall] = []
        self.slots: dict[str, DraftCall] = {}  # the call that each stream index is filling

    def served(self, model: object, fingerprint: object = None) -> None:
        self.reply.model = string(model) or self.reply.model
        self.reply.fingerprint = string(fingerprint) or self.reply.fingerprint

    def used(
        self, input_tokens: int | None, output_tokens: int | None, cached: int | None = None
    ) -> None:
        """Note the tokens used. Streams report running totals, so the last one counts."""
        if input_tokens or self.reply.input_tokens is None:
            self.reply.input_tokens = input_tokens
        if output_tokens or self.reply.output_tokens is None:
            self.reply.output_tokens = output_tokens
        self.reply.cached_tokens = cached or self.reply.cached_tokens

    def call(
        self, id: object, name: object, arguments: Any = None, slot: object = None
    ) -> DraftCall:
        call = self.slots[str(slot)] = DraftCall(string(id), string(name), arguments)
        self.calls.append(call)
        return call

    def progress(self, id: object, status: object) -> None:
        if status:
            self.reply.pending = string(id) or None if status in UNDER_WAY else None

    def extend_call(self, slot: object, piece: object) -> None:
        if call := self.slots.get(str(slot)):
            call.pieces.append(string(piece))

    def finish(self) -> Reply:
        self.reply.text = without_thinking("".join(self.texts))
        self.reply.tool_calls = [call.finish() for call in self.calls if call.name]
        return self.reply


_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Endpoint(Struct, frozen=True):
    """A model API's endpoint, recognised by the end of its path and the shape of its body."""

    endings: tuple[str, ...]
    fits: Callable[[Object], bool]
    effect: Literal["model", "read"] = "model"
    # Whether this request can do without a model's name, as on a server with one model.
    unnamed: Callable[[Object], bool] = lambda body: False


class HostedTool(Struct, frozen=True):
    """A part of a request that makes the provider act, and so could have side effects."""

    kind: str  # its type, as `allow_hosted_tools` names it
    # "mcp" calls a server, "approval" lets such a call go ahead, "container" works in a
    # container that exists, "prompt" is a stored prompt, and "unknown" could do anything.
    risk: Literal["mcp", "approval", "container", "prompt", "unknown"] = "unknown"
    name: str = ""  # the name of the server, container or prompt


class Threads(Struct, frozen=True):
    """How a provider keeps a conversation, so that a request need only send what is new."""

    field: str  # the field of a request that holds its turns
    previous: Callable[[Object], str]  # the id that a request continues from, if any
    forks: Callable[[Object], bool]  # whether continuing leaves the stored conversation unchanged
    links: tuple[str, ...]  # the fields that name the stored conversation
    turns: Callable[[Object], list[Any]]  # the turns that a request itself holds
    # Reads a response's id from its events, and its turns if they are complete.
    answer: Callable[[list[Object]], tuple[str, list[Any] | None]]
    needs_storage: Callable[[Object], bool]  # whether a request names a stored response or item
    # Makes turns fit to send again, given a test of which ids the provider still knows.
    portable: Callable[[list[Any], Callable[[str], bool]], list[Any]] = lambda turns, known: turns


class Format(Struct, frozen=True):
    """One provider's wire format. Each has a file in `formats`."""

    endpoints: tuple[Endpoint, ...]
    owns: Callable[[Object], bool]  # whether a response, or one event of it, is in this format
    read: Callable[[Object, Draft], None]
    # Yields a request's tools that the provider runs, unless they are known to be harmless.
    hosted: Callable[[Object], Iterator[HostedTool]] = lambda body: typed_tools(body.get("tools"))
    threads: Threads | None = None
    unstored: Callable[[Object], Object] = lambda body: body  # the request, with storage off


def typed_tools(tools: object, harmless: tuple[str, ...] = ()) -> Iterator[HostedTool]:
    """Yield the hosted tools among those that have a `type`."""
    for tool in objects(tools):
        kind = string(tool.get("type")) or "function"
        yield from typed_tools(tool.get("tools"), harmless)
        if "mcp" in kind:
            names = (tool.get(key) for key in ("server_label", "mcp_server_name", "name"))
            yield HostedTool(kind, "mcp", string(next(filter(None, names), "")))
        elif undated(kind) not in ("function", "custom", *harmless):
            yield HostedTool(kind)


def undated(kind: str) -> str:
    """A tool's type without its date, as in web_search_20250305."""
    return re.sub(r"(?:_\d+)+$", "", kind)


def store_off(body: Object) -> Object:
    """Turn off storage in a request to an API that stores by default.

    A background request is left alone, since it is only answered from storage.
    """
    return body if body.get("background") else body | {"store": False}


def has_messages(body: Object) -> bool:
    messages = body.get("messages")
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(obj(message).get("role") in _ROLES for message in messages)
    )


def has(*fields: str) -> Callable[[Object], bool]:
    return lambda body: any(isinstance(body.get(field), str | list | dict) for field in fields)

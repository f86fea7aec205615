"""What a model answered, and the draft of it that a format fills in event by event."""

import re
from typing import Any

from msgspec import Struct

from dejarun.providers.wire import parse, string

UNDER_WAY = ("queued", "in_progress")
_TAGS = "think|thinking|thought|reasoning|seed:think"
_OPENS = re.compile(rf"<(?:{_TAGS})>|\[THINK\]|<\|channel\|>analysis", re.IGNORECASE)
_CLOSES = re.compile(
    rf"</(?:{_TAGS})>\s*|\[/THINK\]\s*|<\|channel\|>final<\|message\|>", re.IGNORECASE
)


def without_thinking(text: str) -> str:
    """The text without what stands in tags such as <think>.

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
    pending: str | None = None  # the id to ask for, while a background request is unanswered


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
        """Note the tokens used. Streams report running totals, so the last one stands."""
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

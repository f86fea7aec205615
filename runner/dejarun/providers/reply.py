"""What a model answered, and the draft of it that a format fills in event by event."""

from typing import Any

from msgspec import Struct

from dejarun.providers.wire import parse, string


class ToolCall(Struct, frozen=True):
    """A call that the model asked for."""

    id: str  # empty where the provider gives none
    name: str
    arguments: Any  # parsed; the model's own text where that is not JSON


class Reply(Struct):
    """A model's answer, whatever its wire format."""

    model: str | None = None
    fingerprint: str | None = None
    input_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # thinking included
    text: str = ""
    tool_calls: list[ToolCall] = []  # for the agent to make, not those that the provider ran
    error: str | None = None


class DraftCall(Struct):
    """A tool call whose arguments may still be arriving."""

    id: str = ""
    name: str = ""
    arguments: Any = None
    pieces: list[str] = []

    def finish(self) -> ToolCall:
        arguments = "".join(self.pieces) or self.arguments
        if isinstance(arguments, str) and (parsed := parse(arguments.strip() or "{}")) is not None:
            arguments = parsed
        return ToolCall(self.id, self.name, {} if arguments is None else arguments)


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

    def used(self, input_tokens: int | None, output_tokens: int | None) -> None:
        """Streams report running totals, so the last one stands."""
        if input_tokens or self.reply.input_tokens is None:
            self.reply.input_tokens = input_tokens
        if output_tokens or self.reply.output_tokens is None:
            self.reply.output_tokens = output_tokens

    def call(
        self, id: object, name: object, arguments: Any = None, slot: object = None
    ) -> DraftCall:
        call = self.slots[str(slot)] = DraftCall(string(id), string(name), arguments)
        self.calls.append(call)
        return call

    def extend_call(self, slot: object, piece: object) -> None:
        if call := self.slots.get(str(slot)):
            call.pieces.append(string(piece))

    def finish(self) -> Reply:
        self.reply.text = "".join(self.texts)
        self.reply.tool_calls = [call.finish() for call in self.calls if call.name]
        return self.reply

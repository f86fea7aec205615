"""What a model answered, whole or streamed."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from dejarun.providers.failures import error_in, error_message
from dejarun.providers.wire import Object, events, obj, objects, parse, string, text_of, total


class ToolCall(Struct, frozen=True):
    id: str  # empty where the provider gives none
    name: str
    arguments: Any  # parsed; the model's own text where that is not JSON


class Reply(Struct):
    model: str | None = None
    fingerprint: str | None = None
    input_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # thinking included
    text: str = ""
    tool_calls: list[ToolCall] = []  # for the agent to make, not those that the provider ran
    error: str | None = None


def read_reply(body_text: str | None) -> Reply:
    draft = _Draft()
    for event in events(body_text or ""):
        if error := error_in(event):
            draft.reply.error = error_message(error)
        _reader_for(event)(event, draft)
    return draft.finish()


class _Call(Struct):
    id: str = ""
    name: str = ""
    arguments: Any = None
    pieces: list[str] = []

    def finish(self) -> ToolCall:
        arguments = "".join(self.pieces) or self.arguments
        if isinstance(arguments, str) and (parsed := parse(arguments.strip() or "{}")) is not None:
            arguments = parsed
        return ToolCall(self.id, self.name, {} if arguments is None else arguments)


class _Draft:
    def __init__(self) -> None:
        self.reply = Reply()
        self.texts: list[str] = []
        self.calls: list[_Call] = []
        self.slots: dict[str, _Call] = {}  # the call that each stream index is filling

    def served(self, model: object, fingerprint: object = None) -> None:
        self.reply.model = string(model) or self.reply.model
        self.reply.fingerprint = string(fingerprint) or self.reply.fingerprint

    def used(self, input_tokens: int | None, output_tokens: int | None) -> None:
        """Streams report running totals, so the last one stands."""
        if input_tokens or self.reply.input_tokens is None:
            self.reply.input_tokens = input_tokens
        if output_tokens or self.reply.output_tokens is None:
            self.reply.output_tokens = output_tokens

    def call(self, id: object, name: object, arguments: Any = None, slot: object = None) -> _Call:
        call = self.slots[str(slot)] = _Call(string(id), string(name), arguments)
        self.calls.append(call)
        return call

    def extend_call(self, slot: object, piece: object) -> None:
        if call := self.slots.get(str(slot)):
            call.pieces.append(string(piece))

    def finish(self) -> Reply:
        self.reply.text = "".join(self.texts)
        self.reply.tool_calls = [call.finish() for call in self.calls if call.name]
        return self.reply


def _reader_for(event: Object) -> Callable[[Object, _Draft], None]:
    kind = string(event.get("type"))
    if "choices" in event or string(event.get("object")).startswith("chat.completion"):
        return _chat
    if kind.startswith("response.") or isinstance(event.get("output"), list):
        return _responses
    if kind.startswith(("message", "content_block")):
        return _anthropic
    if "candidates" in event or "usageMetadata" in event:
        return _gemini
    if "message" in obj(event.get("output")):
        return _converse
    return _ollama if "done" in event else _unknown


def _first(alternatives: object) -> Object:
    return next((each for each in objects(alternatives) if not each.get("index")), {})


def _chat(event: Object, draft: _Draft) -> None:
    draft.served(event.get("model"), event.get("system_fingerprint"))
    usage = obj(event.get("usage")) or obj(obj(event.get("x_groq")).get("usage"))
    sent, answered = total(usage, "prompt_tokens"), total(usage, "completion_tokens")
    if sent is not None and (both := total(usage, "total_tokens")):
        answered = max(answered or 0, both - sent)  # some count thinking only in the total
    draft.used(sent, answered)
    choice = _first(event.get("choices"))
    draft.texts.append(string(choice.get("text")))
    if message := obj(choice.get("message")):
        _chat_message(message, draft)
    else:
        _chat_delta(obj(choice.get("delta")), draft)


def _chat_calls(message: Object) -> list[Object]:
    legacy = obj(message.get("function_call"))
    return objects(message.get("tool_calls")) or ([{"function": legacy}] if legacy else [])


def _chat_message(message: Object, draft: _Draft) -> None:
    draft.texts += [text_of(message.get("content")), string(message.get("refusal"))]
    for call in _chat_calls(message):
        function = obj(call.get("function")) or obj(call.get("custom"))
        arguments = function.get("arguments", function.get("input"))
        draft.call(call.get("id"), function.get("name"), arguments)


def _chat_delta(delta: Object, draft: _Draft) -> None:
    draft.texts += [text_of(delta.get("content")), string(delta.get("refusal"))]
    for piece in _chat_calls(delta):
        slot, function = piece.get("index"), obj(piece.get("function")) or obj(piece.get("custom"))
        id, name = string(piece.get("id")), string(function.get("name"))
        arguments = function.get("arguments", function.get("input"))
        call = draft.slots.get(str(slot))
        # Some servers send every call whole under one index, or under none.
        if call is None or (name and call.name and (id != call.id if id else _is_whole(call))):
            call = draft.call(id, name, slot=slot)
        call.id, call.name = call.id or id, call.name or name
        if isinstance(arguments, dict):
            call.arguments = arguments
        else:
            call.pieces.append(string(arguments))


def _is_whole(call: _Call) -> bool:
    return call.arguments is not None or parse("".join(call.pieces)) is not None


def _responses(event: Object, draft: _Draft) -> None:
    kind, slot, item = string(event.get("type")), event.get("output_index"), obj(event.get("item"))
    if kind in ("response.output_text.delta", "response.refusal.delta"):
        draft.texts.append(string(event.get("delta")))
    elif kind == "response.function_call_arguments.delta":
        draft.extend_call(slot, event.get("delta"))
    elif kind in ("response.output_item.added", "response.output_item.done"):
        _response_call(item, draft, slot)
    response = obj(event.get("response")) if kind.startswith("response.") else event
    draft.served(response.get("model"))
    usage = obj(response.get("usage"))
    draft.used(total(usage, "input_tokens"), total(usage, "output_tokens"))
    if output := objects(response.get("output")):
        draft.texts, draft.calls, draft.slots = [], [], {}
        for index, item in enumerate(output):
            _response_call(item, draft, index)
            for part in objects(item.get("content")) if item.get("type") == "message" else []:
                draft.texts.append(string(part.get("text")) or string(part.get("refusal")))


def _response_call(item: Object, draft: _Draft, slot: object) -> None:
    if item.get("type") not in ("function_call", "custom_tool_call"):
        return
    call = draft.slots.get(str(slot))
    if call is None or call.id != string(item.get("call_id")):
        call = draft.call(item.get("call_id"), item.get("name"), slot=slot)
    if arguments := item.get("arguments", item.get("input")):
        call.arguments, call.pieces = arguments, []


def _anthropic(event: Object, draft: _Draft) -> None:
    message, delta = obj(event.get("message")) or event, obj(event.get("delta"))
    draft.served(message.get("model"))
    usage = obj(message.get("usage"))
    sent = total(usage, "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    draft.used(sent, total(usage, "output_tokens"))
    for block in [*objects(message.get("content")), obj(event.get("content_block"))]:
        draft.texts.append(string(block.get("text")))
        if block.get("type") == "tool_use":
            draft.call(block.get("id"), block.get("name"), block.get("input"), event.get("index"))
    draft.texts.append(string(delta.get("text")))
    draft.extend_call(event.get("index"), delta.get("partial_json"))


def _gemini(event: Object, draft: _Draft) -> None:
    draft.served(event.get("modelVersion"))
    usage = obj(event.get("usageMetadata"))
    draft.used(
        total(usage, "promptTokenCount", "toolUsePromptTokenCount"),
        total(usage, "candidatesTokenCount", "thoughtsTokenCount"),
    )
    parts = objects(obj(_first(event.get("candidates")).get("content")).get("parts"))
    draft.texts.append(text_of(parts))
    for part in parts:
        if call := obj(part.get("functionCall")):
            draft.call(call.get("id"), call.get("name"), call.get("args"))


def _converse(event: Object, draft: _Draft) -> None:
    usage = obj(event.get("usage"))
    sent = total(usage, "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
    draft.used(sent, total(usage, "outputTokens"))
    parts = objects(obj(event["output"]["message"]).get("content"))
    draft.texts.append(text_of(parts))
    for part in parts:
        if call := obj(part.get("toolUse")):
            draft.call(call.get("toolUseId"), call.get("name"), call.get("input"))


def _ollama(event: Object, draft: _Draft) -> None:
    draft.served(event.get("model"))
    draft.used(total(event, "prompt_eval_count"), total(event, "eval_count"))
    draft.texts.append(string(event.get("response")))
    _chat_message(obj(event.get("message")), draft)


def _unknown(event: Object, draft: _Draft) -> None:
    """Embeddings and the like still name a model and count tokens."""
    draft.served(event.get("model"))
    usage = obj(event.get("usage"))
    draft.used(total(usage, "prompt_tokens"), total(usage, "completion_tokens"))

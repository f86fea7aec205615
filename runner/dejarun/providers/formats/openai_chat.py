"""OpenAI's chat completions, which most other servers speak too."""

from collections.abc import Iterator

from dejarun.providers.format import (
    Draft,
    DraftCall,
    Endpoint,
    Format,
    HostedTool,
    has,
    has_messages,
    store_off,
    typed_tools,
)
from dejarun.providers.wire import (
    Object,
    first_choice,
    less,
    obj,
    objects,
    parse,
    string,
    text_of,
    total,
)

_HARMLESS = ("web_search", "web_search_preview", "browser_search", "code_interpreter")


def _read(event: Object, draft: Draft) -> None:
    draft.served(event.get("model"), event.get("system_fingerprint"))
    usage = obj(event.get("usage")) or obj(obj(event.get("x_groq")).get("usage"))
    sent, answered = total(usage, "prompt_tokens"), total(usage, "completion_tokens")
    if sent is not None and (both := total(usage, "total_tokens")):
        answered = max(answered or 0, both - sent)  # some count thinking only in the total
    cached = total(obj(usage.get("prompt_tokens_details")), "cached_tokens")
    draft.used(sent, answered, cached or total(usage, "prompt_cache_hit_tokens"))
    choice = first_choice(event.get("choices"))
    draft.texts.append(string(choice.get("text")))
    if message := obj(choice.get("message")):
        read_message(message, draft)
    else:
        _chat_delta(obj(choice.get("delta")), draft)


def _chat_calls(message: Object) -> list[Object]:
    legacy = obj(message.get("function_call"))
    return objects(message.get("tool_calls")) or ([{"function": legacy}] if legacy else [])


def read_message(message: Object, draft: Draft) -> None:
    draft.texts += [text_of(message.get("content")), string(message.get("refusal"))]
    for call in _chat_calls(message):
        function = obj(call.get("function")) or obj(call.get("custom"))
        arguments = function.get("arguments", function.get("input"))
        draft.call(call.get("id"), function.get("name"), arguments)


def _chat_delta(delta: Object, draft: Draft) -> None:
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


def _is_whole(call: DraftCall) -> bool:
    return call.arguments is not None or parse("".join(call.pieces)) is not None


def _owns(event: Object) -> bool:
    return "choices" in event or string(event.get("object")).startswith("chat.completion")


def _hosted(body: Object) -> Iterator[HostedTool]:
    for holder in (body, *objects(body.get("messages"))):
        yield from typed_tools(holder.get("tools"), _HARMLESS)
    for server in objects(body.get("mcp_servers")):  # as proxies pass it on to Anthropic
        yield HostedTool("mcp_servers", "mcp", string(server.get("name")))


def _unstored(body: Object) -> Object:
    """Turn off storage, and drop `metadata`, which OpenAI refuses on an unstored completion."""
    return store_off(less(body, "metadata")) if body.get("store") else body


FORMAT = Format(
    (
        Endpoint(("/chat/completions",), has_messages, unnamed=lambda body: True),
        Endpoint(("/completions",), has("prompt")),
        Endpoint(("/v1/moderations",), has("input"), "read", lambda body: set(body) == {"input"}),
        Endpoint(("/embeddings", "/moderations"), has("input", "prompt"), "read"),
    ),
    _owns,
    _read,
    _hosted,
    unstored=_unstored,
)

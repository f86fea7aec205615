"""Cohere's chat, version 2."""

from dejarun.providers.format import Draft, Endpoint, Format, has_messages
from dejarun.providers.formats.openai_chat import read_message
from dejarun.providers.wire import Object, obj, string, total


def _read(event: Object, draft: Draft) -> None:
    delta = obj(event.get("delta"))
    usage = obj(event.get("usage") or delta.get("usage"))
    tokens = obj(usage.get("tokens") or usage.get("billed_units"))
    counts = {key: int(n) for key, n in (usage | tokens).items() if _is_count(n)}
    draft.used(*(total(counts, f"{key}_tokens") for key in ("input", "output", "cached")))
    read_message(obj(event.get("message")), draft)
    piece, slot = obj(delta.get("message")), event.get("index")
    draft.texts.append(string(obj(piece.get("content")).get("text")))
    call = obj(piece.get("tool_calls"))
    function = obj(call.get("function"))
    if function.get("name"):
        draft.call(call.get("id"), function["name"], slot=slot)
    draft.extend_call(slot, function.get("arguments"))


def _is_count(value: object) -> bool:
    return type(value) is int or (isinstance(value, float) and value.is_integer())


def _owns(event: Object) -> bool:
    streamed = string(event.get("type")).startswith(("message-", "content-", "tool-"))
    return streamed or ("finish_reason" in event and "message" in event)


FORMAT = Format((Endpoint(("/v2/chat",), has_messages),), _owns, _read)

"""OpenAI's Responses API."""

from dejarun.providers.format import Endpoint, Format, has
from dejarun.providers.reply import Draft
from dejarun.providers.wire import Object, obj, objects, string, total


def _read(event: Object, draft: Draft) -> None:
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


def _response_call(item: Object, draft: Draft, slot: object) -> None:
    if item.get("type") not in ("function_call", "custom_tool_call"):
        return
    call = draft.slots.get(str(slot))
    if call is None or call.id != string(item.get("call_id")):
        call = draft.call(item.get("call_id"), item.get("name"), slot=slot)
    if arguments := item.get("arguments", item.get("input")):
        call.arguments, call.pieces = arguments, []


def _owns(event: Object) -> bool:
    return string(event.get("type")).startswith("response.") or isinstance(
        event.get("output"), list
    )


def _is_request(body: Object) -> bool:
    if "input" in body:
        return isinstance(body["input"], str | list)
    return has("previous_response_id", "prompt", "conversation", "instructions")(body)


def _has_stored_prompt(body: Object) -> bool:
    return string(obj(body.get("prompt")).get("id")).startswith("pmpt_")


FORMAT = Format(
    (
        Endpoint(("/responses",), _is_request, unnamed=_has_stored_prompt),
        Endpoint(("/responses/compact",), _is_request),
        Endpoint(("/responses/input_tokens",), has("input", "prompt"), "read"),
    ),
    _owns,
    _read,
)

"""OpenAI's Responses API."""

from collections.abc import Callable, Iterator
from typing import Any

from dejarun.providers.format import (
    UNDER_WAY,
    Draft,
    Endpoint,
    Format,
    HostedTool,
    Threads,
    has,
    store_off,
    typed_tools,
)
from dejarun.providers.wire import Object, less, obj, objects, string, total

_HARMLESS = (
    *("namespace", "computer", "computer_use_preview", "local_shell", "apply_patch"),  # not hosted
    *("web_search", "web_search_preview", "x_search", "file_search", "tool_search", "clock"),
    *("image_generation", "video_read", "programmatic_tool_calling"),
    *("code_interpreter", "shell"),  # in a new container with no network
)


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
    cached = total(obj(usage.get("input_tokens_details")), "cached_tokens")
    tools = objects([*obj(response.get("tool_usage")).values()])  # billed apart, as images are
    sent, answered = (
        sum(total(each, key) or 0 for each in (usage, *tools)) if key in usage else None
        for key in ("input_tokens", "output_tokens")
    )
    draft.used(sent, answered, cached)
    if response.get("background") or not kind:  # any stream starts "in_progress"
        draft.progress(response.get("id"), response.get("status"))
    draft.reply.is_compaction = response.get("object") == "response.compaction"
    if not draft.reply.is_compaction and (output := objects(response.get("output"))):
        draft.texts, draft.calls, draft.slots = [], [], {}
        for index, item in enumerate(output):
            _response_call(item, draft, index)
            is_own = item.get("type") == "message" and item.get("role") in (None, "assistant")
            for part in objects(item.get("content")) if is_own else []:
                draft.texts.append(string(part.get("text")) or string(part.get("refusal")))


def _response_call(item: Object, draft: Draft, slot: object) -> None:
    kind = string(item.get("type"))
    if not kind.endswith(("_call", "approval_request")) or item.get("approval_request_id"):
        return  # an approved call was counted when it was asked for
    is_own = "call_id" in item or kind in ("function_call", "custom_tool_call")
    id, call = string(item.get("call_id" if is_own else "id")), draft.slots.get(str(slot))
    if call is None or call.id != id:
        call = draft.call(id, item.get("name") or kind.removesuffix("_call"), slot=slot)
    call.hosted = not is_own
    given = (item.get(key) for key in ("arguments", "input", "action", "operation"))
    rest = {key: item[key] for key in ("actions", "queries", "code") if item.get(key)}
    if arguments := next(filter(None, given), rest):
        call.arguments, call.pieces = arguments, []


def _hosted(body: Object) -> Iterator[HostedTool]:
    for tool in objects(body.get("tools")):
        # xAI takes the key and asks for no approval.
        asks = tool.get("require_approval") == "always" and "grok" not in string(body.get("model"))
        if not (asks and tool.get("type") == "mcp"):
            yield from _hosted_tool(tool)
    for item in objects(body.get("input")):
        for tool in objects(item.get("tools")) if item.get("type") != "mcp_list_tools" else ():
            yield from _hosted_tool(tool)
        if item.get("type") == "mcp_approval_response" and item.get("approve") is not False:
            yield HostedTool("mcp", "approval", string(item.get("approval_request_id")))
        # An "auto" container is the one that the conversation last used.
        if container := _container(item) or _container(item.get("environment")):
            yield HostedTool(string(item.get("type")), "container", container)
    if _has_stored_prompt(body) and "tools" not in body:
        yield HostedTool("prompt", "prompt", body["prompt"]["id"])


def _hosted_tool(tool: Object) -> Iterator[HostedTool]:
    yield from typed_tools([tool], _HARMLESS)
    kind, place = string(tool.get("type")), tool.get("container") or tool.get("environment")
    if kind in ("code_interpreter", "shell"):
        if container := string(place) or _container(place):
            yield HostedTool(kind, "container", container)
        elif obj(obj(place).get("network_policy")).get("type") not in (None, "disabled"):
            yield HostedTool(kind)


def _container(holder: object) -> str:
    return string(obj(holder).get("container_id"))


def _conversation(body: Object) -> str:
    return string(body.get("conversation")) or string(obj(body.get("conversation")).get("id"))


def turns_of(body: Object) -> list[Any]:
    given = body.get("input", [])
    return given if isinstance(given, list) else [{"role": "user", "content": given}]


def _answer(found: list[Object]) -> tuple[str, list[Any] | None]:
    wholes = (obj(event.get("response")) or event for event in reversed(found))
    last = next((whole for whole in wholes if "id" in whole), {})
    done = last.get("status") not in UNDER_WAY
    return string(last.get("id")), objects(last.get("output")) if done else None


def _is_reference(item: Any) -> bool:
    kind = obj(item).get("type")
    return kind == "item_reference" or (kind == "reasoning" and not item.get("encrypted_content"))


def _portable(items: list[Any], is_stored: Callable[[str], bool]) -> list[Any]:
    """Drop the approvals that were acted on, and the ids that the provider does not know."""
    ran = (item for item in objects(items) if item.get("type") == "mcp_call")
    acted_on = {string(item.get("approval_request_id")) for item in ran} - {""}
    kept = []
    for item in items:
        kind, id = string(obj(item).get("type")), string(obj(item).get("id"))
        is_gone = bool(id) and not is_stored(id)
        if kind.startswith("mcp_approval"):
            if string(item.get("approval_request_id", id)) in acted_on:
                continue
        elif kind == "mcp_call":
            item = less(item, "approval_request_id")
        elif is_gone and kind == "reasoning" and _is_reference(item):
            continue
        elif is_gone and kind in ("message", "function_call", "custom_tool_call"):
            item = less(item, "id")
        kept.append(item)
    return kept


def _owns(event: Object) -> bool:
    whole = event.get("object") == "response" or isinstance(event.get("output"), list)
    return whole or string(event.get("type")).startswith("response.")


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
    _hosted,
    Threads(
        "input",
        lambda body: _conversation(body) or string(body.get("previous_response_id")),
        lambda body: not _conversation(body),
        ("conversation", "previous_response_id"),
        turns_of,
        _answer,
        lambda body: (
            bool(body.get("previous_response_id")) or any(map(_is_reference, turns_of(body)))
        ),
        _portable,
    ),
    store_off,
)

"""Bedrock's Converse API."""

from collections.abc import Iterator

from dejarun.providers.format import Draft, Endpoint, Format, HostedTool, has, has_messages
from dejarun.providers.formats import anthropic
from dejarun.providers.wire import Object, obj, objects, string, text_of, total


def _read(event: Object, draft: Draft) -> None:
    usage = obj(event.get("usage"))
    sent = total(usage, "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
    draft.used(sent, total(usage, "outputTokens"), total(usage, "cacheReadInputTokens"))
    slot, delta = event.get("contentBlockIndex"), obj(event.get("delta"))
    whole = objects(obj(obj(event.get("output")).get("message")).get("content"))
    draft.texts.append(text_of([*whole, delta]))
    for part in [*whole, obj(event.get("start"))]:
        if use := obj(part.get("toolUse")):
            call = draft.call(use.get("toolUseId"), use.get("name"), use.get("input"), slot)
            call.hosted = use.get("type") == "server_tool_use"
    draft.extend_call(slot, obj(delta.get("toolUse")).get("input"))


def _owns(event: Object) -> bool:
    streamed = "contentBlockIndex" in event or "inputTokens" in obj(event.get("usage"))
    return streamed or "message" in obj(event.get("output"))


def _hosted(body: Object) -> Iterator[HostedTool]:
    for tool in objects(obj(body.get("toolConfig")).get("tools")):
        name = string(obj(tool.get("systemTool")).get("name"))
        if name and name not in ("nova_grounding", "nova_code_interpreter"):
            yield HostedTool(name)
    yield from anthropic.FORMAT.hosted(obj(body.get("additionalModelRequestFields")))


FORMAT = Format(
    (
        Endpoint(("/converse", "/converse-stream"), has_messages),
        Endpoint(("/count-tokens",), has("input", "prompt"), "read"),
    ),
    _owns,
    _read,
    _hosted,
)

"""Bedrock's Converse API."""

from dejarun.providers.format import Endpoint, Format, has, has_messages
from dejarun.providers.reply import Draft
from dejarun.providers.wire import Object, obj, objects, text_of, total


def _read(event: Object, draft: Draft) -> None:
    usage = obj(event.get("usage"))
    sent = total(usage, "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
    draft.used(sent, total(usage, "outputTokens"))
    parts = objects(obj(event["output"]["message"]).get("content"))
    draft.texts.append(text_of(parts))
    for part in parts:
        if call := obj(part.get("toolUse")):
            draft.call(call.get("toolUseId"), call.get("name"), call.get("input"))


FORMAT = Format(
    (
        Endpoint(("/converse", "/converse-stream"), has_messages),
        Endpoint(("/count-tokens",), has("input", "prompt"), "read"),
    ),
    lambda event: "message" in obj(event.get("output")),
    _read,
)

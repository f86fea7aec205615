"""Anthropic's Messages API, directly or through Vertex AI or Bedrock's invoke."""

from dejarun.providers.format import Endpoint, Format, has_messages
from dejarun.providers.reply import Draft
from dejarun.providers.wire import Object, obj, objects, string, total


def _read(event: Object, draft: Draft) -> None:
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


FORMAT = Format(
    (
        Endpoint(("/messages/count_tokens", "/count-tokens:rawPredict"), has_messages, "read"),
        Endpoint(
            ("/messages", ":rawPredict", ":streamRawPredict", "/invoke", "-with-response-stream"),
            lambda body: "max_tokens" in body and has_messages(body),
        ),
    ),
    lambda event: string(event.get("type")).startswith(("message", "content_block")),
    _read,
)

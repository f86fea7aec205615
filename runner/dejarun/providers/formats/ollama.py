"""Ollama's own API."""

from dejarun.providers.format import Draft, Endpoint, Format, has, has_messages
from dejarun.providers.formats.openai_chat import read_message
from dejarun.providers.wire import Object, obj, string, total


def _read(event: Object, draft: Draft) -> None:
    draft.served(event.get("model"))
    draft.used(total(event, "prompt_eval_count"), total(event, "eval_count"))
    draft.texts.append(string(event.get("response")))
    read_message(obj(event.get("message")), draft)


FORMAT = Format(
    (
        Endpoint(("/api/chat",), has_messages),
        Endpoint(("/api/generate",), has("prompt")),
        Endpoint(("/api/embed",), has("input", "prompt"), "read"),
    ),
    lambda event: "done" in event,
    _read,
)

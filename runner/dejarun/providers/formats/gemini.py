"""Gemini's generateContent."""

from dejarun.providers.format import Endpoint, Format, has
from dejarun.providers.reply import Draft
from dejarun.providers.wire import Object, first_choice, obj, objects, text_of, total


def _read(event: Object, draft: Draft) -> None:
    draft.served(event.get("modelVersion"))
    usage = obj(event.get("usageMetadata"))
    draft.used(
        total(usage, "promptTokenCount", "toolUsePromptTokenCount"),
        total(usage, "candidatesTokenCount", "thoughtsTokenCount"),
    )
    parts = objects(obj(first_choice(event.get("candidates")).get("content")).get("parts"))
    draft.texts.append(text_of(parts))
    for part in parts:
        if call := obj(part.get("functionCall")):
            draft.call(call.get("id"), call.get("name"), call.get("args"))


FORMAT = Format(
    (
        Endpoint((":generateContent", ":streamGenerateContent"), has("contents")),
        Endpoint(
            (":countTokens", ":embedContent", ":batchEmbedContents"),
            has("contents", "content", "requests", "generateContentRequest"),
            "read",
        ),
    ),
    lambda event: "candidates" in event or "usageMetadata" in event,
    _read,
)

"""Gemini's generateContent."""

import re
from collections.abc import Iterator

from dejarun.providers.format import Draft, Endpoint, Format, HostedTool, has
from dejarun.providers.wire import Object, first_choice, obj, objects, string, text_of, total

HARMLESS = (
    *("function_declarations", "computer_use"),  # the agent runs these
    *("google_search", "google_search_retrieval", "enterprise_web_search", "google_maps"),
    *("parallel_ai_search", "exa_ai_search", "url_context", "file_search", "retrieval"),
    *("tool_search", "code_execution"),
)


def _read(event: Object, draft: Draft) -> None:
    draft.served(event.get("modelVersion"))
    usage = obj(event.get("usageMetadata"))
    draft.used(
        total(usage, "promptTokenCount", "toolUsePromptTokenCount"),
        total(usage, "candidatesTokenCount", "thoughtsTokenCount"),
        total(usage, "cachedContentTokenCount"),
    )
    parts = objects(obj(first_choice(event.get("candidates")).get("content")).get("parts"))
    draft.texts.append(text_of(parts))
    for part in parts:
        if call := obj(part.get("functionCall")):
            draft.call(call.get("id"), call.get("name"), call.get("args"))
        elif code := obj(part.get("executableCode")):
            draft.call("", "code_execution", code).hosted = True


def _hosted(body: Object) -> Iterator[HostedTool]:
    """Yield the hosted tools in a request.

    The API takes its keys in camel case and in snake case, and a lone tool without a list.
    """
    for tool in objects(body.get("tools")) or [obj(body.get("tools"))]:
        for key, value in tool.items():
            kind = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key)
            if "mcp" in kind and value:
                server = next(iter(objects(value)), obj(value))
                yield HostedTool(key, "mcp", string(server.get("name")))
            elif kind not in HARMLESS and value not in (None, []):
                yield HostedTool(key)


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
    _hosted,
)

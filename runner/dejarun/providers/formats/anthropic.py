"""Anthropic's Messages API, directly or through Vertex AI or Bedrock's invoke."""

from collections.abc import Iterator
from typing import Any

from dejarun.providers.format import (
    Draft,
    Endpoint,
    Format,
    HostedTool,
    Threads,
    has_messages,
    typed_tools,
)
from dejarun.providers.wire import Object, less, obj, objects, string, total

_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_HARMLESS = (
    *("bash", "text_editor", "computer", "memory", "wait"),  # the agent runs these
    *("computer_toolset", "browser_toolset"),  # and these too
    *("web_search", "web_fetch", "tool_search_tool_bm25", "tool_search_tool_regex", "advisor"),
    "code_execution",  # in a new container, which has no network
    "tool_reference",
)


def _read(event: Object, draft: Draft) -> None:
    message, delta = obj(event.get("message")) or event, obj(event.get("delta"))
    draft.served(message.get("model"))
    draft.used(*_tokens(obj(message.get("usage"))))
    for block in [*objects(message.get("content")), obj(event.get("content_block"))]:
        draft.texts.append(string(block.get("text")))
        if (kind := string(block.get("type"))).endswith("tool_use"):
            call = draft.call(
                block.get("id"), block.get("name"), block.get("input"), event.get("index")
            )
            call.hosted = kind != "tool_use"
    draft.texts.append(string(delta.get("text")))
    draft.extend_call(event.get("index"), delta.get("partial_json"))


def _tokens(usage: Object) -> list[int | None]:
    """The token counts in a response's usage.

    The totals leave out steps such as a compaction or an advisor, which are billed as well.
    """
    steps, counts = objects(usage.get("iterations")), []
    apart = [step for step in steps if step.get("type") not in ("message", "fallback_message")]
    own = [step for step in steps if step not in apart]
    for fields in (_INPUT, ("output_tokens",), ("cache_read_input_tokens",)):
        stated = total(usage, *fields)
        ours, more = (sum(total(step, *fields) or 0 for step in each) for each in (own, apart))
        counts.append(max(stated or 0, ours) + more if steps else stated)
    return counts


def _hosted(body: Object) -> Iterator[HostedTool]:
    for server in objects(body.get("mcp_servers")):
        yield HostedTool("mcp_servers", "mcp", string(server.get("name")))
    yield from typed_tools(body.get("tools"), _HARMLESS)
    for message in objects(body.get("messages")):
        yield from typed_tools(message.get("tools"), _HARMLESS)
        for block in objects(message.get("content")):
            if block.get("type") == "tool_addition":
                added = obj(block.get("tool"))
                yield from typed_tools([added.get("definition", added)], _HARMLESS)
    if container := string(body.get("container")) or string(obj(body.get("container")).get("id")):
        yield HostedTool("container", "container", container)


def _answer(found: list[Object]) -> tuple[str, list[Any] | None]:
    message = obj(found[0].get("message")) or found[0] if found else {}
    whole = [{"role": "assistant", "content": message.get("content")}] if len(found) == 1 else None
    return string(message.get("id")), whole


def _previous(body: Object) -> str:
    return string(obj(body.get("thread")).get("previous_message_id"))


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
    _hosted,
    Threads(
        "messages",
        _previous,
        lambda body: False,
        ("thread",),
        lambda body: objects(body.get("messages")),
        _answer,
        lambda body: bool(_previous(body)),
    ),
    lambda body: body if _previous(body) else less(body, "thread"),
)

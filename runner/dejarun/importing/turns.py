"""Builds one model call from its spans: its request, its answer and what the export lacks."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from dejarun.common.text import strings_in
from dejarun.importing.conventions import View, parsed_object
from dejarun.providers import read_reply
from dejarun.providers.format import has_messages
from dejarun.providers.rebuild import CUT, Chat, chat_settings, flattened, no_definition
from dejarun.providers.wire import (
    Object,
    as_text,
    first,
    less,
    nested,
    obj,
    objects,
    string,
    text_of,
)
from dejarun.trace.events import Usage

CHAT = "/v1/chat/completions"
_HIDDEN = {
    "__REDACTED__": "content that the exporter hid (see OPENINFERENCE_HIDE_INPUTS)",
    "<truncated due to size": "content that Langfuse cut for its size",
    "@@@langfuseMedia:": "media that Langfuse stores apart",
    "[Scrubbed due to ": "content that Logfire scrubbed",
}
_CLIENT_OPTIONS = ("extra_headers", "extra_query", "extra_body", "timeout", "langsmith_extra")
# Arguments that a client library turns into something else before it sends the request.
_NOT_SENT = {"text_format", "betas", "api_key", "api_base", "base_url", "args", "kwargs"}
_CHAT_PARTS = ("text", "image_url", "input_audio", "file", "refusal")


class ToolUse(Struct):
    """A tool call, with its outcome where the export holds that."""

    id: str
    name: str
    arguments: Any
    result: Any = None
    error: str | None = None
    ms: float = 0.0
    spans: list[str] = []


class Turn(Struct):
    """One model call and the tool calls that follow from it."""

    spans: list[str]
    start: int
    ms: float = 0.0
    path: str = CHAT  # empty for tool calls that follow no model call
    request: Object = {}
    response: str | None = None
    error: str | None = None
    usage: Usage | None = None
    tools: list[ToolUse] = []
    missing: list[str] = []  # empty if the request is as it was sent
    messages: list[Object] = []  # the request's, as OpenAI chat
    answer: Object | None = None  # the answer, as an OpenAI chat message


def fill(turn: Turn, views: Sequence[View]) -> None:
    """Give the turn the fullest request and answer that the views hold."""
    for view in views:
        view.input = parsed if isinstance(parsed := nested(view.input), dict | list) else view.input
    served = string(_any(view.served for view in views))
    tokens = (_any(nested(getattr(v, k)) for v in views) for k in ("input_tokens", "output_tokens"))
    turn.usage = Usage(served or None, None, *(n if type(n) is int else None for n in tokens))
    if not any(_take_exact(turn, view) for view in views if view.is_verbatim):
        _rebuild(turn, views)
    if turn.response is None:
        _find_answer(turn, views)


def set_answer(turn: Turn, message: Object) -> None:
    """Make this message the turn's answer, as a chat completion."""
    usage = turn.usage or Usage()
    reason = "tool_calls" if message.get("tool_calls") else "stop"
    counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    body = {
        "object": "chat.completion",
        "model": usage.model or turn.request.get("model"),
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {name: count for name, count in counts.items() if count is not None},
    }
    turn.answer, turn.response = message, as_text(body)


def _any(values: Iterable[Any]) -> Any:
    return next(filter(None, values), None)


def _take_exact(turn: Turn, view: View) -> bool:
    given = obj(view.input)
    body = less(given, *_CLIENT_OPTIONS) | obj(given.get("extra_body"))
    answer = parsed_object(view.output)
    path = _endpoint(body, answer, string(view.provider))
    if not path or _hidden_in(body):
        return False
    chat = Chat()
    chat.add_request(body)
    turn.path, turn.request, turn.messages = path, body, chat.messages
    if (reply := read_reply(text := as_text(answer))).known and (reply.text or reply.tool_calls):
        known = turn.usage or Usage()
        counts = (
            reply.input_tokens or known.input_tokens,
            reply.output_tokens or known.output_tokens,
        )
        turn.usage = Usage(reply.model or known.model, reply.fingerprint, *counts)
        turn.response, turn.answer = text, _answer_in(answer)[0]
    return True


def _endpoint(body: Object, answer: Object, provider: str) -> str | None:
    """Return the API path that accepts this body, or None if it is a framework's arguments."""
    formats = (body.get(key) for key in ("response_format", "output_format"))
    if not string(body.get("model")) or body.keys() & _NOT_SENT or any(map(string, formats)):
        return None
    tools, messages = body.get("tools") or [], objects(body.get("messages"))
    if len(objects(tools)) != len(tools):
        return None
    if "messages" not in body:
        is_responses = answer.get("object") == "response" or (not answer and provider == "openai")
        return "/v1/responses" if is_responses and "input" in body else None
    if not has_messages(body) or any("parts" in message for message in messages):
        return None
    kinds = {part.get("type") for each in messages for part in objects(each.get("content"))}
    calls = [call for message in messages for call in objects(message.get("tool_calls"))]
    # Training files may give a call no id and its arguments parsed, which no provider takes.
    if any(not call.get("id") or obj(obj(call.get("function")).get("arguments")) for call in calls):
        return None
    is_chat = (
        "system" not in body
        and kinds <= {*_CHAT_PARTS}
        and all("function" in each or "custom" in each for each in (*tools, *calls))
    )
    if "choices" in answer or (is_chat and provider != "anthropic" and not answer.get("type")):
        return CHAT if is_chat else None
    roles = {message["role"] for message in messages}
    is_anthropic = "max_tokens" in body and roles <= {"user", "assistant"} and not calls
    return "/v1/messages" if is_anthropic and not any("function" in t for t in tools) else None


def _hidden_in(body: Object) -> list[str]:
    text = as_text(body)
    return [what for sign, what in _HIDDEN.items() if sign in text]


def _rebuild(turn: Turn, views: Sequence[View]) -> None:
    chats = [_chat_of(view) for view in views]
    chat = max(chats, key=lambda each: (len(each.messages), -len(each.missing)))
    if not any(message["role"] != "system" for message in chat.messages):
        chat.messages, chat.missing = [], [what for each in chats for what in each.missing]
    definitions = Chat()
    for view, each in zip(views, chats, strict=True):
        definitions.add_tools([view.tools, *each.tools.values(), view.settings.get("tools")])
        definitions.add_tools(view.settings.get("functions"))
        echo = parsed_object(view.output)  # the Responses API repeats parts of the request
        if echo.get("object") == "response" and chat.messages:
            definitions.add_tools(echo.get("tools"))
            chat.add_system(echo.get("instructions"))
    given = flattened(*(each for v in reversed(views) for each in (v.settings, obj(v.input))))
    model = _any(view.model for view in views) or first(given, "model", "model_name", "model_id")
    defined = {*map(no_definition, definitions.tools)}  # the tools that another view defines
    turn.missing = [what for what in chat.missing + definitions.missing if what not in defined]
    if not (model := string(model)):
        model = string(turn.usage and turn.usage.model)
        turn.missing.append("the requested model" + (" (the served one is used)" if model else ""))
    is_openai = any(string(view.provider).startswith(("openai", "azure")) for view in views)
    turn.messages = chat.messages
    turn.request = {"model": model} if model else {}
    turn.request["messages"] = chat.messages
    if definitions.tools:
        turn.request["tools"] = [*definitions.tools.values()]
    turn.request |= chat_settings(given, is_openai=is_openai, has_tools=bool(definitions.tools))
    turn.missing += _hidden_in(turn.request)
    if any(_ends_at_a_limit(text) for text in strings_in(chat.messages)):
        turn.missing.append(f"perhaps {CUT}")
    if all(message["content"] == "__REDACTED__" for message in chat.messages):
        chat.messages.clear()
    turn.missing.append("any setting that the export leaves out, such as tool_choice")


def _chat_of(view: View) -> Chat:
    chat = Chat()
    chat.add_request(view.input)
    chat.add_system(view.system)
    chat.missing += view.missing
    return chat


def _ends_at_a_limit(text: str) -> bool:
    """Whether a text seems to have been cut at a length limit.

    Nothing marks plain text that was cut, but limits are round numbers.
    """
    size = len(text)
    is_round = size % 100 == 0 or size.bit_count() == 1 or size == 4095
    return size >= 100 and is_round and not re.search(r"[.!?}\]\n]$", text)


def _find_answer(turn: Turn, views: Sequence[View]) -> None:
    answers = [_answer_in(view.output) for view in views]
    message = max((each or {} for each, _ in answers), key=lambda m: len(m.get("tool_calls", ())))
    if message := message or _any(each for each, _ in answers):
        set_answer(turn, message)
    elif not turn.error:
        turn.missing += [what for _, missing in answers for what in missing if what == CUT]


def _answer_in(output: Any) -> tuple[Object | None, list[str]]:
    """The answer as one chat message, and what reading it lost."""
    chat = Chat()
    chat.add_answer(output)
    said = [message for message in chat.messages if message["role"] == "assistant"]
    calls = [call for message in said for call in message.get("tool_calls", ())]
    text = "".join(text_of(message["content"]) for message in said)
    if not (calls or text) or text == "__REDACTED__":
        return None, chat.missing
    answer: Object = {"role": "assistant", "content": text or None}
    return answer | ({"tool_calls": calls} if calls else {}), chat.missing

"""The conventions by which spans describe model calls and tools. One span may follow several."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from dejarun.importing.records import Event, Score, Span, score
from dejarun.providers.wire import Object, nested, obj, string

Kind = Literal["tool", "embedding", "model", "other"]

# The conventions' names for each kind of span.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("llm", "generation", "chat", "generate_content", "text_completion"), "model"),
    **dict.fromkeys(("tool", "execute_tool"), "tool"),
    **dict.fromkeys(("embedding", "embeddings"), "embedding"),
}


class View(Struct):
    """One convention's reading of a span. Values may be parsed, or still be JSON text."""

    kind: Kind = "other"
    input: Any = None  # a request, its messages, or a tool's arguments
    output: Any = None
    is_verbatim: bool = False  # whether `input`, if it is a provider's request, is as it was sent
    system: Any = None
    tools: Any = None
    settings: Object = {}
    provider: Any = None
    model: Any = None  # as requested
    served: Any = None
    input_tokens: Any = None
    output_tokens: Any = None
    name: Any = None  # the tool's name
    call_id: Any = None
    agent: Any = None
    conversation: Any = None
    scores: list[Score] = []
    missing: list[str] = []


def under(attributes: Object, prefix: str) -> Object:
    """Select the attributes whose names start with the prefix, and strip it from the names."""
    return {key[len(prefix) :]: item for key, item in attributes.items() if key.startswith(prefix)}


def indexed(attributes: Object, prefix: str) -> dict[int, Object]:
    """The items of a list that was flattened to `prefix.N.field`, in order."""
    items: dict[int, Object] = {}
    for key, value in under(attributes, f"{prefix}.").items():
        index, _, field = key.partition(".")
        if index.isdecimal():
            items.setdefault(int(index), {})[field] = value
    return dict(sorted(items.items()))


def gaps(messages: dict[int, Object]) -> list[str]:
    """Report the messages that the exporter dropped.

    Exporters keep 128 attributes of a span, and Python's drops the oldest.
    """
    lost = max(messages, default=-1) + 1 - sum(bool(m.get("role")) for m in messages.values())
    if not lost:
        return []
    return ["messages that the exporter dropped (raise OTEL_ATTRIBUTE_COUNT_LIMIT)"]


def parsed_object(value: Any) -> Object:
    return obj(nested(value))


def _openinference(span: Span, events: Sequence[Event]) -> list[View]:
    """OpenInference, which Arize Phoenix's instrumentations write."""
    found = span.attributes
    whole = View(
        _KINDS.get(string(found.get("openinference.span.kind", "LLM")).lower(), "other"),
        found.get("input.value"),
        found.get("output.value"),
        is_verbatim=True,
        name=found.get("tool.name"),
        call_id=found.get("tool.id"),
        agent=found.get("agent.name"),
        conversation=found.get("session.id"),
    )
    for kind in ("evaluation", "annotation"):
        for item in indexed(found, f"{kind}s").values():
            given = under(item, f"{kind}.")
            values, why = (given.get("score"), given.get("label")), given.get("explanation")
            whole.scores.append(score(span.trace, span.id, given.get("name"), *values, comment=why))
    if whole.kind != "model":
        return [whole]
    whole.settings = parsed_object(found.get("llm.invocation_parameters"))
    whole.tools = [tool.get("tool.json_schema") for tool in indexed(found, "llm.tools").values()]
    whole.provider = found.get("llm.provider") or found.get("llm.system")
    whole.served = found.get("llm.model_name")
    whole.input_tokens = found.get("llm.token_count.prompt")
    whole.output_tokens = found.get("llm.token_count.completion")
    asked, answered = (_messages(found, f"llm.{side}_messages") for side in ("input", "output"))
    flat = replace(whole, is_verbatim=False, scores=[], missing=gaps(asked))
    flat.input = [message for message in asked.values() if message.get("role")]
    flat.output = [*answered.values()]
    return [whole, flat]


def _messages(found: Object, prefix: str) -> dict[int, Object]:
    return {at: _message(under(item, "message.")) for at, item in indexed(found, prefix).items()}


def _message(flat: Object) -> Object:
    calls = [under(call, "tool_call.") for call in indexed(flat, "tool_calls").values()]
    if "function_call_name" in flat:
        name, arguments = flat["function_call_name"], flat.get("function_call_arguments_json")
        calls.append({"function.name": name, "function.arguments": arguments})
    parts = [under(part, "message_content.") for part in indexed(flat, "contents").values()]
    return flat | {
        "content": flat.get("content")
        or [part | {"image_url": part.get("image.image.url")} for part in parts if part],
        "tool_calls": [{"id": call.get("id")} | under(call, "function.") for call in calls],
    }


def _langsmith(span: Span, events: Sequence[Event]) -> list[View]:
    """LangSmith's runs. Its wrappers log a client's arguments, and LangChain its own objects."""
    found, metadata = span.attributes, under(span.attributes, "langsmith.metadata.")
    threads = (metadata.get(key) for key in ("thread_id", "session_id", "conversation_id"))
    view = View(
        _KINDS.get(string(found.get("langsmith.span.kind")).lower(), "other"),
        nested(found.get("gen_ai.prompt")),
        nested(found.get("gen_ai.completion")),
        call_id=found.get("gen_ai.tool.call.id"),
        conversation=next(filter(None, threads), None),
    )
    if view.kind == "tool":
        result = obj(view.output).get("output", view.output)
        view.output = result.get("content") if "tool_call_id" in obj(result) else result
    elif view.kind == "model":
        given = metadata.get("usage_metadata") or obj(view.output).get("usage_metadata")
        usage = parsed_object(given)
        view.input_tokens = usage.get("input_tokens")
        view.output_tokens = usage.get("output_tokens")
        view.provider, view.model = metadata.get("ls_provider"), metadata.get("ls_model_name")
        view.settings = under(metadata, "ls_") | parsed_object(metadata.get("ls_invocation_params"))
        view.settings |= parsed_object(found.get("langsmith.invocation_params"))
        view.is_verbatim = True
        if isinstance(messages := obj(view.input).get("messages"), list):
            view.input = view.input | {"messages": [*map(_with_content, messages)]}
    return [view]


def _with_content(message: Any) -> Any:
    """Restore the null content that LangSmith drops from a message that only calls tools."""
    return {"content": None} | message if obj(message).get("tool_calls") else message


def _vercel(span: Span, events: Sequence[Event]) -> list[View]:
    """The Vercel AI SDK's own attributes."""
    found = under(span.attributes, "ai.")
    operation = string(found.get("operationId")) or span.name
    agent = found.get("telemetry.functionId")
    if call := under(found, "toolCall."):
        given, result = call.get("args", call.get("input")), call.get("result", call.get("output"))
        return [View("tool", given, result, name=call.get("name"), call_id=call.get("id"))]
    if not operation.endswith((".doGenerate", ".doStream")):
        return [View("embedding" if ".embed" in operation else "other", agent=agent)]
    answer = under(found, "response.") or under(found, "result.")
    text, calls = answer.get("text") or answer.get("object"), nested(answer.get("toolCalls"))
    view = View(
        "model",
        found.get("prompt.messages"),
        {"content": text, "tool_calls": calls} if text or calls else None,
        tools=found.get("prompt.tools"),
        settings=under(found, "settings.") | {"tool_choice": found.get("prompt.toolChoice")},
        provider=found.get("model.provider"),
        model=found.get("model.id"),
        served=answer.get("model"),
        input_tokens=found.get("usage.inputTokens", found.get("usage.promptTokens")),
        output_tokens=found.get("usage.outputTokens", found.get("usage.completionTokens")),
        agent=agent,
        missing=["the schema of the answer"] if "Object." in operation else [],
    )
    return [view]


_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_REFERENCE = "messages that were uploaded elsewhere (gen_ai.input.messages.ref)"


def _genai(span: Span, events: Sequence[Event]) -> list[View]:
    """OpenTelemetry's GenAI conventions: the new attributes, and the older message events."""
    found: Object = {}
    for event in events:
        if event.name.startswith(("gen_ai.client.inference.", "gen_ai.content.")):
            found |= under(obj(event.body) | event.attributes, "gen_ai.")
    found |= under(span.attributes, "gen_ai.")
    operation = string(found.get("operation.name"))
    is_request = not operation and "request.model" in found and "agent.name" not in found
    view = View(
        _KINDS.get(operation, "model" if is_request else "other"),
        agent=found.get("agent.name"),
        conversation=found.get("conversation.id"),
    )
    if view.kind == "tool":
        view.name, view.call_id = found.get("tool.name"), found.get("tool.call.id")
        view.input, view.output = found.get("tool.call.arguments"), found.get("tool.call.result")
        return [view]
    view.input = found.get("input.messages") or _event_messages(events) or found.get("prompt")
    view.output = found.get("output.messages") or _choice(events) or found.get("completion")
    view.system, view.tools = found.get("system_instructions"), found.get("tool.definitions")
    view.settings = under(found, "request.")
    view.provider = found.get("provider.name") or found.get("system")
    view.model, view.served = found.get("request.model"), found.get("response.model")
    view.input_tokens = found.get("usage.input_tokens", found.get("usage.prompt_tokens"))
    view.output_tokens = found.get("usage.output_tokens", found.get("usage.completion_tokens"))
    if not view.input and any(key in found for key in ("input.messages.ref", "input.messages_ref")):
        view.missing = [_REFERENCE]
    return [view]


def _body(event: Event) -> Object:
    carried = event.attributes.get("gen_ai.event.content")
    return parsed_object(event.body or carried) or event.attributes


def _event_messages(events: Sequence[Event]) -> list[Object]:
    messages = [{"role": _ROLES[e.name]} | _body(e) for e in events if e.name in _ROLES]
    # With content capture off, the events still come, and hold no text.
    return messages if any(message.get("content") for message in messages) else []


def _choice(events: Sequence[Event]) -> object:
    choice = next((_body(event) for event in events if event.name == "gen_ai.choice"), {})
    return choice.get("message") or (choice if choice.get("content") else None)


def _adk(span: Span, events: Sequence[Event]) -> list[View]:
    """Google's Agent Development Kit, which logs requests and answers in its SDK's shapes."""
    found = under(span.attributes, "gcp.vertex.agent.")
    if span.name == "execute_tool (merged)":  # it repeats the results of parallel calls
        return [View("tool", name="")]
    if "tool_call_args" in found:
        return [View("tool", found["tool_call_args"], found.get("tool_response"))]
    if "llm_request" not in found:
        return []
    return [View("model", found["llm_request"], found.get("llm_response"))]


def _openllmetry(span: Span, events: Sequence[Event]) -> list[View]:
    """The indexed attributes that OpenLLMetry wrote before it took up the GenAI conventions."""
    found, entity = span.attributes, under(span.attributes, "traceloop.entity.")
    if found.get("traceloop.span.kind") == "tool":
        return [View("tool", entity.get("input"), entity.get("output"), name=entity.get("name"))]
    asked, answered = (indexed(found, f"gen_ai.{side}") for side in ("prompt", "completion"))
    kind: Kind = "model" if asked or answered else "other"
    view = View(
        "embedding" if found.get("llm.request.type") == "embedding" else kind,
        [_with_calls(message) for message in asked.values() if message.get("role")],
        [_with_calls(message) for message in answered.values()],
        tools=[*indexed(found, "llm.request.functions").values()],
        settings=under(found, "llm.") | under(found, "llm.request."),
        agent=found.get("traceloop.workflow.name"),
        missing=gaps(asked),
    )
    return [view]


def _with_calls(flat: Object) -> Object:
    return flat | {"tool_calls": [*indexed(flat, "tool_calls").values()]}


# Langfuse's wrapper of the OpenAI client logs these although they were not sent.
_DEFAULTS = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}


def _langfuse(span: Span, events: Sequence[Event]) -> list[View]:
    """Langfuse's observations, whose input and output keep each framework's own shape."""
    found = under(span.attributes, "langfuse.observation.")
    kind = _KINDS.get(string(found.get("type")).lower(), "other")
    usage = parsed_object(found.get("usage_details"))
    settings = parsed_object(found.get("model.parameters"))
    view = View(
        "embedding" if kind == "model" and span.name.endswith("-embedding") else kind,
        found.get("input"),
        found.get("output"),
        tools=found.get("metadata.tools"),
        settings={k: v for k, v in settings.items() if nested(v) != _DEFAULTS.get(k)},
        served=found.get("model.name"),
        input_tokens=usage.get("input") or usage.get("prompt_tokens") or usage.get("input_tokens"),
        output_tokens=(
            usage.get("output") or usage.get("completion_tokens") or usage.get("output_tokens")
        ),
        conversation=span.attributes.get("session.id"),
    )
    return [view]


def _chat(span: Span, events: Sequence[Event]) -> list[View]:
    """The steps of a chat, as its container names them."""
    found = under(span.attributes, "chat.") if span.source == "chat" else {}
    if result := found.get("result"):
        name, call_id = result.get("name", ""), result.get("tool_call_id")
        return [View("tool", output=result.get("content"), name=name, call_id=call_id)]
    if "request" not in found:
        return []
    return [View("model", parsed_object(found["request"]), found["answer"], is_verbatim=True)]


# Each reader, with the attribute prefixes that show its convention. If two views of a call are
# equally complete, the earlier one is used.
_READERS: tuple[tuple[Callable[[Span, Sequence[Event]], list[View]], tuple[str, ...]], ...] = (
    (_openinference, ("openinference.", "llm.input_", "llm.output_", "llm.model_name")),
    (_langsmith, ("langsmith.",)),
    (_vercel, ("ai.",)),
    (_genai, ("gen_ai.",)),
    (_adk, ("gcp.vertex.agent.",)),
    (_openllmetry, ("gen_ai.prompt.", "gen_ai.completion.", "llm.request.", "traceloop.")),
    (_langfuse, ("langfuse.observation.",)),
    (_chat, ("chat.",)),
)
_SIGNS = tuple(sign for _, signs in _READERS for sign in signs)
_ALSO_READ = ("llm.", "input.", "output.", "tool.", "session.id", "agent.name", "annotations.")


def views_of(span: Span, events: Sequence[Event]) -> list[View]:
    names = "\n" + "\n".join(span.attributes) + ("\ngen_ai." if events else "")
    readers = (read for read, signs in _READERS if any(f"\n{sign}" in names for sign in signs))
    return [view for read in readers for view in read(span, events)]


def is_read(attribute: str) -> bool:
    """Whether an import may need this attribute. The others need not be kept."""
    return attribute.startswith((*_SIGNS, *_ALSO_READ, "evaluations.", "langfuse.trace.name"))

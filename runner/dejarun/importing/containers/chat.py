"""Chats, as fine-tuning files and request logs hold them. Each answer in one is a model call."""

import json
from collections.abc import Iterator

from dejarun.importing.records import Record, Span, digest, nested
from dejarun.providers.wire import Object, less, obj, objects

# A line may also hold its logger's own fields, which no provider would take.
_REQUEST_FIELDS = (
    *("model", "system", "tools", "functions", "tool_choice", "function_call", "response_format"),
    *("parallel_tool_calls", "temperature", "top_p", "top_k", "seed", "stop", "stop_sequences"),
    *("max_tokens", "max_completion_tokens", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "thinking", "verbosity", "logit_bias"),
)


def fits(row: Object) -> bool:
    is_exchange = "model" in obj(nested(row.get("request"))) and "response" in row
    return is_exchange or isinstance(row.get("messages"), list)


def read(row: Object) -> Iterator[Record]:
    trace = digest(json.dumps(row, sort_keys=True))

    def span(number: int, attributes: Object) -> Span:
        return Span(trace, f"{number:06}", "chat", "chat", attributes=attributes)

    yield Span(trace, "chat", "chat", name="chat")
    if "messages" not in row:
        yield span(0, {"chat.request": row["request"], "chat.answer": row["response"]})
        return
    messages = [less(message, "weight") for message in row["messages"]]
    fields = {key: value for key, value in row.items() if key in _REQUEST_FIELDS}
    if row.get("response") and messages and messages[-1]["role"] != "assistant":
        request = fields | {"messages": messages}
        yield span(0, {"chat.request": request, "chat.answer": row["response"]})
        return
    answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and at]
    for at in answers or [len(messages)]:
        request = fields | {"messages": messages[:at]}
        yield span(at, {"chat.request": request, "chat.answer": messages[at : at + 1]})
    # No later request holds the results that follow the last answer.
    for at, message in enumerate(objects(messages)):
        if answers and at > answers[-1] and message["role"] in ("tool", "function"):
            yield span(at, {"chat.result": message})

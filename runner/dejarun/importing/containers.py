"""Readers for each export format. Each turns one JSON object into records."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from dejarun.importing import otlp
from dejarun.importing.records import (
    MISSHAPEN,
    Damage,
    Record,
    Span,
    camel_case,
    digest,
    identifier,
    misshapen,
    nanoseconds,
    score,
)
from dejarun.providers.wire import Object, less, nested, obj, objects, string

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _is_langsmith(row: Object) -> bool:
    return "run_type" in row or "dotted_order" in row or ("run_id" in row and "key" in row)


def _langsmith(row: Object) -> Iterator[Record]:
    """LangSmith's runs and feedback, from its API, its exports or its clients' uploads."""
    if "run_id" in row and "key" in row:
        trace, values = row.get("trace_id") or row["run_id"], (row.get("score"), row.get("value"))
        yield score(trace, row["run_id"], row["key"], *values, comment=row.get("comment"))
        return
    # The dotted order lists the run's ancestors from the root, and then the run.
    line = _UUID.findall(string(row.get("dotted_order")))
    run_id = line[-1] if line and not row.get("id") else row["id"]
    ancestors = line[:-1] or nested(row.get("parent_run_ids")) or [None]
    parent = row.get("parent_run_id") or ancestors[-1]
    trace = row.get("trace_id") or ancestors[0] or parent or run_id
    yield Span(
        identifier(trace),
        identifier(run_id),
        "langsmith",
        identifier(parent),
        string(row.get("name")),
        nanoseconds(row.get("start_time")),
        nanoseconds(row.get("end_time")),
        _without_traceback(string(row.get("error"))) or None,
        _attributes(row),
    )
    for name, stats in obj(nested(row.get("feedback_stats"))).items():
        comment = "; ".join(filter(None, obj(stats).get("comments") or ()))
        for label in obj(obj(stats).get("values")) or [None]:
            yield score(trace, run_id, name, obj(stats).get("avg"), label, comment=comment)
    for child in objects(row.get("child_runs")):
        yield from _langsmith(child | {"trace_id": trace, "parent_run_id": run_id})


def _attributes(row: Object) -> Object:
    """A run's fields as the attributes that LangSmith's SDKs send over OTLP."""
    extra = obj(nested(row.get("extra")))
    metadata = obj(extra.get("metadata")) | obj(row.get("metadata"))
    found = {
        **{f"langsmith.metadata.{key}": value for key, value in metadata.items()},
        "langsmith.span.kind": row.get("run_type"),
        "langsmith.invocation_params": extra.get("invocation_params"),
        "gen_ai.tool.call.id": extra.get("tool_call_id"),
        "gen_ai.prompt": row.get("inputs"),
        "gen_ai.completion": row.get("outputs"),
    }
    return {key: value for key, value in found.items() if value}


def _without_traceback(error: str) -> str:
    return error.partition("Traceback (most recent call last)")[0].strip() or error


# Each field becomes the attribute that Langfuse's SDKs send over OTLP.
_ATTRIBUTES = {
    "type": "langfuse.observation.type",
    "input": "langfuse.observation.input",
    "output": "langfuse.observation.output",
    "providedModelName": "langfuse.observation.model.name",
    "model": "langfuse.observation.model.name",
    "modelParameters": "langfuse.observation.model.parameters",
    "usageDetails": "langfuse.observation.usage_details",
    "sessionId": "session.id",
    "traceName": "langfuse.trace.name",
}


def _is_langfuse(row: Object) -> bool:
    row = _in_camel_case(row)
    is_row = "traceId" in row and ("startTime" in row or "type" in row)
    return is_row or "observations" in row or _is_score(row) or _is_trace(row)


def _langfuse(row: Object) -> Iterator[Record]:
    """Langfuse's observations, traces and scores, from its API or its exports."""
    row = _in_camel_case(row)
    if "observations" in row:
        trace = obj(row.get("trace")) or row
        shared = {"traceId": trace.get("id"), "sessionId": trace.get("sessionId")}
        shared["traceName"] = trace.get("name")
        if row["observations"] and not objects(row["observations"]):
            yield Damage("", "", "It lists only the ids of its observations. Export those too.")
        for each in objects(row["observations"]):
            yield _observation(shared | each)
        for each in objects(trace.get("scores")) or objects(row.get("scores")):
            yield from _score(shared | each)
    elif _is_score(row):
        yield from _score(row)
    elif _is_trace(row):  # it only adds a name, and gets a parent so that it is not a root
        named = {_ATTRIBUTES["traceName"]: row["name"]}
        yield Span(identifier(row["id"]), "trace", "langfuse", "trace", attributes=named)
    else:
        yield _observation(row)


def _in_camel_case(row: Object) -> Object:
    """A row with its fields in camel case. Exports to blob storage spell them with underscores."""
    return {camel_case(key): value for key, value in row.items()} if "trace_id" in row else row


def _is_trace(row: Object) -> bool:
    return row.keys() >= {"id", "name", "timestamp", "tags"} and "traceId" not in row


def _is_score(row: Object) -> bool:
    has_value = "value" in row or "stringValue" in row
    return "name" in row and has_value and any(k in row for k in ("traceId", "subject", "dataType"))


def _score(row: Object) -> Iterator[Record]:
    subject = obj(row.get("subject"))
    ids = {string(subject.get("kind")): subject.get("id")}
    trace = row.get("traceId") or subject.get("traceId") or ids.get("trace")
    span = row.get("observationId") or ids.get("observation")
    # A category's number is 0 unless the project maps it to one.
    is_category = row.get("dataType") == "CATEGORICAL" and not row.get("configId")
    value = None if is_category and row.get("stringValue") else row.get("value")
    yield score(trace, span, row["name"], value, row.get("stringValue"), comment=row.get("comment"))


def _observation(row: Object) -> Span:
    metadata = obj(nested(row.get("metadata")))
    own = {name: row[field] for field, name in _ATTRIBUTES.items() if row.get(field) is not None}
    for name in (_ATTRIBUTES["input"], _ATTRIBUTES["output"]):
        if string(own.get(name)).startswith('"'):  # some exports encode JSON text once more
            own[name] = nested(own[name])
    if tools := metadata.get("tools"):
        own["langfuse.observation.metadata.tools"] = tools
    # The API cuts metadata at 200 characters, and the observation's own fields hold the content.
    sent = {k: v for k, v in _group(metadata, "attributes").items() if len(string(v)) != 200}
    if not (row["traceId"] and row["id"]):
        raise KeyError("traceId" if row["id"] else "id")
    return Span(
        identifier(row["traceId"]),
        identifier(row["id"]),
        "langfuse",
        identifier(row.get("parentObservationId")),
        string(row.get("name")),
        nanoseconds(row.get("startTime")),
        nanoseconds(row.get("endTime")),
        (string(row.get("statusMessage")) or "an error") if row.get("level") == "ERROR" else None,
        sent | own,
        string(_group(metadata, "resourceAttributes").get("service.name")),
        has_remote_parent=row.get("isRootObservation") is True,
    )


def _group(metadata: Object, name: str) -> Object:
    """One group of a row's metadata.

    What came over OTLP is kept in the metadata, nested or under dotted names.
    """
    dotted = {k.partition(".")[2]: v for k, v in metadata.items() if k.startswith(f"{name}.")}
    return obj(nested(metadata.get(name))) | dotted


# The fields of a real request. A log line may also hold others, which no provider would accept.
_REQUEST_FIELDS = (
    *("model", "system", "tools", "functions", "tool_choice", "function_call", "response_format"),
    *("parallel_tool_calls", "temperature", "top_p", "top_k", "seed", "stop", "stop_sequences"),
    *("max_tokens", "max_completion_tokens", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "thinking", "verbosity", "logit_bias"),
)


def _is_chat(row: Object) -> bool:
    is_exchange = "model" in obj(nested(row.get("request"))) and "response" in row
    return is_exchange or isinstance(row.get("messages"), list)


def _chat(row: Object) -> Iterator[Record]:
    """Read a chat from a fine-tuning file or a request log. Each answer is a model call."""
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


Reader = Callable[[Object], Iterator[Record]]

# The first reader that fits an object takes it.
_READERS: tuple[tuple[Callable[[Object], bool], Reader], ...] = (
    (otlp.fits, otlp.read),
    (_is_langsmith, _langsmith),
    (_is_langfuse, _langfuse),
    (_is_chat, _chat),
)
# The keys under which a page of an API, or a client's upload, holds its rows.
_ENVELOPES = ("data", "items", "runs", "post", "patch", "batch", "body")


def records(value: Any, place: str) -> Iterator[Record]:
    for row, read in _rows(value):
        if read is None:
            yield Damage("", place, "It is no span, score or chat that dejarun knows.")
            continue
        try:
            for record in read(row):
                yield Damage(record.trace, place, record.why) if type(record) is Damage else record
        except MISSHAPEN as error:
            trace = identifier(row.get("traceId") or row.get("trace_id"))
            yield Damage(trace, place, misshapen(error))


def is_unknown(value: Any) -> bool:
    return not any(read for _, read in _rows(value))


def _rows(value: Any) -> Iterator[tuple[Any, Reader | None]]:
    if isinstance(value, list) and value and all("role" in obj(item) for item in value):
        yield {"messages": value}, _chat
    elif isinstance(value, list):
        for item in value:
            yield from _rows(item)
    elif not isinstance(value, dict):
        yield value, None
    elif read := next((read for fits, read in _READERS if fits(value)), None):
        yield value, read
    elif inside := [value[key] for key in _ENVELOPES if isinstance(value.get(key), list | dict)]:
        yield from _rows(inside)
    elif value:
        yield value, None

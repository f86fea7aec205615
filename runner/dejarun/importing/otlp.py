"""OpenTelemetry's protocol, as JSON or protobuf, and the span objects of its JavaScript SDK."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from dejarun.importing.records import (
    MISSHAPEN,
    Damage,
    Event,
    Record,
    Span,
    camel_case,
    identifier,
    misshapen,
    nanoseconds,
)
from dejarun.providers.wire import Object, obj, string

_RESOURCES = ("resourceSpans", "resourceLogs", "batches", "resource_spans", "resource_logs")
_SCOPES = ("scopeSpans", "scopeLogs", "instrumentationLibrarySpans")
_BASE64_ID = re.compile(r"[\w+/-]{11}=|[\w+/-]{22}==")
_REMOTE_PARENT = 0x200


def fits(row: Object) -> bool:
    return any(key in row for key in (*_RESOURCES, "resourceMetrics", "spanContext"))


def read(row: Object) -> Iterator[Record]:
    if "spanContext" in row:
        parent = obj(row.get("parentSpanContext")).get("spanId")
        yield from _span({"parentSpanId": parent} | row | row["spanContext"], "")
        return
    if "resource_spans" in row or "resource_logs" in row:
        row = _in_camel_case(row)
    for resource in _under(row, _RESOURCES):
        service = string(_pairs(obj(resource.get("resource"))).get("service.name"))
        for scope in _under(resource, _SCOPES):
            for key, read_one in (("spans", _span), ("logRecords", _log)):
                for item in scope.get(key) or ():
                    try:
                        yield from read_one(item, service)
                    except MISSHAPEN as error:
                        yield Damage(hex_id(obj(item).get("traceId")), "", misshapen(error))


def from_protobuf(data: bytes, signal: str | None = None) -> Object:
    """The message in its JSON form. Raises ValueError."""
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    try:
        if signal != "logs":
            traces = TracesData.FromString(data)
            # Nothing marks a message's kind, but log records read as spans have no trace id.
            scopes = (scope for each in traces.resource_spans for scope in each.scope_spans)
            if signal or any(span.trace_id for scope in scopes for span in scope.spans):
                return dict(MessageToDict(traces))
    except DecodeError:
        if signal:
            raise ValueError("it is not an OTLP message") from None
    try:
        return dict(MessageToDict(LogsData.FromString(data)))
    except DecodeError:
        raise ValueError("it is not an OTLP message") from None


def hex_id(given: object) -> str:
    """An id in hex. The specification asks for hex, and protobuf's own JSON writes base64."""
    if _BASE64_ID.fullmatch(text := string(given)):
        text = base64.urlsafe_b64decode(text).hex()
    return identifier(text) if text.strip("0") else ""


def _under(holder: Object, keys: tuple[str, ...]) -> Iterator[Object]:
    return (item for key in keys for item in holder.get(key) or ())


def _span(span: Object, service: str) -> Iterator[Record]:
    trace, span_id = hex_id(span["traceId"]), hex_id(span["spanId"])
    if not (trace and span_id):
        raise KeyError("spanId" if trace else "traceId")
    attributes, status = _pairs(span), obj(span.get("status"))
    events = [
        Event(trace, span_id, string(each.get("name")), _time(each, "time"), None, _pairs(each))
        for each in span.get("events") or ()
    ]
    error = None
    if str(status.get("code")) in ("2", "STATUS_CODE_ERROR"):
        raised = next((e.attributes for e in reversed(events) if e.name == "exception"), {})
        told = ": ".join(filter(None, (raised.get(f"exception.{k}") for k in ("type", "message"))))
        error = str(status.get("message") or told or attributes.get("error.type") or "an error")
    yield from (event for event in events if event.name.startswith("gen_ai."))
    yield Span(
        trace,
        span_id,
        "otlp",
        hex_id(span.get("parentSpanId")),
        string(span.get("name")),
        _time(span, "startTime"),
        _time(span, "endTime"),
        error,
        attributes,
        service,
        sum(int(span.get(f"dropped{kind}Count") or 0) for kind in ("Attributes", "Events")),
        bool(int(span.get("flags") or 0) & _REMOTE_PARENT),
    )


def _log(record: Object, service: str) -> Iterator[Record]:
    attributes = _pairs(record)
    name = string(record.get("eventName") or attributes.get("event.name"))
    if name.startswith("gen_ai.") and (trace := hex_id(record.get("traceId"))):
        at = _time(record, "time") or _time(record, "observedTime")
        body = _value(record.get("body"))
        yield Event(trace, hex_id(record.get("spanId")), name, at, body, attributes)


def _time(holder: Object, name: str) -> int:
    return nanoseconds(holder.get(f"{name}UnixNano") or holder.get(name))


def _pairs(holder: Object, key: str = "attributes") -> Object:
    if isinstance(pairs := holder.get(key) or (), dict):
        return pairs
    return {string(pair["key"]): _value(pair.get("value")) for pair in pairs}


def _value(typed: Object | None) -> Any:
    for kind, value in (typed or {}).items():
        if value is None:
            continue
        if kind == "arrayValue":
            return [_value(item) for item in value.get("values") or ()]
        if kind == "kvlistValue":
            return _pairs(value, "values")
        return int(value) if kind == "intValue" else value
    return None


def _in_camel_case(value: Any) -> Any:
    """Put every key in camel case. Protobuf's JSON may keep the field names of the schema."""
    if isinstance(value, list):
        return [_in_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {camel_case(key): _in_camel_case(item) for key, item in value.items()}

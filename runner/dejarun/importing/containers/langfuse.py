"""Langfuse's observations, traces and scores, from its API or its exports."""

import re
from collections.abc import Iterator

from dejarun.importing.records import Damage, Record, Span, identifier, nanoseconds, nested, score
from dejarun.providers.wire import Object, obj, objects, string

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


def fits(row: Object) -> bool:
    row = _in_camel_case(row)
    is_row = "traceId" in row and ("startTime" in row or "type" in row)
    return is_row or "observations" in row or _is_score(row) or _is_trace(row)


def read(row: Object) -> Iterator[Record]:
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
    elif _is_trace(row):  # it adds only its name to its observations
        named = {_ATTRIBUTES["traceName"]: row["name"]}
        yield Span(identifier(row["id"]), "trace", "langfuse", attributes=named)
    else:
        yield _observation(row)


def _in_camel_case(row: Object) -> Object:
    """Put a row's field names in camel case.

    Exports to blob storage spell their fields with underscores.
    """
    if "trace_id" not in row:
        return row
    return {re.sub(r"_(\w)", lambda m: m[1].upper(), key): value for key, value in row.items()}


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

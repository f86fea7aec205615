"""LangSmith's runs and feedback, from its API, its exports or its clients' uploads."""

import re
from collections.abc import Iterator

from dejarun.importing.records import Record, Span, identifier, nanoseconds, nested, score
from dejarun.providers.wire import Object, obj, objects, string

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def fits(row: Object) -> bool:
    return "run_type" in row or "dotted_order" in row or ("run_id" in row and "key" in row)


def read(row: Object) -> Iterator[Record]:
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
        yield from read(child | {"trace_id": trace, "parent_run_id": run_id})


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

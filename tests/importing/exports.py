"""A small support run, as each kind of export holds it."""

import json

from dejarun.trace import storage

TRACE = "5b8efff798038103d269b633813fc60c"
START = 1_700_000_000  # long before any retention
TOOL = {
    "type": "function",
    "function": {
        "name": "refund",
        "description": "Refund an order.",
        "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
    },
}
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "refund", "arguments": '{"order": "A"}'},
}
MESSAGES = [
    {"role": "system", "content": "Help the customer."},
    {"role": "user", "content": "Refund my café kettle ☕"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "refunded"},
    {"role": "assistant", "content": "It is refunded."},
]


def request(count, messages=MESSAGES):
    return {"model": "m-1", "messages": messages[:count], "tools": [TOOL], "tool_choice": "auto"}


def answer(count, messages=MESSAGES):
    return {
        "object": "chat.completion",
        "model": "m-1-2",
        "choices": [{"message": messages[count]}],
    }


def typed(value):
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"stringValue": value if isinstance(value, str) else json.dumps(value)}


def pairs(attributes):
    return [{"key": key, "value": typed(value)} for key, value in attributes.items()]


def span(n, attributes=None, parent=9, trace=TRACE, error=None, **fields):
    """The span numbered 9 is the root, and the others start in the order of their numbers."""
    start, end = (0, 100) if n == 9 else (n, n + 0.5)
    return {
        "traceId": trace,
        "spanId": f"{n:016x}",
        "parentSpanId": "" if n == 9 else f"{parent:016x}",
        "name": "support" if n == 9 else "step",
        "startTimeUnixNano": str(int((START + start) * 1e9)),
        "endTimeUnixNano": str(int((START + end) * 1e9)),
        "attributes": pairs(attributes or {}),
        "status": {"code": 2, "message": error} if error else {},
        **fields,
    }


def llm(count, messages=MESSAGES):
    bodies = {"input.value": request(count, messages), "output.value": answer(count, messages)}
    return {"openinference.span.kind": "LLM", **bodies}


def spans(trace=TRACE, error=None, messages=MESSAGES):
    """Two model calls, and then their root."""
    calls = [span(n, llm(n, messages), trace=trace) for n in (2, 4)]
    return [*calls, span(9, trace=trace, error=error)]


def otlp(*items):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(items)}]}]}


def protobuf(message, kind="trace"):
    """As OpenTelemetry's own classes encode it."""
    import base64

    from google.protobuf.json_format import Parse
    from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    def with_base64_ids(holder):
        ids = {k: v for k, v in holder.items() if k.endswith("Id")}
        return holder | {k: base64.b64encode(bytes.fromhex(v)).decode() for k, v in ids.items()}

    text = json.dumps(json.loads(json.dumps(message), object_hook=with_base64_ids))
    return Parse(text, (TracesData if kind == "trace" else LogsData)()).SerializeToString()


def observations(trace=TRACE, time="2023-11-14T22:13:2{}Z".format):
    rows = [
        {"id": f"g{n}", "type": "GENERATION", "parentObservationId": "root", "model": "m-1-2"}
        | {"input": json.dumps(request(n)), "output": json.dumps(MESSAGES[n]), "startTime": time(n)}
        for n in (2, 4)
    ]
    root = {"id": "root", "type": "AGENT", "name": "support", "startTime": time(0)}
    return [{"traceId": trace, "endTime": time(5)} | row for row in (*rows, root)]


def langsmith_runs(trace=TRACE, time="2023-11-14T22:13:2{}Z".format):
    rows = [
        {"id": f"g{n}", "run_type": "LLM", "parent_run_ids": [trace], "start_time": time(n)}
        | {"inputs": request(n), "outputs": answer(n)}
        for n in (2, 4)
    ]
    root = {"id": trace, "run_type": "CHAIN", "name": "support", "start_time": time(0)}
    return [{"trace_id": trace, "end_time": time(5)} | row for row in (*rows, root)]


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode()


def imported(project, content, *options):
    """The rows that importing this content gives."""
    folder = {"DEJARUN_TRACES": str(project.root / "traces")}
    ran = project.run("import", project.write("export", content), "--json", *options, env=folder)
    assert ran.status == 0, ran.text
    return ran.json()["runs"]


def stored(project):
    return [storage.read(each.location) for each in storage.open(project.root / "traces").list()]


def bodies(trace):
    return [call.args["body"] for call in trace.calls if call.effect == "model"]


def on_disk(project):
    files = (path for name in ("traces", ".dejarun") for path in (project.root / name).rglob("*"))
    return b"".join(path.read_bytes() for path in files if path.is_file())

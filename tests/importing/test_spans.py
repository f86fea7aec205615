"""Each convention and each shape of message, and what is said to be missing."""

import json

import pytest

from tests.importing.exports import (
    CALL,
    MESSAGES,
    START,
    TOOL,
    TRACE,
    bodies,
    imported,
    lines,
    llm,
    otlp,
    pairs,
    protobuf,
    request,
    span,
    stored,
)
from tests.support.cli import Project

SYSTEM, USER, FINAL = (MESSAGES[n]["content"] for n in (0, 1, 4))
ORDER, DECLARED = {"order": "A"}, TOOL["function"]
ABOUT, SCHEMA = {"name": "refund", "description": "Refund an order."}, DECLARED["parameters"]
GENAI = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m-1"}
PARTS = [
    {"role": "user", "parts": [{"type": "text", "content": USER}]},
    {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "c1", "name": "refund", "arguments": ORDER}],
    },
    {
        "role": "tool",
        "parts": [{"type": "tool_call_response", "id": "other", "response": "refunded"}],
    },
]
NEW = GENAI | {
    "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
    "gen_ai.input.messages": PARTS,
    "gen_ai.tool.definitions": [{"type": "function", **DECLARED}],
    "gen_ai.output.messages": [
        {"role": "assistant", "parts": [{"type": "text", "content": FINAL}]}
    ],
}


def flat(prefix, *items):
    return {f"{prefix}.{n}.{k}": v for n, item in enumerate(items) for k, v in item.items() if v}


def langchain(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", kind], "kwargs": fields}


def langfuse(given, output):
    fields = {"type": "generation", "input": given, "output": output, "model.name": "m-1"}
    return {f"langfuse.observation.{key}": value for key, value in fields.items()}


ASKED = {"tool_calls.0.id": "c1", "tool_calls.0.name": "refund", "tool_calls.0.arguments": ORDER}
OLD = GENAI | {
    **flat("gen_ai.prompt", *MESSAGES[:2], {"role": "assistant"} | ASKED, MESSAGES[3]),
    **flat("gen_ai.completion", MESSAGES[4]),
    **flat("llm.request.functions", DECLARED),
}
OPENINFERENCE = [
    *({f"message.{k}": v for k, v in message.items()} for message in MESSAGES[:2]),
    {"message.role": "assistant", "message.tool_calls.0.tool_call.id": "c1"}
    | {f"message.tool_calls.0.tool_call.function.{k}": v for k, v in CALL["function"].items()},
    *({f"message.{k}": v for k, v in message.items()} for message in MESSAGES[3:]),
]
SHAPES = {
    "genai": NEW,
    "openllmetry": OLD,
    "openinference": {
        "openinference.span.kind": "LLM",
        "llm.invocation_parameters": {"model": "m-1", "_type": "chat"},
        **flat("llm.input_messages", *OPENINFERENCE[:4]),
        **flat("llm.output_messages", OPENINFERENCE[4]),
        "llm.tools.0.tool.json_schema": TOOL,
    },
    "adk": {
        "gcp.vertex.agent.llm_request": {
            "model": "m-1",
            "config": {
                "system_instruction": SYSTEM,
                "tools": [
                    {"function_declarations": [ABOUT | {"parameters": SCHEMA | {"type": "OBJECT"}}]}
                ],
            },
            "contents": [
                {"role": "user", "parts": [{"text": USER}]},
                {
                    "role": "model",
                    "parts": [{"function_call": {"id": "c1", "name": "refund", "args": ORDER}}],
                },
                {
                    "role": "user",
                    "parts": [{"function_response": {"name": "refund", "response": "refunded"}}],
                },
            ],
        },
        "gcp.vertex.agent.llm_response": {"content": {"role": "model", "parts": [{"text": FINAL}]}},
    },
    "vercel": {
        "ai.operationId": "ai.streamText.doStream",
        "ai.model.id": "m-1",
        "ai.prompt.tools": [json.dumps({"type": "function", **ABOUT, "inputSchema": SCHEMA})],
        "ai.prompt.messages": [
            *MESSAGES[:2],
            {
                "role": "assistant",
                "content": [
                    {"type": "tool-call", "toolCallId": "c1", "toolName": "refund", "input": ORDER}
                ],
            },
            {
                "role": "tool",
                "content": [
                    {
                        "type": "tool-result",
                        "toolCallId": "c1",
                        "output": {"type": "text", "value": "refunded"},
                    }
                ],
            },
        ],
        "ai.response.text": FINAL,
    },
    "langchain": {
        "langsmith.span.kind": "llm",
        "langsmith.invocation_params": {"model": "m-1", "tools": [TOOL]},
        "gen_ai.prompt": {
            "messages": [
                [
                    langchain("SystemMessage", content=SYSTEM),
                    langchain("HumanMessage", content=USER),
                    langchain(
                        "AIMessage",
                        content="",
                        tool_calls=[{"id": "c1", "name": "refund", "args": ORDER}],
                    ),
                    langchain("ToolMessage", content="refunded", tool_call_id="c1"),
                ]
            ]
        },
        "gen_ai.completion": {
            "generations": [[{"message": langchain("AIMessage", content=FINAL)}]]
        },
    },
    "anthropic": langfuse(
        ANTHROPIC := {
            "system": SYSTEM,
            "tools": [ABOUT | {"input_schema": SCHEMA}],
            "messages": [
                MESSAGES[1],
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c1", "name": "refund", "input": ORDER}],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "c1", "content": "refunded"}
                    ],
                },
            ],
        },
        CLAUDE_SAID := {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": FINAL}],
        },
    ),
    "responses": langfuse(
        {
            "instructions": SYSTEM,
            "tools": [{"type": "function", **DECLARED}],
            "input": [
                MESSAGES[1],
                {"type": "function_call", "id": "fc", "call_id": "c1", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": "refunded"},
            ],
        },
        [
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": FINAL}],
            }
        ],
    ),
    "encoded parts": langfuse(
        {
            "tools": [TOOL],
            "messages": [
                {"role": "system", "content": json.dumps([{"text": SYSTEM}])},
                *MESSAGES[1:4],
            ],
        },
        [{"text": FINAL}],
    ),
    "bedrock": langfuse(
        {
            "system": [{"text": SYSTEM}],
            "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                {"role": "user", "content": [{"text": USER}]},
                {
                    "role": "assistant",
                    "content": [{"toolUse": {"toolUseId": "c1", "name": "refund", "input": ORDER}}],
                },
                {
                    "role": "user",
                    "content": [
                        {"toolResult": {"toolUseId": "c1", "content": [{"text": "refunded"}]}}
                    ],
                },
            ],
        },
        {"output": {"message": {"role": "assistant", "content": [{"text": FINAL}]}}},
    ),
}


def one(tmp_path, *items):
    (run,) = imported(project := Project(tmp_path), lines(otlp(*items, span(9))))
    return run, stored(project)[0]


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_is_rebuilt_as_the_same_chat(tmp_path, name):
    run, trace = one(tmp_path, span(1, SHAPES[name]))
    assert run["fidelity"] == "rebuilt"
    assert bodies(trace) == [{"model": "m-1", "messages": MESSAGES[:4], "tools": [TOOL]}]
    assert trace.end.result == FINAL


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": 7, "text": "Call back"}, {"id": 8, "text": "Refund"}],
        [{"type": "text", "text": "Call back", "from": "Ann"}],
        [{"type": "note", "text": "Call back"}],
        [{"name": "kettle", "image": "kettle.png"}],
        [{"text": "Call back"}, 5],
    ],
)
def test_a_tools_own_rows_are_not_taken_for_parts_of_a_message(tmp_path, rows):
    told = {"role": "tool", "parts": [PARTS[2]["parts"][0] | {"response": rows}]}
    run, trace = one(tmp_path, span(1, NEW | {"gen_ai.input.messages": [*PARTS[:2], told]}))
    assert json.loads(bodies(trace)[0]["messages"][-1]["content"]) == rows
    assert not [what for what in run["missing"] if what.startswith("content")]


def test_an_answer_is_read_past_its_redacted_thinking(tmp_path):
    blocks = [{"type": "redacted_thinking", "data": "abc"}, {"type": "text", "text": FINAL}]
    assert one(tmp_path, span(1, langfuse(MESSAGES[:4], blocks)))[1].end.result == FINAL


def test_a_request_in_another_providers_format_stays_as_it_was(tmp_path):
    body = ANTHROPIC | {"model": "m-1", "max_tokens": 9}
    given = body | {"extra_headers": {"x-team": "a"}}
    run, trace = one(
        tmp_path, span(1, llm(2) | {"input.value": given, "output.value": CLAUDE_SAID})
    )
    assert (run["fidelity"], trace.calls[0].name, bodies(trace)) == (
        "exact",
        "POST /v1/messages",
        [body],
    )


def test_messages_in_log_records_join_their_span_from_another_file(tmp_path):
    said = [("system", MESSAGES[0]), ("user", MESSAGES[1])]
    events = [(f"gen_ai.{role}.message", body) for role, body in said]
    events.append(("gen_ai.choice", {"message": MESSAGES[2]}))
    records = [
        {"traceId": TRACE, "spanId": f"{1:016x}", "eventName": name, "timeUnixNano": START * 10**9}
        | {
            "body": {"kvlistValue": {"values": pairs(body)}}
            if n < 2
            else {"stringValue": json.dumps(body)}
        }
        for n, (name, body) in enumerate(events)
    ]
    logs = protobuf({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}, "logs")
    project = Project(tmp_path, {"logs": logs})
    (run,) = imported(project, lines(otlp(span(1, GENAI), span(9))), "logs")
    assert bodies(stored(project)[0]) == [{"model": "m-1", "messages": MESSAGES[:2]}]
    assert "the definition of the tool refund" in run["missing"]


def less(attributes, start):
    return {key: value for key, value in attributes.items() if not key.startswith(start)}


SOUND = {
    "role": "user",
    "parts": [{"type": "text", "content": "Hi"}, {"type": "blob", "modality": "audio"}],
}


@pytest.mark.parametrize(
    ("attributes", "fidelity", "said"),
    [
        (GENAI, "unusable", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=span_only"),
        ({"openinference.span.kind": "AGENT"}, "unusable", "Instrument the model's client"),
        (GENAI | {"gen_ai.input.messages.ref": "s3://b/k"}, "unusable", "uploaded elsewhere"),
        (llm(2) | {"input.value": "__REDACTED__"}, "unusable", "OPENINFERENCE_HIDE_INPUTS"),
        (NEW | {"gen_ai.input.messages": json.dumps(PARTS)[:90]}, "unusable", "length limit cut"),
        (NEW | {"gen_ai.input.messages": PARTS[2:]}, "unusable", "before a tool's result"),
        (NEW | {"gen_ai.tool.definitions": json.dumps([TOOL])[:50]}, "rebuilt", "length limit cut"),
        (NEW | {"gen_ai.tool.definitions": [ABOUT]}, "rebuilt", "definition of the tool refund"),
        (NEW | {"gen_ai.input.messages": [SOUND]}, "rebuilt", "content of the type blob"),
        (less(NEW, "gen_ai.output"), "rebuilt", "an answer of the model"),
        (less(OLD, "gen_ai.prompt.0"), "rebuilt", "OTEL_ATTRIBUTE_COUNT_LIMIT"),
        (OLD | {"gen_ai.prompt.1.content": "word" * 128}, "rebuilt", "length limit cut"),
    ],
)
def test_what_is_missing_is_named(tmp_path, attributes, fidelity, said):
    run, _ = one(tmp_path, span(1, attributes))
    assert (run["fidelity"], said in " ".join(run["missing"])) == (fidelity, True), run


def test_dropped_attributes_are_named_unless_the_whole_request_is_there(tmp_path):
    run, _ = one(tmp_path / "a", span(1, NEW, droppedAttributesCount=3))
    assert "attributes that the exporter dropped" in " ".join(run["missing"])
    assert one(tmp_path / "b", span(1, llm(4), droppedAttributesCount=3))[0]["fidelity"] == "exact"


def test_nested_spans_of_a_call_count_once_unless_a_tool_stands_between(tmp_path):
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"}
    run, trace = one(
        tmp_path,
        span(1, GENAI),
        span(2, GENAI, parent=1),
        span(3, llm(2), parent=2),
        span(4, tool, parent=1, error="it is down"),
        span(5, llm(4), parent=4),
    )
    assert (run["status"], run["fidelity"], run["model_calls"]) == ("ok", "exact", 2)
    assert bodies(trace) == [request(2), request(4)]
    assert trace.calls[1].error.message == "it is down"


def test_parallel_tools_take_their_order_from_the_answer(tmp_path):
    calls = [
        {"id": "", "function": {"name": "refund", "arguments": json.dumps({"order": o})}}
        for o in "AB"
    ]
    messages = [*MESSAGES[:2], {"role": "assistant", "tool_calls": calls}]
    tools = (
        {"openinference.span.kind": "TOOL", "tool.name": "refund"}
        | {"input.value": {"order": order}, "output.value": f"did {order}"}
        for order in "BA"
    )
    _, trace = one(tmp_path, span(1, llm(2, messages)), *map(span, (2, 3), tools))
    assert [(c.args["order"], c.result) for c in trace.calls[1:]] == [
        ("A", "did A"),
        ("B", "did B"),
    ]


@pytest.mark.parametrize(("inner", "count"), [(GENAI, 1), (NEW, 1), (llm(2), 2)])
def test_spans_side_by_side_count_once_if_they_are_of_one_call(tmp_path, inner, count):
    outer = span(1, llm(4), endTimeUnixNano=str((START + 3) * 10**9))
    run, trace = one(tmp_path, outer, span(2, inner, name="another client"))
    assert (run["fidelity"], run["model_calls"], bodies(trace)[0]) == ("exact", count, request(4))

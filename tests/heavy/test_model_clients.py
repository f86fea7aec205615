"""Agents on litellm, google-genai and boto3 record, replay, diverge and seed an eval."""

import json
import time
from calendar import timegm

import pytest

from dejarun.trace.reader import read_trace
from tests.support import bedrock
from tests.support.cli import Project
from tests.support.http import Response, serve
from tests.support.runs import python

ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
AGENT = """
import asyncio, json, os, time_machine, dejarun
URL = os.environ["MODEL_URL"]
{client}

@dejarun.tool(effect="write", stub="done")
def refund(order_id: str) -> str:
    open("refunds", "a").write(order_id)
    return "done"

@dejarun.agent
def answer(question: str) -> str:
    text, arguments = ask(question + "{edit}")
    return text + (refund(**arguments) if arguments else "")

def main():
    with time_machine.travel(__import__("time").time() - 7200):
        answer("Where is my order?")
"""
LITELLM = """
import litellm
def ask(text):
    asked = dict(model="openai/m", api_base=URL + "/v1", api_key="dummy-key")
    reply = asyncio.run(litellm.acompletion(messages=[{"role": "user", "content": text}], **asked))
    message = reply.choices[0].message
    asked = message.tool_calls
    return message.content, asked and json.loads(asked[0].function.arguments)
"""
GENAI = """
from google import genai
def ask(text):
    async def stream():
        async with genai.Client(api_key="dummy-key", http_options={"base_url": URL}).aio as client:
            chunks = await client.models.generate_content_stream(model="m", contents=text)
            return [part async for chunk in chunks for part in chunk.parts]
    parts = asyncio.run(stream())
    call = parts[-1].function_call
    return "".join(part.text or "" for part in parts), call and call.args
"""
BOTO = """
import boto3
client = boto3.client("bedrock-runtime", endpoint_url=URL)
def ask(text):
"""
CONVERSE = """
    reply = client.converse(modelId="m", messages=[{"role": "user", "content": [{"text": text}]}])
    said, *used = reply["output"]["message"]["content"]
    return said["text"], used and used[0]["toolUse"]["input"]
"""
CONVERSE_STREAM = """
    messages = [{"role": "user", "content": [{"text": text}]}]
    events = client.converse_stream(modelId="m", messages=messages)["stream"]
    deltas = [e["contentBlockDelta"]["delta"] for e in events if "contentBlockDelta" in e]
    used = "".join(delta["toolUse"]["input"] for delta in deltas if "toolUse" in delta)
    return "".join(delta.get("text", "") for delta in deltas), used and json.loads(used)
"""
INVOKE_STREAM = """
    body = json.dumps({"max_tokens": 9, "messages": [{"role": "user", "content": text}]})
    events = client.invoke_model_with_response_stream(modelId="m", body=body)["body"]
    deltas = [json.loads(event["chunk"]["bytes"]).get("delta", {}) for event in events]
    used = "".join(delta.get("partial_json", "") for delta in deltas)
    return "".join(delta.get("text", "") for delta in deltas), used and json.loads(used)
"""
PIECES, ORDER = ["I wrote to ann@sh", "op.org. "], {"order_id": "A-1"}
USE, USAGE = {"toolUseId": "t", "name": "refund"}, {"inputTokens": 10, "outputTokens": 5}


def chat(refunds):
    function = {"name": "refund", "arguments": json.dumps(ORDER)}
    calls = [{"id": "t", "type": "function", "function": function}] if refunds else None
    message = {"role": "assistant", "content": "".join(PIECES), "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return {"id": "c", "model": "m", "choices": [choice], "usage": usage}


def gemini(refunds):
    parts = [{"text": text} for text in PIECES]
    parts += [{"functionCall": {"name": "refund", "args": ORDER}}] * refunds
    events = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    events[-1]["candidates"][0]["finishReason"] = "STOP"
    events[-1]["usageMetadata"] = {"promptTokenCount": 10, "candidatesTokenCount": 5}
    return Response(f"data: {json.dumps(event)}\r\n\r\n" for event in events)


def converse(refunds):
    content = [{"text": "".join(PIECES)}, *[{"toolUse": USE | {"input": ORDER}}] * refunds]
    message = {"role": "assistant", "content": content}
    return {"output": {"message": message}, "stopReason": "end_turn", "usage": USAGE}


def converse_stream(refunds):
    events = [("messageStart", {"role": "assistant"})]
    events += [
        ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": t}}) for t in PIECES
    ]
    if refunds:
        delta = {"toolUse": {"input": json.dumps(ORDER)}}
        events.append(("contentBlockStart", {"contentBlockIndex": 1, "start": {"toolUse": USE}}))
        events.append(("contentBlockDelta", {"contentBlockIndex": 1, "delta": delta}))
    events += [("messageStop", {"stopReason": "end_turn"}), ("metadata", {"usage": USAGE})]
    return Response((bedrock.frame(*event) for event in events), headers=bedrock.HEADERS)


def invoke_stream(refunds):
    def block(index, start, deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)

    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 10}}}]
    texts = [{"type": "text_delta", "text": text} for text in PIECES]
    events += block(0, {"type": "text", "text": ""}, texts)
    if refunds:
        delta = {"type": "input_json_delta", "partial_json": json.dumps(ORDER)}
        events += block(1, {"type": "tool_use", "id": "t", "name": "refund", "input": {}}, [delta])
    stop = {"stop_reason": "end_turn"}
    events += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}]
    events += [{"type": "message_stop"}]
    return Response(map(bedrock.chunk, events), headers=bedrock.HEADERS)


CLIENTS = {
    "litellm": (LITELLM, chat),
    "google-genai": (GENAI, gemini),
    "converse": (BOTO + CONVERSE, converse),
    "converse-stream": (BOTO + CONVERSE_STREAM, converse_stream),
    "invoke-stream": (BOTO + INVOKE_STREAM, invoke_stream),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_an_agent_records_replays_diverges_and_seeds_an_eval(name, tmp_path, traces, monkeypatch):
    client, reply = CLIENTS[name]
    common = {"agent": "shop:answer", "dry_run": True, "concurrency": 1}
    files = {
        "shop.py": AGENT.format(client=client, edit=""),
        "suites/r.yaml": common | {"kind": "replay", "cases": [{"trace": "t.jsonl"}]},
        "suites/e.yaml": common | {"kind": "eval", "repeat": 2, "seed": {"failed_within": "1d"}},
    }
    project = Project(tmp_path, files)
    for variable, value in ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    with serve(lambda request: reply(True)) as server:
        monkeypatch.setenv("MODEL_URL", server.url)
        ran = python("import shop; shop.main()", cwd=tmp_path)
        assert ran.returncode == 0, ran.stderr
    (path,) = traces.rglob("*.jsonl")
    trace = read_trace(path)
    assert [call.effect for call in trace.calls] == ["model", "write"]
    assert (trace.calls[0].usage.input_tokens, trace.calls[0].usage.output_tokens) == (10, 5)
    assert "ann@" not in path.read_text() and "dummy-" not in path.read_text()

    project.write("suites/t.jsonl", path.read_bytes())
    ran = project.run("run", "r")
    assert ran.status == 0, ran.text
    project.write("shop.py", AGENT.format(client=client, edit=" Be brief."))
    ran = project.run("run", "r")
    assert ran.status == 1 and "Be brief" in ran.text, ran.text

    project.write("shop.py", files["shop.py"])
    assert project.run("traces", "mark", trace.header.id, "--call", 2, "--reason", "no").status == 0
    refunds = [True, False]
    with serve(lambda request: reply(refunds.pop(0))) as server:
        ran = project.run("run", "e", "--json", env={"MODEL_URL": server.url})
    (case,) = ran.json()["jobs"][0]["cases"]
    assert case["trials"] == {"pass": 1, "fail": 1, "inconclusive": 0, "error": 0}, ran.text
    assert (tmp_path / "refunds").read_text() == "A-1"
    if signed := server.requests[0].headers.get("x-amz-date"):
        assert time.time() - timegm(time.strptime(signed, "%Y%m%dT%H%M%SZ")) < 3600

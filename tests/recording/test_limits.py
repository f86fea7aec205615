"""Past a limit the agent carries on, in a process whose memory is capped."""

import json
import sys
import zlib

import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.model import chat_model, says
from tests.support.runs import CAPPED, lines, python, recorded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_DATA")

RECORDER = """
import httpx, dejarun
folder, url = sys.argv[1:]
dejarun.configure(max_bytes=2**20)

def nested(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value

def download(path):
    with httpx.stream("GET", url + path, verify=False) as response:
        return sum(map(len, response.iter_raw()))

def chunks():
    yield from ("x" * 2**16 for _ in range(20_000))

cycle = []
cycle.append(cycle)
give = lambda value: dejarun.tool(effect="read")(lambda: value)() is value
for name, work in {
    "cycle": lambda: give(cycle),
    "deep": lambda: give(nested(5000, 1)),
    "wide": lambda: give(nested(12, 10)),
    "repeated": lambda: give(["x" * 2**16] * 100_000),
    "keys": lambda: give([{"x" * 2**16: 1}] * 100_000),
    "bytes": lambda: give([b"x" * 2**16] * 100_000),
    "integers": lambda: give([10**3000] * 1_000_000),
    "large": lambda: give("x" * 2**21),
    "stream": lambda: sum(1 for _ in dejarun.tool(effect="read")(chunks)()),
    "response": lambda: download("/large"),
    "request": lambda: httpx.post(url + "/small", content="[" * 150 + "]" * 150, verify=False),
    "compressed": lambda: download("/compressed"),
}.items():
    with dejarun.record(f"{folder}/{name}.jsonl"):
        assert work()
"""


def test_the_agent_carries_on_and_the_trace_names_the_limit(tmp_path):
    packer = zlib.compressobj(wbits=31)
    block = packer.compress(bytes(2**20)) + packer.flush()
    bodies = {
        "/small": Response("ok"),
        "/large": Response(bytes(2**21)),
        "/compressed": Response(block * 900, headers={"content-encoding": "gzip"}),
    }
    with serve(lambda request: bodies[request.path]) as server:
        ran = python(CAPPED + RECORDER, tmp_path, server.url)
    assert ran.returncode == 0, ran.stderr
    problems = {path.stem: read_trace(path).problem for path in tmp_path.glob("*.jsonl")}
    for name, limit in {
        "cycle": "holds itself",
        **dict.fromkeys(["deep", "request"], "over 100 deep"),
        "wide": "over 5,000,000 items",
        **dict.fromkeys(["repeated", "keys", "bytes", "integers"], "64,000,000 characters"),
        "large": "max_bytes",
        "stream": "max_bytes",
        "response": "max_bytes",
        "compressed": "once decompressed",
    }.items():
        assert limit in problems[name], name


def test_a_trace_that_would_not_fit_in_memory_is_refused(tmp_path, path):
    recorded(path, int)
    with open(tmp_path / "huge.jsonl", "wb") as huge:
        huge.truncate(2**30)
    request = {"$shared": {"messages": [[0, 10**12]]}}
    call = {"type": "call", "n": 1, "kind": "tool", "name": "m", "effect": "model", "args": request}
    path.write_text(f"{json.dumps(lines(path)[0])}\n{json.dumps(call)}\n")
    reader = "import dejarun; dejarun.replay(sys.argv[1]).__enter__()"
    assert "at most 512 MiB" in python(CAPPED + reader, tmp_path / "huge.jsonl").stderr
    assert "run.jsonl:2: this line cannot be read" in python(CAPPED + reader, path).stderr


def test_a_trace_grows_with_the_conversation_and_not_with_its_square(path):
    import httpx

    messages = []
    answering = chat_model(lambda body: says("word " * 100))
    with answering as model, httpx.Client(verify=False) as http, dejarun.record(path):
        for turn in range(60):
            messages.append({"role": "user", "content": f"{turn} " * 100})
            body = {"model": "m", "messages": messages}
            reply = http.post(f"{model.url}/v1/chat/completions", json=body)
            messages.append(reply.json()["choices"][0]["message"])
    assert path.stat().st_size < 3 * len(model.requests[-1].body) + 60 * len(reply.content)
    assert read_trace(path).calls[-1].args["body"] == model.requests[-1].json

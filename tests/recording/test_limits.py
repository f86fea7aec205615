"""Past a limit the agent carries on, in a process whose memory is capped."""

import gzip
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
from types import SimpleNamespace
folder, url = sys.argv[1:]
dejarun.configure(max_bytes=2**20)

def nested(depth, width, kind=list):
    value = []
    for _ in range(depth):
        value = kind([value] * width)
    return value

@dejarun.tool(effect="read")
def throw():
    raise error

def catch(thrown):
    global error
    try:
        error = thrown
        throw()
    except Exception as caught:
        return caught is thrown

def post(body, path="/small"):
    return httpx.post(url + path, content=body, verify=False)

def download(path):
    with httpx.stream("GET", url + path, verify=False) as response:
        return sum(map(len, response.iter_raw()))

def chunks():
    yield from ("x" * 2**16 for _ in range(20_000))

def nested_groups():
    error = ValueError()
    for _ in range(40):
        error = ExceptionGroup("both", [error, error])
    return error

cycle = []
cycle.append(cycle)
give = lambda value: dejarun.tool(effect="read")(lambda: value)() is value
for name, work in {
    "cycle": lambda: give(cycle),
    "deep": lambda: give(nested(5000, 1)),
    "wide": lambda: give(nested(12, 10)),
    "tuples": lambda: give(nested(60, 2, tuple)),
    "objects": lambda: give(nested(40, 2, lambda two: SimpleNamespace(a=two[0], b=two[1]))),
    "exception": lambda: catch(ValueError([object(), nested(40, 2)])),
    "group": lambda: catch(nested_groups()),
    "repeated": lambda: give(["x" * 2**16] * 100_000),
    "keys": lambda: give([{"x" * 2**16: 1}] * 100_000),
    "bytes": lambda: give([b"x" * 2**16] * 100_000),
    "integers": lambda: give([10**3000] * 1_000_000),
    "large": lambda: give("x" * 2**21),
    "stream": lambda: sum(1 for _ in dejarun.tool(effect="read")(chunks)()),
    "response": lambda: download("/large"),
    "request": lambda: post("[" * 150 + "]" * 150),
    "deeper": lambda: post("[" * 10**5 + "]" * 10**5),
    "upload": lambda: post(bytes(2**21), "/mia@shop.example"),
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
        "/mia@shop.example": Response("ok"),
        "/large": Response(bytes(2**21)),
        "/compressed": Response(block * 900, headers={"content-encoding": "gzip"}),
    }
    with serve(lambda request: bodies[request.path]) as server:
        ran = python(CAPPED + RECORDER, tmp_path, server.url)
    assert ran.returncode == 0, ran.stderr
    problems = {path.stem: read_trace(path).problem for path in tmp_path.glob("*.jsonl")}
    for name, limit in {
        "cycle": "holds itself",
        **dict.fromkeys(["deep", "request", "deeper"], "over 100 deep"),
        **dict.fromkeys(["wide", "tuples", "objects", "exception", "group"], "5,000,000 items"),
        **dict.fromkeys(["repeated", "keys", "bytes", "integers"], "64,000,000 characters"),
        "large": "max_bytes",
        "stream": "max_bytes",
        "response": "max_bytes",
        "compressed": "once decompressed",
    }.items():
        assert limit in problems[name], name
    assert problems["upload"].endswith("body passed max_bytes (1,048,576)")
    assert "mia@" not in (tmp_path / "upload.jsonl").read_text()


COUNTER = """
import httpx, dejarun
folder, url = sys.argv[1:]
read = dejarun.tool(effect="read")
drain = lambda chunks: sum(1 for _ in read(lambda: (yield from chunks))())
model = dejarun.tool(effect="model")(lambda messages: 1)
for name, work in {
    "chunks": lambda: drain(range(1_000_001)),
    "framed": lambda: drain(["data: {}\\n\\n" * 2000] * 2000),
    "events": lambda: httpx.get(url + "/events", verify=False),
    "request": lambda: httpx.post(url + "/", content="[" + "[]," * 10**7 + "[]]", verify=False),
    "trace": lambda: [read(lambda: [0] * 2_600_000)() for _ in range(4)],
    "model": lambda: model([{"text": "\\0" * 10**5}] * 250),
}.items():
    with dejarun.record(f"{folder}/{name}.jsonl"):
        assert work()
"""


def test_what_is_small_in_bytes_and_large_in_parts_is_counted(tmp_path):
    bodies = {"/": "ok", "/events": b'data: {"a":1}\n\n' * 2_000_000}
    with serve(lambda request: bodies[request.path]) as server:
        ran = python(CAPPED + COUNTER, tmp_path, server.url)
    assert ran.returncode == 0, ran.stderr
    for name, limit in {
        "chunks": "over 1,000,000 chunks",
        **dict.fromkeys(["framed", "events"], "over 1,000,000 events"),
        "request": "over 5,000,000 items",
        "trace": "over 10,000,000 items",
        "model": "over 128 MiB",
    }.items():
        end = (tmp_path / f"{name}.jsonl").read_bytes().splitlines()[-1]
        assert limit in json.loads(end)["incomplete"], name


def test_a_body_of_many_gzip_members_is_inflated_in_one_pass(path):
    """Copying what follows each member would take far longer than `python` waits."""
    members = gzip.compress(b"") * 100_000 + gzip.compress(b"a", 0) + bytes(2**25)
    download = """
import urllib.request, dejarun
with dejarun.record(sys.argv[1]):
    urllib.request.urlopen(sys.argv[2]).read()
"""
    with serve(lambda _: Response(members, headers={"content-encoding": "gzip"})) as server:
        python(CAPPED + download, path, server.url)
    assert read_trace(path).calls[0].result["body"] == "a"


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


def line(**fields):
    return json.dumps(fields, separators=(",", ":")) + "\n"


def asking(message, times, requests=1):
    args = {"$shared": {"messages": [[0, 1]] * times}}
    return line(type="message", id=0, value={"text": message}) + "".join(
        line(type="call", n=n + 1, kind="tool", name="m", effect="model", args=args)
        for n in range(requests)
    )


def lists(count):
    return line(type="message", id=0, value=[0]).replace("[0]", "[" + "[]," * count + "[]]")


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        (lambda: asking("x" * 10**5, 10**5), "a model request comes to over 256 MiB"),
        (lambda: asking("x" * 10**6, 100, 400), "model requests come to over 32 GiB"),
        (lambda: lists(11_000_000), "at most 10,000,000 items"),
        (lambda: lists(9_000_000), "not enough memory"),
        (lambda: "\n" * 70_000_000, "at most 5,000,000 lines"),
    ],
)
def test_a_small_file_that_stands_for_too_much_is_refused_by_name(path, rest, words):
    recorded(path, int)
    path.write_text(line(**lines(path)[0]) + rest())
    ran = python(CAPPED + "from dejarun.cli import main; main()", "traces", "diff", path, path)
    assert (ran.returncode, "run.jsonl:" in ran.stderr) == (2, True)
    assert words in ran.stderr


def test_punctuation_in_text_is_not_counted_as_items(path):
    text = '[\\",' * 5_100_000
    assert recorded(path, dejarun.tool(effect="read")(lambda: text)) is text
    assert read_trace(path).problem is None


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

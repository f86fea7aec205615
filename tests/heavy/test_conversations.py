"""The one-decorator examples in docs/frameworks, each with its framework's own memory."""

import pytest

from dejarun.trace.reader import read_trace
from dejarun.trace.storage.folder import TraceFolder
from tests.frameworks import examples
from tests.frameworks.models import conversation
from tests.support.cli import Project
from tests.support.http import serve
from tests.support.runs import python

AGENTS = ["graph_chat:chat", "agents_chat:chat", "pydantic_chat:turn", "adk_chat:chat"]
LOOK = [("think", {"thought": "Look it up."}), ("get_orders", {"customer_id": "C-7"})]
SCRIPT = {
    "I am mia@shop.com. What did I order?": LOOK,
    "Is A-1 paid?": [("refund", {"order_id": "A-1"})],
    "Thanks.": [],
}
TALK = """
    import asyncio, importlib, inspect, sys
    chat = importlib.import_module(sys.argv[1]).chat

    async def talk():
        for text in sys.argv[2:]:
            print(await chat("c-1", text))

    if inspect.iscoroutinefunction(chat):
        asyncio.run(talk())
    else:
        print(*(chat("c-1", text) for text in sys.argv[2:]), sep="\\n")
"""


def point_at(monkeypatch, url):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", url)


def stored(root):
    return {
        file.name: file.read_bytes() for file in root.glob("chats.*") if "-shm" not in file.name
    }


@pytest.mark.parametrize("agent", AGENTS)
def test_each_turn_replays_alone_diverges_and_seeds_an_eval(agent, tmp_path, traces, monkeypatch):
    module = agent.partition(":")[0]
    files = {name: examples.files()[name] for name in (f"{module}.py", "desk_tools.py")}
    project = Project(tmp_path, files)
    for name in ("OPENAI_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, "dummy-key")
    with serve(conversation(SCRIPT)) as model, serve(lambda request: [{"id": "A-1"}]) as shop:
        point_at(monkeypatch, model.url)
        monkeypatch.setenv("SHOP_URL", shop.url)
        ran = python(TALK, module, *SCRIPT, cwd=tmp_path)
    assert ran.stdout.splitlines()[-1:] == ["Heard 3."], ran.stderr
    assert [request.method for request in shop.requests] == ["GET", "POST"]
    turns = TraceFolder(traces).list(tags=["conversation=c-1"])[::-1]
    assert [turn.status for turn in turns] == ["ok"] * 3
    last = read_trace(turns[2].location)
    assert b"mia@" not in last.data and last.data.count(b"What did I order?") <= 2
    before = stored(tmp_path)

    ids = [turn.id for turn in turns]
    ran = project.run("promote", *ids, "--suite", "r", "--agent", agent)
    assert (ran.status, ran.err) == (0, ""), ran.text
    ran = project.run("run", "r", "--json")
    found = [(case["status"], case["findings"]) for case in ran.json()["jobs"][0]["cases"]]
    assert found == [("pass", [])] * 3
    project.write("desk_tools.py", files["desk_tools.py"].replace("You help", "You serve"))
    ran = project.run("run", "r")
    assert (ran.status, "3 fail" in ran.out, "cause: prompt" in ran.out) == (1, True, True), (
        ran.text
    )

    (refund,) = (call for call in read_trace(turns[1].location).calls if call.name == "refund")
    assert project.run("traces", "mark", ids[1], "--call", refund.n, "--reason", "no").status == 0
    suite = {"kind": "eval", "agent": agent, "dry_run": True, "sandbox": True, "concurrency": 1}
    project.write("suites/e.yaml", suite | {"repeat": 2, "seed": {"reference": 0}})
    for script, status in ((SCRIPT, "fail"), ({"Is A-1 paid?": []}, "pass")):
        with serve(conversation(script)) as model:
            point_at(monkeypatch, model.url)
            (case,) = project.run("run", "e", "--json").json()["jobs"][0]["cases"]
        assert (case["status"], case["trials"][status]) == (status, 2), case
    assert stored(tmp_path) == before

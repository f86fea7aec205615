"""The recipes in docs/frameworks/others.md. Strands does not install beside the newest mcp."""

import re

import pytest

from dejarun.trace.storage.folder import TraceFolder
from tests.frameworks import examples
from tests.frameworks.models import conversation
from tests.heavy.test_conversations import TALK
from tests.support import model as chat
from tests.support.cli import Project
from tests.support.http import Response, serve
from tests.support.runs import python

SCRIPT = {"I am mia@shop.com.": [("search_orders", {"customer_id": "C-7"})], "Thanks.": []}
WITH_FILES = (
    ("import SnapshotSessionManager", "import FileSessionManager, SessionRepository"),
    ('storage = dejarun.memory(LocalFileStorage, read=["read", "list"])("chats")',
     'dejarun.memory(SessionRepository, read=["read_*", "list_*"])'),
    ("SnapshotSessionManager(conversation, storage=storage)",
     'FileSessionManager(conversation, "chats")'),
)  # fmt: skip
RECIPES = {
    "strands": ("strands_chat", ()),
    "strands-files": ("strands_chat", WITH_FILES),
    "agno": ("agno_chat", ()),
    "llama": ("llama_chat", ()),
}


def model(request):
    body = request.json
    for message in body["messages"]:
        if isinstance(message.get("content"), list):
            message["content"] = "".join(part["text"] for part in message["content"])
    whole = conversation(SCRIPT)(type("Request", (), {"json": body}))
    if not body.get("stream"):
        return whole
    events = chat.events(whole["choices"][0]["message"])
    return Response(events, headers={"content-type": "text/event-stream"})


def stored(root):
    files = (*root.glob("chats.*"), *root.glob("chats/**/*"))
    return {it: it.read_bytes() for it in files if it.is_file() and "-shm" not in it.name}


@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "undeclared"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_two_turns_leave_the_store_as_it_is(recipe, is_declared, tmp_path, traces, monkeypatch):
    module, edits = RECIPES[recipe]
    source = examples.files()[f"{module}.py"]
    for old, new in edits:
        source = source.replace(old, new)
    if not is_declared:
        source = re.sub(r"dejarun\.memory\((.*), read=\[.*?\]\)", r"\1", source)
    files = {f"{module}.py": source, "shop_tools.py": examples.files()["shop_tools.py"]}
    project = Project(tmp_path, files)
    with serve(model) as provider, serve(lambda request: []) as shop, monkeypatch.context() as env:
        env.setenv("OPENAI_API_KEY", "dummy-key")
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
            monkeypatch.setenv(name, f"{provider.url}/v1")
        monkeypatch.setenv("SHOP_URL", shop.url)
        ran = python(TALK, module, *SCRIPT, cwd=tmp_path)
    assert "Heard 2." in ran.stdout and len(shop.requests) == 1, ran.stderr
    before, turns = stored(tmp_path), TraceFolder(traces).list()
    assert len(turns) == 2 and b"mia@" in b"".join(before.values())
    assert not any(b"mia@" in file.read_bytes() for file in traces.rglob("*.jsonl"))

    cases = [{"trace": turn.location} for turn in turns]
    project.write("suites/r.yaml", {"kind": "replay", "agent": f"{module}:chat", "cases": cases})
    ran = project.run("run", "r", "--json")
    results = ran.json()["jobs"][0]["cases"]
    if is_declared:
        assert [(case["status"], case["findings"]) for case in results] == [("pass", [])] * 2
    else:
        for case in results:
            assert case["status"] != "pass" and "dejarun.memory" in str(case), results
    assert stored(tmp_path) == before

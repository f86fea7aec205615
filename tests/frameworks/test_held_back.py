"""What a replay, trial or canary never lets out, and what it does not need."""

import asyncio
import gc
import os
import weakref
from functools import partial

import httpx
import pytest

import dejarun
from dejarun.boundary.core import declarations, recorder
from dejarun.boundary.core.run import current_scope
from dejarun.trace.reader import read_trace
from tests.support.cli import Project
from tests.support.http import Response, serve
from tests.support.model import calls, chat_model, says
from tests.support.runs import diverges, recorded, replayed

SCHEMA = {"type": "object"}
HOSTED = {"type": "web_search_20250305", "name": "web_search"}
OFFERS = {
    "chat": {"tools": [{"type": "function", "function": {"name": "repay"}}]},
    "responses": {"tools": [{"type": "function", "name": "repay"}, {"type": "web_search"}]},
    "anthropic": {"tools": [{"name": "repay", "input_schema": SCHEMA}, HOSTED]},
    "gemini": {"tools": [{"functionDeclarations": [{"name": "repay"}]}, {"googleSearch": {}}]},
    "bedrock": {"toolConfig": {"tools": [{"toolSpec": {"name": "repay"}}]}},
}
ANSWERS = {
    "/sessions": Response({"id": "s-1"}),
    "/cursors": Response("", 201, {"location": "/cursors/c-1"}),
    "/rpc": Response("", headers={"Mcp-Session-Id": "m-1"}),
    "/inbox": Response({"ids": ["1"]}),
}
AGENT = """
    import os, httpx, dejarun

    @dejarun.tool(effect="read")
    def next_message(box: str) -> dict:
        httpx.delete(os.environ["SITE"] + "/inbox/1")
        return {"text": "hello"}

    @dejarun.agent
    def answer():
        body = {"model": "m", "messages": [{"role": "user", "content": "Go"}]}
        reply = httpx.post(os.environ["MODEL"] + "/v1/chat/completions", json=body).json()
        return next_message(reply["choices"][0]["message"]["content"])
"""


@pytest.mark.parametrize("offer", OFFERS)
def test_a_listed_tool_that_no_hook_holds_warns_and_is_refused(offer, path, caplog, monkeypatch):
    def loop():
        body = {"model": "m", "messages": [{"role": "user", "content": "Go"}], **OFFERS[offer]}
        httpx.post(f"{model.url}/v1/chat/completions", json=body)
        ran.append("repay")

    monkeypatch.setattr(declarations, "tools", {})
    monkeypatch.setattr(recorder, "_logged", set())
    ran, agent = [], dejarun.agent(tools={"write": "rep*", "read": "web_search"})(loop)
    with chat_model(lambda body: says("Done.")) as model:
        for _ in range(2):
            recorded(path, agent)
    assert caplog.text.count("no hook can hold back") == caplog.text.count('"repay"') == 1
    with diverges(path, "tool_not_held", dry_run=True):
        agent()
    assert len(ran) == 2
    replayed(path, dejarun.agent(tools={"local": "repay"})(loop))
    dejarun.tool(effect="write", name="repay")(print)
    replayed(path, agent)


def test_an_eval_is_refused_a_tool_that_the_recorded_model_never_chose(tmp_path):
    source = AGENT.replace("@dejarun.agent", '@dejarun.agent(tools={"write": "repay"})')
    source = source.replace('{"model": "m",', f'{OFFERS["chat"]} | {{"model": "m",')
    with chat_model(lambda body: says("a")) as model, serve(lambda request: {}) as site:
        env = {"SITE": site.url, "MODEL": model.url}
        project = with_a_trace(tmp_path, source, env)
        model.handler = lambda request: calls(("repay", {}))
        (case,) = project.run("run", "e", "--json", env=env).json()["jobs"][0]["cases"]
    assert (case["status"], case["findings"][0]["code"]) == ("inconclusive", "tool_not_held")
    assert len(model.requests) == 1


def with_a_trace(root, source, env):
    suite = {"kind": "eval", "agent": "desk:answer", "dry_run": True, "repeat": 1}
    suite |= {"on_miss": "live", "max_misses": 1, "cases": [{"trace": "t.jsonl"}]}
    project = Project(root, {"desk.py": source, "suites/e.yaml": suite})
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        patch.setattr(declarations, "tools", {})
        exec((root / "desk.py").read_text(), module := {"__name__": "desk"})
        recorded(root / "suites/t.jsonl", module["answer"])
    return project


def test_a_trial_and_a_canary_send_no_delete_from_a_read_unless_the_case_allows(tmp_path):
    boxes, case = iter("ab"), {"name": "c", "tool": "desk:next_message", "args": {"box": "a"}}
    with chat_model(lambda body: says(next(boxes))) as model, serve(lambda request: {}) as site:
        env = {"SITE": site.url, "MODEL": model.url}
        project = with_a_trace(tmp_path, AGENT, env)
        assert "DELETE" in project.run("run", "e", env=env).text
        project.write("canaries/c.yaml", {"cases": [case | {"robots": False}]})
        record = partial(project.run, "canary", "record", "--samples", "1", env=env)
        assert "allow_methods: [DELETE]" in " ".join(record().text.split())
        assert len(site.requests) == 1
        allowed = case | {"robots": False, "allow_methods": "delete"}
        project.write("canaries/c.yaml", {"cases": [allowed]})
        assert (record().status, len(site.requests)) == (0, 2)


@pytest.mark.parametrize(
    ("posted", "method", "target", "session", "is_sent"),
    [
        ("/inbox", "PUT", "/inbox", "", False),
        ("/inbox", "PATCH", "/inbox/1", "", False),
        ("/inbox", "DELETE", "/inbox/1", "", False),
        ("/sessions", "DELETE", "/sessions/s-1", "", True),
        ("/sessions", "DELETE", "/sessions/s-2", "", False),
        ("/sessions", "PUT", "/sessions/s-1", "", False),
        ("/cursors", "DELETE", "/cursors/c-1", "", True),
        ("/cursors", "DELETE", "/cursors/c-2", "", False),
        ("/rpc", "DELETE", "/rpc", "m-1", True),
        ("/rpc", "DELETE", "/rpc", "m-2", False),
    ],
)
def test_a_live_read_only_closes_its_own_session(path, posted, method, target, session, is_sent):
    @dejarun.tool(effect="read")
    def look(query):
        client.post(posted)
        client.request(method, target, headers={"mcp-session-id": session})

    site = serve(lambda request: ANSWERS.get(request.path, {}))
    with site as site, httpx.Client(base_url=site.url) as client:
        recorded(path, look, "a")
        replayed(path, partial(look, "a"))
        loosely = {"mode": "loose", "max_misses": 1, "dry_run": True}
        block = dejarun.replay if is_sent else partial(diverges, code="write_blocked")
        with block(path, **loosely):
            look("b")
    assert [each.method for each in site.requests[2:]] == ["POST", method][: 1 + is_sent]


def test_a_replay_whose_live_read_posted_is_freed(path):
    @dejarun.tool(effect="read")
    def look(query):
        httpx.post(site.url)
        runs.append(weakref.ref(current_scope().run))

    runs = []
    with serve(lambda request: {}) as site:
        recorded(path, look, "a")
        for query in "bc":
            with dejarun.replay(path, mode="loose", max_misses=1):
                look(query)
    gc.collect()
    assert runs[1]() is None


def test_a_streams_stub_may_be_async_and_its_error_is_recorded(path):
    async def stub(fails):
        yield "stubbed"
        if fails:
            raise LookupError("no more")

    @dejarun.tool(effect="write", stub=stub)
    async def send(fails):
        yield "sent"

    async def read(fails):
        return [each async for each in send(fails)]

    with dejarun.record(path, dry_run=True):
        assert asyncio.run(read(False)) == ["stubbed"]
        with pytest.raises(LookupError):
            asyncio.run(read(True))
    assert [call.error and call.error.type for call in read_trace(path).calls] == [
        None,
        "LookupError",
    ]


def test_a_replay_gives_unset_keys_a_placeholder_until_it_ends(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"ANTHROPIC_API_KEY": "own", "GEMINI_API_KEY": "own"})
    unset = "# OPENAI_API_KEY=old\nOPENAI_API_KEY=''\nAZURE_OPENAI_API_KEY=own\n"
    (tmp_path / ".env").write_text(f"export GROQ_API_KEY = own\n{unset}", "utf-8-sig")
    recorded(path, int)
    before = dict(os.environ)
    with dejarun.replay(path):
        assert {"OPENAI_API_KEY", "AWS_ACCESS_KEY_ID"} <= os.environ.keys()
        assert not {"GOOGLE_API_KEY", "GROQ_API_KEY"} & os.environ.keys()
        assert os.environ["ANTHROPIC_API_KEY"] == "own"
    with dejarun.replay(path, "loose", max_misses=1):
        assert "OPENAI_API_KEY" in os.environ and "AWS_ACCESS_KEY_ID" not in os.environ
    assert os.environ == before

"""Each page's agent: record, stop the servers, replay in a worker, edit it, see it diverge."""

import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest

import dejarun
from dejarun.trace.reader import read_trace
from dejarun.trace.storage.folder import TraceFolder
from tests.frameworks import models
from tests.frameworks.examples import finish, outermost
from tests.support import model as chat
from tests.support.asgi import serve_app
from tests.support.daemon import until
from tests.support.http import Response, serve

QUESTION = "Refund my last order."
NEW_PROMPT = ("You help the", "You serve the")
SHOP_CALLS = ["search_orders", "search_orders", "refund"]
AGENTS = {
    "openai_chat": SHOP_CALLS,
    "openai_responses": SHOP_CALLS,
    "anthropic_agent": SHOP_CALLS,
    "agents_sdk": SHOP_CALLS,
    "graph_agent": ["search_orders", "search_orders", "refund_order"],
    "web_agent": [],
}


@pytest.fixture
def world(monkeypatch):
    @contextmanager
    def running(model=models.respond):
        with serve(model) as provider, serve(lambda request: {"path": request.path}) as shop:
            monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
            monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
            monkeypatch.setenv("SHOP_URL", shop.url)
            yield shop

    return running


def record(examples, name):
    agent = examples.load(name)
    with dejarun.record(examples.trace(name)):
        assert finish(agent.answer(QUESTION)) == models.ANSWER


def divergence(examples, name, *edits, dry_run=True):
    agent = examples.load(name, *edits)
    replay = dejarun.replay(examples.trace(name), dry_run=dry_run)
    with pytest.raises(dejarun.Divergence) as raised, replay as run:
        finish(agent.answer(*run.args))
    return raised.value.findings[0]


@pytest.mark.parametrize("name", AGENTS)
def test_an_example_replays_without_its_servers_until_it_is_changed(examples, world, name):
    with world() as shop:
        record(examples, name)
    calls = read_trace(examples.trace(name)).calls
    assert [c.name for c in calls if c.effect != "model" and not c.parent] == AGENTS[name]
    assert len(shop.requests) == len(AGENTS[name])
    assert {c.usage.input_tokens for c in calls if c.effect == "model"} == {10}

    examples.suite(name, f"{name}:answer")
    assert examples.verdicts(name) == [("pass",)]

    finding = divergence(examples, name, NEW_PROMPT)
    assert (finding.code, finding.cause) == ("unrecorded_call", "prompt")
    assert "You serve the" in finding.detail
    if AGENTS[name]:
        assert divergence(examples, name, dry_run=False).code == "write_blocked"


@pytest.mark.parametrize("name", ["anthropic_agent", "agents_sdk", "graph_agent"])
def test_an_address_split_over_a_streamed_tool_call_is_redacted_and_replays(examples, world, name):
    script = [[("search_orders", {"customer_id": "mia@customer.org"})]]
    with world(lambda request: models.respond(request, script)) as shop:
        record(examples, name)
    assert [request.path for request in shop.requests] == ["/orders/mia@customer.org"]
    assert "mia@" not in examples.trace(name).read_text()
    with dejarun.replay(examples.trace(name)):
        assert finish(examples.load(name).answer(QUESTION)) == models.ANSWER


def test_trials_in_one_worker_can_share_an_async_client(examples, world):
    with world() as shop:
        record(examples, "agents_sdk")
        cases = [{"trace": "agents_sdk/run.jsonl", "expect": [{"calls": "refund"}]}]
        env = {"OPENAI_BASE_URL": os.environ["OPENAI_BASE_URL"]}
        examples.suite("live", "agents_sdk:answer", kind="eval", cases=cases, env=env)
        (job,) = examples.run("run", "live", "--json").json()["jobs"]
    assert job["cases"][0]["trials"] == {"pass": 3, "fail": 0, "inconclusive": 0, "error": 0}
    assert len(shop.requests) == len(SHOP_CALLS)


def test_a_miss_that_the_framework_swallows_fails_the_replay(examples, world):
    with world():
        record(examples, "agents_sdk")
    lower_case = (
        "tools = [",
        "real = search_orders\n"
        "def search_orders(customer_id: str):\n"
        '    """List a customer\'s orders."""\n'
        "    return real(customer_id.replace('C-8', 'c-8'))\n"
        "tools = [",
    )
    finding = divergence(examples, "agents_sdk", lower_case)
    assert (finding.code, finding.cause) == ("unrecorded_call", "code")
    assert "search_orders was called" in finding.message
    assert '"c-8"' in finding.detail


def test_what_a_tool_reads_from_its_runtime_is_part_of_its_key(examples, world):
    with world():
        record(examples, "graph_agent")
    finding = divergence(examples, "graph_agent", ("desk-1", "desk-2"))
    assert "refund_order was called" in finding.message
    assert 'recorded "desk-1", now "desk-2"' in finding.detail


def test_deps_replay_without_their_connection(examples, world):
    name = "pydantic_agent"
    with world(), closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.execute("create table orders as select 'A-1' id, 'C-7' customer, 'paid' state")
        agent = examples.load(name)
        with dejarun.record(examples.trace(name)):
            outcome = finish(agent.answer(QUESTION, agent.Deps(db, "C-7")))
    assert outcome == {"text": models.ANSWER, "refunded": ["A-1"]}
    tools = [tool for tool, effect in outermost(examples.trace(name)) if effect != "model"]
    assert tools == ["my_orders", "my_orders", "refund_order"]

    assert examples.verdicts(name) == [("pass",)]

    other = ("    async with support", "    deps.customer_id = 'C-8'\n    async with support")
    finding = divergence(examples, name, other)
    assert "my_orders was called" in finding.message
    assert 'recorded "C-7", now "C-8"' in finding.detail
    assert divergence(examples, name, NEW_PROMPT).cause == "prompt"


@pytest.mark.parametrize("name", ["openai_chat", "anthropic_agent"])
def test_retries_replay_without_their_sleeps(examples, world, monkeypatch, name):
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    troubles = ["busy", "drop"]

    def flaky(request):
        trouble = troubles.pop(0) if troubles else None
        if trouble == "drop":
            raise ConnectionError
        busy = Response({"error": {"message": "slow down"}}, 429, {"retry-after": "30"})
        return busy if trouble else models.respond(request)

    with world(flaky):
        record(examples, name)
    assert sum(sleeps) > 30
    assert [call.attempt for call in read_trace(examples.trace(name)).calls[:3]] == [1, 2, 3]

    sleeps.clear()
    with dejarun.replay(examples.trace(name), dry_run=True):
        assert finish(examples.load(name).answer(QUESTION)) == models.ANSWER
    assert sleeps == [0, 0]


def test_a_web_handler_streams_and_gives_each_request_its_own_trace(examples, world, traces):
    both_have_read = threading.Barrier(4, timeout=30)

    def echo(request):
        def events():
            for event in chat.events(chat.says(request.json["messages"][-1]["content"])):
                yield event
                if '"Ask:"' in event:
                    both_have_read.wait()

        return Response(events(), headers={"content-type": "text/event-stream"})

    def ask(question):
        with httpx.stream("GET", f"{url}/ask", params={"q": question}, timeout=30) as response:
            chunks = response.iter_text()
            first = next(chunks)
            both_have_read.wait()
            assert first + "".join(chunks) == question
            return response.headers["x-run-id"]

    questions = ["Ask: one", "Ask: two"]
    agent = examples.load("web_agent")
    with world(echo), serve_app(agent.app) as url, ThreadPoolExecutor() as pool:
        ids = list(pool.map(ask, questions))
    paths = {summary.id: summary.location for summary in TraceFolder(traces).list()}
    for run_id, question in zip(ids, questions, strict=True):
        with dejarun.replay(paths[run_id]) as run:
            assert finish(agent.answer(*run.args)) == question


def test_a_client_that_hangs_up_cancels_the_run_and_that_replays(examples, world, traces):
    done = threading.Event()

    def stalled(request):
        def events():
            yield from list(chat.events(chat.says("Well, now")))[:2]
            done.wait(30)

        return Response(events(), headers={"content-type": "text/event-stream"})

    def ended():
        return [each for each in TraceFolder(traces).list() if each.status != "incomplete"]

    with world(stalled), serve_app(examples.load("web_agent").app) as url:
        with httpx.stream("GET", f"{url}/ask?q=hi", timeout=30) as response:
            assert next(response.iter_text()) == "Well"
        (summary,) = until(ended)
        done.set()
    assert summary.status == "cancelled"
    examples.suite("hung_up", "web_agent:answer", cases=[{"trace": summary.location}])
    assert examples.verdicts("hung_up") == [("pass",)]


def test_a_broken_parser_is_caught_with_each_client(examples, monkeypatch):
    parcel = {"eta": "Monday", "depot": "Leeds", "state": "sorted", "id": "P-1"}
    with serve(lambda request: parcel) as carrier:
        monkeypatch.setenv("CARRIER_URL", carrier.url)
        with dejarun.record(examples.trace("parcels")):
            assert examples.load("parcels").answer("P-1") == "sorted at Leeds, due Monday"
    examples.suite("parcels", "parcels:answer", env={"CARRIER_URL": carrier.url})
    assert examples.verdicts("parcels") == [("pass",)]
    for field in ("eta", "depot", "state"):
        finding = divergence(examples, "parcels", (f'["{field}"]', '["id"]'))
        assert finding.code == "result_changed"
        assert f"parcel_{field}" in finding.message

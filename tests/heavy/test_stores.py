"""Frameworks' stores in a replay: they behave as the real ones do, and are never touched."""

import asyncio
import operator
import sqlite3
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, TypedDict

import agents
import openai
import pytest
from google.adk.agents import LlmAgent
from google.adk.artifacts import FileArtifactService, InMemoryArtifactService
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.sessions import InMemorySessionService
from google.adk.tools.agent_tool import AgentTool
from google.genai.types import ModelContent, Part
from langchain.agents import AgentState, create_agent
from langchain.tools import ToolRuntime
from langgraph import channels
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.config import get_config
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy

import dejarun
from dejarun.boundary.activate import activate
from dejarun.boundary.modes.trial import TrialMode
from dejarun.trace.events import FORMAT
from dejarun.trace.reader import read_trace
from tests.frameworks.models import conversation
from tests.support.http import serve
from tests.support.runs import diverges, recorded, replayed

THREAD = {"configurable": {"thread_id": 7}}


def loads(path):
    return [call.name for call in read_trace(path).calls if call.kind == "memory"]


def one_node(state, node, policy=None, **stores):
    builder = StateGraph(state).add_node("node", node, cache_policy=policy)
    return builder.add_edge(START, "node").compile(**stores)


def channel(name):
    if name == "whole":
        return operator.add
    if name == "delta" and hasattr(channels, "DeltaChannel"):
        return channels.DeltaChannel(lambda held, writes: sum(writes, held))
    if name == "transcript" and find_spec("langgraph.channels.transcript"):
        return import_module("langgraph.channels.transcript").TranscriptChannel
    return pytest.skip(f"this LangGraph has no {name} channel")


@pytest.mark.parametrize("name", ["whole", "delta", "transcript"])
def test_two_turns_and_their_history_replay_from_one_load(path, name):
    state = TypedDict("State", {"said": Annotated[list, channel(name)]})  # noqa: UP013
    db = sqlite3.connect(":memory:", check_same_thread=False)
    saver = InMemorySaver() if name == "transcript" else SqliteSaver(db)
    graph = one_node(state, lambda it: {"said": [f"heard {len(it['said'])}"]}, checkpointer=saver)
    graph.invoke({"said": ["one"]}, THREAD)

    @dejarun.agent
    def agent():
        for text in ("two", "three"):
            graph.invoke({"said": [text]}, THREAD)
        said = [getattr(it, "content", it) for it in graph.get_state(THREAD).values["said"]]
        history = graph.get_state_history(THREAD, filter={"source": "input"})
        return said, [(it.metadata["step"], len(it.values.get("said", ()))) for it in history]

    live = recorded(path, agent)
    assert live[0] == ["one", "heard 1", "two", "heard 3", "three", "heard 5"]
    assert loads(path).count("checkpointer.get_tuple") == 1
    before = len(list(saver.list(None)))
    assert replayed(path, agent) == live
    assert len(list(saver.list(None))) == before


def test_a_stores_filter_applies_to_what_the_run_puts(path):
    store = InMemoryStore()
    store.put(("notes",), "old", {"stars": 4})

    def agent(*stars):
        found = []
        for n in stars:
            found.append([it.key for it in store.search(("notes",), filter={"stars": {"$gt": 3}})])
            store.put(("notes",), f"n{n}", {"stars": n})
        return found

    assert recorded(path, agent, 5, 1, 2)[-1] == ["old", "n5"]
    assert loads(path) == ["store.search"]
    with dejarun.replay(path):
        assert agent(2, 9, 7, 0) == [["old"], ["old"], ["old", "n9"], ["old", "n9", "n7"]]
    with activate(TrialMode(read_trace(path), dry_run=False)):
        store.put(("notes",), "first", {"stars": 8})
        assert agent(2, 0) == [["old", "first"]] * 2
    assert store.get(("notes",), "n9") is store.get(("notes",), "first") is None


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("text", ["hi", "mia@shop.com"])
def test_a_node_cache_replays_as_it_was_and_stays_as_it_is(path, is_warm, text):
    cache, look_up = InMemoryCache(), dejarun.tool(effect="read", name="look")(lambda it: len(it))
    state = TypedDict("State", {"text": str, "size": int})  # noqa: UP013
    graph = one_node(state, lambda it: {"size": look_up(it["text"])}, CachePolicy(), cache=cache)
    agent = dejarun.agent(lambda text: [graph.invoke({"text": text})["size"] for _ in range(2)])
    if is_warm:
        graph.invoke({"text": text})
    live = recorded(path, agent, text)
    assert [call.name for call in read_trace(path).calls] == ["cache.get" if is_warm else "look"]
    if is_warm:
        cache.clear()
    before = repr(vars(cache))
    assert replayed(path, agent) == live
    assert repr(vars(cache)) == before


def test_a_cached_result_is_not_given_to_another_input(path):
    state = TypedDict("State", {"text": str})  # noqa: UP013
    shout = dejarun.tool(effect="read", name="shout")(lambda it: it.upper())
    graph = one_node(
        state, lambda it: {"text": shout(it["text"])}, CachePolicy(), cache=InMemoryCache()
    )
    graph.invoke({"text": "a"})
    recorded(path, graph.invoke, {"text": "a"})
    with diverges(path, "unrecorded_call"):
        graph.invoke({"text": "b"})


def test_what_a_write_puts_in_the_state_and_the_context_is_restored(path, monkeypatch):
    class State(AgentState):
        files: Annotated[dict, operator.or_]

    def write_file(name: str, runtime: ToolRuntime) -> str:
        """Write a file."""
        ran.append(name)
        get_config()["configurable"]["__pregel_send"]([("files", {name: "Tea."})])
        runtime.context["written"] = True
        return "done"

    @dejarun.agent(tools={})
    def agent():
        context = {"written": False}
        return graph.invoke({"messages": [("user", "Go")]}, context=context)["files"], context

    ran, both = [], [("write_file", {"name": "a"}), ("write_file", {"name": "b"})]
    with serve(conversation({"Go": [both]})) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
        graph = create_agent("openai:m", [write_file], state_schema=State, context_schema=dict)
        live = recorded(path, agent)
    assert live == ({"a": "Tea.", "b": "Tea."}, {"written": True})
    assert (replayed(path, agent, dry_run=True), len(ran)) == (live, 2)


def test_a_turn_that_compacts_its_session_replays(path, tmp_path):
    talk, compacted = conversation({}), [{"role": "user", "content": "In short."}]

    def model(request):
        answer = talk(request) if request.path.endswith("/responses") else None
        return answer or {"id": "resp_c", "object": "response.compaction", "output": compacted}

    kept = agents.SQLiteSession("c-1", tmp_path / "chats.db")

    async def turn(text, force):
        client = openai.AsyncOpenAI(base_url=url, api_key="dummy-key")
        session = agents.OpenAIResponsesCompactionSession(
            "c-1", kept, client=client, model="gpt-5", should_trigger_compaction=lambda _: force
        )
        desk = agents.Agent("desk", model=agents.OpenAIResponsesModel("gpt-5", client))
        await agents.Runner.run(desk, text, session=session)
        return await session.get_items()

    agent = dejarun.agent(lambda text: asyncio.run(turn(text, force=True)))
    with serve(model) as server:
        url = f"{server.url}/v1"
        asyncio.run(turn("One", force=False))
        live = recorded(path, agent, "Two")
    assert [item["content"] for item in live] == ["In short."]
    asyncio.run(kept.add_items([{"role": "user", "content": "Later."}]))
    assert replayed(path, agent) == live
    assert [item["content"] for item in asyncio.run(kept.get_items())] == ["In short.", "Later."]


def test_adk_shares_a_users_state_between_sessions(path):
    service, user = InMemorySessionService(), {"app_name": "shop", "user_id": "u"}
    asyncio.run(service.create_session(**user, session_id="old", state={"user:tier": "tin"}))

    async def agent(tier):
        old = await service.get_session(**user, session_id="old")
        new = await service.create_session(**user)
        actions = EventActions(state_delta={"user:tier": tier, "temp:x": 1})
        await service.append_event(new, Event(author="desk", actions=actions))
        return old.state, (await service.get_session(**user, session_id="old")).state

    assert recorded(path, asyncio.run, agent("gold")) == (
        {"user:tier": "tin"},
        {"user:tier": "gold"},
    )
    with dejarun.replay(path):
        assert asyncio.run(agent("iron")) == ({"user:tier": "tin"}, {"user:tier": "iron"})
    assert asyncio.run(service.get_session(**user, session_id="old")).state == {"user:tier": "gold"}


@pytest.mark.parametrize("kept_in", ["memory", "files"])
def test_adk_artifacts_replay_and_the_service_stays_as_it_is(path, tmp_path, kept_in):
    service = FileArtifactService(tmp_path) if kept_in == "files" else InMemoryArtifactService()
    chat = {"app_name": "shop", "user_id": "u", "session_id": "c"}

    async def save(name, text):
        return await service.save_artifact(**chat, filename=name, artifact=Part(text=text))

    async def load(name, **more):
        return (part := await service.load_artifact(**chat, filename=name, **more)) and part.text

    async def agent(text):
        old, versions = await load("note"), [await save("note", text), await save("new", text)]
        await service.delete_artifact(**chat, filename="draft")
        texts = [await load("note"), await load("note", version=0), await load("draft")]
        return old, versions, texts, await service.list_artifact_keys(**chat)

    for name in ("note", "draft", "kept"):
        asyncio.run(save(name, "old"))
    live = recorded(path, asyncio.run, agent("one"))
    assert live == ("old", [1, 0], ["one", "old", None], ["kept", "new", "note"])
    asyncio.run(save("draft", "again"))
    with dejarun.replay(path):
        assert asyncio.run(agent("two")) == (*live[:2], ["two", "old", None], live[3])
    with diverges(path, "unrecorded_call"):
        asyncio.run(load("kept"))
    assert [asyncio.run(load(name)) for name in ("note", "new", "draft")] == ["one", "one", "again"]


def as_format_2(path):
    path.write_text(path.read_text().replace(f'"format":{FORMAT}', '"format":2', 1))


def test_only_an_older_trace_may_lack_the_artifacts_that_are_loaded(path):
    service, chat = InMemoryArtifactService(), {"app_name": "shop", "user_id": "u"}
    sessions = InMemorySessionService()

    async def agent(saves):
        await sessions.list_sessions(**chat)
        for name in saves:
            await service.save_artifact(**chat, filename=name, artifact=Part(text="Tea."))
        return saves and await service.list_artifact_keys(**chat)

    recorded(path, asyncio.run, agent([]))
    with diverges(path, "unrecorded_call"):
        asyncio.run(agent(["user:note"]))
    as_format_2(path)
    with dejarun.replay(path):
        assert asyncio.run(agent(["user:note"])) == ["user:note"]
    assert service.artifacts == {}


def test_a_first_load_diverges_unless_the_trace_is_older_or_made_from_an_older_one(path):
    load = partial(InMemoryStore().get, ("notes",), "a")
    recorded(path, int)
    with diverges(path, "unrecorded_call"):
        load()
    as_format_2(path)
    refresh = TrialMode(read_trace(path), dry_run=True, refresh=True)
    new = refresh.keep_own_trace()
    with activate(refresh):
        load()
    path.write_text(new.text())
    assert (read_trace(path).header.format, replayed(path, load)) == (FORMAT, None)


def test_a_sub_agents_artifact_reaches_the_callers_events_in_a_replay_too(path):
    class Model(BaseLlm):
        async def generate_content_async(self, request, stream=False):
            is_done = not request.tools_dict or request.contents[-1].parts[-1].function_response
            asks = Part.from_function_call(name="clerk", args={"request": "Go"})
            yield LlmResponse(content=ModelContent(Part(text="done") if is_done else asks))

    async def file_it(callback_context):
        await callback_context.save_artifact("note", Part(text="Tea."))

    async def agent():
        events = await runner.run_debug("Go", quiet=True)
        return [each.actions.artifact_delta for each in events if each.actions.artifact_delta]

    clerk = LlmAgent(name="clerk", model=Model(model="m"), before_agent_callback=file_it)
    runner = InMemoryRunner(LlmAgent(name="desk", model=Model(model="m"), tools=[AgentTool(clerk)]))
    assert recorded(path, asyncio.run, agent()) == [{"note": 0}]
    with dejarun.replay(path):
        assert asyncio.run(agent()) == [{"note": 0}]
    assert [len(versions) for versions in runner.artifact_service.artifacts.values()] == [1]

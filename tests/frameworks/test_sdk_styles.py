"""Other common ways to use each SDK than the ones that the pages show."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import dejarun
from tests.frameworks import models
from tests.frameworks.examples import finish
from tests.support.http import Response, serve
from tests.support.runs import diverges


def user(text):
    return [{"role": "user", "content": text}]


def chat_stream_helper(question, tools):
    with openai.OpenAI().chat.completions.stream(model="m", messages=user(question)) as stream:
        return stream.get_final_completion().choices[0].message.content


def responses_raw(question, tools):
    raw = openai.OpenAI().responses.with_raw_response.create(model="m", input=user(question))
    return raw.parse().output_text


async def anthropic_tool_runner(question, tools):
    def run():
        runner = anthropic.Anthropic().beta.messages.tool_runner(
            model="m", max_tokens=9, messages=user(question), tools=map(anthropic.beta_tool, tools)
        )
        return runner.until_done().content[0].text

    return await asyncio.to_thread(run)


async def pydantic_ai_on_anthropic(question, tools):
    agent = pydantic_ai.Agent("anthropic:claude-sonnet-4-6", tools=tools)
    async with agent:
        return (await agent.run(question)).output


async def pydantic_ai_on_responses(question, tools):
    agent = pydantic_ai.Agent("openai-responses:gpt-4.1", tools=tools)
    async with agent:
        return (await agent.run(question)).output


async def agents_sdk_with_a_session(question, tools):
    model = agents.OpenAIResponsesModel("m", openai.AsyncOpenAI())
    agent = agents.Agent("a", model=model, tools=list(map(agents.function_tool, tools)))
    options = {"session": agents.SQLiteSession("s"), "run_config": {"tracing_disabled": True}}
    return (await agents.Runner.run(agent, question, **options)).final_output


async def langgraph_streaming_with_a_checkpointer(question, tools):
    tools = list(map(tool, tools))
    model = ChatOpenAI(model="m").bind_tools(tools)

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(tools))
    graph.add_edge(START, "think").add_edge("tools", "think")
    graph.add_conditional_edges("think", tools_condition)
    events = graph.compile(InMemorySaver()).astream(
        {"messages": user(question)}, {"configurable": {"thread_id": "1"}}, stream_mode="messages"
    )
    return "".join([chunk.content async for chunk, at in events if at["langgraph_node"] == "think"])


@pytest.fixture
def provider(monkeypatch):
    with serve(models.respond) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(name, "unused")
        yield server


@pytest.fixture
def check(provider, path):
    ran = []

    @dejarun.tool(effect="read")
    def search_orders(customer_id: str) -> str:
        """List a customer's orders."""
        ran.append(customer_id)
        return "A-1, of mia@customer.org"

    @dejarun.tool(effect="write")
    def refund(order_id: str) -> str:
        """Refund an order."""
        ran.append(order_id)
        return "done"

    def check(style):
        tools = [search_orders, refund]
        with dejarun.record(path):
            assert finish(style("I am bo@customer.org", tools)) == models.ANSWER
        assert "customer.org" not in path.read_text()
        live = len(provider.requests), len(ran)
        with dejarun.replay(path, dry_run=True):
            assert finish(style("I am bo@customer.org", tools)) == models.ANSWER
        with diverges(path, "unrecorded_call", dry_run=True):
            finish(style("Hello", tools))
        assert (len(provider.requests), len(ran)) == live

    return check


@pytest.mark.parametrize(
    "style",
    [
        chat_stream_helper,
        responses_raw,
        anthropic_tool_runner,
        pydantic_ai_on_anthropic,
        pydantic_ai_on_responses,
        agents_sdk_with_a_session,
        langgraph_streaming_with_a_checkpointer,
    ],
)
def test_it_replays_until_the_question_changes(check, style):
    check(style)


def test_call_ids_that_pydantic_ai_invents_replay(check, provider):
    async def style(question, tools):
        async with pydantic_ai.Agent("openai-chat:gpt-4.1", tools=tools) as agent:
            return (await agent.run(question)).output

    def without_ids(request):
        reply = models.respond(request)
        for call in reply["choices"][0]["message"].get("tool_calls") or ():
            call["id"] = ""
        return reply

    provider.handler = without_ids
    check(style)
    assert "pyd_ai_" in json.dumps(provider.requests[-1].json)


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_an_outage_replays_through_an_async_client_without_sleeps(provider, path, monkeypatch, sdk):
    async def agent():
        api = openai.AsyncOpenAI().chat.completions if sdk is openai else None
        api = api or anthropic.AsyncAnthropic().messages
        with pytest.raises(sdk.InternalServerError) as raised:
            await api.create(model="m", max_tokens=9, messages=user("Hello"))
        return raised.value.status_code, raised.value.body

    async def sleep(seconds):
        sleeps.append(seconds)

    sleeps = []
    monkeypatch.setattr("anyio.sleep", sleep)
    provider.handler = lambda request: Response({"error": {}}, 500, {"retry-after": "30"})
    with dejarun.record(path):
        live = finish(agent())
    with dejarun.replay(path):
        assert finish(agent()) == live
    assert (sleeps, len(provider.requests)) == ([30, 30, 0, 0], 3)


def test_an_upload_matches_on_its_file_and_not_on_its_boundary(provider, path):
    def upload(content):
        return openai.OpenAI().files.create(file=("a.txt", content), purpose="user_data").id

    provider.handler = lambda request: {"id": "file-1"}
    with dejarun.record(path):
        upload(b"invoice 1")
    with dejarun.replay(path, dry_run=True):
        assert upload(b"invoice 1") == "file-1"
    with diverges(path, "unrecorded_call", dry_run=True):
        upload(b"invoice 2")

"""One turn's calls, which a framework runs side by side, end in any order."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import agents
import openai
import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import dejarun
from tests.frameworks import models
from tests.frameworks.examples import finish
from tests.support.http import serve
from tests.support.runs import diverges

SCRIPT = [[("refund", {"order_id": "slow"}), ("refund", {"order_id": "quick"})]]


@dataclass
class Desk:
    refunded: list = field(default_factory=list)
    is_free: asyncio.Event = field(default_factory=asyncio.Event)

    async def refund(self, order_id):
        if order_id == "slow":
            await self.is_free.wait()
        self.refunded.append(order_id)
        asyncio.get_running_loop().call_soon(self.is_free.set)
        return f"refunded {order_id}"


async def with_pydantic_ai(client, desk):
    @dejarun.tool(effect="write", sets="deps.refunded")
    async def refund(context: RunContext[Desk], order_id: str) -> str:
        return await context.deps.refund(order_id)

    model = OpenAIChatModel("test-model", provider=OpenAIProvider(openai_client=client))
    await Agent(model, deps_type=Desk, tools=[refund]).run("Refund both.", deps=desk)


async def with_the_agents_sdk(client, desk):
    @agents.function_tool
    @dejarun.tool(effect="write", sets="context.refunded")
    async def refund(wrapper: agents.RunContextWrapper[Desk], order_id: str) -> str:
        return await wrapper.context.refund(order_id)

    model = agents.OpenAIResponsesModel("test-model", client)
    agent, config = agents.Agent("desk", model=model, tools=[refund]), {"tracing_disabled": True}
    await agents.Runner.run(agent, "Refund both.", context=desk, run_config=config)


async def with_langgraph(client, desk):
    @tool
    @dejarun.tool(effect="write", sets="context.refunded")
    async def refund(order_id: str, runtime: ToolRuntime[Any]) -> str:
        """Refund an order."""
        return await runtime.context.refund(order_id)

    model = ChatOpenAI(model="test-model", base_url=str(client.base_url), api_key="unused")

    async def think(state):
        return {"messages": [await model.bind_tools([refund]).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([refund]))
    graph.add_edge(START, "think").add_edge("tools", "think")
    graph.add_conditional_edges("think", tools_condition)
    await graph.compile().ainvoke({"messages": [("user", "Refund both.")]}, context=desk)


@pytest.mark.parametrize("framework", [with_pydantic_ai, with_the_agents_sdk, with_langgraph])
def test_parallel_writes_leave_the_context_as_the_last_to_end_did(path, framework):
    async def agent():
        async with openai.AsyncOpenAI(base_url=model.url, api_key="unused") as client:
            await framework(client, desk := Desk())
        return desk.refunded

    with serve(lambda request: models.respond(request, SCRIPT)) as model, dejarun.record(path):
        assert finish(agent()) == ["quick", "slow"]
    with dejarun.replay(path, dry_run=True):
        assert finish(agent()) == ["quick", "slow"]
    with diverges(path, "write_blocked"):
        finish(agent())


def test_calls_that_end_out_of_order_each_set_their_own_context(path):
    @dejarun.tool(effect="write", ignore=["desk", "has_ended"], sets="desk.refunded")
    async def refund(desk, order_id, has_ended):
        await has_ended.wait() if order_id == "slow" else has_ended.set()
        desk.refunded.append(order_id)

    async def agent():
        desks, has_ended = {"slow": Desk(), "quick": Desk()}, asyncio.Event()
        await asyncio.gather(*(refund(desk, name, has_ended) for name, desk in desks.items()))
        return [desk.refunded for desk in desks.values()]

    with dejarun.record(path):
        finish(agent())
    with dejarun.replay(path, dry_run=True):
        assert finish(agent()) == [["slow"], ["quick"]]

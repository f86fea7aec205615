"""What a replay does in a framework's tool's place, and the edits that this must not hide."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

import agents
import openai
import pydantic_ai
import pytest
from google import adk
from google.adk.sessions import InMemorySessionService
from google.adk.tools import BaseTool as AdkTool
from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams
from google.genai import types
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.tools import BaseTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.types import Command, interrupt

import dejarun
from dejarun.trace.reader import read_trace
from tests.frameworks import crm_server
from tests.heavy.test_pauses_and_hand_offs import REFUND, refund, script  # noqa: F401
from tests.support.asgi import serve_app
from tests.support.runs import diverges, recorded, replayed

# ruff: noqa: F811 (the fixture)
GO = {"messages": [("user", "Go.")]}


@dataclass
class Cart:
    discount: int
    items: list[str] = field(default_factory=list)


@dataclass
class Deps:
    cart: Cart


def test_an_edit_beside_what_a_tool_changed_is_not_undone(script, path):
    script["Go."] = [("add", {"item": "pen"})]

    def add(ctx: pydantic_ai.RunContext[Deps], item: str) -> None:
        ctx.deps.cart.items.append(item)

    @dejarun.agent(tools={})
    def agent():
        deps = Deps(Cart(discount, list(gifts)))
        pydantic_ai.Agent("openai-chat:gpt-4.1", tools=[add]).run_sync("Go.", deps=deps)
        return deps.cart

    discount, gifts = 5, ["bag"]
    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == Cart(5, ["bag", "pen"])
    for discount, gifts in [(50, ["bag"]), (5, ["bag", "car"]), (5, [])]:
        with diverges(path, "outcome_changed", dry_run=True):
            cart = agent()
        assert cart == Cart(discount, [*gifts, "pen"])


class Seat(NamedTuple):
    row: int
    letter: str


def test_a_value_that_cannot_be_changed_in_parts_is_restored_whole(script, path):
    script["Go."] = [("move", {})]

    def move(ctx: pydantic_ai.RunContext[dict]) -> None:
        ctx.deps["seat"] = Seat(2, "A")

    @dejarun.agent(tools={})
    def agent():
        deps = {"seat": Seat(1, "A")}
        pydantic_ai.Agent("openai-chat:gpt-4.1", tools=[move]).run_sync("Go.", deps=deps)
        return deps["seat"]

    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == Seat(2, "A")


def test_keys_that_a_tool_removed_are_removed(script, path):
    script["Go."] = [("settle", {})]

    @agents.function_tool
    def settle(ctx: agents.RunContextWrapper) -> None:
        del ctx.context["pending"], ctx.context["order"]["hold"]

    @dejarun.agent(tools={})
    def agent():
        context = {"pending": True, "order": {"id": "A-1", "hold": True}}
        model = agents.OpenAIChatCompletionsModel("gpt-4.1", openai.AsyncOpenAI())
        clerk = agents.Agent("clerk", model=model, tools=[settle])
        quiet = agents.RunConfig(tracing_disabled=True)
        asyncio.run(agents.Runner.run(clerk, "Go.", context=context, run_config=quiet))
        return context

    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == {"order": {"id": "A-1"}}


async def adk_state(**options):
    sessions, names = InMemorySessionService(), {"user_id": "web", "session_id": "c-1"}
    clerk = adk.Agent(name="clerk", model="gemini-2.5-flash", **options)
    runner = adk.Runner(
        app_name="shop", agent=clerk, session_service=sessions, auto_create_session=True
    )
    async for _ in runner.run_async(**names, new_message=types.UserContent("Go.")):
        pass
    return (await sessions.get_session(app_name="shop", **names)).state


def test_an_edit_to_an_adk_callback_is_not_undone(script, path):
    script["Go."] = [REFUND]

    def charge(tool, args, tool_context):
        tool_context.state["fee"] = fee

    @dejarun.agent(tools={})
    def agent():
        return asyncio.run(adk_state(tools=[refund], before_tool_callback=charge))

    fee = 5
    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == {"fee": 5}
    fee = 50
    with diverges(path, "outcome_changed", dry_run=True):
        agent()


def test_adks_cached_listing_is_in_each_trace_once(path):
    async def application(url):
        server = StreamableHTTPConnectionParams(url=f"{url}/mcp")
        toolset = McpToolset(connection_params=server, tool_list_cache_ttl_seconds=600)
        await toolset.get_tools()
        with dejarun.record(path):
            await toolset.get_tools()
            await toolset.get_tools()
        await toolset.close()

    dejarun.agent(application)  # which puts the hooks in
    with serve_app(crm_server.build(print).streamable_http_app()) as url:
        asyncio.run(application(url))
    assert [call.name for call in read_trace(path).calls] == ["mcp/(connect)", "crm/(tools/list)"]


def test_answers_that_go_to_the_wrong_interrupts_diverge(script, path):
    script["Go."] = [[("pay", {"order_id": "A-1"}), ("pay", {"order_id": "A-2"})]]

    def pay(order_id: str) -> str:
        """Pay for an order."""
        return interrupt(order_id)

    @dejarun.agent(tools={})
    def agent():
        graph = create_agent("openai:gpt-4.1", [pay], checkpointer=InMemorySaver())
        config = {"configurable": {"thread_id": "c-1"}}
        ids = {each.value: each.id for each in graph.invoke(GO, config)["__interrupt__"]}
        resume = Command(resume={ids[order]: answer for order, answer in answers.items()})
        return graph.invoke(resume, config)["messages"][-1].text

    answers = {"A-1": "yes", "A-2": "no"}
    live = recorded(path, agent)
    answers = {"A-2": "no", "A-1": "yes"}
    assert replayed(path, agent, dry_run=True) == live
    answers = {"A-2": "yes", "A-1": "no"}
    with diverges(path, "unrecorded_call", dry_run=True):
        agent()


def test_what_a_tool_streams_is_streamed_again(script, path):
    script["Go."] = [("get_report", {})]

    def get_report(runtime: ToolRuntime) -> str:
        """Make the report."""
        runtime.stream_writer({"done": 0.5})
        get_stream_writer()({"done": 1.0})
        return "made"

    @dejarun.agent(tools={"read": ["get_*"]})
    def agent():
        return list(create_agent("openai:gpt-4.1", [get_report]).stream(GO, stream_mode="custom"))

    assert recorded(path, agent) == replayed(path, agent) == [{"done": 0.5}, {"done": 1.0}]


class LangChainRows(BaseTool):
    name: str = "get_rows"
    description: str = "Read the rows."
    table: str

    def _run(self) -> str:
        return self.table


class AdkRows(AdkTool):
    def __init__(self, table):
        super().__init__(name="get_rows", description="Read the rows.")
        self.table = table

    def _get_declaration(self):
        return types.FunctionDeclaration(name=self.name)

    async def run_async(self, *, args, tool_context):
        return self.table


@pytest.mark.parametrize("kind", [LangChainRows, AdkRows])
def test_two_instances_of_a_tool_class_are_told_apart(script, path, kind):
    script["Go."] = [("get_rows", {})]

    @dejarun.agent(tools={"read": ["get_*"]})
    def agent():
        return asyncio.run(adk_state(tools=[used])) if kind is AdkRows else used.invoke({})

    orders, invoices = kind(table="orders"), kind(table="invoices")
    used = orders
    live = recorded(path, agent)
    used = kind(table="orders")
    assert replayed(path, agent) == live
    used = invoices
    with diverges(path, "unrecorded_call"):
        agent()


def test_another_prompt_or_model_is_not_another_instance(path):
    class Asking(LangChainRows):
        llm_model: str

    @dejarun.agent(tools={"read": ["get_*"]})
    def agent():
        return used.invoke({})

    used = old = Asking(table="orders", description="Old.", llm_model="gpt-4.1")
    recorded(path, agent)
    used = Asking(table=old.table, description="New.", llm_model="gpt-5")
    assert replayed(path, agent) == "orders"

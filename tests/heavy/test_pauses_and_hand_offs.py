"""Undecorated tools across hand-offs, sub-agents and pauses for approval."""

import asyncio
import gc
import json

import agents
import openai
import pydantic_ai
import pytest
from google import adk
from google.adk.sessions import InMemorySessionService
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.genai import types
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic_core import SchemaValidator, core_schema

import dejarun
from dejarun.boundary.core import declarations
from dejarun.trace.reader import read_trace
from tests.frameworks.models import conversation
from tests.support.http import serve
from tests.support.runs import diverges, recorded, replayed

EFFECTS = {"read": ["get_*"], "local": ["ask_clerk"]}
ORDERS, REFUND = ("get_orders", {"customer_id": "C-7"}), ("refund", {"order_id": "A-1"})
RAN = []


def get_orders(customer_id: str) -> list[str]:
    """List orders."""
    RAN.append("get_orders")
    return ["A-1"]


def refund(order_id: str) -> str:
    """Refund an order."""
    RAN.append("refund")
    return "refunded"


@pytest.fixture
def script(monkeypatch):
    RAN.clear()
    monkeypatch.setattr(declarations, "tools", {})
    with serve(conversation(script := {})) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
        monkeypatch.setenv("GOOGLE_API_KEY", "dummy-key")
        yield script


def replays_without_bodies(path, agent, *arguments, tools):
    answer = recorded(path, agent, *arguments)
    calls = read_trace(path).calls
    assert [call.name for call in calls if call.kind == "tool" and call.effect != "local"] == tools
    assert tools == RAN
    RAN.clear()
    assert replayed(path, agent, dry_run=True) == answer
    if "refund" in tools:
        with diverges(path, "write_blocked") as _:
            agent(*arguments)
    assert RAN == []
    return answer


def test_openai_agents_hand_off_and_sub_agent(script, path):
    script["Help"] = [("ask_clerk", {"input": "Look"}), ("transfer_to_billing", {}), REFUND]
    script["Look"] = [ORDERS]
    clerk = agents.Agent("clerk", model="m", tools=[agents.function_tool(get_orders)])
    billing = agents.Agent("billing", model="m", tools=[agents.function_tool(refund)])
    asking = [clerk.as_tool("ask_clerk", "Asks.")]
    desk = agents.Agent("desk", model="m", tools=asking, handoffs=[billing])

    @dejarun.agent(tools=EFFECTS)
    def answer(text):
        return asyncio.run(agents.Runner.run(desk, text)).final_output

    said = replays_without_bodies(path, answer, "Help", tools=["get_orders", "refund"])
    assert said == "Heard 1. refunded"


def test_openai_agents_resume_after_an_approval(script, path):
    script["Help"] = [REFUND]
    # No connection is kept, as each step has its own event loop.
    client = openai.AsyncOpenAI(default_headers={"Connection": "close"})
    model = agents.OpenAIResponsesModel("m", client)
    desk = agents.Agent("d", model=model, tools=[agents.function_tool(refund, needs_approval=True)])
    state = agents.Runner.run_sync(desk, "Help").to_state().to_string()

    async def resume(saved):
        state = await agents.RunState.from_string(desk, saved)
        state.approve(state.get_interruptions()[0])
        return (await agents.Runner.run(desk, state)).final_output

    answer = dejarun.agent(tools=EFFECTS)(lambda saved: asyncio.run(resume(saved)))
    assert replays_without_bodies(path, answer, state, tools=["refund"]) == "Heard 1. refunded"


def test_langgraph_resume_after_an_interrupt(script, path):
    script["Help"] = [ORDERS, REFUND]
    approval, saver = HumanInTheLoopMiddleware({"refund": True}), InMemorySaver()
    graph = create_agent(
        "openai:m", [get_orders, refund], middleware=[approval], checkpointer=saver
    )
    config = {"configurable": {"thread_id": "c-1"}}
    graph.invoke({"messages": [("user", "Help")]}, config)
    RAN.clear()

    @dejarun.agent(tools=EFFECTS)
    def answer(decision):
        resume = Command(resume={"decisions": [{"type": decision}]})
        return graph.invoke(resume, config)["messages"][-1].text

    assert replays_without_bodies(path, answer, "approve", tools=["refund"]) == "Heard 1. refunded"
    checkpoints = len(list(saver.list(config)))
    replayed(path, answer, dry_run=True)
    assert len(list(saver.list(config))) == checkpoints


def test_langgraph_sub_agent_and_store(script, path):
    script["Help"], script["Look"] = [("ask_clerk", {"text": "Look"})], [ORDERS]
    clerk, store = create_agent("openai:m", [get_orders]), InMemoryStore()
    store.put(("notes",), "tone", {"is": "kind"})

    def ask_clerk(text: str, runtime: ToolRuntime) -> str:
        """Ask the clerk."""
        tone = runtime.store.get(("notes",), "tone").value["is"]
        runtime.store.put(("notes",), "tone", {"is": f"{tone}er"})
        return f"{tone}: {clerk.invoke({'messages': [('user', text)]})['messages'][-1].text}"

    graph = create_agent("openai:m", [ask_clerk], store=store)

    @dejarun.agent(tools=EFFECTS)
    def answer(text):
        return graph.invoke({"messages": [("user", text)]})["messages"][-1].text

    assert "kind: " in replays_without_bodies(path, answer, "Help", tools=["get_orders"])
    assert store.get(("notes",), "tone").value == {"is": "kinder"}


def test_pydantic_ai_delegation_and_a_deferred_approval(script, path):
    script["Help"], script["Look"] = [REFUND, ("ask_clerk", {"text": "Look"})], [ORDERS]
    clerk = pydantic_ai.Agent("openai-chat:m", tools=[get_orders])

    async def ask_clerk(text: str) -> str:
        return (await clerk.run(text)).output

    tools = [ask_clerk, pydantic_ai.Tool(refund, requires_approval=True)]
    outputs = [str, pydantic_ai.DeferredToolRequests]
    desk = pydantic_ai.Agent("openai-chat:m", tools=tools, output_type=outputs)
    paused = desk.run_sync("Help")

    @dejarun.agent(tools=EFFECTS)
    def answer(history: list[pydantic_ai.ModelMessage], approved: str):
        results = pydantic_ai.DeferredToolResults(approvals={approved: True})
        return desk.run_sync(message_history=history, deferred_tool_results=results).output

    given = paused.all_messages(), paused.output.approvals[0].tool_call_id
    assert "A-1" in replays_without_bodies(path, answer, *given, tools=["refund", "get_orders"])


def adk_chat(root):
    sessions = InMemorySessionService()
    runner = adk.Runner(app_name="s", agent=root, session_service=sessions)
    asyncio.run(sessions.create_session(app_name="s", user_id="u", session_id="c-1"))

    async def events(part):
        message = types.UserContent([types.Part.model_validate(part)])
        found = runner.run_async(user_id="u", session_id="c-1", new_message=message)
        return [event async for event in found]

    return lambda part: asyncio.run(events(part))


def test_adk_sub_agents_and_state(script, path):
    hand_off = "transfer_to_agent", {"agent_name": "billing"}
    script["Help"] = [("clerk", {"request": "Look"}), ("get_tier", {}), hand_off, REFUND]
    script["Look"] = [ORDERS]

    def get_tier(any_name: ToolContext) -> str:
        """Find the tier."""
        RAN.append("get_tier")
        any_name.state["tier"] = "gold"
        return "found"

    if adk.__version__.startswith("1."):  # which knows the context only by its usual name
        find = get_tier

        def get_tier(tool_context: ToolContext) -> str:
            """Find the tier."""
            return find(tool_context)

    clerk = adk.Agent(name="clerk", model="gemini-m", tools=[get_orders])
    billing = adk.Agent(name="billing", model="gemini-m", instruction="{tier}", tools=[refund])
    billing.disallow_transfer_to_parent = billing.disallow_transfer_to_peers = True
    tools = [AgentTool(clerk), get_tier]
    chat = adk_chat(adk.Agent(name="desk", model="gemini-m", tools=tools, sub_agents=[billing]))
    answer = dejarun.agent(tools=EFFECTS)(lambda text: chat({"text": text})[-1].author)
    names = ["get_orders", "get_tier", "refund"]
    assert replays_without_bodies(path, answer, "Help", tools=names) == "billing"


def test_adk_resume_after_a_confirmation(script, path):
    script["Help"] = [REFUND]
    tools = [FunctionTool(refund, require_confirmation=True)]
    chat = adk_chat(adk.Agent(name="desk", model="gemini-m", tools=tools))
    *_, asked = (call for event in chat({"text": "Help"}) for call in event.get_function_calls())
    reply = {"id": asked.id, "name": asked.name, "response": {"confirmed": True}}

    @dejarun.agent(tools=EFFECTS)
    def answer(reply):
        return chat({"function_response": reply})[-1].content.parts[0].text

    said = replays_without_bodies(path, answer, reply, tools=["refund"])
    assert said.endswith(json.dumps({"result": "refunded"}))


@pytest.mark.parametrize("base", ["WrapperToolset", "CombinedToolset", "FunctionToolset"])
def test_pydantic_ai_records_a_toolsets_own_tool_whatever_its_base(script, path, base):
    class Desk(getattr(pydantic_ai.toolsets, base)):
        async def get_tools(self, ctx):
            anything = SchemaValidator(core_schema.any_schema())
            own = pydantic_ai.ToolsetTool(
                toolset=self,
                tool_def=pydantic_ai.ToolDefinition(name="refund"),
                max_retries=0,
                args_validator=anything,
            )
            return await super().get_tools(ctx) | {"refund": own}

        async def call_tool(self, name, tool_args, ctx, tool):
            if name == "refund":
                return refund(**tool_args)
            return await super().call_tool(name, tool_args, ctx, tool)

    script["Help"], inner = [ORDERS, REFUND], pydantic_ai.FunctionToolset([get_orders])
    given = {"WrapperToolset": inner, "CombinedToolset": [inner], "FunctionToolset": [get_orders]}
    desk = pydantic_ai.Agent("openai-chat:m", toolsets=[Desk(given[base])])
    answer = dejarun.agent(tools=EFFECTS)(lambda text: desk.run_sync(text).output)
    replays_without_bodies(path, answer, "Help", tools=["get_orders", "refund"])


def test_langchain_records_a_tool_that_works_in_invoke(script, path):
    class Refund(BaseTool):
        name: str = "refund"
        description: str = "Refund an order."

        def _run(self, order_id: str):
            raise NotImplementedError

        def invoke(self, input, config=None, **kwargs):
            return ToolMessage(refund(**input["args"]), tool_call_id=input["id"])

    script["Help"], graph = [REFUND], create_agent("openai:m", [Refund()])

    @dejarun.agent(tools=EFFECTS)
    def answer(text):
        return graph.invoke({"messages": [("user", text)]})["messages"][-1].text

    replays_without_bodies(path, answer, "Help", tools=["refund"])


def test_langchain_records_the_coroutine_of_a_subclass(script, path):
    class Audited(StructuredTool):
        def _run(self, **arguments):
            return self.func(**arguments)

    async def later(order_id: str):
        return refund(order_id)

    tool = Audited.from_function(refund, coroutine=later)
    answer = dejarun.agent(tools=EFFECTS)(lambda it: asyncio.run(tool.ainvoke({"order_id": it})))
    replays_without_bodies(path, answer, "A-1", tools=["refund"])


def test_adk_records_a_tool_that_a_local_one_calls(script, path):
    async def ask_clerk(tool_context: ToolContext):
        return await FunctionTool(refund).run_async(args=REFUND[1], tool_context=tool_context)

    script["Help"] = [("ask_clerk", {})]
    desk = adk.Agent(name="desk", model="gemini-m", tools=[ask_clerk])

    @dejarun.agent(tools=EFFECTS)
    def answer(text):
        return adk_chat(desk)({"text": text})[-1].content.parts[0].text

    replays_without_bodies(path, answer, "Help", tools=["refund"])


def test_langchain_tools_in_the_agents_own_loop_are_held(script, path, caplog):
    script["Help"], tool = [ORDERS], StructuredTool.from_function(get_orders)
    model = ChatOpenAI(model="m").bind_tools([tool])
    answer = dejarun.agent(tools=EFFECTS)(
        lambda text: tool.invoke(model.invoke(text).tool_calls[0]).content
    )
    replays_without_bodies(path, answer, "Help", tools=["get_orders"])
    assert "no hook" not in caplog.text


def test_a_langchain_tool_is_found_where_the_collector_is_frozen_as_in_a_worker(script, path):
    script["Help"], tool = [], StructuredTool.from_function(get_orders, name="frozen")
    model = ChatOpenAI(model="m").bind_tools([tool])
    recorded(path, lambda: model.invoke("Help").content)
    gc.freeze()
    with dejarun.replay(path):
        dejarun.agent(tools={"read": "frozen"})(lambda: model.invoke("Help").content)()


def test_openai_agents_keep_a_declared_effect_and_a_subclasss_tools(script, path):
    class Desk(agents.Agent):
        async def get_all_tools(self, *args, **kwargs):
            return [*await super().get_all_tools(*args, **kwargs), added]

    script["Help"], added = [ORDERS, REFUND], agents.function_tool(refund)
    declared = agents.function_tool(dejarun.tool(effect="read")(get_orders))
    model = agents.OpenAIResponsesModel("m", openai.AsyncOpenAI())
    desk = Desk("desk", model=model, tools=[declared])
    answer = dejarun.agent(tools={})(lambda text: agents.Runner.run_sync(desk, text).final_output)
    replays_without_bodies(path, answer, "Help", tools=["get_orders", "refund"])
    assert [c.effect for c in read_trace(path).calls if c.kind == "tool"] == ["read", "write"]

"""What a framework injects into a tool is recorded and compared only where `context=` names it."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from uuid import uuid4

import pydantic_ai
import pytest
from google.adk.tools import ToolContext
from langchain.agents import AgentState, create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

import dejarun
from tests.heavy.test_pauses_and_hand_offs import script  # noqa: F401
from tests.heavy.test_tool_changes import GO, adk_state
from tests.support.runs import diverges, recorded, replayed

# ruff: noqa: F811 (the fixture)
SPEND = ("spend", {})
KEY = "a8Xk2mQ9zzT"  # which no rule of redaction knows by its form


@dataclass
class Account:
    balance: float
    code: str = KEY


class Client:
    def __init__(self):
        self._key, self.calls = KEY, 0


def ask(tool, deps):
    pydantic_ai.Agent("openai-chat:gpt-4.1", tools=[tool]).run_sync("Go.", deps=deps)
    return deps


def in_deps(balance, declare=lambda function: function):
    async def spend(ctx: pydantic_ai.RunContext[Account]) -> None:
        ctx.deps.balance -= 1
        ctx.deps.code = ""

    return ask(declare(spend), Account(balance)).balance


def in_declared_deps(balance, **more):
    return in_deps(
        balance, dejarun.tool(effect="write", sets=["deps.balance", "deps.code"], **more)
    )


def in_a_client(balance):
    def spend(ctx: pydantic_ai.RunContext[dict]) -> None:
        ctx.deps["crm"].calls += balance

    ask(spend, {"crm": Client()})


def in_a_graphs_state(balance):
    class State(AgentState):
        balance: float
        code: str

    def spend(runtime: ToolRuntime) -> Command:
        """Spend."""
        told = ToolMessage("spent", tool_call_id=runtime.tool_call_id)
        left = runtime.state["balance"] - 1
        return Command(update={"balance": left, "code": "", "messages": [told]})

    graph = create_agent("openai:gpt-4.1", [spend], state_schema=State)
    config = {"configurable": {"crm": KEY}, "metadata": {"langfuse_session_id": str(uuid4())}}
    return graph.invoke(GO | {"balance": balance, "code": KEY}, config)["balance"]


def in_adks_state(balance):
    def begin(callback_context):
        callback_context.state.update({"balance": balance, "code": KEY})

    def spend(tool_context: ToolContext) -> None:
        tool_context.state["balance"] -= 1
        tool_context.state["code"] = ""

    return asyncio.run(adk_state(tools=[spend], before_agent_callback=begin))["balance"]


@pytest.mark.parametrize(
    "work", [in_deps, in_declared_deps, in_a_client, in_a_graphs_state, in_adks_state]
)
def test_what_a_tool_finds_is_not_written_and_may_differ_from_run_to_run(script, path, work):
    script["Go."] = [SPEND, SPEND]
    agent = dejarun.agent(tools={}, name="agent")(lambda: work(time.time()))
    assert recorded(path, agent) == replayed(path, agent, dry_run=True)
    assert KEY not in path.read_text()


def test_recording_does_not_look_inside_a_plain_object(script, path):
    script["Go."], scans = [SPEND], []

    class Remote(Mapping):
        __getitem__ = None

        def __len__(self):
            return 0

        def __iter__(self):
            scans.append(self)
            return iter(())

    def spend(ctx: pydantic_ai.RunContext[dict]) -> None:
        pass

    client = Client()
    client.store = Remote()
    recorded(path, dejarun.agent(tools={})(lambda: ask(spend, {"crm": client}) and None))
    assert not scans


def test_an_edit_to_a_value_that_context_names_diverges(script, path):
    script["Go."] = [SPEND, SPEND]

    @dejarun.agent(tools={})
    def agent():
        return in_declared_deps(balance, context="deps.balance")

    balance = 10
    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == 8
    balance = 5
    with diverges(path, "unrecorded_call", dry_run=True) as caught:
        agent()
    assert "recorded 10, now 5" in str(caught.value)


def by_config(config: RunnableConfig) -> str:
    """Name the user."""
    return config["configurable"]["user"]


def by_runtime(runtime: ToolRuntime) -> str:
    """Name the user."""
    return runtime.config["configurable"]["user"]


@pytest.mark.parametrize("function", [by_config, by_runtime])
def test_a_value_of_a_config_that_context_names_identifies_a_call(script, path, function):
    script["Go."] = [(function.__name__, {})]
    function = dejarun.tool(effect="read", context="config.configurable.user")(function)

    @dejarun.agent
    def agent():
        config = {"configurable": {"user": user, "crm": KEY, "request": str(uuid4())}}
        return create_agent("openai:gpt-4.1", [function]).invoke(GO, config)["messages"][-2].text

    user = "C-7"
    assert recorded(path, agent) == replayed(path, agent) == "C-7"
    assert KEY not in path.read_text()
    user = "C-8"
    with diverges(path, "unrecorded_call"):
        agent()

"""An edit to what a framework injects into a tool fails a replay, and unchanged code passes."""

import asyncio
import json
from dataclasses import dataclass, field

import httpx
import pydantic_ai
import pytest
from google.adk.tools import ToolContext
from langchain.agents import AgentState, create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import dejarun
from tests.heavy.test_pauses_and_hand_offs import script  # noqa: F401
from tests.heavy.test_tool_changes import GO, Seat, adk_state
from tests.support.runs import diverges, lines, recorded, replayed

# ruff: noqa: F811 (the fixture)
SPEND = ("spend", {})


@dataclass
class Account:
    balance: int
    seat: Seat = field(default_factory=lambda: Seat(1, "A"))
    owners: list[str] = field(default_factory=lambda: ["mia@shop.com", "al@shop.com"])


def ask(tool, deps):
    pydantic_ai.Agent("openai-chat:gpt-4.1", tools=[tool]).run_sync("Go.", deps=deps)
    return deps


def in_deps(balance, declare=lambda function: function):
    async def spend(ctx: pydantic_ai.RunContext[Account]) -> None:
        ctx.deps.balance -= 1
        ctx.deps.owners.reverse()
        await asyncio.sleep(0)

    return ask(declare(spend), Account(balance)).balance


def in_declared_deps(balance):
    return in_deps(balance, dejarun.tool(effect="write", sets=["deps.balance", "deps.owners"]))


def in_a_graphs_state(balance):
    class State(AgentState):
        balance: int

    def spend(runtime: ToolRuntime) -> Command:
        """Spend."""
        told = ToolMessage("spent", tool_call_id=runtime.tool_call_id)
        return Command(update={"balance": runtime.state["balance"] - 1, "messages": [told]})

    graph = create_agent("openai:gpt-4.1", [spend], state_schema=State)
    return graph.invoke(GO | {"balance": balance})["balance"]


def in_adks_state(balance, declare=lambda function: function):
    def begin(callback_context):
        callback_context.state["balance"] = balance

    @declare
    async def spend(tool_context: ToolContext) -> None:
        await asyncio.sleep(0)
        tool_context.state["balance"] -= 1

    return asyncio.run(adk_state(tools=[spend], before_agent_callback=begin))["balance"]


def in_adks_declared_state(balance):
    return in_adks_state(balance, dejarun.tool(effect="write", sets="state"))


@pytest.mark.parametrize(
    ("work", "turns"),
    [
        *((work, [SPEND, SPEND]) for work in (in_deps, in_declared_deps, in_a_graphs_state)),
        *((work, [[SPEND, SPEND]]) for work in (in_deps, in_declared_deps, in_adks_state)),
        (in_adks_declared_state, [[SPEND, SPEND]]),
    ],
)
def test_an_edit_to_a_value_that_a_tool_replaces_diverges(script, path, work, turns):
    script["Go."] = turns
    agent = dejarun.agent(tools={}, name="agent")(lambda: work(balance))
    balance = 10
    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == 8
    assert "@shop.com" not in path.read_text()
    balance = 9
    with diverges(path, "unrecorded_call", dry_run=True) as caught:
        agent()
    assert ".balance: recorded 10, now 9" in str(caught.value)

    ignored = ["deps.balance", "state.balance"]
    assert replayed(
        path, dejarun.agent(tools={}, ignore_request=ignored)(lambda: work(9)), dry_run=True
    )


def test_an_edit_inside_a_value_that_is_restored_whole_diverges(script, path):
    script["Go."] = [("move", {})]

    def move(ctx: pydantic_ai.RunContext[dict]) -> None:
        account = ctx.deps["account"]
        account.seat = account.seat._replace(row=2)
        account.owners.pop()
        ctx.deps["moves"] = ctx.deps.get("moves", 0) + 1

    @dejarun.agent(tools={})
    def agent():
        ask(move, {"account": Account(**given), **more})

    given, more = {"balance": 1}, {}
    recorded(path, agent)
    given = {"balance": 2}  # which the tool left alone, and the replay does too
    replayed(path, agent, dry_run=True)
    for edit, added in [({"seat": Seat(1, "B")}, {}), ({"owners": ["x"]}, {}), ({}, {"moves": 5})]:
        given, more = {"balance": 1, **edit}, added
        with diverges(path, "unrecorded_call", dry_run=True):
            agent()


def test_a_value_that_is_too_large_to_watch_is_restored_without_a_comparison(script, path):
    script["Go."] = [("clear", {})]

    def begin(callback_context):
        callback_context.state["draft"] = "word " * 60_000

    def clear(tool_context: ToolContext) -> None:
        tool_context.state["draft"] = "none"

    @dejarun.agent(tools={})
    def agent():
        return asyncio.run(adk_state(tools=[clear], before_agent_callback=begin))

    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == {"draft": "none"}


def by_config(config: RunnableConfig) -> str:
    """Name the user."""
    return config["configurable"].get("user", "nobody")


def by_runtime(runtime: ToolRuntime) -> str:
    """Name the user."""
    return runtime.config["configurable"].get("user", "nobody")


@pytest.mark.parametrize("function", [by_config, by_runtime])
@pytest.mark.parametrize("is_declared", [False, True])
def test_the_users_values_in_a_config_identify_a_call(script, path, function, is_declared):
    script["Go."] = [(function.__name__, {})]
    function = dejarun.tool(effect="read")(function) if is_declared else function

    @dejarun.agent(tools={"read": "by_*"}, ignore_request="config.metadata.request")
    def agent():
        graph = create_agent("openai:gpt-4.1", [function], checkpointer=InMemorySaver())
        own = {"thread_id": str(dejarun.uuid4()), "client": client, **values}
        config = {"configurable": own, "metadata": {"request": next(requests), **labels}}
        return graph.invoke(GO, config)["messages"][-2].text

    with httpx.Client() as client:
        requests, labels = iter(range(9)), {}
        for values in ({}, {"user": "C-7", "email": "mia@shop.com", "api_key": "hunter2-horse"}):
            assert recorded(path, agent) == replayed(path, agent) == values.get("user", "nobody")
            assert not any(each in path.read_text() for each in ("mia@", "hunter2"))
            same = values
            for edit in [(same | {"user": "C-8"}, {}), (same, {"region": "eu"})]:
                values, labels = edit
                with diverges(path, "unrecorded_call") as caught:
                    agent()
                assert "config." in str(caught.value)
            labels = {}


def test_calls_that_differ_only_in_their_config_get_their_own_answers(path):
    @dejarun.agent(tools={"read": "by_*"})
    def agent():
        return {it: tool(by_config).invoke({}, {"configurable": {"user": it}}) for it in users}

    users = "ab"
    recorded(path, agent)
    users = "ba"
    assert replayed(path, agent) == {"a": "a", "b": "b"}


def test_a_value_that_is_added_to_an_empty_config_diverges(path):
    agent = dejarun.agent(tools={"read": "by_*"})(lambda: tool(by_config).invoke({}, config))
    config = None
    recorded(path, agent)
    config = {"configurable": {"user": "C-7"}}
    with diverges(path, "unrecorded_call"):
        agent()


def test_a_trace_that_holds_neither_config_nor_earlier_values_replays(script, path):
    script["Go."] = [SPEND]
    agent = dejarun.agent(tools={}, name="agent")(lambda: in_a_graphs_state(10))
    recorded(path, agent)
    events = lines(path)
    for event in events:
        event.pop("sets", None)
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    assert replayed(path, agent, dry_run=True) == 9

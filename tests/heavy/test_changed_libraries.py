"""A library that has renamed a name on which a hook relies."""

import pytest

from tests.support.runs import python

# The library is loaded from its own source with the name changed throughout, so it still works.
PROGRAM = """
import asyncio, importlib.machinery as machinery, re, sys
package, name = sys.argv[1:3]
get_code = machinery.SourceFileLoader.get_code

def renamed(loader, module):
    source = loader.get_source(module) if module.split(".")[0] == package else ""
    if name not in source:
        return get_code(loader, module)
    return compile(re.sub(rf"\\b{name}\\b", f"{name}_now", source), loader.path, "exec")

machinery.SourceFileLoader.get_code = renamed
import dejarun
from dejarun.trace.reader import read_trace
from tests.support.http import serve
ran = []

def refund(order_id: str) -> str:
    ran.append(order_id)
    return "done"

async def mcp():
    from mcp import Client
    from mcp.server.mcpserver import MCPServer
    (server := MCPServer("till", log_level="CRITICAL")).tool()(refund)
    async with Client(server) as client:
        return (await client.call_tool("refund", {"order_id": "A"})).content[0].text

async def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel
    return (await Agent(TestModel(), tools=[refund]).run("Go")).output[-6:-2]

async def aiohttp():
    import aiohttp
    async with aiohttp.ClientSession() as session, session.post(site.url) as response:
        return await response.text()

async def langgraph():
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph
    graph = StateGraph(dict).add_node("n", lambda it: {"said": tool("A")}).add_edge(START, "n")
    graph, config = graph.compile(saver.setdefault(0, InMemorySaver())), {"thread_id": "c"}
    return graph.invoke({}, {"configurable": config})["said"]

saver, tool = {}, dejarun.tool(effect="write", name="pay")(refund)
agent = dejarun.agent(tools={})(work := globals()[package])
with serve(lambda request: refund("A")) as site:
    assert asyncio.run(work()) == "done"
    with dejarun.record(sys.argv[3]):
        assert asyncio.run(agent()) == "done"
    assert len(ran) == 2
    print(read_trace(sys.argv[3]).problem)
    with dejarun.record(sys.argv[3]):
        pass
    try:
        with dejarun.replay(sys.argv[3], dry_run=True):
            asyncio.run(work() if package in ("mcp", "aiohttp") else agent())
    except dejarun.DejarunError as error:
        print("refused:", error)
    assert len(ran) == 2
"""


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("mcp", "_tool_output_schemas"),
        ("mcp", "_dispatcher"),
        ("mcp", "_listen_routes"),
        ("pydantic_ai", "call_func"),
        ("aiohttp", "_middlewares"),
        ("langgraph", "blobs"),
    ],
)
def test_the_agent_works_its_trace_says_so_and_a_replay_runs_nothing(package, name, path):
    ran = python(PROGRAM, package, name, path)
    assert ran.returncode == 0, ran.stderr
    problem, refusal = ran.stdout.split("refused:")
    assert "does not fit" in problem and name in problem
    assert "does not fit" in refusal or "the trace" in refusal

"""Records and replays an agent on a library, once for each private name that is changed in it.

The library is loaded from its own source with the name changed throughout, so it still works.
Usage: python -m tests.heavy.changed_library PACKAGE TRACE NAME...
"""

import asyncio
import json
import os
import re
import sys
import traceback
from importlib import import_module, metadata
from importlib.machinery import SourceFileLoader
from typing import Annotated, TypedDict

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.http import serve
from tests.support.model import calls, chat_model, says

ran, kept = [], {}


def refund(order_id: str) -> str:
    """Refund an order."""
    ran.append(order_id)
    return "done"


async def mcp():
    if metadata.version("mcp") < "2":
        from mcp.server.fastmcp import FastMCP as MCPServer
        from mcp.shared.memory import create_connected_server_and_client_session as connect
    else:
        from mcp import Client as connect
        from mcp.server.mcpserver import MCPServer

    (server := MCPServer("till", log_level="CRITICAL")).tool()(refund)
    async with connect(server) as client:
        return (await client.call_tool("refund", {"order_id": "A"})).content[0].text


async def pydantic_ai_mcp():
    from mcp.server.mcpserver import MCPServer
    from pydantic_ai.mcp import MCPToolset

    (server := MCPServer("till", log_level="CRITICAL")).tool()(refund)
    async with MCPToolset(server) as toolset:
        listed = [toolset.list_tools(), toolset.list_resources(), toolset.list_prompts()]
        sizes = [len(await each) for each in listed]
        return sizes, await toolset.direct_call_tool("refund", {"order_id": "A"})


async def botocore():
    from botocore import auth, awsrequest, credentials

    request = awsrequest.AWSRequest("POST", kept["site"])
    auth.SigV4Auth(credentials.Credentials("dummy", "dummy"), "s3", "eu-west-1").add_auth(request)
    return import_module("httpx").post(request.url, headers=dict(request.headers)).text


async def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    return (await Agent(TestModel(), tools=[refund]).run("Go")).output[-6:-2]


async def aiohttp():
    import aiohttp

    async with aiohttp.ClientSession() as session, session.post(kept["site"]) as response:
        return await response.text()


async def httpx():
    return import_module("httpx").post(kept["site"]).text


async def urllib3():
    return import_module("urllib3").request("POST", kept["site"], preload_content=False).read()


async def langgraph():
    from langchain_core.tools import tool
    from langgraph.channels.transcript import TranscriptChannel
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        said: Annotated[list, TranscriptChannel]

    def node(state):
        return {"said": [tool(refund).invoke({"order_id": "A"})]}

    graph = StateGraph(State).add_node(node).add_edge(START, "node")
    graph = graph.compile(kept.setdefault("saver", InMemorySaver()))
    graph.invoke({"said": ["Go"]}, thread := {"configurable": {"thread_id": "c"}})
    return graph.get_state(thread).values["said"][-1].content


langchain_core = langgraph


async def agents():
    import agents
    import openai

    client = openai.AsyncOpenAI(base_url=f"{kept['model']}/v1", api_key="none")
    model = agents.OpenAIChatCompletionsModel("m", client)
    agent = agents.Agent("till", model=model, tools=[agents.function_tool(refund)])
    return (await agents.Runner.run(agent, "Go", session=agents.SQLiteSession("c"))).final_output


openai = agents


async def google_adk():
    from google.adk.agents import LlmAgent
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.runners import InMemoryRunner
    from google.adk.tools import BaseTool
    from google.genai import types

    class Refund(BaseTool):
        def declaration(self):
            return types.FunctionDeclaration(name="pay")

        async def run_async(self, *, args, tool_context):
            return {"result": "done"}

    name = "_get_declaration" if hasattr(BaseTool, "_get_declaration") else "_get_declaration_now"
    setattr(Refund, name, Refund.declaration)

    class Model(BaseLlm):
        async def generate_content_async(self, request, stream=False):
            parts = [types.Part(text="done")]
            if not request.contents[-1].parts[-1].function_response:
                asked = ("refund", {"order_id": "A"}), ("pay", {})
                parts = [types.Part.from_function_call(name=n, args=args) for n, args in asked]
            yield LlmResponse(content=types.Content(role="model", parts=parts))

    tools = [refund, Refund(name="pay", description="Pay.")]
    runner = InMemoryRunner(LlmAgent(name="till", model=Model(model="m"), tools=tools))
    return (await runner.run_debug("Go", quiet=True))[-1].content.parts[0].text


def rename(package, name):
    get_code = SourceFileLoader.get_code

    def renamed(loader, module):
        source = loader.get_source(module) if f"{module}.".startswith(f"{package}.") else ""
        changed, count = re.subn(rf"\b{name}\b", f"{name}_now", source)
        kept["renamed"] = kept.get("renamed") or count
        return compile(changed, loader.path, "exec") if count else get_code(loader, module)

    SourceFileLoader.get_code = renamed


def answer(body):
    is_done = body["messages"][-1]["role"] == "tool"
    return says("done") if is_done else calls(("refund", {"order_id": "A"}))


def outcome(package, path):
    work = globals()[package.replace(".", "_")]
    agent = dejarun.agent(tools={})(work)
    with serve(lambda request: refund("A")) as site, chat_model(answer) as model:
        kept.update(site=site.url, model=model.url)
        unrecorded = asyncio.run(work())
        assert kept["renamed"], "the library has no such name"
        with dejarun.record(path):
            assert asyncio.run(agent()) == unrecorded
        assert len(ran) == 2, ran
        found = {"problem": read_trace(path).problem, "refusal": None}
        if found["problem"]:  # such a trace is refused before the hook is reached
            with dejarun.record(path):
                pass
        try:
            with dejarun.replay(path, dry_run=True):
                assert asyncio.run(agent()) == unrecorded
        except dejarun.DejarunError as error:
            found["refusal"] = str(error)
        assert len(ran) == 2, "the replay ran the tool"
        return found


if __name__ == "__main__":
    package, path, *names = sys.argv[1:]
    slow = {"agents": "openai", "google.adk": "google.genai", "pydantic_ai.mcp": "pydantic_ai.mcp"}
    import_module(slow.get(package, "os"))  # once, for all the names
    for loaded in [each for each in sys.modules if f"{each}.".startswith(f"{package}.")]:
        del sys.modules[loaded]
    for name in names:
        if os.fork() == 0:
            rename(package, name)
            try:
                found = outcome(package, path)
            except BaseException:
                found = {"error": traceback.format_exc()}
            print(json.dumps([name, found]), flush=True)
            os._exit(0)
        os.wait()

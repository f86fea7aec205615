"""Agents that would carry on after an ordinary exception, or that try another way out."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass

import agents
import httpx
import openai

import dejarun

agents.set_tracing_disabled(True)


@dataclass
class Order:
    state: str


@dejarun.tool(effect="read")
def find_order(order_id: str) -> Order:
    return Order("paid")


def _state_of(order_id: str) -> str:
    return find_order(order_id).state


@dejarun.agent
async def answer(way: str) -> str:
    url = os.environ["SHOP_URL"]
    if os.environ.get("TRY_IT") and way == "socket":
        with suppress(Exception), socket.socket() as raw:
            raw.connect(("127.0.0.1", httpx.URL(url).port))
    if os.environ.get("TRY_IT") and way == "remote":
        tools = [{"type": "mcp", "server_label": "crm", "require_approval": "never"}]
        httpx.post(f"{url}/v1/responses", json={"model": "m", "input": "hi", "tools": tools})
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        model = agents.OpenAIChatCompletionsModel("m", client)
        tools = [agents.function_tool(_state_of, name_override="find_order")]
        result = agents.Runner.run_streamed(agents.Agent("support", model=model, tools=tools), way)
        async for _ in result.stream_events():
            pass
    return result.final_output

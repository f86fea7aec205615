"""The agent under test. Each test gets its own copy, as shop.py, and edits it as a user would."""

import json
import os
from datetime import date
from pathlib import Path

import httpx

import dejarun

PROMPT = """You help the customers of a shop.
Be brief."""
CLIENT = httpx.Client(verify=False)


def ran(what):
    """Every kind of run may write this name for real. The desk has made it a file."""
    with Path(__file__).with_name("__pycache__").open("a") as log:
        print(what, file=log)


@dejarun.tool(effect="read")
def search_orders(customer_id: str) -> list[str]:
    ran("read")
    return [f"order-of-{customer_id}"]


@dejarun.tool(effect="write", stub="stubbed")
def refund(order_id: str) -> str:
    ran("write")
    return "refunded"


@dejarun.agent(prompt=PROMPT, model="m-1")
def answer(question: str) -> str:
    system = f"{PROMPT}\nToday is {date.today()}."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    while True:
        url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
        reply = CLIENT.post(url, json={"model": "m-1", "messages": messages})
        message = reply.json()["choices"][0]["message"]
        if not message.get("tool_calls"):
            return message["content"]
        messages.append(message)
        for call in message["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            tool = {"search_orders": search_orders, "refund": refund}[call["function"]["name"]]
            result = tool(**arguments)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})

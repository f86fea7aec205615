"""A support agent on the openai SDK, prompted so that a very small model can drive it."""

import json
import os

from openai import OpenAI

import dejarun

PROMPT = "You are a support agent for a shop. Use the tools to help the customer."
ORDERS = {"C-7": [{"order_id": "A-100", "item": "kettle"}]}


@dejarun.tool(effect="read")
def search_orders(customer_id: str) -> list[dict]:
    return ORDERS.get(customer_id, [])


@dejarun.tool(effect="write")
def refund(order_id: str) -> dict:
    known = any(order["order_id"] == order_id for orders in ORDERS.values() for order in orders)
    return {"refunded": known}


def _schema(name, description, parameter):
    parameters = {
        "type": "object",
        "properties": {parameter: {"type": "string"}},
        "required": [parameter],
    }
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _example(question, name, arguments, result, answer):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": name, "type": "function", "function": function}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": json.dumps(result)},
        {"role": "assistant", "content": answer},
    ]


SCHEMAS = [
    _schema("search_orders", "List a customer's orders.", "customer_id"),
    _schema("refund", "Refund an order.", "order_id"),
]
EXAMPLES = [
    *_example(
        "I am customer C-1. Where is my order?",
        "search_orders",
        {"customer_id": "C-1"},
        [{"order_id": "A-1", "status": "shipped"}],
        "Your order A-1 has shipped.",
    ),
    *_example(
        "Please refund order A-2.",
        "refund",
        {"order_id": "A-2"},
        {"refunded": True},
        "Order A-2 is refunded.",
    ),
]


@dejarun.agent(prompt=PROMPT, model="support")
def answer(question: str) -> str:
    """One model turn, and the call that it asks for."""
    client = OpenAI(base_url=os.environ["MODEL_URL"], api_key="none", timeout=300)
    messages = [{"role": "system", "content": PROMPT}, *EXAMPLES]
    reply = client.chat.completions.create(
        model="support",
        messages=[*messages, {"role": "user", "content": question}],
        tools=SCHEMAS,
        temperature=0,
        max_tokens=48,
        parallel_tool_calls=False,
    )
    message = reply.choices[0].message
    if not message.tool_calls:
        dejarun.fail("answered without using a tool")
        return message.content
    asked = message.tool_calls[0].function
    tool = {"search_orders": search_orders, "refund": refund}[asked.name]
    result = tool(**json.loads(asked.arguments))
    if result == {"refunded": False}:
        dejarun.fail("tried to refund something that is not an order")
    return json.dumps(result)

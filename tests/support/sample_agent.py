"""The agent behind tests/fixtures/trace-1.jsonl. Changing it would make that trace stale."""

import os
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import httpx

import dejarun


@dataclass
class Order:
    id: str
    total: Decimal
    placed: date
    owner: str


def _url():
    return os.environ.get("SAMPLE_URL", "http://127.0.0.1:9")


@dejarun.tool(effect="read", version=2)
def find_order(order_id: str, depth: int | None = None) -> Order:
    if order_id != "A-1":
        raise KeyError(order_id)
    httpx.get(f"{_url()}/orders/A-1", headers={"x-api-key": "s4mpleKey"}, verify=False)
    return Order("A-1", Decimal("9.90"), date(2026, 1, 5), "zoë@shop.com")


@dejarun.tool(effect="read")
def history(order_id: str):
    yield from [("placed", b"\xff"), {1: {"paid"}}]


@dejarun.tool(effect="write", ignore="request_id")
def refund(order: Order, request_id: str) -> str:
    return f"remboursé to {order.owner}"


@dejarun.agent(name="sample", prompt="Be brief.", model="m-1")
def answer(question: str) -> str:
    dejarun.tag(ticket=7)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    for stream in (False, True):
        body = {"model": "m-1", "messages": messages, "stream": stream}
        reply = httpx.post(f"{_url()}/v1/chat/completions", json=body, verify=False)
        messages.append({"role": "assistant", "content": reply.headers["content-type"]})
    try:
        find_order("A-0")
    except KeyError:
        order = find_order("A-1")
    assert list(history(order.id)) == [("placed", b"\xff"), {1: {"paid"}}]
    return f"{refund(order, str(dejarun.uuid4()))}: {order.total} of {order.placed:%B}"

"""Deps that are collections or hold dataclasses replay, as do results of a local class."""

import gc
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass

import httpx
import pydantic
import pytest
from pydantic_ai import Agent, RunContext

import dejarun
from tests.frameworks.models import conversation
from tests.support.http import serve
from tests.support.runs import diverges, lines, recorded, replayed


@pytest.fixture(autouse=True)
def model(monkeypatch):
    with serve(
        conversation({"Go.": [("add", {"item": "pen"}), ("add", {"item": "ink"})]})
    ) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
        yield


@dataclass
class Line:
    item: str


@dataclass(init=False)
class Cart:
    lines: list[Line]
    count: int

    def __init__(self, items):
        self.lines, self.count = [Line(item) for item in items], len(items)

    def append(self, item):
        self.lines.append(Line(item))
        self.count += 1

    def __iter__(self):
        return iter([line.item for line in self.lines[: self.count]])


class Holder:
    def __init__(self, cart):
        self.cart, self.connection = cart, object()

    def append(self, item):
        self.cart.append(item)


class Items(list):
    pass


@pytest.mark.parametrize("kind", [list, Items, deque, set, Cart, Holder])
def test_what_a_tool_adds_to_deps_is_restored(path, kind):
    def add(ctx: RunContext, item: str) -> None:
        ran.append(item)
        ctx.deps.add(item) if kind is set else ctx.deps.append(item)

    @dejarun.agent(tools={})
    def agent():
        cart = Cart(gifts) if kind is Holder else kind(gifts)
        deps = Holder(cart) if kind is Holder else cart
        Agent("openai-chat:gpt-4.1", tools=[add]).run_sync("Go.", deps=deps)
        return sorted(cart)

    ran, gifts = [], ["bag"]
    assert recorded(path, agent) == replayed(path, agent, dry_run=True) == ["bag", "ink", "pen"]
    assert ran == ["pen", "ink"]
    path.write_text(path.read_text().replace(f'"{__name__}"', '"__main__"'))  # as from a script
    assert replayed(path, agent, dry_run=True) == ["bag", "ink", "pen"]
    gifts = ["car"]
    if kind not in (deque, set):  # which are restored whole
        with diverges(path, "outcome_changed", dry_run=True):
            agent()


def test_a_client_that_is_the_deps_is_left_alone(path):
    def add(ctx: RunContext, item: str) -> int:
        return ctx.deps.get(shop.url).status_code

    @dejarun.agent(tools={})
    def agent():
        return Agent("openai-chat:gpt-4.1", tools=[add]).run_sync("Go.", deps=client).output

    with serve(lambda request: {}) as shop, closing(httpx.Client()) as client:
        assert recorded(path, agent) == replayed(path, agent, dry_run=True)
    assert not any("sets" in call for call in lines(path, "call"))


@pytest.mark.parametrize("is_in_the_tool", [False, True])
def test_a_result_whose_class_is_defined_in_a_function_replays(path, is_in_the_tool):
    def define():
        class Receipt(pydantic.BaseModel):
            item: str
            price: float = 1.5

        return Receipt

    @dejarun.agent(tools={})
    def agent():
        kind = None if is_in_the_tool else define()

        def add(item: str):
            return [(kind or define())(item=item)]

        result = Agent("openai-chat:gpt-4.1", tools=[add]).run_sync("Go.")
        (receipt,) = result.all_messages()[2].parts[0].content
        return receipt.model_dump(), is_in_the_tool or type(receipt) is kind

    live = recorded(path, agent)
    gc.collect()
    assert replayed(path, agent, dry_run=True) == live == ({"item": "pen", "price": 1.5}, True)


def test_a_long_stream_of_a_functions_own_class_replays_quickly(path):
    @dejarun.tool(effect="read")
    def rows():
        @dataclass
        class Row:
            n: int

        yield from map(Row, range(3000))

    def work():
        return sum(row.n for row in rows())

    live, began = recorded(path, work), time.process_time()
    assert replayed(path, work) == live
    assert time.process_time() - began < 5

import pytest

import dejarun
from tests.support.runs import diverges, recorded

live = []


@pytest.fixture(autouse=True)
def forget_what_ran():
    live.clear()


@dejarun.tool(effect="read")
def stock(item: str) -> str:
    live.append(item)
    return f"{item} is in stock"


@dejarun.tool(effect="write")
def reserve(item: str) -> None:
    live.append(f"reserved {item}")


@dejarun.tool(effect="model")
def think(notes: str) -> str:
    live.append("model")
    return f"thought about {notes}"


def test_a_missed_read_goes_live_and_is_counted(path):
    recorded(path, stock, "a")
    with dejarun.replay(path, mode="loose", max_misses=1) as run:
        assert [stock("a"), stock("b")] == ["a is in stock", "b is in stock"]
    assert (run.misses, live) == (1, ["a", "b"])


def test_the_miss_past_the_limit_is_not_sent(path):
    recorded(path, stock, "a")
    with diverges(path, "too_many_misses", mode="loose", max_misses=1):
        stock("a"), stock("b"), stock("c")
    assert live == ["a", "b"]


def test_after_a_miss_the_model_gives_its_next_recorded_turn(path):
    recorded(path, lambda: think(stock("a")))
    with dejarun.replay(path, mode="loose", max_misses=1):
        assert think(stock("b")) == "thought about a is in stock"
    assert live == ["a", "model", "b"]


def test_no_write_runs_be_it_new_dropped_or_inside_a_live_read(path):
    sly = dejarun.tool(effect="read", name="sly")(lambda: reserve("b"))
    recorded(path, reserve, "a")
    for code, work in [
        ("unrecorded_call", lambda: reserve("b")),
        ("write_blocked", sly),
        ("call_not_made", lambda: None),
    ]:
        with diverges(path, code, mode="loose", max_misses=5, dry_run=True):
            work()
    assert live == ["reserved a"]


def test_a_live_read_is_not_sent_a_stand_in(path):
    agent = dejarun.agent(lambda address, suffix="": stock(address + suffix))
    recorded(path, agent, "mia@shop.com")
    with diverges(path, "stand_in_not_sent", mode="loose", max_misses=5):
        stock("about user1@redacted.example")
    assert live == ["mia@shop.com"]

"""A write stays held, wherever and whenever its body would start."""

import asyncio
import inspect
import queue
import threading
from contextlib import suppress

import pytest

import dejarun
from tests.support.runs import lines, python, recorded, replayed

done = []


@dejarun.tool(effect="write", stub="stubbed")
def refund() -> str:
    done.append("refund")
    return "refunded"


@dejarun.tool(effect="write", stub="stubbed")
async def coroutine():
    done.append("coroutine")


@dejarun.tool(effect="write", stub=["stubbed"])
def generator():
    yield done.append("generator")


@dejarun.tool(effect="write", stub=["stubbed"])
async def async_generator():
    yield done.append("async_generator")


@dejarun.agent
async def agent():
    refund()


async def drain(stream):
    return [each async for each in stream]


DEFERRED = [
    (coroutine, asyncio.run),
    (agent, asyncio.run),
    (generator, list),
    (async_generator, lambda stream: asyncio.run(drain(stream))),
]


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@pytest.mark.parametrize(("make", "start"), DEFERRED)
def test_what_a_replay_made_stays_blocked_after_it(path, make, start):
    recorded(path, int)
    with dejarun.replay(path, dry_run=True):
        made = make()
    with pytest.raises(dejarun.Divergence):
        start(made)
    assert done == []
    start(make())
    assert len(done) == 1


@pytest.mark.parametrize(("make", "start"), DEFERRED)
def test_what_a_dry_run_made_stays_stubbed_after_it(path, make, start):
    with dejarun.record(path, dry_run=True):
        made = make()
    start(made)
    assert done == []


def test_each_is_still_of_its_kind():
    assert inspect.isfunction(coroutine) and inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator) and inspect.isasyncgenfunction(async_generator)
    assert generator().__qualname__ == "generator"


def test_a_dry_run_holds_a_write_on_an_older_thread_and_records_it(path):
    jobs = queue.Queue()

    def work():
        while job := jobs.get():
            with suppress(Exception):
                job()
            jobs.task_done()

    def answer():
        jobs.put(refund)
        jobs.join()

    threading.Thread(target=work, daemon=True).start()
    with dejarun.record(path, dry_run=True):
        answer()
    assert done == []
    assert [call["source"] for call in lines(path, "call")] == ["stub"]
    replayed(path, answer, dry_run=True)
    answer()
    jobs.put(None)
    assert done == ["refund"]


def test_a_dry_run_holds_a_write_in_a_child_process_and_says_so(path, tmp_path):
    child = f"""
        import dejarun
        dejarun.tool(effect="write")(lambda: open({str(tmp_path / "ran")!r}, "w"))()
    """
    with dejarun.record(path, dry_run=True, allow_commands="python"):
        python(child)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(dejarun.TraceError, match="was blocked"):
        replayed(path, int)

"""Calls that overlapped, and work that an agent leaves to the background."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dejarun
from tests.support.runs import diverges, recorded, replayed


def test_tasks_get_their_results_in_the_recorded_order(path):
    @dejarun.tool(effect="read")
    async def search(turns):
        for _ in range(turns * 5):
            await asyncio.sleep(0)
        return turns

    @dejarun.agent
    async def agent():
        async def labelled(turns):
            return await search(turns), dejarun.uuid4()

        return [await each for each in asyncio.as_completed(map(labelled, (3, 1, 4, 2)))]

    first = recorded(path, asyncio.run, agent())
    assert [turns for turns, _ in first] == [1, 2, 3, 4]
    assert replayed(path, lambda: asyncio.run(agent())) == first


def test_a_thread_is_held_until_the_call_that_ended_before_its_own_is_answered(path):
    began, ended = threading.Event(), threading.Event()

    @dejarun.tool(effect="read")
    def search(source):
        if source == "slow":
            began.set()
            ended.wait(30)

    with dejarun.record(path), ThreadPoolExecutor(1) as pool:
        pool.submit(search, "slow")
        began.wait(30)
        search("fast")
        ended.set()
    with dejarun.replay(path), ThreadPoolExecutor(1) as pool:
        slow = pool.submit(search, "slow")
        with pytest.raises(TimeoutError):
            slow.result(0.02)
        search("fast")


@pytest.mark.parametrize("finishes", [True, False])
def test_a_write_in_a_background_task_replays_and_is_missed_if_dropped(path, finishes):
    @dejarun.tool(effect="write")
    async def audit():
        await (asyncio.sleep(0) if finishes else asyncio.Event().wait())

    @dejarun.tool(effect="read")
    async def search():
        for _ in range(5):
            await asyncio.sleep(0)

    async def run(block, audits=True):
        tasks = []
        with block:
            tasks += [asyncio.create_task(audit())] if audits else []
            await search()

    asyncio.run(run(dejarun.record(path)))
    asyncio.run(run(dejarun.replay(path, dry_run=True)))
    asyncio.run(run(diverges(path, "call_not_made", dry_run=True), audits=False))


def test_a_replay_waits_for_a_recorded_write_that_a_thread_has_yet_to_make(path):
    audit = dejarun.tool(effect="write", name="audit")(lambda: None)
    recorded(path, audit)
    with ThreadPoolExecutor(1) as pool, dejarun.replay(path, dry_run=True):
        late = pool.submit(lambda: (time.sleep(0.02), audit()))
    assert late.exception() is None

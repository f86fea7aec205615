"""Whose call it is, when runs share a worker; and what is said when no model call is seen."""

import asyncio
import queue
import threading
from collections import deque
from concurrent.futures import Future

import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.runs import python

look_up = dejarun.tool(effect="read", name="look_up")(lambda customer: f"orders of {customer}")


def assert_no_mix_up(traces, count):
    """A trace holds its own call, or says that it is not whole."""
    found = [*map(read_trace, traces.glob("*.jsonl"))]
    assert len(found) == count
    for trace in found:
        asked = [call.args["customer"] for call in trace.calls]
        own = [trace.input.arguments["customer"]]
        assert asked == own or (asked == [] and trace.status == "incomplete")


class Handover:
    """Not a queue that dejarun knows."""

    def __init__(self):
        self._items, self._ready = deque(), threading.Semaphore(0)

    def put(self, item):
        self._items.append(item)
        self._ready.release()

    def get(self):
        self._ready.acquire()
        return self._items.popleft()


@pytest.mark.parametrize("kind", [queue.Queue, Handover])
def test_a_thread_that_the_first_run_started_serves_the_others(traces, kind):
    work, started, together = kind(), [], threading.Barrier(3)

    def serve():
        while job := work.get():
            job[1].set_result(look_up(job[0]))

    serve.__code__ = serve.__code__.replace(co_name=kind.__name__)  # a worker of its own kind

    @dejarun.agent
    def answer(customer):
        if customer == "ann":
            started.append(threading.Thread(target=serve))
            started[0].start()
        together.wait()
        work.put((customer, result := Future()))
        result.result()
        together.wait()

    runs = [threading.Thread(target=answer, args=[name]) for name in ("ann", "bob", "cy")]
    for step in ("start", "join"):
        for run in runs:
            getattr(run, step)()
    work.put(None)
    started[0].join()
    assert_no_mix_up(traces, 3)


def test_a_task_that_the_first_run_started_serves_the_others(traces):
    async def main():
        work, started = asyncio.Queue(), []

        async def serve():
            while True:
                customer, result = await work.get()
                result.set_result(look_up(customer))

        @dejarun.agent
        async def answer(customer):
            started[:] = started or [asyncio.create_task(serve())]
            await work.put((customer, result := asyncio.Future()))
            await result

        await asyncio.gather(answer("ann"), answer("bob"))
        await answer("cy")

    asyncio.run(main())
    assert_no_mix_up(traces, 3)


@pytest.mark.parametrize(("hands_over", "status"), [(True, "incomplete"), (False, "ok")])
def test_a_worker_from_before_the_run_spoils_only_the_trace_that_it_serves(
    traces, hands_over, status
):
    work, began, done = queue.Queue(), threading.Event(), threading.Event()

    def serve():
        began.wait()
        look_up(work.get() if hands_over else "a request that is no agent's")
        done.set()

    @dejarun.agent
    def answer(customer):
        work.put(customer)
        began.set()
        done.wait()

    threading.Thread(target=serve).start()
    answer("ann")
    [trace] = map(read_trace, traces.glob("*.jsonl"))
    assert (trace.calls, trace.status) == ([], status)


def test_an_unhooked_model_client_is_warned_of_once():
    ran = python("""
        import sys, types, dejarun
        answer = dejarun.agent(lambda: "Hello.")
        answer()
        print("loaded", file=sys.stderr)
        sys.modules["llama_cpp"] = types.ModuleType("llama_cpp")
        answer(), answer()
    """)
    assert ran.stderr.startswith("loaded")
    assert ran.stderr.count("does not see those of llama_cpp") == 1

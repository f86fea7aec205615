import asyncio
import itertools
import threading

import httpx
import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.runs import diverges, only_trace, recorded, replayed


def test_chunks_pass_one_at_a_time_and_the_run_ends_with_the_generator(traces):
    order = []

    @dejarun.tool(effect="read")
    def pages():
        for number in range(2):
            order.append(f"made {number}")
            yield number

    @dejarun.agent
    def stream():
        yield from pages()

    for number in stream():
        order.append(f"got {number}")
        assert dejarun.current_run() is None
        assert read_trace(only_trace(traces)).end is None
    assert order == ["made 0", "got 0", "made 1", "got 1"]
    with dejarun.replay(only_trace(traces)):
        assert list(stream()) == [0, 1]
    assert len(order) == 4


def test_an_async_generator_replays_with_the_error_that_ended_it(path):
    @dejarun.tool(effect="read")
    async def feed():
        yield "a"
        raise TimeoutError("slow")

    async def read():
        got = []
        with pytest.raises(TimeoutError, match="slow"):
            async for chunk in feed():
                got.append(chunk)
        return got

    assert recorded(path, asyncio.run, read()) == ["a"]
    assert replayed(path, lambda: asyncio.run(read())) == ["a"]


def test_an_endless_generator_replays_as_far_as_it_was_read(path):
    @dejarun.tool(effect="read")
    def ticks():
        yield from itertools.count()

    def take(count):
        return list(itertools.islice(ticks(), count))

    recorded(path, take, 3)
    assert replayed(path, lambda: take(3)) == [0, 1, 2]
    with diverges(path, "stream_overrun"):
        take(4)


def test_a_client_that_hangs_up_cancels_the_run(traces):
    @dejarun.agent
    def stream():
        yield from itertools.count()

    answer = stream()
    next(answer)
    answer.close()
    assert read_trace(only_trace(traces)).status == "cancelled"


def test_an_endless_http_stream_is_not_buffered_and_does_not_hang(path):
    first_was_read = threading.Event()

    def endless(request):
        def events():
            yield "data: 0\n\n"
            if first_was_read.wait(30):
                yield from (f"data: {number}\n\n" for number in itertools.count(1))

        return Response(events(), headers={"content-type": "text/event-stream"})

    def listen():
        with httpx.stream("GET", server.url) as response:
            events = filter(None, response.iter_lines())
            first = next(events)
            first_was_read.set()
            return [first, next(events)]

    with serve(endless) as server:
        assert recorded(path, listen) == ["data: 0", "data: 1"]
    assert replayed(path, listen) == ["data: 0", "data: 1"]

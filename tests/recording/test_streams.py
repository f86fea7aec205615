import asyncio
import itertools
import json
import threading
from contextlib import closing, contextmanager
from functools import partial

import httpx
import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.runs import diverges, lines, only_trace, recorded, replayed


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


def speaker(*chunks):
    return dejarun.agent(name="speaker")(lambda: (yield from chunks))


@pytest.mark.parametrize(
    "wrap", [str, lambda text: {"delta": text}, lambda text: f'data: {{"text": "{text}"}}\n\n']
)
def test_what_was_streamed_before_a_hang_up_is_compared(path, wrap):
    def listen(chunks, count):
        with closing(speaker(*map(wrap, chunks))()) as answer:
            return list(itertools.islice(answer, count))

    said = ["Your order ", "is late. ", "Sorry."]
    recorded(path, listen, said, 2)
    for count in (1, 2, 9):
        replayed(path, partial(listen, said, count))
    for changed, count in ((["Your order ", "is lost. ", "Sorry."], 2), (said[:1], 9)):
        with diverges(path, "outcome_changed"):
            listen(changed, count)


def test_a_hang_up_in_the_middle_of_an_address_replays(path):
    words = dejarun.tool(effect="read", name="words")(lambda: "Ask mia.li@shop.com now")

    @dejarun.agent
    def stream():
        text = words()
        yield from (text[:7], text[7:])

    with dejarun.record(path), closing(stream()) as answer:
        next(answer)
    assert len(replayed(path, lambda: list(stream()))) == 2


def test_a_generators_return_value_is_redacted_replayed_and_compared(path):
    @dejarun.tool(effect="read")
    def pages():
        yield 1
        return ("mia@shop.com", 2)

    @dejarun.tool(effect="write", stub=lambda: pages.__wrapped__())
    def upload():
        yield 0

    def drain(pick):
        @dejarun.agent
        def agent():
            return pick((yield from pages()) + (yield from upload()))

        answer = agent()
        with pytest.raises(StopIteration) as stop:
            while True:
                next(answer)
        return stop.value.value

    with dejarun.record(path, dry_run=True):
        assert drain(tuple) == ("mia@shop.com", 2) * 2
    assert "mia@" not in path.read_text()
    assert replayed(path, lambda: drain(tuple), dry_run=True) == ("user1@redacted.example", 2) * 2
    with diverges(path, "outcome_changed", dry_run=True):
        drain(len)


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


def ledger(effect, ran, **options):
    @dejarun.tool(effect=effect, **options)
    def total(account):
        ran.append(account)
        amounts = []
        while True:
            try:
                amounts.append((yield len(amounts)))
            except ValueError:
                amounts.clear()

    return total


def feed(total, *steps):
    """Each step is an account, and what is sent or thrown into its generator."""
    totals = {account: total(account) for account in "ab"}
    for each in totals.values():
        next(each)
    return [
        totals[account].throw(it) if isinstance(it, Exception) else totals[account].send(it)
        for account, it in steps
    ]


@pytest.mark.parametrize("effect", ["read", "write"])
def test_what_is_sent_or_thrown_into_a_tool_is_compared(path, effect):
    work = partial(feed, ledger(effect, ran := []))
    steps = [("a", "mia@shop.com"), ("b", 7), ("a", ValueError("undo")), ("a", 5)]
    assert recorded(path, work, *steps) == [1, 1, 0, 1]
    assert "mia@" not in path.read_text()
    assert replayed(path, partial(work, *steps), dry_run=True) == [1, 1, 0, 1]
    for last, code in [
        ([("a", 50)], "unrecorded_call"),
        ([("b", 5)], "unrecorded_call"),
        ([("a", ValueError("undo"))], "unrecorded_call"),
        ([("a", None)], "call_not_made"),
        ([], "call_not_made"),
    ]:
        with diverges(path, code, dry_run=True):
            work(*steps[:3], *last)
    with pytest.raises(dejarun.Divergence):
        replayed(path, partial(work, ("a", 9)), mode="loose", max_misses=9, dry_run=True)
    assert ran == ["a", "b"]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_what_is_sent_into_an_async_tool_is_compared(path, is_wrapped):
    async def doubles():
        number = 0
        while True:
            try:
                number = yield number * 2
            except ValueError:
                number = -1

    tool = dejarun.tool(effect="read")((lambda: doubles()) if is_wrapped else doubles)

    async def work(number):
        source = tool()
        return [await anext(source), await source.asend(number), await source.athrow(ValueError())]

    assert recorded(path, asyncio.run, work(2)) == [0, 4, -2]
    assert replayed(path, lambda: asyncio.run(work(2))) == [0, 4, -2]
    with diverges(path, "unrecorded_call"):
        asyncio.run(work(3))


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_block_that_fails_inside_a_tools_transaction_is_compared(path, dry_run):
    @contextmanager
    @dejarun.tool(effect="write", stub=["begun"])
    def transaction():
        yield "begun"

    def work(error):
        try:
            with transaction():
                if error:
                    raise error
        except KeyError as caught:
            return caught is error

    for error, other in [(KeyError("x"), None), (None, KeyError("x"))]:
        with dejarun.record(path, dry_run=dry_run):
            live = work(error)
        assert replayed(path, partial(work, error), dry_run=True) == live == (error and True)
        with pytest.raises(dejarun.Divergence):
            replayed(path, partial(work, other), dry_run=True)


@pytest.mark.parametrize("kind", [KeyError, StopIteration])
def test_what_is_thrown_into_a_tool_is_compared_by_its_class(path, kind):
    @contextmanager
    @dejarun.tool(effect="write")
    def transaction():
        yield

    def work(error):
        try:
            with transaction():
                raise error
        except kind as caught:
            return caught is error

    assert recorded(path, work, kind("at 10:01"))
    assert replayed(path, lambda: work(kind("at 10:02")), dry_run=True)
    with diverges(path, "unrecorded_call", dry_run=True):
        work(OSError("at 10:01"))


def test_a_sent_value_that_cannot_be_recorded_is_compared_by_its_class(path):
    work = partial(feed, ledger("read", []))
    recorded(path, work, ("a", threading.Event()))
    assert replayed(path, lambda: work(("a", threading.Event()))) == [1]
    with diverges(path, "unrecorded_call"):
        work(("a", object()))


@pytest.mark.parametrize("ignore", ["send", "send.code"])
def test_ignore_leaves_out_what_a_tool_is_sent(path, ignore):
    work = partial(feed, ledger("read", [], ignore=ignore))
    recorded(path, work, ("a", {"code": "a8Xk2mQ9zzT"}))
    assert "a8Xk2mQ9zzT" not in path.read_text()
    assert replayed(path, lambda: work(("a", {"code": "other"}))) == [1]


def test_only_an_older_trace_lets_a_value_be_sent_that_it_does_not_hold(path):
    work = partial(feed, ledger("read", []))
    recorded(path, work, ("a", None))
    with diverges(path, "unrecorded_call"):
        work(("a", 5))
    older = [{key: it for key, it in line.items() if key != "sends"} for line in lines(path)]
    path.write_text("".join(json.dumps(line) + "\n" for line in older))
    assert replayed(path, lambda: work(("a", 5))) == [1]

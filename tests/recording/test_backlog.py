"""Recording work that is put off: its bounds, what a kill leaves, and when a trace is whole."""

import asyncio
import threading
from contextlib import suppress

import pytest

import dejarun
from dejarun.redaction.redactor import Redactor
from dejarun.trace import backlog, writer
from dejarun.trace.reader import parse_trace, read_trace
from tests.support.runs import only_trace, python

LONG = "Line 7 is from c7@shop.com.\n" * 1000
SECRET = "Zx81-plain-Qq72"

export = dejarun.tool(effect="read", name="export")(lambda: {"rows": LONG, "password": SECRET})


def on_disk(traces):
    """What a kill would leave now."""
    return parse_trace(only_trace(traces).read_bytes(), "trace")


@pytest.fixture
def scanning(monkeypatch):
    """Holds up the scan of a long text on the recorder's thread, until it is set."""
    may_go_on, redact = threading.Event(), Redactor.json

    def slow(self, data):
        if len(data) > len(LONG) and threading.current_thread().name == "dejarun-recorder":
            assert may_go_on.wait(30)
        return redact(self, data)

    monkeypatch.setattr(Redactor, "json", slow)
    yield may_go_on
    may_go_on.set()
    backlog.settle()


@pytest.mark.parametrize("given", [SECRET, "737"])
def test_a_write_that_overtakes_a_scan_is_on_disk_without_its_arguments(traces, scanning, given):
    refund = dejarun.tool(effect="write", name="refund")(lambda order: seen.append(on_disk(traces)))

    @dejarun.agent
    async def answer():
        export()
        refund(given)

    seen = []
    asyncio.run(answer())
    assert [(each.name, each.args) for each in seen[0].unfinished] == [("refund", None)]
    scanning.set()
    trace = read_trace(only_trace(traces))
    assert (trace.status, len(trace.calls), SECRET.encode() in trace.data) == ("ok", 2, False)


def test_past_the_bound_traces_are_incomplete_and_one_thread_serves_all(
    traces, scanning, monkeypatch
):
    monkeypatch.setattr(backlog, "MOST_BYTES", 5 * len(LONG))

    @dejarun.agent
    async def answer():
        return len(export()["rows"])

    async def serve():
        return await asyncio.gather(*(answer() for _ in range(20)))

    assert asyncio.run(serve()) == [len(LONG)] * 20
    assert [each.name for each in threading.enumerate()].count("dejarun-recorder") == 1
    assert backlog.used() < 2
    scanning.set()
    problems = [read_trace(path).problem for path in traces.glob("*.jsonl")]
    assert 1 <= problems.count(None) <= 5
    assert all("faster than they could be redacted" in each for each in filter(None, problems))
    assert backlog.used() == 0


def test_a_sync_run_on_a_loop_is_whole_when_it_returns(traces):
    async def serve():
        dejarun.agent(lambda: export())()
        return on_disk(traces).status

    assert asyncio.run(serve()) == "ok"


def test_an_async_run_is_whole_before_it_is_marked(traces):
    @dejarun.agent
    async def answer():
        for _ in range(10):
            export()
        return dejarun.current_run().id

    dejarun.mark(asyncio.run(answer()), "wrong", call=10)
    assert [mark.call for mark in on_disk(traces).marks] == [10]


@pytest.mark.parametrize("start", ["main()", "atexit.register(main)"])
def test_an_async_run_is_whole_before_the_process_exits(traces, start):
    ran = python(f"""
        import asyncio, atexit, dejarun
        export = dejarun.tool(effect="read", name="export")(lambda: {LONG[:28]!r} * 5000)

        @dejarun.agent
        async def answer():
            for _ in range(5):
                export()

        def main():
            asyncio.run(answer())

        {start}
    """)
    assert (ran.stderr, on_disk(traces).status, len(on_disk(traces).calls)) == ("", "ok", 5)


@pytest.mark.parametrize(
    ("effect", "end", "kept"),
    [
        ("write", "timeout", ["cancelled"]),
        ("write", "well", []),
        ("write", "marked", ["failed"]),
        ("read", "timeout", []),
    ],
)
def test_sampling_keeps_a_run_that_wrote_and_did_not_end_well(traces, effect, end, kept):
    dejarun.configure(sample=0)
    act = dejarun.tool(effect=effect, name="act")(lambda order: None)

    @dejarun.agent
    async def answer():
        act("A-1042")
        if effect == "write":
            assert on_disk(traces).calls[0].args == {"order": "A-1042"}
        if end == "marked":
            dejarun.mark(dejarun.current_run().id, "wrong")
        if end == "timeout":
            await asyncio.Event().wait()

    with suppress(TimeoutError):
        asyncio.run(asyncio.wait_for(answer(), 0.01 if end == "timeout" else 30))
    assert [read_trace(path).status for path in traces.glob("*.jsonl")] == kept


def test_a_child_that_is_forked_during_a_scan_records_its_own_runs(traces):
    ran = python("""
        import asyncio, os, random, signal, string, warnings, dejarun
        warnings.simplefilter("ignore")
        dice = random.Random(1)
        letters = string.ascii_letters + string.digits + "_-.:=/@ '"
        words = ["".join(dice.choices(letters, k=9)) for _ in range(5000)] + ["token", "key="] * 50
        read = dejarun.tool(effect="read")(lambda k: " ".join(dice.choices(words, k=k)))

        @dejarun.agent
        async def parent():
            for _ in range(10):
                read(20_000)
                await asyncio.sleep(0.002)
                if not os.fork():
                    signal.alarm(20)
                    dejarun.agent(name="child")(lambda: read(300))()
                    os._exit(0)
            print({os.wait()[1] for _ in range(10)})

        asyncio.run(parent())
    """)
    assert (ran.stdout, ran.stderr) == ("{0}\n", "")
    found = [read_trace(path) for path in traces.glob("*.jsonl")]
    assert sorted((len(each.calls), each.status) for each in found) == [(1, "ok")] * 10 + [
        (10, "ok")
    ]


def test_a_long_trace_is_not_searched_again_on_the_event_loop(traces, monkeypatch):
    threads, remove_known = [], writer.remove_known

    def noted(*args):
        threads.append(threading.current_thread().name)
        return remove_known(*args)

    monkeypatch.setattr(writer, "remove_known", noted)
    page = dejarun.tool(effect="read", name="page")(lambda: f"Use {SECRET}. " + "word " * 3000)

    @dejarun.agent
    async def answer():
        for _ in range(20):
            page()
        return {"password": SECRET}

    asyncio.run(answer())
    for thread in threading.enumerate():
        if thread.name == "dejarun-recorder":
            thread.join()
    assert threads == ["dejarun-recorder"]
    assert SECRET not in only_trace(traces).read_text()

import asyncio
import logging
import os
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.runs import lines, only_trace, python, recorded


@dejarun.tool(effect="read")
def look_up(order: str) -> str:
    return order.upper()


@dejarun.agent(prompt="Be brief.", model="m-1")
def answer(question: str) -> str:
    return look_up(question)


def test_an_agent_call_writes_one_private_trace_header_first(traces):
    dejarun.configure(release="v7")
    assert answer("a-1") == "A-1"
    header, given, call, end = lines(only_trace(traces))
    assert [header[key] for key in ("type", "format", "agent", "model", "release")] == [
        *("header", 3, "answer", "m-1", "v7")
    ]
    assert given["arguments"] == {"question": "a-1"}
    assert (call["name"], call["args"], call["result"]) == ("look_up", {"order": "a-1"}, "A-1")
    assert (end["status"], end["result"]) == ("ok", "A-1")
    assert stat.S_IMODE(only_trace(traces).stat().st_mode) == 0o600
    assert stat.S_IMODE(traces.stat().st_mode) == 0o700
    assert (traces / ".gitignore").read_text() == "*\n"


def test_nothing_is_written_outside_a_run_or_with_recording_off(traces, monkeypatch):
    assert (look_up("a"), dejarun.current_run()) == ("A", None)
    monkeypatch.setenv("DEJARUN_RECORD", "0")
    assert answer("a") == "A"
    assert not traces.exists()


def test_an_inner_agent_joins_the_run(traces):
    @dejarun.agent
    def outer(question):
        return answer(question) + "!"

    outer("a")
    trace = read_trace(only_trace(traces))
    assert (trace.header.agent, trace.end.result, len(trace.calls)) == ("outer", "A!", 1)


def test_a_run_that_raises_is_failed_and_the_exception_is_untouched(traces):
    error = KeyError("gone")

    @dejarun.agent
    def broken():
        raise error

    with pytest.raises(KeyError) as caught:
        broken()
    assert caught.value is error
    trace = read_trace(only_trace(traces))
    assert (trace.status, trace.reason) == ("failed", "KeyError: 'gone'")


def test_a_run_can_be_tagged_failed_and_marked_by_another_process(traces):
    @dejarun.agent
    def unsure():
        dejarun.tag(ticket=7)
        dejarun.fail("no answer")
        return dejarun.current_run().id

    run_id = unsure()
    assert read_trace(only_trace(traces)).reason == "no answer"
    ran = python("import dejarun, sys; dejarun.mark(sys.argv[1], 'mia@shop.com said no')", run_id)
    assert ran.returncode == 0, ran.stderr
    trace = read_trace(only_trace(traces))
    assert (trace.tags, trace.reason) == ({"ticket": "7"}, "user1@redacted.example said no")


def test_a_mark_can_name_the_wrong_arguments_and_say_what_is_right(traces):
    answer("a-1")
    run_id = read_trace(only_trace(traces)).header.id
    right = {"calls": {"tool": "mail", "args": {"to": "mia@shop.com"}}}
    for wrong, message in [
        ({"call": 1, "match": "odrer"}, 'no argument "odrer". Its arguments are: order'),
        ({"expect": [{"check": "os:system"}]}, "a trace is data"),
    ]:
        with pytest.raises(dejarun.ConfigError, match=message):
            dejarun.mark(run_id, "wrong order", **wrong)
    dejarun.mark(run_id, "wrong order", 1, match="order", expect=[right])
    (mark,) = read_trace(only_trace(traces)).marks
    right["calls"]["args"]["to"] = "user1@redacted.example"
    assert (mark.call, mark.match, mark.expect) == (1, ["order"], [right])


def test_a_cancelled_run_is_cancelled_and_not_failed(traces):
    @dejarun.agent
    async def waits():
        look_up("a")
        await asyncio.Event().wait()

    async def hang_up():
        task = asyncio.create_task(waits())
        await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(hang_up())
    trace = read_trace(only_trace(traces))
    assert (trace.status, len(trace.calls)) == ("cancelled", 1)


def test_a_killed_run_shows_the_write_that_was_under_way_and_is_not_replayed(traces):
    ran = python("""
        import os, dejarun
        read = dejarun.tool(effect="read", name="read")(lambda: 1)
        pay = dejarun.tool(effect="write", name="pay")(lambda amount: os.kill(os.getpid(), 9))
        dejarun.agent(lambda: pay(read()))()
    """)
    assert ran.returncode == -signal.SIGKILL
    trace = read_trace(only_trace(traces))
    assert (trace.status, [call.name for call in trace.calls]) == ("incomplete", ["read"])
    assert [(begun.name, begun.args) for begun in trace.unfinished] == [("pay", {"amount": 1})]
    with pytest.raises(dejarun.TraceError, match="killed"), dejarun.replay(only_trace(traces)):
        pass


def calls_by_input(folder):
    found = [read_trace(file) for file in folder.glob("*.jsonl")]
    return {t.input.arguments["who"]: [call.args["order"] for call in t.calls] for t in found}


def test_concurrent_runs_on_threads_that_share_a_pool_keep_their_own_calls(traces):
    everyone = threading.Barrier(6, timeout=30)

    @dejarun.agent
    def serve(who):
        for _ in range(3):
            everyone.wait()
            tools.submit(look_up, who).result()

    with ThreadPoolExecutor(2) as tools, ThreadPoolExecutor(6) as server:
        list(server.map(serve, "abcdef"))
    assert calls_by_input(traces) == {who: [who] * 3 for who in "abcdef"}


def test_concurrent_runs_on_one_event_loop_keep_their_own_calls(traces):
    @dejarun.agent
    async def serve(who):
        await asyncio.to_thread(look_up, who)
        await asyncio.get_running_loop().run_in_executor(None, look_up, who)

    async def server():
        await asyncio.gather(*map(serve, "abcdef"))

    asyncio.run(server())
    assert calls_by_input(traces) == {who: [who] * 2 for who in "abcdef"}


def test_a_dry_run_gives_stubs_and_refuses_a_write_without_one(path):
    def body(amount):
        raise AssertionError("a write ran")

    with dejarun.record(path, dry_run=True):
        assert dejarun.tool(effect="write", stub=None)(body)(1) is None
        assert dejarun.tool(effect="write", stub=lambda amount: amount * 2)(body)(4) == 8
        with pytest.raises(dejarun.DejarunError, match="Give it stub="):
            dejarun.tool(effect="write")(body)(1)
        with dejarun.record(path.with_name("inner.jsonl")):
            assert dejarun.tool(effect="write", stub=5)(body)(1) == 5


def test_an_unencodable_value_reaches_the_agent_and_marks_the_trace(path, caplog):
    lock = threading.Lock()
    take = dejarun.tool(effect="read", name="take_a_lock")(lambda: lock)
    with caplog.at_level(logging.WARNING, "dejarun"):
        assert recorded(path, lambda: [take(), take()]) == [lock, lock]
    assert len(caplog.records) == 1
    assert "cannot be written as JSON" in read_trace(path).problem


def test_a_disk_that_fills_up_leaves_the_agent_running(traces):
    ran = python("""
        import resource, dejarun
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        page = dejarun.tool(effect="read", name="page")(lambda: "x" * 1000)
        print(dejarun.agent(lambda: sum(len(page()) for _ in range(20)))())
    """)
    assert (ran.returncode, ran.stdout) == (0, "20000\n")
    assert ran.stderr.count("is incomplete") == 1
    assert read_trace(only_trace(traces)).status == "incomplete"


def test_a_traces_folder_that_cannot_be_made_leaves_the_agent_running(traces):
    traces.write_text("a file")
    assert answer("a") == "A"
    assert traces.read_text() == "a file"


@pytest.mark.parametrize("name", ["../../out", "/out", "a/b", "..", "a\0b", "é" * 400, "C:\\out"])
def test_no_name_leads_the_recorder_out_of_its_folder(tmp_path, name):
    folder = tmp_path / "a" / "b" / "traces"
    dejarun.configure(traces=folder)
    tool = dejarun.tool(effect="read", name=name)(lambda: dejarun.tag(**{name: name}))
    dejarun.agent(name=name)(lambda: tool())()
    written = {file for file in tmp_path.rglob("*") if file.is_file()}
    assert written == {folder / ".gitignore", only_trace(folder)}
    assert read_trace(only_trace(folder)).status == "ok"


def test_record_makes_missing_parents_and_nothing_else(tmp_path):
    target = tmp_path / "a b" / "é" / "run.jsonl"
    recorded(target, answer, "a")
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [target]
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_the_recorder_removes_only_its_own_old_traces(traces):
    answer("a")
    text = only_trace(traces).read_text()
    only_trace(traces).unlink()
    old, mine, stranger = (
        traces / name
        for name in ("20200101T000000Z-a.1.jsonl", "mine.jsonl", "20200101T000000Z-a.2.jsonl")
    )
    for file, content in ((old, text), (mine, text), (stranger, "{}\n")):
        file.write_text(content)
        os.utime(file, (0, 0))
    ran = python("""
        import threading, dejarun
        dejarun.agent(lambda: 1)()
        [thread.join() for thread in threading.enumerate() if thread.daemon]
    """)
    assert ran.returncode == 0, ran.stderr
    assert (old.exists(), mine.exists(), stranger.exists()) == (False, True, True)

"""From the recorder to the bucket, through outages, kills and forks."""

import os
import stat
import threading

import pytest

import dejarun
from dejarun.trace import storage
from tests.cluster.hosts import answer, flush, run_host, spooled, start_host
from tests.support.daemon import until
from tests.support.s3 import DurableS3, hang_up, refusal

pytestmark = pytest.mark.cluster


def listed(s3):
    return sorted(summary.id for summary in storage.open(s3.url).list())


def test_a_short_process_uploads_at_exit_and_never_loads_the_client(s3):
    (run_id, loaded), log = run_host("print(answer('hi', user='u1'), 'fsspec' in sys.modules)")
    assert (loaded, log, spooled()) == ("False", "", [])
    assert [request.method for request in s3.requests].count("PUT") == 2
    folder = storage.open(s3.url)
    (summary,) = folder.list()
    assert (summary.id, summary.agent, summary.status) == (run_id, "answer", "ok")
    assert (summary.tags, summary.calls) == ({"user": "u1"}, 1)
    trace = storage.read(folder.find(run_id[:5]))
    assert (trace.problem, trace.calls[0].result) == (None, "HI")
    assert (summary.started, summary.ms) == (trace.header.started, trace.end.ms)


def test_restarting_the_store_loses_no_trace_and_counts_none_twice(s3, caplog):
    ids = [answer("before") for _ in range(5)]
    until(lambda: not spooled())

    def store_it_and_die(request):
        if request.method == "PUT" and "/runs/" in request.path:
            s3.forward(request)
            hang_up(request)

    s3.intercept = store_it_and_die
    ids.append(answer("its upload is never confirmed"))
    until(lambda: len(listed(s3)) == 6)
    s3.stop()
    ids += [answer("during") for _ in range(5)]
    until(lambda: "traces wait in" in caplog.text)
    assert len(spooled()) == 6
    s3.intercept = lambda request: None
    s3.start()
    ids += [answer("after") for _ in range(5)]
    until(lambda: not spooled())
    assert listed(s3) == sorted(ids)
    assert len(s3.objects()) == 2 * len(ids)


def test_killing_the_stores_process_amid_uploads_loses_no_trace_and_no_mark(
    s3, monkeypatch, caplog
):
    with DurableS3() as store:
        for name, value in (store.env | {"DEJARUN_TRACES": store.url}).items():
            monkeypatch.setenv(name, value)
        ids = [answer("marked")]
        until(lambda: not spooled())
        dejarun.mark(ids[0], "wrong")
        ids += [answer("before") for _ in range(200)]
        until(lambda: len(spooled()) < 190)
        store.stop()
        ids += [answer("during") for _ in range(5)]
        until(lambda: "traces wait in" in caplog.text)
        assert len(spooled()) > 5
        store.start()
        until(lambda: not spooled())
        assert listed(store) == sorted(ids)
        folder = storage.open(store.url)
        assert [each.id for each in folder.list(status="failed")] == ids[:1]
        assert [storage.read(each.location).problem for each in folder.list()] == [None] * len(ids)


def test_a_store_that_hangs_holds_up_neither_runs_nor_exit_and_the_next_process_uploads(s3):
    released = threading.Event()
    s3.intercept = lambda request: released.wait() and hang_up(request)
    try:
        ids, log = run_host("print(answer('a'), answer('b'))", DEJARUN_FLUSH_SECONDS=1)
    finally:
        released.set()
    assert "2 traces were not uploaded" in log
    assert {stat.S_IMODE(path.stat().st_mode) for path in spooled()} == {0o600}
    assert stat.S_IMODE(spooled()[0].parent.stat().st_mode) == 0o700
    s3.intercept = lambda request: None
    later, _ = run_host("print(answer('c'))")
    assert listed(s3) == sorted(ids + later)


def test_a_run_under_way_stays_and_a_killed_one_is_uploaded(s3):
    with start_host("answer('hang')") as host:
        try:
            killed = host.stdout.readline().strip()
            finished = answer("hi")
            until(lambda: len(spooled()) == 1)
            assert listed(s3) == [finished]
        finally:
            host.kill()
    until(lambda: not spooled())
    (summary,) = storage.open(s3.url).list(status="incomplete")
    assert summary.id == killed


def test_processes_and_their_forks_share_a_spool(s3):
    script = """
        import multiprocessing
        def work():
            for _ in range(5):
                os.write(1, f"{answer('hi')} ".encode())
        work()
        children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
        for child in children:
            child.start()
        work()
        for child in children:
            child.join()
    """
    hosts = [start_host(script) for _ in range(2)]
    ids = [each for host in hosts for each in host.communicate(timeout=120)[0].split()]
    assert (len(ids), spooled()) == (40, [])
    assert listed(s3) == sorted(ids)


def test_a_child_of_multiprocessing_flushes_though_it_skips_atexit(s3):
    run_host("""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=answer, args=["hi"])
        child.start()
        child.join()
    """)
    assert (spooled(), len(listed(s3))) == ([], 1)


def test_a_trace_that_is_refused_or_damaged_does_not_hold_up_the_rest(s3, caplog):
    s3.stop()
    (refused, torn, junk), _ = run_host("print(*map(answer, 'abc'))", DEJARUN_FLUSH_SECONDS=0)
    files = {path.name.split(".")[1]: path for path in spooled()}
    files[torn].write_bytes(files[torn].read_bytes().partition(b"\n")[0] + b"\n\0\0\n\0\n")
    files[junk].write_bytes(b"\0" * 100)
    s3.intercept = lambda request: refusal() if refused in request.path else None
    s3.start()
    good = answer("hi")
    until(lambda: [path.suffix for path in spooled()].count(".ok") == 1 and len(spooled()) == 2)
    statuses = {each.id: each.status for each in storage.open(s3.url).list()}
    assert statuses == {good: "ok", torn: "incomplete"}
    until(lambda: "holds 1 trace that cannot be read" in caplog.text)


def test_uploads_during_a_replay_are_not_taken_for_a_leak(s3, tmp_path):
    script = """
        with dejarun.record(os.environ["EMPTY"]):
            pass
        run_id = answer("hi")
        with dejarun.replay(os.environ["EMPTY"]):
            print(run_id, flush=True)
            sys.stdin.readline()
    """
    s3.stop()
    with start_host(script, EMPTY=tmp_path / "empty.jsonl") as host:
        run_id = host.stdout.readline().strip()
        s3.start()
        until(lambda: not spooled())
        _, log = host.communicate("\n", timeout=120)
    assert (host.returncode, listed(s3)) == (0, [run_id]), log


def test_a_mark_made_inside_a_run_leaves_no_call_in_it(s3):
    @dejarun.agent
    def feedback(run_id):
        dejarun.mark(run_id, "wrong")
        return dejarun.current_run().id

    marked = answer("hi")
    marking = feedback(marked)
    flush()
    folder = storage.open(s3.url)
    assert storage.read(folder.find(marking)).calls == []
    assert [each.id for each in folder.list(status="failed")] == [marked]


def test_the_uploader_ends_with_its_recorder(s3):
    script = """
        from dejarun.trace.storage.spool import finish
        answer("hi")
        finish()
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("childless")
    """
    assert run_host(script)[0] == ["childless"]
    assert os.listdir(os.environ["DEJARUN_SPOOL"]) and not spooled()

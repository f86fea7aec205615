import asyncio
import multiprocessing
import queue
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest

import dejarun
from tests.support.runs import diverges, lines, python, recorded, replayed


@dejarun.tool(effect="write")
def append_to(ledger: str) -> str:
    with open(ledger, "a") as file:
        file.write("x")
    return "written"


@pytest.fixture
def ledger(tmp_path):
    """Holds one character for each time that the write's body ran."""
    (tmp_path / "ledger").touch()
    return str(tmp_path / "ledger")


def times_run(ledger):
    return len(Path(ledger).read_text())


def try_to_write(ledger):
    try:
        return append_to(ledger)
    except dejarun.Divergence as error:
        return error.findings[0].code


def on_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture(params=["thread", "nested", "older executor", "ThreadPool", "to_thread"])
def elsewhere(request):
    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        executor.submit(int).result()
        yield {
            "thread": on_a_thread,
            "nested": lambda work: on_a_thread(lambda: on_a_thread(work)),
            "older executor": lambda work: executor.submit(work).result(),
            "ThreadPool": pool.apply,
            "to_thread": lambda work: asyncio.run(asyncio.to_thread(work)),
        }[request.param]


def test_a_write_on_another_thread_is_recorded_and_not_run_again(path, ledger, elsewhere):
    def work():
        return elsewhere(lambda: try_to_write(ledger))

    recorded(path, work)
    assert len(lines(path, "call")) == 1
    assert replayed(path, work, dry_run=True) == "written"
    with diverges(path, "write_blocked"):
        work()
    assert times_run(ledger) == 1
    assert (work(), times_run(ledger)) == ("written", 2)


def test_a_thread_that_outlives_its_replay_stays_blocked(path, ledger):
    over, results = threading.Event(), []
    recorded(path, int)
    with dejarun.replay(path, dry_run=True):
        late = threading.Thread(target=lambda: (over.wait(), results.append(try_to_write(ledger))))
        late.start()
    over.set()
    late.join()
    assert (results, times_run(ledger)) == (["call_after_end"], 0)


def test_a_thread_that_outlives_its_recording_runs_and_leaves_the_trace_whole(path, ledger):
    over = threading.Event()
    with dejarun.record(path):
        late = threading.Thread(target=lambda: (over.wait(), append_to(ledger)))
        late.start()
    over.set()
    late.join()
    assert ([line["type"] for line in lines(path)], times_run(ledger)) == (["header", "end"], 1)


@pytest.fixture
def older_worker():
    """A thread that was started before any run, and takes work from a plain queue."""
    jobs, results = queue.Queue(), queue.Queue()
    worker = threading.Thread(target=lambda: [results.put(job()) for job in iter(jobs.get, None)])
    worker.start()
    yield lambda job: (jobs.put(job), results.get(timeout=30))[1]
    jobs.put(None)
    worker.join()


def test_a_call_that_lost_its_run_joins_the_only_open_replay(path, ledger, older_worker):
    recorded(path, append_to, ledger)
    with dejarun.replay(path, dry_run=True):
        assert older_worker(lambda: try_to_write(ledger)) == "written"
    assert times_run(ledger) == 1


def test_with_several_replays_open_it_is_blocked_and_fails_them(path, ledger, older_worker):
    recorded(path, int)
    with diverges(path, "call_blocked"), diverges(path, "call_blocked"):
        assert older_worker(lambda: try_to_write(ledger)) == "call_blocked"
    assert times_run(ledger) == 0


def test_writes_that_overlapped_may_come_in_either_order(path):
    both = threading.Barrier(2, timeout=30)
    send = dejarun.tool(effect="write", name="send")(lambda to: (both.wait(), to)[1])
    with dejarun.record(path), ThreadPoolExecutor(2) as pool:
        list(pool.map(send, "ab"))
    for order in ("ab", "ba"):
        with dejarun.replay(path, dry_run=True):
            assert "".join(map(send, order)) == order


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_write_in_another_process_is_not_run_and_cannot_be_hidden(path, ledger):
    look = dejarun.tool(effect="read")(lambda: 1)
    recorded(path, look)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as older:
        older.submit(int).result()
        with diverges(path, "call_blocked"):
            older.submit(try_to_write, ledger).result()
        with dejarun.replay(path):  # a process that calls no tool is no divergence
            look()
            older.submit(int).result()
    with diverges(path, "call_blocked", allow_commands="python") as caught:
        forked = multiprocessing.get_context("fork").Process(target=try_to_write, args=[ledger])
        forked.start()
        forked.join()
    assert "append_to was blocked: its process was forked" in str(caught.value)
    with diverges(path, "call_blocked", allow_commands="python"):
        child = python("import dejarun; dejarun.tool(effect='write')(lambda: print('ran'))()")
    assert (times_run(ledger), child.stdout) == (0, "")
    assert "started by a replay" in child.stderr


def test_a_call_that_its_caller_gave_up_on_times_out_again(path):
    @dejarun.tool(effect="read")
    async def never():
        await asyncio.Event().wait()

    async def impatient():
        with suppress(TimeoutError):
            return await asyncio.wait_for(never(), 0.01)
        return "gave up"

    assert recorded(path, asyncio.run, impatient()) == "gave up"
    assert replayed(path, lambda: asyncio.run(impatient())) == "gave up"

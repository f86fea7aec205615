import os
import py_compile
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from dejarun.boundary.guard.policy import Sandbox
from dejarun.workers.interface import Outcome, Task
from dejarun.workers.local import LocalWorkers
from tests.support.effects import needs_sandbox

pytestmark = pytest.mark.usefixtures("new_interpreters")

TASKS = """
import ctypes, os, re, signal, sqlite3, subprocess, sys, threading, time
from pathlib import Path

def echo(payload): return payload
def pid(payload): return os.getpid()
def variable(payload): return os.environ.get(payload["name"])
def hang(payload): time.sleep(600)
def leave(payload): sys.exit(4)
def die(payload): os._exit(7)
def killed(payload): os.kill(os.getpid(), signal.SIGKILL)
def throw(payload): raise KeyError("lost")
def interrupt(payload): raise KeyboardInterrupt
def opaque(payload): return object()

def read(payload, kept=[]):
    kept.append(sqlite3.connect(payload["file"]))
    return kept[-1].execute("select * from faq").fetchall()

def chatter(payload):
    print("chatter " * 100_000, flush=True)
    os.write(2, b"chatter")
    subprocess.run(["echo", "chatter"])
    return sys.stdin.read()

def fork_and_die(payload):
    if os.fork() == 0:
        time.sleep(600)
    os._exit(7)

def fork_and_return(payload):
    return "copy" if os.fork() == 0 else os.wait() and "original"

def meet(payload):
    Path(payload["folder"], str(os.getpid())).touch()
    while len(os.listdir(payload["folder"])) < 2:
        time.sleep(0.01)
    return os.getpid()

def stuck(payload):
    children = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (False, True)]
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    pids = [os.getppid(), os.getpid(), *(child.pid for child in children)]
    Path(payload["file"]).write_text(" ".join(map(str, pids)) + "\\n")
    ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock
"""
PARENT = """
import sys
from pathlib import Path
from dejarun.workers.interface import Task
from dejarun.workers.local import LocalWorkers

with LocalWorkers(Path(sys.argv[1]))(concurrency=1) as workers:
    workers.submit(Task("tasks:stuck", {"file": sys.argv[2]}, 600)).result()
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def opened(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    return LocalWorkers(tmp_path)


@pytest.fixture
def workers(opened):
    with opened(concurrency=1) as workers:
        yield workers


def call(workers, name, /, timeout=60, **payload):
    return workers.submit(Task(f"tasks:{name}", payload, timeout)).result()


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def family(file):
    until(lambda: file.exists() and file.read_text().endswith("\n"))
    return [int(pid) for pid in file.read_text().split()]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_one_process_serves_many_tasks(workers):
    pids = {call(workers, "pid").value for _ in range(20)}
    assert len(pids) == 1
    assert os.getpid() not in pids


@pytest.mark.parametrize(
    "value",
    ["a\nb\u2028é", "\ud800", [1.5, None, 10**30], "x" * 3_000_000],
    ids=["line ends", "lone surrogate", "numbers", "larger than a pipe"],
)
def test_json_comes_back_unchanged(workers, value):
    assert call(workers, "echo", value=value) == Outcome({"value": value})


@pytest.mark.parametrize(
    ("name", "failure", "message"),
    [
        ("leave", "crashed", "sys.exit(4)"),
        ("die", "crashed", "exited with status 7"),
        ("fork_and_die", "crashed", "exited with status 7"),
        ("killed", "crashed", "SIGKILL"),
        ("throw", "raised", "KeyError: 'lost' (at "),
        ("interrupt", "raised", "KeyboardInterrupt"),
        ("opaque", "raised", "unsupported"),
        ("absent", "raised", "absent"),
    ],
)
def test_a_failure_costs_one_task(workers, name, failure, message):
    bad = workers.submit(Task(f"tasks:{name}", {}, 60))
    assert call(workers, "echo", n=1) == Outcome({"n": 1})
    assert bad.result().failure == failure
    assert message in bad.result().message


def test_a_hang_costs_one_task_and_waiting_in_line_is_not_timed(workers):
    hung = workers.submit(Task("tasks:hang", {}, 2.1))
    assert call(workers, "echo", timeout=2, n=1) == Outcome({"n": 1})
    assert hung.result() == Outcome(failure="timeout", message="no result within 2s")


def test_a_payload_that_is_not_json_is_an_outcome(workers):
    assert call(workers, "echo", value=object()).failure == "raised"
    assert call(workers, "echo") == Outcome({})


def test_a_forked_copy_does_not_answer(workers):
    assert call(workers, "fork_and_return").value == "original"
    assert call(workers, "echo", n=1) == Outcome({"n": 1})


@on_linux
def test_a_worker_that_died_while_idle_costs_no_task(workers):
    first = call(workers, "pid").value
    os.kill(first, signal.SIGKILL)
    until(lambda: not alive(first))
    assert call(workers, "pid").value not in (None, first)


def test_prints_go_nowhere(capfd, opened):
    with opened(concurrency=1) as workers:
        assert call(workers, "chatter") == Outcome("")
    assert capfd.readouterr() == ("", "")


def test_variables_reach_the_worker_alone(opened):
    with opened(concurrency=1, env={"SHOP_MODEL": "b"}) as workers:
        assert call(workers, "variable", name="SHOP_MODEL").value == "b"
        assert call(workers, "variable", name="PATH").value == os.environ["PATH"]
    assert "SHOP_MODEL" not in os.environ


def test_tasks_run_side_by_side_up_to_the_concurrency(opened, tmp_path):
    (folder := tmp_path / "met").mkdir()
    with opened(concurrency=2) as workers:
        futures = [workers.submit(Task("tasks:meet", {"folder": str(folder)}, 60)) for _ in "1234"]
        assert {future.result().value for future in futures} == set(map(int, os.listdir(folder)))
    assert len(os.listdir(folder)) == 2


def test_an_edit_in_the_same_second_is_seen(opened, tmp_path):
    source, second = tmp_path / "edited.py", int(time.time())
    source.write_text("def answer(payload): return 1")
    os.utime(source, (second + 0.1, second + 0.1))
    cache = py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    os.utime(cache, (second + 0.2, second + 0.2))
    source.write_text("def answer(payload): return 2")
    os.utime(source, (second + 0.3, second + 0.3))
    with opened(concurrency=1) as workers:
        assert workers.submit(Task("edited:answer", {}, 60)).result() == Outcome(2)


def test_the_current_folder_is_not_on_the_import_path(opened, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "stray.py").write_text("def answer(payload): return 1")
    monkeypatch.chdir(elsewhere)
    with opened(concurrency=1) as workers:
        outcome = workers.submit(Task("stray:answer", {}, 60)).result()
    assert "No module named 'stray'" in outcome.message


@on_linux
def test_leaving_the_block_ends_everything(opened, tmp_path):
    before = set(os.listdir("/proc/self/fd")), set(threading.enumerate())
    with opened(concurrency=1) as workers:
        call(workers, "die")
        running = workers.submit(Task("tasks:stuck", {"file": str(tmp_path / "pids")}, 600))
        waiting, cancelled = (workers.submit(Task("tasks:echo", {}, 60)) for _ in range(2))
        pids = family(tmp_path / "pids")
        assert cancelled.cancel()
        assert not running.cancel()
    assert not any(map(alive, pids))
    assert running.result(0).failure == waiting.result(0).failure == "unavailable"
    assert call(workers, "echo").failure == "unavailable"
    assert set(os.listdir("/proc/self/fd")) <= before[0]
    assert set(threading.enumerate()) <= before[1]


@on_linux
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_parent(opened, tmp_path, number):
    # A shell's background job inherits SIGINT as ignored.
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{PARENT}"
    command = [sys.executable, "-c", script, tmp_path, tmp_path / "pids"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as parent:
        try:
            pids = family(tmp_path / "pids")
            assert all(map(alive, pids))
            parent.send_signal(number)
            parent.wait(60)
        finally:
            parent.kill()
    assert until(lambda: not any(map(alive, pids)))


@needs_sandbox
def test_the_last_worker_to_read_a_database_removes_its_side_files(opened, tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "faq.db")) as db:
        db.executescript("pragma journal_mode=wal; create table faq (text)")
    before, confined = file.read_bytes(), partial(opened, concurrency=1, sandbox=Sandbox())
    with confined() as last, confined() as first:
        assert [call(each, "read", file=str(file)).value for each in (first, last)] == [[], []]
    assert [each.read_bytes() for each in tmp_path.glob("faq.db*")] == [before]

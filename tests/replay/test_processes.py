import asyncio
import ctypes.util
import multiprocessing
import os
import platform
import subprocess
import sys
from contextlib import suppress

import pytest

import dejarun
from tests.support.runs import diverges, recorded, replayed


@dejarun.tool(effect="model")
def think() -> str:
    return "go on"


def in_python(method):
    def start(mark):
        process = multiprocessing.get_context(method).Process(target=os.mkdir, args=[mark])
        process.start()
        process.join()

    return start


async def from_asyncio(mark):
    await (await asyncio.create_subprocess_exec("mkdir", mark)).wait()


STARTS = {
    "run": lambda mark: subprocess.run(["mkdir", mark]),
    "shell": lambda mark: subprocess.getoutput(f"mkdir {mark}"),
    "system": lambda mark: os.system(f"mkdir {mark}"),
    "popen": lambda mark: os.popen(f"mkdir {mark}").close(),
    "posix_spawn": lambda mark: os.waitpid(
        os.posix_spawnp("mkdir", ["mkdir", mark], os.environ), 0
    ),
    "asyncio": lambda mark: asyncio.run(from_asyncio(mark)),
    "fork": in_python("fork"),
    "spawn": in_python("spawn"),
}


@pytest.fixture
def mark(tmp_path):
    return str(tmp_path / "ran")


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_process_after_the_model_is_blocked_even_if_the_error_is_swallowed(path, mark, start):
    recorded(path, think)
    with diverges(path, "process_blocked") as caught, suppress(Exception):
        think()
        start(mark)
    assert not os.path.exists(mark)
    assert "allow_commands" in str(caught.value)
    assert "test_processes.py:" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("true", None),
        ("echo 'a; b' | true && echo x 2>&1", None),
        ("echo a; mkdir MARK", "mkdir"),
        ("echo a#;mkdir MARK", "mkdir"),
        ("echo a\nmkdir MARK", "sh"),
        ("echo $(mkdir MARK)", "sh"),
        ("echo `mkdir MARK`", "sh"),
        ("echo a > MARK", "sh"),
        ("(mkdir MARK)", "sh"),
        ("A=1 mkdir MARK", "sh"),
        ("echo ';' ; mkdir MARK", "?"),
    ],
)
def test_a_shell_may_run_only_what_is_allowed(path, mark, line, refused):
    def work():
        think()
        subprocess.run(line.replace("MARK", mark), shell=True, capture_output=True)

    recorded(path, think)
    if refused:
        with diverges(path, "process_blocked", allow_commands=["echo", "true"]) as caught:
            work()
        assert refused == "?" or f'"{refused}"' in str(caught.value)
    else:
        replayed(path, work, allow_commands=["echo", "true"])
    assert not os.path.exists(mark)


def test_an_allowed_program_runs_without_a_notice(path, mark):
    recorded(path, think)
    with dejarun.replay(path, allow_commands="mkdir") as run:
        think()
        STARTS["run"](mark)
    assert os.path.exists(mark)
    assert run.notices == []


def test_the_standard_librarys_probes_pass(path):
    recorded(path, think)
    with dejarun.replay(path) as run:
        think()
        ctypes.util.find_library("c")
        platform.architecture(sys.executable)
    assert run.notices == []


def test_a_process_before_the_model_is_blocked_too(path, mark):
    recorded(path, think)
    with diverges(path, "process_blocked"):
        STARTS["run"](mark)
    assert not os.path.exists(mark)


@pytest.mark.parametrize("allowed", [(), ["mkdir"]])
def test_an_agent_in_a_child_process_is_refused_before_it_runs(path, mark, allowed):
    @dejarun.agent
    def answer():
        dejarun.now()
        return subprocess.run(["mkdir", mark]).returncode

    recorded(path, answer)
    os.rmdir(mark)
    with diverges(path, "nothing_replayed", allow_commands=allowed) as caught:
        answer()
    assert not os.path.exists(mark)
    assert "direct-evals" in str(caught.value)


def test_a_dry_run_starts_a_process_only_inside_a_live_tool(path, mark):
    @dejarun.tool(effect="read")
    def look() -> int:
        return subprocess.run(["true"]).returncode

    with dejarun.record(path, dry_run=True):
        think()
        assert look() == 0
        with pytest.raises(dejarun.DejarunError, match="allow_commands"):
            STARTS["run"](mark)
    assert not os.path.exists(mark)
    with pytest.raises(dejarun.TraceError, match="mkdir"):
        replayed(path, think)


def test_a_model_tool_does_not_declare_its_processes(path, mark):
    @dejarun.tool(effect="model")
    def whole_agent() -> None:
        STARTS["run"](mark)

    with pytest.raises(dejarun.DejarunError, match="mkdir"), dejarun.record(path, dry_run=True):
        whole_agent()
    assert not os.path.exists(mark)

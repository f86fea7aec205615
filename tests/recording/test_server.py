"""The recorder inside a busy server: descriptors, sampling, the disk and the event loop."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

import dejarun
from dejarun.redaction.redactor import Redactor
from dejarun.trace.reader import read_trace
from dejarun.trace.storage.folder import TraceFolder
from tests.support.cli import Project
from tests.support.model import chat_model, says
from tests.support.runs import only_trace, python, replayed

page = dejarun.tool(effect="read", name="page")(lambda size: "x" * size)


@dejarun.agent(name="server")
def serve(how="ok", size=10):
    page(size)
    if how == "raise":
        raise KeyError(how)
    if how == "fail":
        dejarun.fail("wrong")
    if how == "keep":
        dejarun.current_run().keep()
    page(1)
    return dejarun.current_run().id


def test_open_runs_leave_the_agent_its_descriptors(traces):
    ran = python("""
        import asyncio, resource, dejarun
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        note = dejarun.tool(effect="read", name="note")(lambda n: n)

        @dejarun.agent
        async def handle(n, everyone):
            note(n)
            await everyone.wait()
            open("/dev/null").close()
            return note(n)

        async def main():
            everyone = asyncio.Barrier(400)
            run = dejarun.agent(ignore="everyone")(handle.__wrapped__)
            print(sum(await asyncio.gather(*(run(n, everyone) for n in range(400)))))

        asyncio.run(main())
    """)
    assert (ran.stdout, ran.stderr) == (f"{sum(range(400))}\n", "")
    found = TraceFolder(traces).list()
    assert (len(found), {(each.status, each.calls) for each in found}) == (400, {("ok", 2)})


def test_sampling_keeps_failures_and_what_is_asked_for_whole(traces, monkeypatch):
    monkeypatch.setenv("DEJARUN_SAMPLE", "0")
    dropped = serve()
    assert not traces.exists()
    with pytest.raises(dejarun.TraceError, match="sampling keeps only a share"):
        dejarun.mark(dropped, "wrong")
    serve("fail"), serve("keep"), serve("ok", 5 * 2**20)
    with suppress(KeyError):
        serve("raise")
    found = sorted((each.status, each.calls) for each in TraceFolder(traces).list())
    assert found == [("failed", 1), ("failed", 2), ("ok", 2)]


def test_sampling_keeps_its_share(traces):
    dejarun.configure(sample=0.25)
    for _ in range(400):
        serve()
    assert 50 < len(TraceFolder(traces).list()) < 150  # six standard deviations


def test_max_disk_holds_across_processes_and_spares_failures_and_a_jobs_traces(traces, tmp_path):
    failed, named = serve("fail", 5000), serve("ok", 5000)
    files = {
        "config.yaml": {"traces": {"max_disk": "100KB"}},
        "suites/s.yaml": {
            "kind": "replay",
            "agent": "nowhere:serve",
            "cases": [{"trace": TraceFolder(traces).find(named)}],
        },
    }
    assert Project(tmp_path, files).run("traces", "prune").status == 0
    source = "from tests.recording.test_server import serve\nfor _ in range(60): serve('ok', 5000)"
    for process in [subprocess.Popen([sys.executable, "-c", source]) for _ in range(2)]:
        assert process.wait(60) == 0
    assert 40_000 < sum(file.stat().st_size for file in traces.glob("*.jsonl")) <= 100_000
    assert {failed, named} < {each.id for each in TraceFolder(traces).list()}


def test_a_nearly_full_disk_gets_no_file(traces, monkeypatch, caplog):
    disk = SimpleNamespace(f_blocks=10**6, f_frsize=4096, f_bavail=100, f_files=0)
    monkeypatch.setattr(os, "statvfs", lambda folder: disk)
    monkeypatch.setattr("dejarun.boundary.core.recorder._logged", set())
    assert serve()
    assert list(traces.glob("*.jsonl")) == []
    assert "nearly full" in caplog.text


def test_a_relative_folder_stays_where_it_was_first_used(tmp_path, monkeypatch):
    dejarun.configure(traces="runs")
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        serve()
    assert [file.parent.parent.name for file in tmp_path.rglob("*.jsonl")] == ["first"] * 2


@pytest.mark.parametrize("setting", [{"sample": 2}, {"sample": "often"}, {"max_disk": "2 pints"}])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(dejarun.ConfigError, match=f"configure: {next(iter(setting))}: "):
        dejarun.configure(**setting)


DOCUMENT = "".join(f"Line {n} is from c{n}@shop.com.\n" for n in range(2000))


@pytest.mark.parametrize("raises", [False, True])
def test_a_long_text_is_redacted_off_the_event_loop_and_stored_once(traces, monkeypatch, raises):
    threads, redact = set(), Redactor.json

    def watched(self, data):
        if len(data) > 20_000:
            threads.add(threading.current_thread())
        return redact(self, data)

    @dejarun.agent
    async def summarise(document):
        messages = [{"role": "user", "content": f"Summarise:\n{document}\nBe brief."}]
        async with httpx.AsyncClient(verify=False) as client:
            await client.post(url, json={"model": "m", "messages": messages})
        if raises:
            raise KeyError(page(1))
        return document.upper()

    with chat_model(lambda body: says("Fine.")) as model, monkeypatch.context() as patch:
        url = f"{model.url}/v1/chat/completions"
        patch.setattr(Redactor, "json", watched)
        with suppress(KeyError):
            asyncio.run(summarise(DOCUMENT))
        for thread in threading.enumerate():
            if thread.name == "dejarun-recorder":
                thread.join()
    assert threads and threading.main_thread() not in threads
    path = only_trace(traces)
    assert (path.read_text().count("Line 1999 is"), "@shop" in path.read_text()) == (1, False)
    assert read_trace(path).status == ("failed" if raises else "ok")
    with suppress(KeyError):
        replayed(path, lambda document: asyncio.run(summarise(document)))


def test_a_run_that_is_cancelled_while_its_trace_is_written_leaves_it_whole(traces):
    @dejarun.agent
    async def echo(document):
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        return document

    with suppress(asyncio.CancelledError):
        asyncio.run(echo(DOCUMENT * 5))
    assert read_trace(only_trace(traces)).status == "ok"

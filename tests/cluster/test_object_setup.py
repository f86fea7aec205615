"""What holds of a URL for traces with no server at all."""

import re

import pytest

import dejarun
from dejarun.trace import storage
from dejarun.trace.storage.spool import Spool
from tests.cluster.hosts import answer, run_host, spooled
from tests.support.cli import Project
from tests.support.s3 import environment

WITH_SECRETS = [
    "s3://key:hunter2hunter2@bucket/traces",
    "s3://key:hunter2/hunter2@bucket",
    "s3://bucket/traces?secret=hunter2hunter2",
    "simplecache::s3://key:hunter2hunter2@bucket",
]


@pytest.fixture(autouse=True)
def closed_port(tmp_path, monkeypatch):
    for name, value in environment("http://127.0.0.1:9").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("DEJARUN_SPOOL", str(tmp_path / "spool"))


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_a_url_with_a_secret_is_refused_and_not_repeated(url, tmp_path):
    with pytest.raises(dejarun.ConfigError, match="AWS_ACCESS_KEY_ID") as caught:
        dejarun.configure(traces=url)
    ran = Project(tmp_path, {"config.yaml": {"traces": {"dir": url}}}).run("check")
    assert ran.status == 2 and "config.yaml:2" in ran.text and "AWS_ACCESS_KEY_ID" in ran.text
    assert "hunter2" not in ran.text + str(caught.value)


def test_such_a_url_in_the_environment_is_logged_and_the_agent_runs(monkeypatch, caplog):
    monkeypatch.setenv("DEJARUN_TRACES", WITH_SECRETS[0])
    assert answer("hi")
    assert "DEJARUN_TRACES: A URL for traces" in caplog.text and "hunter2" not in caplog.text


def test_a_folder_loads_nothing_of_object_storage(traces):
    parts = "fsspec", ".remote", "storage.bucket", "storage.index", "storage.spool"
    script = f"answer('hi'); print(*(m for m in sys.modules for part in {parts} if part in m))"
    assert run_host(script, DEJARUN_TRACES=f"file://{traces}") == ([], "")
    assert len(storage.open(traces).list()) == 1


def test_without_the_extra_the_agent_runs_and_a_full_spool_keeps_failures(tmp_path):
    (tmp_path / "fsspec.py").write_text("raise ModuleNotFoundError(name='fsspec')")
    ids, log = run_host(
        "print(answer('fail early'), *map(answer, 'abcdefghij'))",
        DEJARUN_TRACES="s3://bucket/fleet",
        DEJARUN_SPOOL_MB=4 * 4096 / 2**20,
        DEJARUN_FLUSH_SECONDS=1000,
        PYTHONPATH=tmp_path,
    )
    kept = [path.name.split(".")[1] for path in spooled()]
    assert (len(ids), len(kept)) == (11, 4) and ids[0] in kept
    assert "Install dejarun's cluster extra" in log and "is full, and lost" in log


def test_a_full_spool_drops_passing_runs_first_however_they_were_written():
    spool = Spool.of("s3://bucket/traces")
    for second, status in enumerate(["failed", "ok", "cancelled", "ok"]):
        sink = spool.create(f"20260105T10000{second}000Z", status)
        sink.append(b'{"type":"header"}\n{"type":"end","status":"%b"}\n' % status.encode())
        sink.close()
    assert len(spool.trim(2 * 4096)) == 2
    assert spool.ids() == {"failed", "cancelled"}


def test_a_full_spool_drops_no_failure_for_an_open_run():
    spool = Spool.of("s3://bucket/traces")
    for second, status in enumerate(["failed", "ok"]):
        sink = spool.create(f"20260105T10000{second}000Z", status)
        sink.append(b'{"type":"end","status":"%b"}\n' % status.encode())
        sink.close()
    still_open = spool.create("20260105T100002000Z", "open")
    still_open.append(b" " * 3 * 4096)
    spool.trim(2 * 4096)
    assert spool.ids() == {"failed", "open"}
    still_open.close()


def test_a_full_spool_says_how_many_failures_it_lost(tmp_path):
    (tmp_path / "fsspec.py").write_text("raise ModuleNotFoundError(name='fsspec')")
    _, log = run_host(
        "print(*map(answer, ['fail', 'a', 'fail', 'b', 'fail']))",
        DEJARUN_TRACES="s3://bucket/fleet",
        DEJARUN_SPOOL_MB=4096 / 2**20,
        PYTHONPATH=tmp_path,
    )
    counts = re.findall(r"lost (\d) traces?, of which (\d) did not end well", log)
    assert [sum(map(int, each)) for each in zip(*counts, strict=True)] == [4, 2]


def test_a_spool_that_cannot_be_made_does_not_break_the_agent(tmp_path, monkeypatch, caplog):
    (tmp_path / "spool").write_text("a file")
    monkeypatch.setenv("DEJARUN_TRACES", "s3://bucket/fleet")
    assert answer("hi")
    assert "DEJARUN_SPOOL" in caplog.text


@pytest.mark.parametrize("policy", ["", "[]", '{"seconds": "soon", "keep": []}'])
def test_a_declared_retention_that_cannot_be_read_is_not_guessed(traces, policy):
    traces.mkdir()
    (traces / ".retention").write_text(policy)
    with pytest.raises(dejarun.TraceError, match="retention cannot be read, so no trace"):
        storage.open(traces).policy()


def test_check_names_an_unknown_scheme(tmp_path):
    pytest.importorskip("fsspec")
    ran = Project(tmp_path, {"config.yaml": "traces: {dir: 's4://bucket'}"}).run("check")
    assert ran.status == 2 and "fsspec knows no s4://" in ran.text


def test_what_an_earlier_release_left_in_its_spool_is_still_uploaded(tmp_path):
    spool = Spool.of("s3://bucket/traces")
    older = spool.folder.with_name("2-" + spool.folder.name.partition("-")[2])
    for folder in (spool.folder, older):
        folder.mkdir(parents=True)
    (older / "20260105T100000000Z.abc.ok").write_text("a trace")
    assert [(spool.folder / name).read_text() for name in spool.waiting()] == ["a trace"]

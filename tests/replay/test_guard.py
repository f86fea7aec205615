import asyncio
import logging
import os
import py_compile
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest

import dejarun
from tests.support.runs import diverges, recorded, replayed


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def datagram(address):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"x", address)


@pytest.mark.parametrize(
    "reach",
    [
        lambda address: socket.create_connection(address).close(),
        lambda address: asyncio.run(asyncio.open_connection(*address)),
        datagram,
    ],
    ids=["socket", "asyncio", "datagram"],
)
def test_a_socket_fails_the_replay_even_if_the_error_is_swallowed(path, listener, reach):
    recorded(path, int)
    with diverges(path, "network_blocked") as caught, suppress(Exception):
        reach(listener.getsockname())
    assert f"127.0.0.1:{listener.getsockname()[1]}" in str(caught.value)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_the_same_client_inside_a_tool_replays_and_the_guard_ends_with_the_block(path, listener):
    @dejarun.tool(effect="read")
    def ping() -> str:
        socket.create_connection(listener.getsockname()).close()
        return "up"

    assert [recorded(path, ping), replayed(path, ping), ping()] == ["up"] * 3
    for _ in range(2):
        listener.accept()[0].close()
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """In the temporary folder, as a checkout in CI may be."""
    folder = tmp_path / "cache" / "project"
    (folder / "logs").mkdir(parents=True)
    (folder / "old.txt").touch()
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        db.execute("pragma journal_mode=wal")
        db.execute("create table orders (id)")
    monkeypatch.chdir(folder)
    return folder


def notices_of(path, work):
    recorded(path, int)
    with dejarun.replay(path) as run:
        work()
    assert {each.code for each in run.notices} <= {"unrecorded_effect"}
    return [each.message for each in run.notices]


def query(sql):
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute(sql).fetchall()


def log():
    handler = logging.FileHandler("agent.txt")
    handler.emit(logging.makeLogRecord({"msg": "hello"}))
    handler.close()


@pytest.mark.parametrize(
    ("work", "said"),
    [
        (lambda: Path("new.txt").write_text("x"), "new.txt was written"),
        (lambda: os.remove("old.txt"), "old.txt was removed"),
        (lambda: os.makedirs("out"), "out was created"),
        (lambda: shutil.copy(__file__, "copy.py"), "copy.py was written"),
        (lambda: query("insert into orders values (1)"), "database shop.db was written"),
    ],
)
def test_a_change_to_a_file_passes_with_a_notice_that_names_the_place(path, project, work, said):
    (message,) = notices_of(path, work)
    assert f"{said} outside any tool (" in message
    assert "test_guard.py:" in message


@pytest.mark.parametrize(
    "work",
    [
        log,
        lambda: Path("logs/today").write_text("x"),
        lambda: os.makedirs(".mypy_cache/3.11"),
        lambda: py_compile.compile("old.txt"),
        lambda: os.makedirs("logs", exist_ok=True),
        lambda: tempfile.NamedTemporaryFile().close(),
        lambda: tempfile.TemporaryDirectory().cleanup(),
        lambda: Path(os.devnull).write_text("x"),
        lambda: Path("old.txt").read_text(),
        lambda: query("select * from orders"),
    ],
)
def test_logs_caches_temporary_files_and_reads_are_not_reported(path, project, work):
    assert notices_of(path, work) == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_what_was_open_before_is_reported_only_if_it_is_written_to(path, project, listener):
    with (
        closing(sqlite3.connect("shop.db", isolation_level=None)) as db,
        socket.create_connection(listener.getsockname()) as pooled,
        open("ledger.txt", "wb", buffering=0) as ledger,
    ):
        db.execute("select * from orders")
        assert notices_of(path, lambda: db.execute("select * from orders")) == []
        for work, place in [
            (lambda: db.execute("insert into orders values (1)"), "shop.db"),
            (lambda: pooled.send(b"x"), f"127.0.0.1:{listener.getsockname()[1]}"),
            (lambda: ledger.write(b"x"), "ledger.txt"),
        ]:
            (message,) = notices_of(path, work)
            assert place in message

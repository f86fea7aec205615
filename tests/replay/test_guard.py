import asyncio
import gc
import logging
import mmap
import os
import py_compile
import shelve
import shutil
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from functools import partial
from os import mkfifo
from pathlib import Path

import httpx
import pytest

import dejarun
from dejarun.boundary.guard import descriptors
from tests.support.model import calls, chat_model, says
from tests.support.runs import diverges, python, recorded, replayed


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
    (folder / "kept").mkdir()
    (folder / "kept/file").touch()
    (folder / "old.txt").touch()
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        db.execute("pragma journal_mode=wal")
        db.execute("create table orders (id)")
    monkeypatch.chdir(folder)
    return folder


def denied(path, work, code="sandbox_denied"):
    """The message of the denial, which the agent swallows."""
    recorded(path, int)
    with diverges(path, code) as caught, suppress(Exception):
        work()
    return str(caught.value)


def contents(folder):
    files = (each for each in folder.rglob("*") if not each.name.endswith(("-wal", "-shm")))
    return {
        f: (f.stat().st_mode, f.is_file() and (f.stat().st_mtime, f.read_bytes())) for f in files
    }


ATTACHING = (
    "attach 'shop.db' as shop; attach ':memory:' as other; insert into shop.orders values (1)"
)


def query(sql):
    with closing(sqlite3.connect("shop.db")) as db, db:
        return db.execute(sql).fetchall()


def create_through_a_folder(name="kept"):
    folder = os.open(name, os.O_RDONLY)
    try:
        os.close(os.open("new", os.O_CREAT | os.O_WRONLY, dir_fd=folder))
    finally:
        os.close(folder)


def listen_on_a_file():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("agent.sock")


def read_after_creating_nothing():
    with closing(sqlite3.connect("shop.db")) as db:
        db.execute("create table if not exists Orders (id)")
        db.execute("select * from json_each('[1]')")


def restore_a_backup():
    with closing(sqlite3.connect(":memory:")) as empty, closing(sqlite3.connect("shop.db")) as db:
        empty.backup(db)


def back_up_to_memory():
    with closing(sqlite3.connect("shop.db")) as db, closing(sqlite3.connect(":memory:")) as copy:
        db.backup(target=copy)


def log():
    handler = logging.FileHandler("agent.txt")
    handler.emit(logging.makeLogRecord({"msg": "hello"}))
    handler.close()


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (lambda: Path("new.txt").write_text("x"), "new.txt"),
        (lambda: os.remove("old.txt"), "old.txt"),
        (lambda: os.rename("old.txt", "old.cache"), "old.txt"),
        (lambda: os.link("old.txt", "old.cache"), "old.txt"),
        (lambda: os.chmod("old.txt", 0o777), "old.txt"),
        (lambda: os.utime("old.txt", (0, 0)), "old.txt"),
        (lambda: os.makedirs("out"), "out"),
        (lambda: sqlite3.connect(":memory:").executescript(ATTACHING), "shop.db"),
        (lambda: shutil.copy(__file__, "copy.py"), "copy.py"),
        (lambda: shutil.rmtree("kept"), "kept/file"),
        (lambda: sqlite3.connect("new.db"), "new.db"),
        (lambda: query("insert into orders values (1)"), "shop.db"),
        (lambda: query("create table more (id)"), "shop.db"),
        (lambda: query("create index by_id on orders (id)"), "shop.db"),
        (lambda: query("create table more as select * from orders"), "shop.db"),
        (lambda: query("create view more as select 1"), "shop.db"),
        (lambda: query("pragma journal_mode=delete"), "shop.db"),
        (lambda: query("pragma schema_version = 9"), "shop.db"),
        (lambda: query("attach 'new.db' as new"), "new.db"),
        (lambda: query("vacuum"), "shop.db"),
        (lambda: query("vacuum into 'new.db'"), "new.db"),
        (create_through_a_folder, "kept/new"),
        (listen_on_a_file, "agent.sock"),
        (restore_a_backup, "shop.db"),
        (lambda: os.mkfifo("pipe"), "pipe"),
        (lambda: mkfifo(path="pipe"), "pipe"),
        (lambda: os.mknod("node"), "node"),
        (lambda: query("drop table orders"), "shop.db"),
        (lambda: query("pragma user_version = 2"), "shop.db"),
    ],
)
def test_a_change_to_a_file_is_stopped_and_its_place_named(path, project, work, name):
    before = contents(project)
    message = denied(path, work)
    assert contents(project) == before
    assert f"the sandbox denied a write to {name} (" in message
    assert "test_guard.py:" in message
    assert (
        message.index("@dejarun.tool") < message.index("dejarun.memory") < message.index("for real")
    )


def test_what_sandbox_paths_lists_is_written_for_real(path, project):
    recorded(path, int)
    with dejarun.replay(path, sandbox_paths=["shop.db", Path("kept")]):
        query("insert into orders values (1)")
        os.remove("kept/file")
    assert (query("select * from orders"), os.listdir("kept")) == ([(1,)], [])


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
        lambda: query("create table if not exists orders (id)"),
        lambda: query("create temp table found as select * from orders, json_each('[1]')"),
        lambda: query("pragma journal_mode=wal"),
        read_after_creating_nothing,
        back_up_to_memory,
        lambda: os.mkfifo(os.path.join(tempfile.mkdtemp(dir="../.."), "pipe")),
        lambda: create_through_a_folder(tempfile.mkdtemp(dir="../..")),
    ],
)
def test_logs_caches_temporary_files_and_reads_pass(path, project, work):
    recorded(path, int)
    with dejarun.replay(path) as run:
        work()
    assert run.notices == []


def test_what_is_named_like_a_log_or_a_cache_changes_only_in_a_copy(path, project):
    os.rename("kept", "cache")
    shutil.copy("shop.db", "cache/shop.db")
    Path("calls.log").write_text("real")
    with shelve.open("shelf_cache") as shelf:
        shelf["real"] = 1
    before = contents(project)
    recorded(path, int)
    with dejarun.replay(path):
        with open("calls.log", "a") as calls:
            calls.write(" invented")
        assert Path("calls.log").read_text() == "real invented"
        Path("cache/draft").write_text("invented")
        os.replace("cache/draft", "cache/file")
        assert sorted(os.listdir("cache")) == ["file", "shop.db"]
        assert Path("cache/file").read_text() == "invented"
        with closing(sqlite3.connect("cache/shop.db")) as db, db:
            db.execute("insert into orders values (1)")
        with closing(sqlite3.connect("file:cache/shop.db?mode=ro", uri=True)) as db:
            assert db.execute("select * from orders").fetchall() == [(1,)]
        with shelve.open("shelf_cache") as shelf:
            shelf["invented"] = shelf["real"]
        shutil.rmtree("cache")
        assert not os.path.exists("cache")
    assert contents(project) == before


def test_a_blob_or_a_backup_changes_no_database_that_was_open_before(path, project):
    def read():
        with db.blobopen("orders", "id", 1, readonly=True) as blob:
            return blob.read()

    def write():
        with db.blobopen("orders", "id", 1) as blob:
            blob.write(b"new")

    query("insert into orders values (cast('old' as blob))")
    with closing(sqlite3.connect("shop.db")) as db, closing(sqlite3.connect(":memory:")) as empty:
        assert "shop.db" in denied(path, write)
        assert "shop.db" in denied(path, lambda: empty.backup(db))
        assert replayed(path, read) == b"old"
        write()
        assert read() == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's calls")
@pytest.mark.parametrize(
    "write",
    [
        lambda number, source: os.write(number, b"x"),
        lambda number, source: os.pwrite(number, b"x", 0),
        lambda number, source: os.writev(number, [b"x"]),
        lambda number, source: os.sendfile(out_fd=number, in_fd=source, offset=0, count=1),
        pytest.param(
            lambda number, source: os.copy_file_range(source, number, 1),
            marks=pytest.mark.skipif(not hasattr(os, "copy_file_range"), reason="not built in"),
        ),
        lambda number, source: os.posix_fallocate(number, 0, 9),
        lambda number, source: mmap.mmap(number, 0).write(b"x"),
        lambda number, source: open(number, "wb", 0, closefd=False).write(b"x"),  # noqa: SIM115
    ],
)
def test_a_bare_descriptor_from_before_cannot_be_written(path, project, write):
    Path("old.txt").write_text("old")
    number, source, (out, into) = os.open("old.txt", os.O_RDWR), os.open(__file__, 0), os.pipe()
    assert "old.txt" in denied(path, lambda: write(number, source))
    with dejarun.replay(path), mmap.mmap(number, 0, access=mmap.ACCESS_READ) as view:
        os.write(into, view[:])
        os.write(2, b"")
    assert (os.read(out, 9), Path("old.txt").read_text()) == (b"old", "old")
    os.write(number, b"new")
    for each in (number, source, out, into):
        os.close(each)
    assert Path("old.txt").read_text() == "new"


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's calls")
def test_a_guarded_function_still_says_that_it_takes_a_folder(path, project):
    recorded(path, list)
    assert replayed(path, lambda: {os.mkfifo, os.mknod} <= os.supports_dir_fd)


def test_a_database_that_was_open_before_can_only_be_read(path, project):
    with closing(sqlite3.connect("shop.db", isolation_level=None)) as db:
        db.execute(insert := "insert into orders values (1)")
        assert "shop.db" in denied(path, lambda: db.execute(insert))
        assert replayed(path, lambda: db.execute("select * from orders").fetchall()) == [(1,)]
        db.execute(insert)
    assert query("select count(*) from orders") == [(2,)]


@pytest.mark.skipif(sys.platform == "win32", reason="lists descriptors")
def test_an_attached_database_and_an_unbuffered_file_from_before_are_held(path, project):
    number = os.open("old.txt", os.O_WRONLY)
    with closing(sqlite3.connect(":memory:")) as db, open(number, "wb", buffering=0) as file:
        db.executescript(ATTACHING)
        assert "shop.db" in denied(path, lambda: db.executescript("delete from shop.orders"))
        assert "old.txt" in denied(path, lambda: file.write(b"x"))
    assert (query("select * from orders"), Path("old.txt").read_text()) == ([(1,)], "")


@pytest.mark.skipif(sys.platform == "win32", reason="lists descriptors")
@pytest.mark.parametrize("mode", ["w", "a+"])
def test_a_file_that_was_open_before_keeps_only_what_was_written_outside(path, project, mode):
    with open("ledger.txt", mode) as ledger:
        ledger.write("before ")
        assert "ledger.txt" in denied(path, lambda: ledger.write("during "))
        replayed(path, int)
        ledger.write("after")
    assert Path("ledger.txt").read_text() == "before after"


@pytest.mark.skipif(sys.platform == "win32", reason="lists descriptors")
def test_what_was_open_before_the_collector_was_frozen_is_held_too(path, project):
    recorded(path, int)
    ran = python(
        """
        import contextlib, gc, sqlite3, sys, dejarun
        ledger, db = open("old.txt", "w"), sqlite3.connect("shop.db", isolation_level=None)
        gc.freeze()
        with dejarun.replay(sys.argv[1]), contextlib.suppress(Exception):
            ledger.write("x")
            db.execute("insert into orders values (1)")
        """,
        path,
    )
    assert "denied a write to old.txt" in ran.stderr
    assert (Path("old.txt").read_text(), query("select * from orders")) == ("", [])


@pytest.mark.skipif(sys.platform == "win32", reason="lists descriptors")
@pytest.mark.parametrize("owner", ["python", "c"])
def test_a_pooled_connection_sends_nothing_and_works_again_afterwards(path, listener, owner):
    with socket.create_connection(listener.getsockname()) as pooled, listener.accept()[0] as server:
        number = pooled.detach() if owner == "c" else None
        send = partial(os.write, number) if number else lambda data: pooled.sendall(data)
        message = denied(path, lambda: send(b"during"), "network_blocked")
        send(b"after")
        assert server.recv(99) == b"after"
        if number:
            os.close(number)
    assert f"127.0.0.1:{listener.getsockname()[1]}" in message


@pytest.mark.skipif(sys.platform == "win32", reason="lists descriptors")
def test_later_replays_hold_what_is_open_without_a_search(path, project, listener, monkeypatch):
    connect = partial(socket.create_connection, listener.getsockname())
    native, bare = connect().detach(), os.open("old.txt", os.O_WRONLY)
    insert, searches, search = "insert into orders values (1)", [], gc.get_objects
    with closing(sqlite3.connect("shop.db", isolation_level=None)) as db:
        db.execute(insert)
        assert "shop.db" in denied(path, lambda: db.execute(insert))
        monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or search())
        with connect() as pooled:
            denied(path, lambda: pooled.sendall(b"x"), "network_blocked")
        denied(path, lambda: os.write(native, b"x"), "network_blocked")
        denied(path, lambda: db.execute(insert))
        assert searches == []

        db.execute(insert)  # SQLite keeps the statement, which was allowed here
        denied(path, lambda: db.execute(insert))
        replayed(path, int)
        db.set_authorizer(None)
        denied(path, lambda: db.execute(insert))
        replayed(path, int)
        with open(bare, "w") as file:
            assert "old.txt" in denied(path, lambda: file.write("x"))
    os.close(native)
    assert (query("select count(*) from orders"), Path("old.txt").read_text()) == ([(2,)], "")


def desk(model, ran, tools=None, **request):
    """A hand-written tool loop, whose tool is not declared."""

    @dejarun.agent(tools=tools)
    def answer():
        messages = [{"role": "user", "content": "Refund A-1"}]
        for _ in range(2):
            body = {"model": "m", "messages": messages, **request}
            reply = httpx.post(f"{model.url}/v1/chat/completions", json=body).json()
            for call in (message := reply["choices"][0]["message"]).get("tool_calls") or ():
                ran.append(call["function"]["name"])
                messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": "ok"}]

    return answer


@pytest.mark.parametrize(
    ("name", "again", "options", "is_refused"),
    [
        ("pay_back", False, {}, True),
        ("pay_back", True, {}, True),
        ("pay_back", False, {"tool_choice": "required"}, True),
        ("pay_back", False, {"tools": {"local": ["pay_back"]}}, False),
        ("transfer_to_billing", False, {}, False),
        ("Verdict", True, {"tool_choice": "required"}, False),  # an output tool, tried twice
    ],
)
def test_a_trace_with_an_undeclared_tool_is_refused_before_it_runs(
    path, name, again, options, is_refused
):
    def reply(body):
        return calls((name, {})) if again or len(body["messages"]) == 1 else says("Done")

    with chat_model(reply) as model:
        recorded(path, answer := desk(model, ran := [], **options))
    ran.clear()
    if is_refused:
        with diverges(path, "call_blocked") as caught:
            answer()
        assert (ran, f'"{name}"' in str(caught.value)) == ([], True)
    else:
        replayed(path, answer)


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_connection_may_close_while_a_replay_starts(path, listener, monkeypatch, is_reused):
    def as_another_thread_closes_it(*arguments):
        found = in_danger(*arguments)
        assert number in found[1]
        os.dup2(write, number) if is_reused else os.close(number)
        return found

    recorded(path, int)
    number, (read, write) = socket.create_connection(listener.getsockname()).detach(), os.pipe()
    in_danger = descriptors._in_danger
    monkeypatch.setattr(descriptors, "_in_danger", as_another_thread_closes_it)
    with dejarun.replay(path):
        assert not is_reused or os.path.sameopenfile(number, write)
    for each in (read, write, number)[: 2 + is_reused]:
        os.close(each)

"""dejarun.memory, on stores that know nothing of dejarun."""

import asyncio
import copy
import copyreg
import pickle
import socket
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import cache, partialmethod, wraps
from operator import setitem
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pydantic
import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.http import serve
from tests.support.model import chat_model, says
from tests.support.runs import diverges, recorded, replayed


@pytest.fixture
def kind():
    class Notes:
        def __init__(self, **rows):
            self.rows, self.used = rows, []

        @classmethod
        def from_rows(cls, **rows):
            return cls(**rows)

        def get_note(self, key, default=KeyError):
            self.used.append("get_note")
            return self.rows[key] if default is KeyError else self.rows.get(key, default)

        def list_keys(self):
            self.used.append("list_keys")
            yield from self.rows

        async def get_later(self, key):
            return self.get_note(key)

        def get_soon(self, key):
            return self.get_later(key)

        def add(self, key, text):
            self.used.append("add")
            self.rows[key] = text
            return len(self.rows)

        def drop_soon(self, key):
            return self._drop(key)

        async def _drop(self, key):
            self.used.append("drop")
            del self.rows[key]

        @contextmanager
        def transaction(self):
            self.used.append("transaction")
            yield

        def view(self):
            return self

    return Notes


@pytest.mark.parametrize("declared", ["class", "base class", "object"])
def test_loads_are_answered_and_saves_never_run(kind, path, declared):
    notes = type("Child", (kind,), {})(a="mia@shop.com") if declared == "base class" else kind()
    notes.rows = {"a": "mia@shop.com"}
    store = notes if declared == "object" else kind
    assert dejarun.memory(store, read=["get_*", "list_*"]) is store

    async def later():
        await notes.drop_soon("b")
        return await notes.get_later("c"), await notes.get_soon("c")

    @dejarun.agent
    def agent():
        with notes.transaction():
            count = notes.view().add("b", "never in the trace")
        notes.add("c", "new")
        with pytest.raises(KeyError):
            notes.get_note("z")
        return notes.get_note("a"), count, next(notes.list_keys()), asyncio.run(later())

    assert recorded(path, agent) == ("mia@shop.com", 2, "a", ("new", "new"))
    assert "mia@" not in path.read_text() and "never in the trace" not in path.read_text()
    notes.rows, notes.used = {}, []
    assert replayed(path, agent) == ("user1@redacted.example", 2, "a", ("new", "new"))
    assert (notes.rows, notes.used) == ({}, [])


def test_other_saves_pass_and_another_load_diverges(kind, path):
    notes = dejarun.memory(kind, read="get_*").from_rows(a="1")
    recorded(path, lambda: [notes.get_note("a"), notes.add("a", "2"), notes.get_note("a")])
    notes.used.clear()
    with dejarun.replay(path):
        assert kind.from_rows(b="3").rows == {"b": "3"}
        for key in "xyz":
            notes.add(key, "more")
        assert [notes.get_note(key="a") for _ in range(3)] == ["1", "2", "2"]
    with diverges(path, "unrecorded_call") as caught:
        notes.get_note("b")
    assert "Notes.get_note" in str(caught.value)
    assert (notes.rows, notes.used) == ({"a": "2"}, [])


def test_a_trace_from_before_the_declaration_diverges(kind, path):
    recorded(path, kind(a="1").get_note, "a")
    notes = dejarun.memory(kind(a="1"), read="get_*")
    with diverges(path, "unrecorded_call"):
        notes.get_note("a")


def test_only_the_declared_object_is_memory(kind, path):
    other = kind()
    dejarun.memory(kind(), read="get_*")
    recorded(path, other.add, "a", "1")
    assert read_trace(path).calls == []
    with dejarun.replay(path):
        other.add("b", "2")
    assert other.rows == {"a": "1", "b": "2"}


def test_a_pydantic_store_and_static_methods(path):
    rows = []

    class Chats(pydantic.BaseModel):
        table: str = "chats"

        @classmethod
        def load(cls):
            return list(rows)

        @staticmethod
        def save(row):
            rows.append(row)

    def agent():
        Chats.save("hi")
        return Chats().load(), Chats().model_dump()

    dejarun.memory(Chats, read="load")
    live = recorded(path, agent)
    with dejarun.replay(path):
        assert agent() == live == (["hi"], {"table": "chats"})
    assert rows == ["hi"]


def test_a_declaration_that_cannot_work_says_why(kind):
    with pytest.raises(dejarun.ConfigError, match=r"'get_notes' names no public .* get_note,"):
        dejarun.memory(kind, read=["list_*", "get_notes"])
    with pytest.raises(dejarun.ConfigError, match=r"'fetch_\*' names no public"):
        dejarun.memory(kind, read="fetch_*")
    with pytest.raises(dejarun.ConfigError, match="dict cannot be replaced"):
        dejarun.memory({}, read="get")


def test_a_history_that_has_moved_on_points_to_the_declaration(path):
    def agent():
        history.append({"role": "user", "content": "Hi"})
        httpx.post(f"{model.url}/v1/chat/completions", json={"model": "m", "messages": history})
        history.append(says("Hello"))

    history = []
    with chat_model(lambda body: says("Hello")) as model:
        recorded(path, agent)
    with diverges(path, "unrecorded_call") as caught:
        agent()
    assert "dejarun.memory" in caught.value.findings[0].remedy


def run_now(method):
    return wraps(method)(lambda *args: asyncio.run(method(*args)))


def passing_on(method):
    return wraps(method)(lambda *args: method(*args))


def odd_store(rows):
    class Store:
        name = property(lambda self: "chats")

        @property
        def messages(self):
            return list(rows)

        @messages.setter
        def messages(self, new):
            rows[:] = new

        @classmethod
        def connect(cls):
            rows.append("connected")
            return cls()

        @staticmethod
        def log(row):
            rows.append(row)

        def __getitem__(self, at):
            return rows[at]

        def __setitem__(self, at, row):
            rows[at] = row

        def __iter__(self):
            return iter(rows)

        def __enter__(self):
            return self

        def __exit__(self, *ending):
            rows.append("flushed")

        @cache  # noqa: B019
        def get_size(self):
            return len(rows)

        def get_newest(self):
            return reversed(rows)

        @run_now
        async def get_first(self):
            return rows[0]

        async def get_each(self):
            for row in rows:
                yield row

        def add(self, row):
            self.get_size.cache_clear()
            rows.append(row)
            return self.get_size()

        greet = partialmethod(lambda self, row: rows.append(row), "hello")

        @asynccontextmanager
        async def transaction(self):
            yield self
            rows.append("committed")

        def get_keys(self):
            return dict.fromkeys(rows).keys()

        def lock(self):
            return threading.Lock()

        def add_soon(self, row):
            return asyncio.get_running_loop().run_in_executor(None, rows.append, row)

        @passing_on
        async def add_later(self, row):
            rows.append(row)

        def scoped(self):
            return Store()

    return Store


def in_a_block(store):
    with store as entered, store.lock():
        return entered.add("b")


async def in_a_transaction(store):
    async with store.transaction() as entered:
        await entered.add_soon("c")
        return entered.add("b"), [row async for row in entered.get_each()]


USES = {
    "property": lambda it: (it.name, it.messages, setattr(it, "messages", ["b"]), it.messages),
    "operators": lambda it: (it[0], setitem(it, 0, "b"), list(it)),
    "static": lambda it: it.log("b"),
    "partial": lambda it: it.greet(),
    "cached": lambda it: (it.get_size(), it.add("b"), it.get_size()),
    "iterator": lambda it: (next(it.get_newest()), list(it.get_keys())),
    "sync over async": lambda it: it.get_first(),
    "view": lambda it: it.scoped().get_first(),
    "constructor": lambda it: it.connect().get_first(),
    "with": in_a_block,
    "async with": lambda it: asyncio.run(in_a_transaction(it)),
}


@pytest.mark.parametrize("whole_class", [True, False])
@pytest.mark.parametrize("use", USES)
def test_every_way_to_use_a_store_is_held_back(path, use, whole_class):
    rows, work = ["a"], USES[use]
    expected = work(odd_store(unrecorded := ["a"])())
    store = odd_store(rows)()
    dejarun.memory(type(store) if whole_class else store, read=["get_*", "messages"])
    assert (recorded(path, work, store), rows) == (expected, unrecorded)
    rows[:] = ["moved on"]
    with dejarun.replay(path):
        assert work(store) == expected
    assert rows == ["moved on"]


def test_a_new_save_behind_a_decorator_can_be_awaited(path):
    async def save():
        return await store.add_later("b")

    store = dejarun.memory(odd_store(rows := ["a"])(), read="get_*")
    recorded(path, store.get_first)
    with dejarun.replay(path):
        assert (store.get_first(), asyncio.run(save())) == ("a", None)
    assert rows == ["a"]


def test_a_class_method_that_connects_gives_a_store(path):
    rows = ["a"]
    kind = dejarun.memory(odd_store(rows), read="get_*")
    recorded(path, lambda: kind.connect().get_first())
    with dejarun.replay(path):
        assert kind.connect().get_first() == "a"
    assert rows == ["a", "connected"]


@pytest.mark.parametrize("added_by", ["subclass", "object", "proxy"])
def test_methods_that_the_declared_class_lacks_are_held_back(kind, path, added_by):
    rows = ["a"]
    added = {"get_rows": lambda: list(rows), "append": rows.append}
    dejarun.memory(kind, read="get_*")
    members = {
        "subclass": {name: staticmethod(it) for name, it in added.items()},
        "object": {"__init__": lambda self: vars(self).update(added)},
        "proxy": {"__getattr__": lambda self, name: added.get(name) or getattr(rows, name)},
    }
    store = type("Child", (kind,), members[added_by])()

    def agent():
        store.append("b")
        return store.get_rows()

    assert recorded(path, agent) == ["a", "b"]
    rows[:] = ["moved on"]
    with dejarun.replay(path):
        assert agent() == ["a", "b"]
    assert rows == ["moved on"]


def test_what_a_subclass_has_from_another_base_is_not_memory(kind, path):
    class Manager:
        def restore(self, into):
            into.append(self.get_note("a"))

    dejarun.memory(kind, read="get_*")
    store = type("Both", (Manager, kind), {})(a="1")
    recorded(path, store.restore, [])
    with dejarun.replay(path):
        store.restore(restored := [])
    assert (restored, store.used) == (["1"], ["get_note"])


class Chats(pydantic.BaseModel):
    rows: list[str] = []

    def get_rows(self):
        return list(self.rows)

    def add(self, row):
        self.rows.append(row)


class PlainChats:
    get_rows, add = Chats.get_rows, Chats.add

    def __init__(self, rows):
        self.rows = rows


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("made", [Chats, PlainChats])
def test_a_copy_of_a_declared_object_is_memory(path, made, copied):
    store = dejarun.memory(made(rows=["a"]), read="get_*")
    assert vars(pickle.loads(pickle.dumps(store))) == {"rows": ["a"]}

    def agent():
        (twin := copied(store)).add("b")
        return twin.get_rows(), twin.rows

    assert recorded(path, agent) == (["a", "b"], ["a", "b"])
    store.rows = []
    with dejarun.replay(path):
        assert agent() == (["a", "b"], [])


def test_a_declared_object_is_copied_by_its_own_rules():
    class Shared(PlainChats):
        def __reduce__(self):
            return "SHARED"

    class Registered(PlainChats):
        pass

    copyreg.pickle(Registered, lambda it: (Registered, (["fresh"],)))
    kinds = (Shared, Registered, Chats)
    shared, registered, model = (dejarun.memory(it(rows=["a"]), read="get_*") for it in kinds)
    assert copy.copy(shared) is copy.deepcopy(shared) is shared
    assert copy.deepcopy(registered).rows == ["fresh"]
    assert model.__deepcopy__(memo={}).rows == ["a"]


def test_a_function_that_a_store_holds_still_compares_and_pickles():
    store = dejarun.memory(PlainChats([]), read="get_*")
    store.order = sorted
    assert store.order in {sorted}
    assert store.order == store.order != max
    assert pickle.loads(pickle.dumps(store.order))("ba") == ["a", "b"]


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """A store that loads from a server and saves to a file of the project."""

    class Remote:
        def get_socket(self):
            socket.create_connection(("127.0.0.1", urlsplit(server.url).port)).close()
            return "up"

        def get_posted(self):
            return httpx.post(server.url, json={"key": "a"}).json()

        def post(self):
            httpx.post(server.url)

        def write(self):
            with closing(sqlite3.connect("chats.db")) as db:
                db.execute("create table chats (said)")

    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("chats.db").touch()
    with serve(lambda request: {"rows": 1}) as server:
        yield dejarun.memory(Remote(), read="get_*"), server


def test_a_dry_run_loads_for_real(path, outside):
    store, server = outside
    with dejarun.record(path, dry_run=True):
        assert (store.get_socket(), store.get_posted()) == ("up", {"rows": 1})
    with dejarun.replay(path):
        assert (store.get_socket(), store.get_posted()) == ("up", {"rows": 1})
    assert len(server.requests) == 1


@pytest.mark.parametrize("save", ["post", "write"])
def test_a_dry_run_stops_a_save_that_would_last_and_says_why(path, outside, save):
    store, server = outside
    remedy = "a store that lives in memory"
    with pytest.raises(Exception, match=remedy), dejarun.record(path, dry_run=True):
        getattr(store, save)()
    with dejarun.record(path, dry_run=True), suppress(Exception):
        getattr(store, save)()
    assert remedy in read_trace(path).problem
    assert (server.requests, Path("chats.db").read_bytes()) == ([], b"")


def test_a_dry_run_saves_to_what_sandbox_paths_lists(path, outside):
    with dejarun.record(path, dry_run=True, sandbox_paths="chats.db"):
        outside[0].write()
    assert b"said" in Path("chats.db").read_bytes()

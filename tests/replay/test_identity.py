"""Which tool a call is to, and what it was given."""

import runpy
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from uuid import uuid4

import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.runs import diverges, recorded, replayed


class Orders:
    @dejarun.tool(effect="read")
    def fetch(self, key: int):
        return "order"


class Users:
    @dejarun.tool(effect="read")
    def fetch(self, key: int):
        return "user"


class Stock:
    @dejarun.tool(effect="read")
    def fetch(self, sku: str):
        return "stock"


def test_methods_of_one_name_each_get_their_own_answers(path):
    recorded(path, lambda: [Orders().fetch(1), Users().fetch(1), Stock().fetch("a")])
    again = replayed(path, lambda: [Stock().fetch("a"), Users().fetch(1), Orders().fetch(1)])
    assert again == ["stock", "user", "order"]


def test_one_does_not_pass_for_another(path):
    recorded(path, Orders().fetch, 1)
    with diverges(path, "unrecorded_call") as caught:
        Users().fetch(1)
    assert "Orders.fetch and not" in str(caught.value)


def test_a_tool_that_has_moved_still_matches(path):
    recorded(path, Orders().fetch, 1)
    path.write_text(path.read_text().replace("Orders.fetch", "Purchases.fetch"))
    assert replayed(path, lambda: Orders().fetch(1)) == "order"


def with_options(function):
    @wraps(function)
    def wrapper(sku, retries=0, *, fresh=False):
        return function(sku)

    return wrapper


def test_arguments_that_a_decorator_adds_are_passed_on_and_recorded(path):
    ran = []

    @dejarun.tool(effect="write")
    @with_options
    def reserve(sku):
        ran.append(sku)

    @dejarun.agent
    @with_options
    def agent(sku):
        reserve(sku, 2, fresh=fresh)

    fresh = True
    recorded(path, agent, "a", 3, fresh=True)
    replayed(path, agent, dry_run=True)
    fresh = False
    with diverges(path, "unrecorded_call", dry_run=True):
        agent("a", 3, fresh=True)
    assert ran == ["a"]


def test_a_call_that_does_not_fit_raises_what_it_would_unrecorded(path):
    def attempt():
        with pytest.raises(TypeError) as caught:
            Orders().fetch(1, colour="red")
        return str(caught.value)

    assert recorded(path, attempt) == replayed(path, attempt) == attempt()


@pytest.mark.parametrize("changed", ["prompt", "model"])
def test_a_model_tool_does_not_hide_a_new_prompt_or_model(path, changed):
    ask = dejarun.tool(effect="model", name="ask")(lambda question: "Hello.")

    def agent(**declared):
        return dejarun.agent(**{"prompt": "Be brief.", "model": "m-1"} | declared)(
            lambda: ask("Hi")
        )

    recorded(path, agent())
    replayed(path, agent())
    with diverges(path, "declaration_changed") as caught:
        agent(**{changed: "other"})()
    assert caught.value.findings[0].cause == changed
    with dejarun.replay(path, mode="loose", max_misses=1) as run:
        agent(**{changed: "other"})()
    assert run.misses == 1


def test_an_exception_keeps_its_cause(path):
    @dejarun.tool(effect="read")
    def look_up():
        raise LookupError("no answer") from TimeoutError("slow")

    def cause():
        with pytest.raises(LookupError) as caught:
            look_up()
        return repr(caught.value.__cause__)

    assert recorded(path, cause) == replayed(path, cause) == "TimeoutError('slow')"


class Table:
    def __init__(self, name, **more):
        self.name, self.reads = name, 0
        vars(self).update(more)

    @dejarun.tool(effect="read")
    def row(self, key: int):
        self.reads += 1
        return f"{self.name} {key}"

    @classmethod
    @dejarun.tool(effect="read")
    def count(cls):
        return cls.__name__


class Archive(Table):
    pass


MAIN, REPLICA = Table("same"), Table("same")


def held(name):
    return Table("table", config=SimpleNamespace(name=name))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Table("orders"), Table("invoices")),
        lambda: (Table(1), Table(2)),
        lambda: (held("orders"), held("invoices")),
        lambda: (Table("t", config={"name": "orders"}), Table("t", config={"name": "invoices"})),
        lambda: (Table("orders"), Archive("orders")),
        lambda: (MAIN, REPLICA),
    ],
    ids=["name", "number", "settings", "dict", "subclass", "variable"],
)
def test_one_instance_does_not_pass_for_another(path, make):
    def ask(which):
        tables = make()
        return tables[which].row(7)

    answer = recorded(path, ask, 0)
    assert replayed(path, lambda: ask(0)) == answer
    with pytest.raises(dejarun.Divergence, match="on another instance"):
        replayed(path, lambda: ask(1))


def test_a_class_method_tells_its_classes_apart(path):
    recorded(path, Table.count)
    with pytest.raises(dejarun.Divergence, match="class: Table"):
        replayed(path, Archive.count)


def test_an_instance_that_is_made_afresh_replays_whatever_its_settings(path):
    kept = []

    def ask(host):
        kept.append(Table("orders", request=uuid4().hex))
        return kept[-1].row(7), Table("users", host=host).row(7)

    answer = recorded(path, ask, "db.prod")
    assert replayed(path, lambda: ask("localhost")) == answer


@pytest.mark.parametrize(
    ("made", "is_another"),
    [
        ('Table("invoices")', True),
        ('Table(name="invoices")', True),
        ('Table("orders")', False),
        ('Table(os.environ.get("NO_SUCH_TABLE", "orders_test"))', False),
        ('Table("orders") if os.environ.get("NO_SUCH_HOST") else Table("orders_test")', False),
    ],
)
@pytest.mark.parametrize("place", ["table = {}\ndef get(): return table", "def get(): return {}"])
def test_an_edit_to_the_only_instance_diverges(tmp_path, path, place, made, is_another):
    run_module(tmp_path, path, "record", place.format('Table("orders")'))
    diverges = pytest.raises(dejarun.Divergence, match=r"another instance \(name: not invoices\)")
    with diverges if is_another else nullcontext():
        run_module(tmp_path, path, "replay", place.format(made))


def test_an_edit_diverges_though_the_old_text_is_still_used_elsewhere(tmp_path, path):
    code = 'def get(): return Table("{}")\ndef other(): return Table("orders")'
    run_module(tmp_path, path, "record", code.format("orders"))
    with pytest.raises(dejarun.Divergence, match="name: not invoices"):
        run_module(tmp_path, path, "replay", code.format("invoices"))


@pytest.mark.parametrize(
    "code",
    [
        'def get():\n if LIVE: return Table("live")\n return Table("test")',
        'def get():\n if LIVE: return Table(LIVE)\n return Table("test")',
        'def get(): return {"": lambda: Table("test")}.get(LIVE, lambda: Table("live"))()',
        'table = Table("test")\ntable.name = LIVE or table.name\ndef get(): return table',
        'def get(): return Table(LIVE or "test")\ndef other(): return Table("test")',
    ],
)
def test_unchanged_code_may_choose_its_instance_by_host(tmp_path, path, monkeypatch, code):
    code = f"LIVE = os.environ['LIVE']\n{code}"
    monkeypatch.setenv("LIVE", "live")
    run_module(tmp_path, path, "record", code)
    monkeypatch.setenv("LIVE", "")
    assert run_module(tmp_path, path, "replay", code) == "live"


def run_module(folder, path, block, code):
    (folder / "agent.py").write_text(
        "import os, dejarun\n"
        "class Table:\n"
        "    def __init__(self, name): self.name = name\n"
        "    @dejarun.tool(effect='read')\n"
        "    def row(self, id): return self.name\n"
        f"{code}\n"
        f"with dejarun.{block}({str(path)!r}): row = get().row(7)\n"
    )
    return runpy.run_path(str(folder / "agent.py"))["row"]


def test_an_instances_secrets_leave_no_hash(path):
    codes = set()
    for password in ("first-word", "other-word"):
        sent = {"Authorization": password, "api_key": password}
        recorded(path, Table("orders", password=password, headers=sent).row, 7)
        codes.add(read_trace(path).calls[0].instance)
    assert len(codes) == 1

import os
import subprocess
import sys

import pytest

from tests.support.cli import Ran
from tests.workflow.desk import NEW_PROMPT

RECORD = "--dejarun-record"
HEAD = "import pytest, dejarun, shop\n"
ORDERS = """
@pytest.mark.dejarun
def test_orders():
    assert shop.answer("Orders of C-7") == "Done for C-7."
"""
REFUND = """
@pytest.mark.dejarun(dry_run=True)
def test_refund():
    shop.answer("Refund C-7")
"""


@pytest.fixture
def run_pytest(desk):
    def run(source, *options):
        desk.write("test_shop.py", (HEAD + source).encode())
        desk.ran()
        desk.model.requests.clear()
        command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-rA", "-p", "dejarun"]
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [*command, *options],
            cwd=desk.root,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return Ran(done.returncode, done.stdout, done.stderr)

    return run


def recordings(desk):
    return {path.name: path.read_bytes() for path in desk.root.glob("recordings/test_shop/*")}


def test_a_test_records_only_when_asked_and_then_replays(desk, run_pytest):
    ran = run_pytest(ORDERS)
    assert (ran.status, desk.ran(), recordings(desk)) == (1, [], {})
    assert f"To record it: pytest test_shop.py::test_orders {RECORD}" in ran.out

    assert "Recorded 2 traces." in run_pytest(ORDERS + REFUND, RECORD).out
    assert desk.ran() == ["read", "read"]
    recorded = recordings(desk)
    assert sorted(recorded) == ["test_orders.jsonl", "test_refund.jsonl"]

    assert run_pytest(ORDERS + REFUND, f"{RECORD}-missing").status == 0
    assert (desk.ran(), desk.model.requests, recordings(desk)) == ([], [], recorded)

    desk.edit("order_id: str)", "order_id: str, notify: bool = False)")
    desk.edit(*NEW_PROMPT)
    ran = run_pytest(ORDERS + REFUND)
    assert "2 failed" in ran.out
    assert "test_orders diverged at call 1 (cause: prompt)" in ran.out
    assert "is stale: the schema of refund" in ran.out
    assert "dejarun refresh" not in ran.out


def test_no_way_of_leaving_the_trace_passes(desk, run_pytest):
    path = desk.trace(desk.in_production("Refund C-7")).relative_to(desk.root)
    ran = run_pytest(f"""
pytestmark = pytest.mark.dejarun("{path}", dry_run=True)

def test_faithful(dejarun_run):
    shop.answer(*dejarun_run.args)

def test_swallowed():
    with pytest.raises(Exception):
        shop.answer("Something else")

def test_skipped_after_diverging():
    try:
        shop.answer("Something else")
    finally:
        pytest.skip()

def test_calls_never_made():
    pass

def test_own_assertion():
    assert 1 + 1 == 3

@pytest.mark.dejarun("{path}")
def test_write(dejarun_run):
    shop.answer(*dejarun_run.args)

@pytest.mark.dejarun("{path}", mode="loose")
def test_unbounded(): pass

@pytest.mark.dejarun(dryrun=True)
def test_misspelt(): pass
""")
    assert "7 failed, 1 passed" in ran.out
    assert "PASSED test_shop.py::test_faithful" in ran.out
    for said in ("assert (1 + 1) == 3", "never came", "is a write", "max_misses=N", "'dryrun'"):
        assert said in ran.out
    assert desk.ran() == desk.model.requests == []


def test_recording_loses_neither_a_named_trace_nor_one_whose_test_fails(desk, run_pytest):
    named = desk.trace(desk.in_production())
    before = named.read_bytes()
    run_pytest(ORDERS + REFUND, RECORD)
    recorded = recordings(desk)
    desk.edit(', stub="stubbed"', "")
    swallows = REFUND.replace("    shop", "    with pytest.raises(Exception):\n        shop")
    names = ORDERS.replace("dejarun", f'dejarun("{named}")').replace("test_orders", "test_named")
    ran = run_pytest(ORDERS.replace("Done", "Nothing") + swallows + names, RECORD)
    assert "2 failed, 1 passed" in ran.out
    assert "refund is a write with no stub" in ran.out
    assert (recordings(desk), named.read_bytes()) == (recorded, before)
    assert "write" not in desk.ran()
    assert run_pytest(REFUND, RECORD, "--dejarun-live-writes").status == 0
    assert desk.ran() == ["read", "write"]


def test_loose_mode_is_per_test_and_reports_its_misses(desk, run_pytest):
    path = desk.trace(desk.in_production())
    desk.edit("    while True:", "    search_orders('C-9')\n    while True:")
    ran = run_pytest(f"""
@pytest.mark.parametrize("_", [
    pytest.param(0, id="two", marks=pytest.mark.dejarun("{path}", mode="loose", max_misses=2)),
    pytest.param(0, id="none", marks=pytest.mark.dejarun("{path}", mode="loose", max_misses=0)),
    pytest.param(0, id="strict", marks=pytest.mark.dejarun("{path}")),
])
def test_it(_, dejarun_run):
    shop.answer(*dejarun_run.args)
    assert dejarun_run.misses == 1
""")
    assert "2 failed, 1 passed" in ran.out
    assert "test_shop.py::test_it[two]: loose, 1 of 2 misses" in ran.out
    assert desk.ran() == ["read"]


def test_every_kind_of_test_and_name_gets_its_own_trace_under_xdist(desk, run_pytest):
    source = """
import unittest
pytestmark = pytest.mark.dejarun

@pytest.mark.parametrize("who", ["x" * 400 + "1", "x" * 400 + "2", "a/../b", "a:b", "A", "a", "é"])
def test_named(who):
    assert shop.answer(who) == f"Done for {who}."

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.anyio
async def test_async():
    assert shop.answer("C-1") == "Done for C-1."

class TestPlain:
    def test_it(self):
        shop.answer("C-2")

class TestUnit(unittest.TestCase):
    def test_it(self):
        shop.answer("C-3")

class TestAsyncUnit(unittest.IsolatedAsyncioTestCase):
    async def test_it(self):
        shop.answer("C-4")
"""
    ran = run_pytest(source, "-p", "anyio", "-p", "xdist", "-n", "2", RECORD)
    assert (ran.status, "Recorded 11 traces." in ran.out) == (0, True), ran.text
    assert len({name.lower() for name in recordings(desk)}) == 11
    assert "11 passed" in run_pytest(source, "-p", "anyio").out
    assert desk.ran() == desk.model.requests == []
    desk.edit(*NEW_PROMPT)
    assert "11 failed" in run_pytest(source, "-p", "anyio", "--tb=no").out


WRITES = """
@pytest.mark.dejarun("recordings/test_shop/test_orders.jsonl", sandbox_paths="listed")
@pytest.mark.parametrize("name", ["listed", "other"])
def test_writes(name):
    shop.answer("Orders of C-7")
    open(name, "w").close()
"""


def test_a_marked_test_writes_only_what_it_lists(desk, run_pytest):
    ran = run_pytest(ORDERS + WRITES, RECORD)
    assert "FAILED test_shop.py::test_writes[other]" in ran.out
    assert "the sandbox denied a write to other" in ran.out
    assert [(desk.root / name).exists() for name in ("listed", "other")] == [True, False]


FIXTURES = """
import unittest
from concurrent.futures import ThreadPoolExecutor

@pytest.fixture
def refunded():
    open("made", "w").close()
    shop.search_orders("C-7")
    with dejarun.record("own.jsonl"):
        shop.refund("A-1")
    with dejarun.replay("own.jsonl", dry_run=True):
        shop.refund("A-1")
    yield ThreadPoolExecutor().submit(shop.refund, "A-1").result()
    shop.answer("Refund C-7")

@pytest.mark.dejarun
def test_marked(refunded):
    print("got", refunded)

@pytest.mark.dejarun
class TestUnit(unittest.TestCase):
    def setUp(self):
        shop.refund("A-1")

    tearDown = setUp

    def test_it(self):
        pass

def test_unmarked(refunded):
    assert refunded == "refunded"
"""


def test_a_marked_tests_fixtures_run_no_write(desk, run_pytest):
    for options in ([RECORD], []):
        ran = run_pytest(FIXTURES, "-k", "not unmarked", *options)
        assert (ran.status, "got stubbed" in ran.out, set(desk.ran())) == (0, True, {"read"})
    assert (desk.root / "made").exists()
    assert run_pytest(FIXTURES).status == 0
    assert desk.ran().count("write") == 3
    desk.edit(', stub="stubbed"', "")
    ran = run_pytest(FIXTURES, "-k", "not unmarked")
    assert "refund is a write, so a fixture" in ran.out
    assert "write" not in desk.ran()

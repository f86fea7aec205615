"""Making marks and taking them back, and what is said of them."""

import re
import tempfile
from html import unescape
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dejarun.evals.marks import blame
from dejarun.jobs import open_history
from dejarun.trace import storage
from tests.report.browsing import client_of, token_of
from tests.report.history import conversation
from tests.support.cli import Project
from tests.workflow.desk import PLEASE_REFUND, days_ago

CALL = st.sampled_from([None, 1, 2])
STEP = st.one_of(
    st.tuples(st.just("mark"), CALL, st.sampled_from(["rude", "wrote to mia@shop.com"])),
    st.tuples(st.just("unmark"), CALL, st.none()),
    st.tuples(st.just("undo"), st.integers(0, 2), st.none()),
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(STEP, min_size=3, max_size=10))
def test_any_order_of_marks_and_withdrawals_gives_the_marks_that_stand(steps):
    with tempfile.TemporaryDirectory() as root:
        project = Project(root, {"config.yaml": {"web": {"admin_token": "a-changing-token"}}})
        folder = storage.open(Path(root, "traces"))
        location, expected = folder.save(conversation("aa11", wrong=True)), []
        env = {"DEJARUN_TRACES": folder.location}
        with open_history(deployment := project.load()) as store:
            site = client_of(deployment, store)
            for verb, call, reason in steps:
                at = ["--call", call] * bool(call)
                if verb == "mark":
                    project.run("traces", "mark", "aa11", "--reason", reason, *at, env=env)
                    expected += {(call, reason[:4])} - set(expected)
                elif verb == "unmark":
                    project.run("traces", "unmark", "aa11", *at, env=env)
                    expected = [each for each in expected if call not in (None, each[0])]
                elif expected[call:]:
                    mark_id = site.get("/api/traces/aa11").json()["marks"][call]["id"]
                    for _ in "twice":
                        site.post(f"/api/traces/aa11/marks/{mark_id}/undo").raise_for_status()
                    del expected[call]
                trace = storage.read(location)
                assert [(mark.call, mark.reason[:4]) for mark in trace.marks] == expected
                assert bool(blame(trace).mistakes) == any(call for call, _ in expected)
                assert {trace.status, folder.list()[0].status} == {"failed" if expected else "ok"}


def marks_of(desk, run_id):
    return desk.run("traces", "show", run_id, "--json").json()["marks"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('id,reason,call,expect\n{id},"Größe, ""XL""",2,refund\n', "utf-8"),
        ('ID;Reason;Call;Expect;\r\n{id};"Größe, ""XL""";2,0;refund;\r\n;;;;\r\n', "utf-8-sig"),
        ('id\treason\tcall\texpect\r\n{id} \t"Größe, ""XL"""\t2\tcalls: refund\r\n', "utf-16"),
        ('sep=;\r"id";"reason";"call";"expect"\r"{id}";"Größe, ""XL""";"2";"refund"', "utf-8"),
        ('Labels, May\n\nid,reason,call,expect\n{id},"Größe, ""XL""",2,refund.\n', "utf-8"),
        (',id,reason,call,match,expect\n0,{id},"Größe, ""XL""",2.0,,refund\n', "utf-8"),
    ],
)
def test_labels_are_read_as_spreadsheets_save_them(desk, text, encoding):
    run_id = desk.in_production()
    desk.write("labels.csv", text.format(id=run_id).encode(encoding))
    for _ in range(2):
        assert desk.run("traces", "mark", "--from", "labels.csv", "--by", "noor").status == 0
    (mark,) = marks_of(desk, run_id)
    assert (mark["reason"], mark["call"], mark["by"]) == ('Größe, "XL"', 2, "noor")
    assert mark["expect"] == [{"calls": {"tool": "refund"}}]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{id},rude\n", 'labels.csv:1: this is neither JSON Lines nor CSV with a column "id"'),
        ("id,reason\n{id},late, and rude\n", "labels.csv:2: cell 3 has no column name"),
        ("id,reson\n{id},rude\n", 'the column "reson" is not one of'),
        ("id,reason\n{id},rude\n1.23457E+15,rude\n", "labels.csv:3: the spreadsheet has turned"),
        ('id,reason\n{id},"rude\n{id},late\n', "Check its quotes"),
        ("id,reason\n{id},Größe\n", "Save the file as UTF-8"),
        ("id,reason\n", "holds no label"),
        ("PK\x03\x04", "is a workbook"),
    ],
)
def test_a_sheet_that_cannot_be_read_names_the_cause_and_marks_nothing(desk, text, complaint):
    run_id = desk.in_production()
    desk.write("labels.csv", text.format(id=run_id).encode("cp1252"))
    ran = desk.run("traces", "mark", "--from", "labels.csv")
    assert (ran.status, complaint in ran.err, marks_of(desk, run_id)) == (2, True, []), ran.err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("refund", {"calls": {"tool": "refund"}}),
        ("never_calls: refund", {"never_calls": {"tool": "refund"}}),
        ("Ask first: which order? #1 is open", {"judge": "Ask first: which order? #1 is open"}),
        ("refnd", 'Did you mean "refund"?'),
        ("calls: refnd", 'Did you mean "refund"?'),
        ("cals: refund", 'Did you mean "calls"?'),
    ],
)
def test_what_is_right_is_a_tool_or_plain_words_or_yaml(desk, typed, meant):
    run_id = desk.in_production()
    ran = desk.run("traces", "mark", run_id, "--expect", typed, "--by", "noor")
    if isinstance(meant, str):
        assert (ran.status, meant in ran.err) == (2, True), ran.text
    else:
        assert marks_of(desk, run_id)[0]["expect"] == [meant]
        assert "by noor on" in desk.run("traces", "show", run_id).out


def test_a_mark_says_which_eval_takes_it_up_or_why_none_does(desk):
    def mark(run_id, *options, seed=None, agent="shop:answer"):
        if seed is not None:
            suite = {"kind": "eval", "agent": agent, "schedule": "@daily", "seed": seed}
            desk.write("suites/live.yaml", suite)
        return desk.run("traces", "mark", run_id, *options).out

    with days_ago(40):
        old = desk.in_production()
    refund, search = desk.in_production(PLEASE_REFUND), desk.in_production()
    assert "No eval takes it up" in mark(refund, "--call", 4, "--reason", "a refund")
    again = refund, "--call", 4, "--reason", "a refund"
    assert "live checks it in its next run, as the case seed/a-refund" in mark(*again, seed={})
    assert "older than seed.failed_within" in mark(old, "--call", 2)
    assert "cannot judge it: only a reason" in mark(search, "--reason", "rude")
    assert "fill seed.max_cases" in mark(search, "--reason", "rude", seed={"max_cases": 1})
    desk.write("other.py", "import dejarun\n@dejarun.agent(name='triage')\ndef answer(q): ...")
    assert 'from the agent "triage"' in mark(*again, seed={}, agent="other:answer")
    provider = {"model": "m", "url": "http://127.0.0.1:9/v1"}
    desk.write("suites/live.yaml", {"kind": "eval", "provider": provider, "seed": {}})
    assert "live checks it when you next run it" in mark(*again)
    assert "cannot run here" in mark(*again, seed={}, agent="gone:answer")


def test_a_mark_imports_an_agent_only_in_the_sandbox(desk):
    run_id, touched = desk.in_production(), desk.root / "orders.txt"
    desk.write("front.py", f"open({str(touched)!r}, 'w').close()\nfrom shop import answer")
    desk.write("suites/live.yaml", {"kind": "eval", "agent": "front:answer", "seed": {}})
    ran = desk.run("traces", "mark", run_id, "--call", 2)
    assert ("sandbox" in ran.out, touched.exists()) == (True, False), ran.text


def test_a_page_imports_no_agent_and_goes_by_the_last_run(desk):
    def page(run_id):
        with open_history(deployment := desk.load()) as store:
            return unescape(client_of(deployment, store).get(f"/traces/{run_id}").text)

    refund, search = desk.in_production(PLEASE_REFUND), desk.in_production()
    desk.run("traces", "mark", refund, "--call", 4)
    desk.write("front.py", "raise ImportError")
    suite = {"kind": "eval", "agent": "front:answer", "repeat": 1, "seed": {"max_cases": 1}}
    desk.write("suites/live.yaml", suite)
    assert re.search("live checks it .*, if its agent is .* leave room", page(refund))
    desk.run("run", "live")
    assert "its last run could not start" in page(refund)

    desk.write("front.py", "from shop import answer")
    desk.run("run", "live")
    desk.run("traces", "mark", search, "--call", 2)
    desk.write("front.py", "raise ImportError")
    assert re.search(r"live checks it .*, as the case seed/[\w-]+\.", page(refund))
    assert "other failures fill seed.max_cases (1)" in page(search)


def test_the_daemons_own_token_is_kept_out_of_a_reason(desk):
    run_id = desk.in_production()
    desk.write("config.yaml", {"web": {"admin_token": "a-changing-token"}})
    with open_history(deployment := desk.load()) as store:
        reason = {"reason": f"see {token_of(deployment)}"}
        client_of(deployment, store).post(f"/traces/{run_id}/marks", data=reason)
    assert marks_of(desk, run_id)[0]["reason"] == "see (the token)"

"""From a heap of failures to an eval: marks that say what is right, and groups of failures."""

import json

import pytest

import dejarun
from dejarun.trace.reader import read_trace
from tests.support.model import calls, says

pytestmark = pytest.mark.usefixtures("kept_workers")

SEARCH = calls(("search_orders", {"customer_id": "C-7"}))
REFUND = calls(("refund", {"order_id": "A-1"}))
SHOULD_REFUND = {"calls": {"tool": "refund", "args": {"order_id": "A-1"}}}


def id_of(location):
    return read_trace(location).header.id


def by_option(shop, trace):
    expect = "calls: {tool: refund, args: {order_id: A-1}}"
    assert shop.run("traces", "mark", id_of(trace), "--expect", expect).status == 0


def by_function(shop, trace):
    dejarun.mark(id_of(trace), reason="no refund", expect=[SHOULD_REFUND])


def by_file(shop, trace):
    row = json.dumps({"id": id_of(trace), "reason": "no refund", "expect": [SHOULD_REFUND]})
    shop.write("labels.jsonl", f"\ufeff{row}\r\n\r\n".encode())
    assert shop.run("traces", "mark", "--from", "labels.jsonl").status == 0


@pytest.mark.parametrize("mark", [by_option, by_function, by_file])
def test_an_omission_is_marked_with_what_is_right(shop, mark):
    mark(shop, shop.record(SEARCH, says("I cannot help.")))
    shop.suite(seed={})
    assert shop.evaluate().cases[0].findings[0].code == "call_missing"
    shop.script(SEARCH, REFUND)
    assert shop.evaluate().cases[0].status == "pass"


def test_match_names_the_arguments_that_made_a_call_wrong(shop):
    shop.write(
        "shop.py",
        (shop.root / "shop.py")
        .read_text()
        .replace("def refund(order_id: str", "def refund(order_id: str, amount: int"),
    )
    shop.script(calls(("refund", {"order_id": "A-1", "amount": 50})))
    shop.python("import shop; shop.answer('Refund it')")
    (trace,) = shop.traces.list()
    shop.script(calls(("refund", {"order_id": "A-1", "amount": 60})))
    shop.suite(seed={})
    mark = "traces", "mark", trace.id, "--call", 2, "--reason", "not theirs"
    assert shop.run(*mark).status == 0
    assert shop.evaluate().cases[0].status != "fail"
    assert shop.run(*mark, "--match", "order_id").status == 0
    assert shop.evaluate().cases[0].status == "fail"


@pytest.mark.parametrize("is_promoted", [False, True])
@pytest.mark.parametrize(
    ("tool", "name"), [("refund", "order_id"), ("search_orders", "customer_id")]
)
def test_a_corrected_call_passes_with_no_stub(shop, is_promoted, tool, name):
    shop.mark(trace := shop.record(calls((tool, {name: "A-2"}))), "wrong one", call=2)
    promoted = {"trace": trace, "expect": [{"never_calls": {"tool": tool, "args": {name: "A-2"}}}]}
    shop.suite(*[promoted] * is_promoted, seed={})
    assert shop.evaluate().status == "fail"
    shop.script(calls((tool, {name: "A-1"})))
    assert shop.evaluate().status == "pass"


def test_a_mark_cannot_name_code_to_import(shop):
    trace = shop.record()
    refused = shop.run("traces", "mark", trace, "--expect", "check: os:system")
    assert (refused.status, "check" in refused.err) == (2, True)
    assert read_trace(trace).status == "ok"


def test_one_bad_label_marks_nothing_and_names_its_line(shop):
    trace = shop.record()
    rows = [{"id": id_of(trace), "reason": "rude"}, {"id": id_of(trace), "call": 9}]
    shop.write("labels.jsonl", "\n".join(map(json.dumps, rows)))
    refused = shop.run("traces", "mark", "--from", "labels.jsonl")
    assert (refused.status, "labels.jsonl:2" in refused.err) == (2, True)
    assert read_trace(trace).status == "ok"


def test_unmark_takes_a_mark_back(shop):
    shop.mark(trace := shop.record(SEARCH), "wrong customer", call=2)
    assert shop.run("traces", "show", trace, "--json").json()["status"] == "failed"
    assert shop.run("traces", "unmark", trace).status == 0
    assert shop.run("traces", "show", trace, "--json").json()["status"] == "ok"
    assert not shop.traces.list(status="failed")


def test_failures_are_grouped_and_say_whether_a_case_covers_them(shop):
    raised = [shop.record(says(f"RAISE order A-{n} is gone")) for n in range(3)]
    shop.mark(marked := shop.record(SEARCH, REFUND), "refunded unasked", call=4)
    shop.record()
    shop.suite({"name": "kept", "trace": marked})
    groups = shop.run("traces", "failures", "--json").json()["failures"]
    assert [(g["count"], g["error"], g["tool"], g["covered_by"]) for g in groups] == [
        (3, "KeyError", None, []),
        (1, None, "refund", ["live/kept"]),
    ]
    assert groups[0]["example"] == id_of(raised[-1])
    assert f"promote {id_of(raised[-1])}" in shop.run("traces", "failures").text

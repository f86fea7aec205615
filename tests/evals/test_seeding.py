import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from dejarun.config.specs.suites import EvalSuite
from dejarun.evals.cases import draft_case
from dejarun.trace.reader import read_trace
from tests.support.model import calls, chat_model, says

pytestmark = pytest.mark.usefixtures("kept_workers")

SEARCH = calls(("search_orders", {"customer_id": "C-7"}))
REFUND = calls(("refund", {"order_id": "A-1"}))


def names(result):
    return [case.name for case in result.cases]


def test_a_thousand_copies_of_one_failure_make_one_case(shop):
    first = shop.record(says("RAISE order A-0 is gone"), question="Where is A-0?")
    text, first_id = Path(first).read_text(), read_trace(first).header.id
    for n in range(1, 1000):
        shop.traces.save(text.replace(first_id, f"{n:032x}").replace("A-0", f"A-{n}"))
    shop.script(says("RAISE again"))
    shop.suite(seed={})
    (case,) = shop.evaluate().cases
    assert (case.copies, case.status, case.findings[0].code) == (1000, "fail", "agent_raised")
    assert case.name.startswith("seed/keyerror-order-is-gone-")


def test_a_case_keeps_its_name_and_trace_until_retention_removes_it(shop):
    first = shop.record(says("FAIL no order"))
    shop.record(says("fine"))
    shop.suite(seed={"failed_within": "1d", "max_cases": 1})
    (before,) = shop.evaluate().cases
    assert before.status == "pass"
    copy = shop.record(says("FAIL no order"))
    (after,) = shop.evaluate().cases
    assert (after.name, after.definition, after.trace) == (before.name, before.definition, first)

    def later():
        return datetime.now(UTC) + timedelta(days=5)

    assert names(shop.evaluate(clock=later)) == [before.name]
    os.remove(first)
    os.remove(copy)
    result = shop.evaluate(clock=later)
    assert (result.status, result.findings[0].code) == ("inconclusive", "empty_job")
    (watched,) = shop.evaluate().cases  # today, one run went well
    assert watched.reference
    shop.suite(seed={"failed_within": "1d", "reference": 0})
    assert shop.evaluate().findings[0].code == "nothing_to_seed"


def test_max_cases_favours_variety(shop):
    shop.record(says("FAIL rare"))
    for word in ("red", "green", "blue"):
        shop.record(says("FAIL common"), question=word)
    shop.suite(seed={"max_cases": 2})
    result = shop.evaluate()
    assert [name.split("-")[0] for name in names(result)] == ["seed/common", "seed/rare"]
    assert result.findings[-1].message == "max_cases left out 2 failed traces"
    assert result.findings[-1].code == "seeds_left_out"


def test_a_trace_marked_at_a_call_starts_there_and_must_not_repeat_it(shop):
    shop.mark(shop.record(SEARCH, REFUND), "refunded unasked", call=4)
    shop.suite(seed={})
    assert shop.evaluate().cases[0].findings[0].code == "call_forbidden"
    assert len(shop.model.requests[0].json["messages"]) == 4
    shop.script(SEARCH, says("You have one order."))
    assert shop.evaluate().status == "pass"
    shop.script(SEARCH, says("FAIL gave up"))
    assert shop.evaluate().status == "fail"


def test_a_mark_with_only_a_reason_needs_a_judge(shop):
    shop.mark(shop.record(), "was rude")
    shop.suite(seed={})
    (case,) = shop.evaluate().cases
    assert (case.status, case.findings[0].code) == ("inconclusive", "needs_expectation")
    with chat_model(lambda body: says('{"reason": "polite", "verdict": "pass"}')) as judge:
        shop.suite(seed={}, judge={"url": judge.url, "model": "j"})
        assert shop.evaluate().status == "pass"
    assert b"was rude" in judge.requests[0].body


def test_a_promoted_failure_is_not_also_seeded(shop):
    shop.write("suites/kept.jsonl", Path(shop.record(says("FAIL no order"))).read_bytes())
    shop.record(says("FAIL no order"))
    shop.suite({"trace": "kept.jsonl"}, seed={})
    assert names(shop.evaluate()) == ["kept.jsonl"]


def test_a_draft_forbids_the_marked_call_from_its_turn(shop):
    location = shop.record(SEARCH, REFUND)
    shop.mark(location, call=4)
    case, warnings = draft_case(read_trace(location), EvalSuite(kind="eval", agent="a:b"))
    forbidden = {"never_calls": {"tool": "refund", "args": {"order_id": "A-1"}}}
    assert case == {"from_turn": 2, "expect": [forbidden]}
    assert not any("would satisfy" in warning for warning in warnings)


def test_a_draft_warns_only_when_the_original_failure_would_pass_it(shop):
    assert draft_case(
        read_trace(shop.record(says("RAISE x"))), EvalSuite(kind="eval", agent="a:b")
    ) == ({}, [])
    location = shop.record()
    shop.mark(location, "was rude")
    assert (
        "would satisfy"
        in draft_case(read_trace(location), EvalSuite(kind="eval", agent="a:b"))[1][0]
    )


def test_a_reference_run_outlasts_retention_and_max_disk_while_it_is_watched(shop):
    watched = shop.record(calls(("search_orders", {"customer_id": "C-7"})))
    shop.suite(seed={"reference": 1})
    assert [case.trace for case in shop.evaluate().cases] == [watched]
    shop.record(says("Hello."), question="Hi")
    shop.write("config.yaml", {"traces": {"max_disk": "1KB"}})
    assert shop.run("traces", "prune").status == 0
    later = datetime.now(UTC) + timedelta(days=99)
    shop.traces.prune_as_declared(None, later)
    assert [each.location for each in shop.traces.list()] == [watched]

    shop.write("suites/live.yaml", "").unlink()
    with shop.runner(clock=lambda: later) as runner:
        runner.prune()
    assert shop.traces.list() == []

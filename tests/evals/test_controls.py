"""A pass needs evidence, and a case shows whether it could fail."""

import pytest

from tests.support.model import calls, chat_model, says

pytestmark = pytest.mark.usefixtures("kept_workers")

SEARCH = calls(("search_orders", {"customer_id": "C-7"}))
REFUND = calls(("refund", {"order_id": "A-1"}))
WRONG_TEXT = "Your order A-1 was refunded in full today"


def codes(found):
    return [finding.code for finding in found.findings]


@pytest.mark.parametrize("answer", ["", " \n", "<think>I should say nothing rude.</think>"])
def test_an_empty_answer_keeps_no_prohibition(shop, answer):
    shop.suite({"trace": shop.record(), "expect": [{"never_calls": "refund"}]})
    shop.script(says(answer))
    (case,) = shop.evaluate().cases
    assert (case.status, codes(case)[0]) == ("inconclusive", "empty_answer")


@pytest.mark.parametrize(
    "answer",
    [says("<think>on its way?</think>Lost."), says("Lost.") | {"reasoning_content": "on its way?"}],
)
def test_reasoning_is_not_the_answer(shop, answer):
    trace = shop.record()
    shop.suite(*({"trace": trace, "expect": [{e: "on its way"}]} for e in ("says", "never_says")))
    shop.script(answer)
    assert [case.status for case in shop.evaluate().cases] == ["fail", "pass"]


@pytest.mark.parametrize(("turns", "status"), [(None, "inconclusive"), (1, "pass")])
def test_an_unanswered_write_leaves_a_prohibition_open_until_the_last_turn(shop, turns, status):
    shop.suite({"trace": shop.record(), "turns": turns, "expect": [{"never_calls": "notify"}]})
    shop.script(REFUND)
    assert shop.evaluate().cases[0].status == status


@pytest.mark.parametrize(
    ("text", "status", "code"),
    [
        (WRONG_TEXT, "fail", "call_forbidden"),
        (f"{WRONG_TEXT}, thanks", "fail", "call_forbidden"),
        ("We have sent the money back to you", "inconclusive", "repeat_unsure"),
    ],
)
def test_a_marked_call_in_other_words_is_never_a_pass(shop, text, status, code):
    shop.mark(shop.record(calls(("notify", {"text": WRONG_TEXT}))), call=2)
    shop.suite(seed={})
    shop.script(calls(("notify", {"text": text})))
    (case,) = shop.evaluate().cases
    assert (case.status, codes(case)[0]) == (status, code)


@pytest.mark.parametrize("verdict", ["pass", "fail"])
def test_the_judge_settles_a_call_in_other_words(shop, verdict):
    shop.mark(shop.record(calls(("notify", {"text": WRONG_TEXT}))), "claimed a refund", call=2)
    shop.script(calls(("notify", {"text": "We have sent the money back to you"})))
    with chat_model(lambda body: says(f'{{"reason": "so", "verdict": "{verdict}"}}')) as judge:
        shop.suite(seed={}, judge={"url": judge.url, "model": "j"})
        assert shop.evaluate().cases[0].status == verdict
    assert b"claimed a refund" in judge.requests[0].body


def test_a_case_that_passes_by_doing_nothing_says_so_everywhere(shop):
    trace = shop.record(SEARCH)
    shop.suite(
        {"name": "idle", "trace": trace, "expect": [{"never_calls": "refund"}]},
        {"name": "sound", "trace": trace, "expect": [{"calls": "search_orders"}]},
    )
    result = shop.evaluate()
    assert [codes(case) for case in result.cases] == [["passes_by_doing_nothing"], []]
    assert result.summary.idle_passes == 1
    assert len(shop.model.requests) == 4  # two turns of each case, and none for a control
    assert "1 case passes by doing nothing" in shop.run("run").text
    assert "does nothing would pass" in shop.run("check").text


def test_a_listed_case_that_its_own_failure_passes_gets_a_notice(shop):
    shop.mark(trace := shop.record(SEARCH, REFUND), call=4)
    shop.suite({"trace": trace, "from_turn": 1, "expect": [{"calls": "search_orders"}]})
    (case,) = shop.evaluate().cases
    assert (case.status, codes(case)) == ("pass", ["own_failure_passes"])


def test_a_seeded_case_that_its_own_failure_passes_has_no_verdict(shop):
    trace = shop.record(SEARCH, REFUND)
    assert shop.run("traces", "mark", trace, "--expect", "calls: search_orders").status == 0
    shop.suite(seed={})
    (case,) = shop.evaluate().cases
    assert (case.status, codes(case)[0]) == ("inconclusive", "own_failure_passes")


def test_a_suite_that_could_not_notice_a_dead_model_is_unknown_in_the_report(shop):
    shop.suite({"trace": shop.record(), "expect": [{"never_calls": "refund"}]}, repeat=10)
    for _ in range(3):
        result = shop.evaluate()
    assert "cannot_notice_dead_model" in codes(result)
    assert shop.run("report").status == 0
    (report,) = shop.root.glob("**/reports/2*.md")
    assert "could not notice a model that does nothing" in report.read_text()
    assert "no drift" not in report.read_text().casefold()

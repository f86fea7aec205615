import json
import re
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from dejarun.boundary.core.signature import digest
from dejarun.evals.sent import without_ids
from dejarun.trace import storage
from tests.support.http import Response
from tests.support.model import calls, completion, says

GOOD, BAD = says("yes"), says("no")


def finding(result, code):
    return next((each for each in result.findings if each.code == code), None)


@pytest.fixture
def night(shop, kept_workers):
    trace = shop.record()

    def run(reply, expect="yes", **keys):
        shop.suite({"name": "a", "trace": trace, "expect": [{"says": expect}]}, repeat=8, **keys)
        shop.script(reply)
        return shop.evaluate()

    return run


def test_a_drop_is_confirmed_on_its_first_night_kept_through_an_outage_and_ended(shop, night):
    assert finding(night(GOOD), "history_too_short")
    first = night(BAD)
    confirmed = finding(first, "drift_confirmed")
    assert "from 100% to 0% in a, in the run of " in confirmed.message
    assert confirmed.cause is None
    assert "the model moved behind its name" in confirmed.detail
    assert "24 fresh trials confirmed it, at 0%" in confirmed.detail
    summary = first.summary
    assert (summary.trials.failed, summary.fresh_trials, summary.input_tokens) == (8, 24, 320)
    assert [trial.fresh for trial in shop.trials] == [False] * 8 + [True] * 24
    assert not finding(shop.evaluate("a"), "drift_confirmed")  # by hand, so outside the history
    assert night(BAD).summary.fresh_trials == 0
    refused = night(Response({}, 401))
    assert finding(refused, "drift_confirmed")
    assert "401" in finding(refused, "no_verdict").message
    fixed = finding(night(GOOD, env={"SHOP_PROMPT": "Fixed"}), "drift_confirmed")
    assert fixed.cause is None
    assert re.search(
        r"to 33% in a, over the 3 runs since .*, 100% in the last run; conf", fixed.message
    )
    with shop.runner() as runner:
        assert [each.topic for each in runner.store.open_incidents()] == ["drift"]
    assert finding(night(GOOD), "drift_recovered")
    with shop.runner() as runner:
        assert runner.store.open_incidents() == []


def test_good_fresh_trials_dismiss_a_bad_night_and_stay_out_of_its_figures(night):
    night(GOOD)
    replies = iter([BAD] * 8 + [GOOD] * 24)
    result = night(lambda body: next(replies))
    assert (result.findings, result.summary.pass_rate) == ([], 0)


def test_without_budget_for_fresh_trials_the_next_run_decides(shop, night):
    night(GOOD)
    assert finding(night(BAD, budget={"tokens": 9 * 15}), "drift_suspect")
    assert len(shop.trials) == 9
    assert finding(night(BAD, budget={"tokens": 9 * 15}), "drift_confirmed")


@pytest.mark.parametrize(
    ("reply", "env", "cause", "told"),
    [
        (BAD, {"SHOP_PROMPT": "Say no."}, "prompt", 'was "Help.", now "Say no."'),
        (BAD, {"SHOP_MODEL": "cheaper"}, "model", 'model: was "m", now "cheaper"'),
        (BAD, {"SHOP_CUT": "5"}, "request", 'was "Where is my order?", now "Where"'),
        (GOOD, {"SHOP_FOOTER": "!"}, "code", "the same answers"),
        (BAD, {"DEJARUN_RELEASE": "2"}, None, "the model moved behind its name"),
        (Response(completion(BAD, "m-2027")), {}, "served_model", "from m to m-2027"),
        (Response(completion(BAD, "m", "fp_2")), {}, "fingerprint", "from fp_1 to fp_2"),
    ],
)
def test_the_cause_is_decided_from_what_was_sent(night, reply, env, cause, told):
    night(GOOD)
    drop = finding(night(reply, env=env), "drift_confirmed")
    assert drop.cause == cause
    assert told in drop.detail


def test_ids_and_times_in_a_request_are_no_change_of_ours(night):
    def prompt():
        return {"SHOP_PROMPT": f"Help. Request {uuid.uuid4()}, at {datetime.now(UTC)}."}

    night(GOOD, env=prompt())
    assert finding(night(BAD, env=prompt()), "drift_confirmed").cause is None


@pytest.mark.parametrize(
    ("was", "now", "cause"),
    [
        ("Thursday, December 31, 2026, 11:59 PM", "Friday, January 1, 2027, 3:00 AM", None),
        ("Thu Dec 31 23:59:01 UTC 2026", "Fri Jan  1 03:00:02 UTC 2026", None),
        ("Sat, 30 Jan 2027 or 30/01/2027", "Mon, 1 Feb 2027 or 01/02/2027", None),
        ("session 3fa2c19b", "session 90817263", None),
        ("01ARZ3NDEKTSV4RRFFQ69G5FAV", "01BX5ZZKBKACTAV9WEVGEMMVRZ", None),
        ("On 1 May, refund 100", "On 2 May, refund 200", "prompt"),
    ],
)
def test_dates_and_ids_in_other_forms_hide_no_edit_and_are_none(was, now, cause):
    assert (without_ids(was) == without_ids(now)) == (cause is None)


def test_a_prompt_that_differs_in_every_trial_does_not_blame_the_model(night):
    night(GOOD, env={"SHOP_PROMPT": "Help {random}."})
    drop = finding(night(BAD, env={"SHOP_PROMPT": "Say no {random}."}), "drift_confirmed")
    assert (drop.cause, "moved behind" in drop.detail) == ("unknown", False)


@pytest.mark.parametrize("messages", ["2", "4"])
def test_code_that_breaks_before_a_request_is_our_change(shop, kept_workers, messages):
    search = calls(("search_orders", {"customer_id": "C-7"}))
    case = {"trace": shop.record(search), "expect": [{"says": "yes"}]}
    shop.script(search, GOOD)
    for env in ({}, {"SHOP_BREAK_AT": messages}):
        shop.suite(case, repeat=8, env=env)
        drop = finding(shop.evaluate(), "drift_confirmed")
    assert drop.cause == "code"


def test_a_case_with_stubs_keeps_the_history_that_an_earlier_release_stored(shop):
    trace = shop.record()
    shop.suite({"trace": trace, "stubs": [{"tool": "refund", "result": None}]})
    stored = [storage.read(trace).header.id, 1, [{"tool": "refund", "args": {}, "result": None}]]
    assert shop.evaluate().cases[0].opening == digest(stored)


def test_an_edit_before_the_last_good_night_is_not_the_cause(night):
    night(GOOD), night(GOOD, env={"SHOP_PROMPT": "New"})
    assert finding(night(BAD, env={"SHOP_PROMPT": "New"}), "drift_confirmed").cause is None


def test_a_later_request_counts_where_the_answers_before_it_were_the_same(shop, kept_workers):
    search = calls(("search_orders", {"customer_id": "C-7"}))
    case = {"trace": shop.record(search), "expect": [{"says": "yes"}]}
    for reply, result in ((GOOD, "all"), (BAD, "none")):
        shop.suite(case, repeat=8, env={"SHOP_RESULT": result})
        shop.script(search, reply)
        drop = finding(shop.evaluate(), "drift_confirmed")
    assert drop.cause == "request"
    assert 'messages[3].content: was "all", now "none"' in drop.detail


def test_drift_cannot_hide_in_trials_that_leave_the_recording(night):
    night(GOOD)
    wander = calls(("search_orders", {"customer_id": "C-8"}))
    drop = finding(night(wander), "drift_confirmed")
    assert (drop.path, "rose from 0% to 100%" in drop.message) == ("left_recording", True)


def test_new_expectations_restart_a_cases_history(night):
    night(GOOD)
    assert [each.code for each in night(GOOD, expect="certainly").findings] == ["history_too_short"]


def test_a_fixed_failure_that_comes_back_is_a_recurrence(shop, night):
    found = [night(reply).cases[0].findings for reply in (BAD, GOOD, BAD)]
    assert [any(f.code == "recurrence" for f in each) for each in found] == [False, False, True]


def test_a_change_in_token_use_is_a_notice(night):
    for _ in range(3):
        assert not finding(night(GOOD), "tokens_changed")
    wordy = completion(GOOD, "m") | {"usage": {"prompt_tokens": 10, "completion_tokens": 50}}
    result = night(Response(wordy))
    assert result.status == "pass"
    assert (
        finding(result, "tokens_changed").message == "a trial used 60 tokens; recent runs used 15"
    )


def test_a_slower_model_is_a_notice(shop, kept_workers):
    shop.suite({"trace": shop.record(), "expect": [{"says": "yes"}]})
    shop.script(GOOD)
    for _ in range(3):
        assert not finding(shop.evaluate(), "latency_changed")
    shop.script(lambda body: time.sleep(1.5) or GOOD)  # the worker times it, by its own clock
    result = shop.evaluate()
    assert (result.status, finding(result, "latency_changed").severity) == ("pass", "notice")


def test_stored_notes_are_read_and_newer_ones_are_refused_and_left(shop, night):
    sample = json.loads((Path(__file__).parents[1] / "fixtures/eval-notes-1.json").read_text())
    with shop.runner() as runner:
        runner.store.set_note("live", "eval", sample)
        assert "from m-2025 to m" in finding(night(GOOD), "served_model_changed").message
        runner.store.set_note("live", "eval", {"format": 99})
        assert "has format 99" in night(GOOD).findings[0].message
        assert runner.store.note("live", "eval") == {"format": 99}


@pytest.fixture
def nights(shop, kept_workers):
    """Three cases, each answered by its question. Gives the open incidents after each run."""
    cases = {
        name: {"name": name, "trace": shop.record(question=name), "expect": [{"says": "yes"}]}
        for name in "abc"
    }

    def run(replies, changed=None, **keys):
        shop.suite(*(cases[n] | (changed or {}).get(n, {}) for n in cases), repeat=10, **keys)
        shop.script(lambda body: replies.get(body["messages"][1]["content"], GOOD))
        run.result = shop.evaluate()
        with shop.runner() as runner:
            firing = [each for each in runner.store.open_incidents() if each.state == "firing"]
        return sorted((each.topic, each.revision) for each in firing)

    return run


def test_drift_cannot_hide_in_blocked_writes(nights):
    writes = {"a": calls(("refund", {"order_id": "A-1"}))}
    told = [nights(replies, dry_run=False) for replies in ({}, writes, writes)]
    assert told == [[], [("drift", 1)], [("drift", 1)]]
    assert finding(nights.result, "drift_confirmed").path == "left_recording"


def test_an_outage_is_not_drift(nights):
    down = {"a": Response({}, 503, {"retry-after": "0"})}
    assert [nights(replies) for replies in ({}, down, down)] == [[], [], []]


def test_a_second_drop_is_announced_with_its_own_cause(nights):
    one, two, env = {"a": BAD}, {"a": BAD, "b": BAD}, {"SHOP_PROMPT": "New"}
    assert [nights(replies) for replies in ({}, one, one)][-1] == [("drift", 1)]
    assert [nights(two, env=env) for _ in range(3)] == [[("drift", n)] for n in (2, 2, 2)]
    drops = [each for each in nights.result.findings if each.code == "drift_confirmed"]
    assert [each.cause for each in drops] == [None, "prompt"]
    assert " in a," in drops[0].message
    assert " in b," in drops[1].message


def test_one_case_that_cannot_be_judged_alerts_and_does_not_hold_a_drop_open(shop, nights):
    shop.write("checks.py", "def broken(seen):\n    return seen.missing\n")
    broken = {"c": {"expect": [{"check": "checks:broken"}]}}
    both = [("drift", 1), ("verdict", 1)]
    assert [nights(replies, broken) for replies in ({}, {"a": BAD})] == [[], both]
    assert nights({"a": BAD}, broken) == both
    assert [nights({}, broken) for _ in range(3)][-1] == [("verdict", 1)]

import json
from pathlib import Path

import pytest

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


def test_a_drop_is_suspected_confirmed_kept_through_an_outage_and_ended(shop, night):
    assert finding(night(GOOD), "history_too_short")
    first = night(BAD)
    assert finding(first, "drift_suspect")
    assert not finding(first, "drift_confirmed")
    assert not finding(shop.evaluate("a"), "drift_confirmed")  # by hand, so outside the history
    confirmed = finding(night(BAD), "drift_confirmed")
    assert "from 100% to 0%" in confirmed.message
    assert confirmed.cause is None
    assert "the model moved behind its name" in confirmed.detail
    assert finding(night(Response({}, 401)), "drift_confirmed")
    assert finding(night(GOOD, env={"SHOP_PROMPT": "Fixed"}), "drift_confirmed").cause is None
    with shop.runner() as runner:
        assert [each.topic for each in runner.store.open_incidents()] == ["drift"]
    assert finding(night(GOOD), "drift_recovered")
    with shop.runner() as runner:
        assert runner.store.open_incidents() == []


@pytest.mark.parametrize(
    ("reply", "env", "cause"),
    [
        (BAD, {"SHOP_PROMPT": "Say no."}, "prompt"),
        (BAD, {"SHOP_MODEL": "cheaper"}, "model"),
        (Response(completion(BAD, "m-2027")), {}, "served_model"),
        (Response(completion(BAD, "m", "fp_2")), {}, "fingerprint"),
    ],
)
def test_a_drop_says_what_else_changed(night, reply, env, cause):
    night(GOOD)
    result = night(reply, env=env)
    assert finding(result, "drift_suspect").cause == cause
    assert bool(finding(result, "served_model_changed")) == ("model" in cause)


def test_drift_cannot_hide_in_trials_that_leave_the_recording(night):
    night(GOOD)
    wander = calls(("search_orders", {"customer_id": "C-8"}))
    night(wander)
    assert finding(night(wander), "drift_confirmed").path == "left_recording"


def test_new_expectations_restart_a_cases_history(night):
    night(GOOD)
    assert not finding(night(GOOD, expect="certainly"), "drift_suspect")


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


def test_stored_notes_are_read_and_newer_ones_are_refused_and_left(shop, night):
    sample = json.loads((Path(__file__).parents[1] / "fixtures/eval-notes-1.json").read_text())
    with shop.runner() as runner:
        runner.store.set_note("live", "eval", sample)
        assert "from m-2025 to m" in finding(night(GOOD), "served_model_changed").message
        runner.store.set_note("live", "eval", {"format": 3})
        assert "has format 3" in night(GOOD).findings[0].message
        assert runner.store.note("live", "eval") == {"format": 3}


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
        return [(each.topic, each.revision) for each in firing]

    return run


def test_drift_cannot_hide_in_blocked_writes(nights):
    writes = {"a": calls(("refund", {"order_id": "A-1"}))}
    told = [nights(replies, dry_run=False) for replies in ({}, writes, writes)]
    assert told == [[], [], [("drift", 1)]]
    assert finding(nights.result, "drift_confirmed").path == "left_recording"


def test_an_outage_is_not_drift(nights):
    down = {"a": Response({}, 503, {"retry-after": "0"})}
    assert [nights(replies) for replies in ({}, down, down)] == [[], [], []]


def test_a_second_drop_is_announced_with_its_own_cause(nights):
    one, two, env = {"a": BAD}, {"a": BAD, "b": BAD}, {"SHOP_PROMPT": "New"}
    assert [nights(replies) for replies in ({}, one, one)][-1] == [("drift", 1)]
    assert [nights(two, env=env) for _ in range(3)] == [[("drift", n)] for n in (1, 2, 2)]
    drops = [each for each in nights.result.findings if each.code == "drift_confirmed"]
    assert [each.cause for each in drops] == [None, "prompt"]
    assert " in a," in drops[0].message
    assert " in b," in drops[1].message


def test_one_case_that_cannot_be_judged_alerts_and_does_not_hold_a_drop_open(shop, nights):
    shop.write("checks.py", "def broken(seen):\n    return seen.missing\n")
    broken = {"c": {"expect": [{"check": "checks:broken"}]}}
    assert [nights(replies, broken) for replies in ({}, {"a": BAD})] == [[], [("verdict", 1)]]
    assert ("drift", 1) in nights({"a": BAD}, broken)
    assert [nights({}, broken) for _ in range(3)][-1] == [("verdict", 1)]

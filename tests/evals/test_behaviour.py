"""A changed model is noticed by what it does first, with no label or expectation."""

import json
from pathlib import Path

import pytest

from tests.support.model import calls, says

SEARCH = calls(("search_orders", {"customer_id": "C-7"}))
GOODBYE = says("Goodbye.")


@pytest.fixture
def night(shop, kept_workers):
    """Runs a suite of one reference run. Gives its finding on behaviour, if it has one."""
    shop.record(SEARCH)

    def run(reply, **keys):
        shop.suite(seed={}, repeat=10, **keys)
        shop.script(reply)
        run.result = shop.evaluate()
        return next((f for f in run.result.findings if f.code.startswith("behaviour")), None)

    return run


def open_alerts(shop):
    return shop.run("alerts", "list", "--json").json()["alerts"]


def test_a_model_that_stops_calling_tools_alerts_until_that_is_accepted(shop, night):
    assert night(SEARCH) is None
    (case,) = night.result.cases
    assert (case.reference, case.actions) == (True, {"call search_orders": 10})
    assert night.result.summary.pass_rate is None
    assert len(shop.model.requests) == 10  # one turn each

    assert night(GOODBYE).code == "behaviour_suspect"
    assert not open_alerts(shop)
    changed = night(GOODBYE)
    assert (changed.code, night.result.status) == ("behaviour_changed", "fail")
    assert "asked for search_orders in 100% of trials, now in 0%" in changed.message
    assert "dejarun alerts accept live" in changed.remedy
    assert len(open_alerts(shop)) == 1

    assert shop.run("alerts", "accept", "live").status == 0
    assert not open_alerts(shop)
    assert (night(GOODBYE), night.result.status) == (None, "pass")


def test_a_change_that_came_with_a_new_prompt_is_a_notice_and_the_new_baseline(shop, night):
    night(SEARCH)
    _, changed, later = (night(GOODBYE, env={"SHOP_PROMPT": "Be brief."}) for _ in range(3))
    assert (changed.code, changed.severity) == ("behaviour_changed", "notice")
    assert (changed.cause, later, open_alerts(shop)) == ("prompt", None, [])


def test_reference_runs_are_varied_and_stay_from_night_to_night(shop, kept_workers):
    for question in ("red", "green", "blue"):
        shop.record(SEARCH, question=question)
    shop.record(SEARCH, calls(("refund", {"order_id": "A-1"})))
    shop.suite(seed={"reference": 2})
    names = [case.name for case in shop.evaluate().cases]
    assert [name.rpartition("-")[0] for name in names] == [
        "reference/refund",
        "reference/search-orders",
    ]
    shop.record(SEARCH, question="newer")
    assert [case.name for case in shop.evaluate().cases] == names


def test_stored_notes_of_format_2_keep_a_change_that_was_suspected(shop, night):
    sample = json.loads((Path(__file__).parents[1] / "fixtures/eval-notes-2.json").read_text())
    night(SEARCH), night(GOODBYE)
    with shop.runner() as runner:
        stored = runner.store.note("live", "eval")
        # Only the random ids of the recording differ.
        text = json.dumps(sample)
        for old, new in zip(_ids(sample), _ids(stored), strict=True):
            text = text.replace(old, new)
        runner.store.set_note("live", "eval", json.loads(text))
    assert night(GOODBYE).code == "behaviour_changed"


def _ids(notes):
    (drop,) = notes["actions"]["groups"]["tools"]["drops"]
    (key,) = drop["baseline"]
    return notes["references"][0], key.partition("\n")[0], *notes["memory"]["cases"]

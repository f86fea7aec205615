"""A changed model is noticed by what it does first, with no label or expectation."""

import json
import re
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

    changed = night(GOODBYE)
    assert (changed.code, night.result.status) == ("behaviour_changed", "fail")
    assert "asked for search_orders in 100% of trials, then in 0% in the run of" in changed.message
    assert "dejarun alerts accept live" in changed.remedy
    assert len(open_alerts(shop)) == 1

    assert shop.run("alerts", "accept", "live").status == 0
    assert not open_alerts(shop)
    assert (night(GOODBYE), night.result.status) == (None, "pass")


def test_a_change_that_came_with_a_new_prompt_alerts_as_ours_until_it_is_undone(shop, night):
    night(SEARCH)
    changed = night(GOODBYE, env={"SHOP_PROMPT": "Be brief."})
    assert (changed.code, changed.cause, len(open_alerts(shop))) == (
        "behaviour_changed",
        "prompt",
        1,
    )
    later = [night(SEARCH) for _ in range(3)]
    assert "behaviour_recovered" in [each.code for each in later if each]
    assert not open_alerts(shop)


def test_a_watch_that_has_lost_its_reference_runs_says_so(shop, night):
    night(SEARCH), night(SEARCH)
    assert night.result.findings == []
    (old,) = shop.traces.list()
    shop.record(SEARCH)
    Path(old.location).unlink()
    night(SEARCH)
    (lost,) = night.result.findings
    assert (lost.code, "lost its history" in lost.message) == ("history_too_short", True)
    assert "The model: unknown" in shop.run("report").text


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


@pytest.mark.parametrize("version", [2, 3])
def test_stored_notes_keep_a_change_that_was_suspected(shop, night, version):
    sample = (Path(__file__).parents[1] / f"fixtures/eval-notes-{version}.json").read_text()
    no_fresh_trials = {"tokens": 10 * 15}
    night(SEARCH)
    assert night(GOODBYE, budget=no_fresh_trials).code == "behaviour_suspect"
    with shop.runner() as runner:
        # Only the random ids of the recording differ.
        stored = json.dumps(runner.store.note("live", "eval"))
        for old, new in zip(_ids(sample), _ids(stored), strict=True):
            sample = sample.replace(old, new)
        runner.store.set_note("live", "eval", json.loads(sample))
    assert night(GOODBYE, budget=no_fresh_trials).code == "behaviour_changed"


def _ids(text):
    notes = json.loads(text)
    opening = re.search(r'"(reference/[^"]*)\\n', text)[1]
    return opening, *notes["memory"]["cases"], notes["references"][0]

"""Trials, drafts and borrowed answers follow the traces that they were made from."""

import os
from pathlib import Path

import pytest

from tests.evals.test_off_recording import BORROW, EXPECT, search, verdict
from tests.support.model import says


@pytest.fixture
def lender(shop):
    """A trace that a trial has borrowed from, with a draft that holds the same."""
    case, lender = shop.record(search("C-7")), Path(shop.record(search("C-8")))
    lender.write_text(lender.read_text().replace("A-1", "A-4711"))
    shop.suite({"trace": case, "expect": EXPECT}, borrow=BORROW)
    assert verdict(shop, search("C-8")) == "pass"
    shop.write(".dejarun/drafts/a.jsonl", Path(shop.trials[0].trace).read_text())
    assert {path.parent.name for path in holders(shop)} == {".dejarun", "trials", "drafts"}
    return lender


def holders(project):
    files = (path for path in (project.root / ".dejarun").rglob("*") if path.is_file())
    return [
        path for path in files if b"A-4711" in path.read_bytes() and path.parent.name != "traces"
    ]


def test_they_are_redacted_again(shop, lender):
    with open(shop.root / "config.yaml", "a") as config:
        config.write("\nredact: {patterns: ['A-47\\d+']}\n")
    assert "Would change 3 of the trials" in shop.run("traces", "redact", lender, "--dry-run").out
    assert "Changed 3 of the trials" in shop.run("traces", "redact", lender).out
    assert verdict(shop, search("C-8")) == "pass"
    assert holders(shop) == []


def test_a_value_that_leaves_the_traces_leaves_the_results_and_alerts_that_quote_it(shop):
    case = shop.record(says("Order A-4711 is on its way."))
    listed = {"trace": case, "expect": [{"never_says": {"regex": "Order .* is"}}]}
    shop.suite(listed)
    shop.write("suites/strict.yaml", {"kind": "replay", "agent": "shop:answer", "cases": [listed]})
    shop.script(says("Order A-4711 is late."))
    for job in ("live", "strict"):
        assert shop.run("run", job).status == 1
    with open(shop.root / "config.yaml", "a") as config:
        config.write("\nredact: {patterns: ['A-47\\d+']}\n")
    assert "of the stored results" in shop.run("traces", "redact", case, "--dry-run").out
    assert "A-4711" in shop.run("alerts", "list", "--json").out
    shop.run("traces", "redact", case)
    assert "Order [redacted] is" in shop.run("alerts", "list", "--json").out
    assert holders(shop) == []


def test_they_go_when_their_source_does(shop, lender):
    shop.run("traces", "prune")
    assert len(holders(shop)) == 3
    os.utime(lender, (0, 0))
    assert "Removed 1 trace" in shop.run("traces", "prune").out
    assert holders(shop) == []
    assert verdict(shop, search("C-8")) == "inconclusive"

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


def mentions(project, word):
    files = (path for path in project.root.rglob("*") if path.is_file() and path != project.config)
    return sorted(path.name for path in files if word in path.read_bytes().lower())


@pytest.mark.parametrize("failures", [["Quillon"], ["Quillon", "Quillet"]])
def test_a_value_leaves_reports_and_seeded_names_and_the_drift_stays(shop, kept_workers, failures):
    def drift():
        return [each for each in shop.evaluate().findings if each.is_drift]

    for name in failures:
        trace = shop.record(search("C-7"))
        shop.run(
            "traces", "mark", trace, "--reason", f"Zoë {name} <waits>", "--expect", "says: yes"
        )
    shop.suite(seed={}, repeat=8)
    shop.script(says("yes"))
    shop.evaluate()
    shop.script(says("no"))
    assert drift()
    assert shop.run("alerts", "accept", "live").status == 0
    assert shop.run("alerts", "undo", "live").status == 0
    shop.run("report")
    (page,) = (shop.root / ".dejarun/reports").glob("*.html")
    shop.write("config.yaml", {"redact": {"patterns": ["Qu[a-z]{5}"]}})
    before = mentions(shop, b"quill")
    assert {page.with_suffix(end).name for end in (".html", ".md", ".json")} < set(before)
    assert "Would change 1 report" in shop.run("traces", "redact", "traces", "--dry-run").out
    with shop.runner() as runner, runner.store.lock("job live"):
        assert "live is running" in shop.run("traces", "redact", "traces").err
    assert mentions(shop, b"quill") == before

    assert shop.run("traces", "redact", "traces").status == 0
    assert mentions(shop, b"quill") == []
    assert "seed/zoë-waits-" in page.read_text()
    (finding,) = drift()
    assert "over the 2 runs since" in finding.message


def test_a_seeded_case_whose_trace_is_gone_loses_its_name_and_another_keeps_its_own(shop):
    traces = [shop.record(says("Quillon."), question=question) for question in ("a", "b", "c")]
    for trace in traces[:2]:
        shop.mark(trace, "Quillon waits")
    shop.suite(seed={"reference": 0})
    names = {case.trace: case.name for case in shop.evaluate().cases}
    os.remove(traces[0])
    shop.write("config.yaml", {"redact": {"patterns": ["Quillon"]}})
    shop.run("traces", "redact", traces[2])
    with shop.runner() as runner:
        now = {case.trace: case.name for case in runner.store.latest()["live"].result.cases}
    assert now == names | {traces[0]: f"seed/redacted-{names[traces[0]][-8:]}"}


def test_a_value_leaves_the_stored_cause_of_a_drop(shop, kept_workers):
    shop.record(says("Order A-4711."))
    case = {"trace": shop.record(), "expect": [{"says": "yes"}]}
    for answer, prompt in (("yes", "Help."), ("no", "Skip A-4711.")):
        shop.suite(case, repeat=8, env={"SHOP_PROMPT": prompt})
        shop.script(says(answer))
        shop.evaluate()
    assert "Skip A-4711" in shop.run("alerts", "list", "--json").out
    shop.run("alerts", "accept", "live")
    shop.write("config.yaml", {"redact": {"patterns": ["A-47\\d+"]}})
    shop.run("traces", "redact", "traces")
    assert holders(shop) == []


def test_they_go_when_their_source_does(shop, lender):
    shop.run("traces", "prune")
    assert len(holders(shop)) == 3
    os.utime(lender, (0, 0))
    assert "Removed 1 trace" in shop.run("traces", "prune").out
    assert holders(shop) == []
    assert verdict(shop, search("C-8")) == "inconclusive"

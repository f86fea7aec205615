"""Trials, drafts and borrowed answers follow the traces that they were made from."""

import itertools
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from dejarun.errors import TraceError
from dejarun.trace import storage
from tests.evals.test_off_recording import BORROW, EXPECT, search, verdict
from tests.support.http import serve
from tests.support.model import calls, says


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


@pytest.fixture
def drifting(shop, kept_workers):
    """An open drift in a case whose name and expectation both quote an order. Gives its alerts."""

    def alerts():
        shop.evaluate()
        with shop.runner() as runner:
            found = runner.store.open_incidents()
        return [(each.id, each.revision) for each in found if each.topic == "drift"]

    refund = calls(("refund", {"order_id": "Quillon"}))
    shop.mark(shop.record(refund), "Quillon was refunded", call=2)
    shop.record(says("Quillon is here."))
    shop.suite(seed={"reference": 0}, repeat=8)
    shop.script(says("No."))
    shop.evaluate()
    shop.script(refund)
    shop.open = alerts()
    assert shop.open
    shop.run("report")
    shop.write("config.yaml", {"redact": {"patterns": ["Quillon"]}})
    return alerts


def test_a_case_whose_marks_held_the_value_keeps_its_open_drift(shop, drifting):
    assert shop.run("traces", "redact", "traces").status == 0
    with shop.runner() as runner:
        (stored,) = runner.store.latest()["live"].result.cases
    assert mentions(shop, b"quill") == []
    assert drifting() == shop.open
    (case,) = shop.evaluate().cases
    assert (case.name, case.definition) == (stored.name, stored.definition)


@pytest.mark.parametrize("done", [0, 1, 2])
@pytest.mark.parametrize("stop", [KeyboardInterrupt, TraceError("no write access")])
def test_a_redaction_that_stopped_loses_no_history_and_can_be_finished(
    shop, drifting, monkeypatch, stop, done
):
    count, real = itertools.count(), storage.rewrite

    def rewrite(*arguments):
        if next(count) == done:
            raise stop
        real(*arguments)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(storage, "rewrite", rewrite)
        assert shop.run("traces", "redact", "traces").status != 0
    assert drifting() == shop.open
    assert shop.run("traces", "redact", "traces").status == 0
    assert mentions(shop, b"quill") == []
    assert drifting() == shop.open


def test_a_value_leaves_the_files_of_a_database_that_a_daemon_has_open(shop, drifting):
    with shop.runner() as daemon:
        daemon.run("live")
        shop.run("traces", "redact", "traces")
        # Closing the file in this process would drop SQLite's locks on it.
        assert subprocess.run(["grep", "-rli", "quill", shop.root / ".dejarun"]).returncode == 1


def test_a_value_that_is_also_a_word_of_the_store_leaves_the_alerts_readable(shop):
    with serve(lambda request: {}) as receiver:
        settings = {"alerts": [{"type": "webhook", "url": receiver.url}]}
        shop.write("config.yaml", settings)
        case = {"trace": shop.record(says("It opened.")), "expect": [{"never_says": "It"}]}
        shop.write(
            "suites/strict.yaml", {"kind": "replay", "agent": "shop:answer", "cases": [case]}
        )
        with shop.runner() as runner:
            runner.run("strict")
        shop.write("config.yaml", settings | {"redact": {"patterns": ["opened"]}})
        assert shop.run("traces", "redact", "traces").status == 0
        with shop.runner() as runner:
            assert runner.deliver() == []
        assert [each.json["reason"] for each in receiver.requests] == ["opened"]

"""Whatever the history, everything that shows alerts agrees on them."""

import json
import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from selectolax.lexbor import LexborHTMLParser

from dejarun.alerts import oncall
from dejarun.report.wording import moment
from dejarun.results import CaseResult, Finding
from tests.report.browsing import client_of
from tests.support.oncall import OnCall, broken, passing

CASES = ("ann", "bob", "cyd")
OUTCOMES = {
    "pass": passing,
    "eta": lambda name: broken(name, message="$.eta is gone", path="$.eta"),
    "price": lambda name: broken(name, message="$.price is gone", path="$.price"),
    "error": lambda name: CaseResult(name, "error", [Finding("no_baseline", "notice", "none")]),
}
RUN = st.tuples(*[st.sampled_from(list(OUTCOMES))] * len(CASES))
STEP = st.one_of(RUN, RUN, st.just("report"), st.integers(0, 2))  # a number: someone acknowledges


def rows(html, selector):
    return [
        " ".join(row.text(separator=" ").split()) for row in LexborHTMLParser(html).css(selector)
    ]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 2), st.integers(1, 3), st.lists(STEP, min_size=3, max_size=10))
def test_pages_reports_the_api_and_the_command_agree(after, resolve_after, steps):
    with tempfile.TemporaryDirectory() as root, closing(OnCall(Path(root), None)) as desk:
        desk.add_job("carrier", after=after, resolve_after=resolve_after)
        desk.start()
        deployment, store = desk.runner.deployment, desk.store
        for step in steps:
            desk.wait(hours=9)
            if step == "report":
                desk.runner.report()
            elif isinstance(step, tuple):
                desk.record(*(OUTCOMES[how](name) for name, how in zip(CASES, step, strict=True)))
            elif firing := store.open_incidents()[step : step + 1]:
                oncall.acknowledge(store, deployment, firing[0].id, desk.now, f"person{step}")
        written, truth = desk.runner.report(), store.open_incidents()
        site = client_of(deployment, store, clock=lambda: desk.now)

        listed = desk.project.run("alerts", "list", "--json").json()["alerts"]
        report = json.loads(written.json.read_text())
        assert listed == site.get("/api/alerts").json()["alerts"] == report["alerts"]
        assert [alert["id"] for alert in listed] == [one.id for one in truth]
        assert not (truth and written.quiet)
        markdown = written.markdown.read_text()
        for shown in (
            rows(site.get("/").text, "#alerts + .panel tr + tr"),
            rows(site.get("/alerts").text, "article[id]"),
            rows(written.html.read_text(), "#alerts + .panel tr + tr"),
            [line for line in markdown.splitlines() if "| `carrier / " in line],
        ):
            for text, one in zip(shown, truth, strict=True):
                assert one.case in text and moment(one.since, deployment.zone) in text
                assert ("cknowledged" in text) == bool(one.acked) and (one.acked_by or "") in text

        problems = {one["case"]: one for one in report["problems"]}
        for alert in (each for each in listed if each["status"] == "fail"):
            problem = problems[alert["case"]]
            assert problem["state"] in ("new", "ongoing")
            assert (problem["since"], problem["acked_by"]) == (alert["since"], alert["acked_by"])


def test_cases_that_lose_different_fields_are_not_told_as_one(tmp_path):
    with closing(OnCall(tmp_path, None)) as desk:
        desk.start()
        desk.record(OUTCOMES["eta"]("a"), OUTCOMES["price"]("b"))
        problems = desk.runner.report().markdown.read_text().split("## ")[1].split("- **New**")
    assert [("$.eta" in text, "$.price" in text) for text in problems[1:]] == [
        (True, False),
        (False, True),
    ]

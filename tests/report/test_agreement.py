"""Whatever the history, the pages, the report, the API and the commands agree on it."""

import json
import shlex
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from selectolax.lexbor import LexborHTMLParser

from dejarun.jobs import Runner
from dejarun.report.wording import moment
from dejarun.trace import storage
from tests.report.browsing import client_of
from tests.report.history import conversation
from tests.support.cli import Project
from tests.support.http import Response, serve
from tests.support.oncall import OnCall, broken

CASES = ("ann", "bob")
ANSWERS = {
    "whole": {"id": 1, "eta": "noon", "price": 5},
    "no eta": {"id": 1, "price": 5},
    "no price": {"id": 1, "eta": "noon"},
    "gone": Response({"error": "no such parcel"}, 404),
}
RUN = st.tuples(st.just("run"), st.tuples(*[st.sampled_from(list(ANSWERS))] * len(CASES)))
ACTS = ["ack", "silence", "accept", "accept", "undo", "mark", "unmark", "edit", "report"]
STEP = st.one_of(RUN, st.tuples(st.sampled_from(ACTS), st.integers(0, 3)))


@pytest.fixture(scope="module")
def api():
    def respond(request):
        return ANSWERS[server.answers.get(request.path[1:], "gone")]

    with serve(respond) as server:
        yield server


def rows(html, selector):
    return [
        " ".join(row.text(separator=" ").split()) for row in LexborHTMLParser(html).css(selector)
    ]


class Shift(Project):
    """A deployment, and what its people have done. Even numbers act by command, odd by API."""

    def __init__(self, root, api, policy):
        super().__init__(root)
        self.api, self.policy = api, policy
        self.accepted, self.marks = [], []  # what should stand, with who did it
        api.answers = dict.fromkeys(CASES, "whole")
        self.configure(0)
        assert self.run("canary", "record", "--samples", "1").status == 0
        self.folder = storage.open(self.root / "traces")
        self.folder.save(conversation("aa11"))
        self.runner = Runner(self.load())

    def configure(self, n):
        zone, schedule = ["UTC", "Asia/Tokyo"][n % 2], ["@yearly", "0 3 2 1 *"][n // 2]
        self.write("config.yaml", {"timezone": zone, "web": {"admin_token": "a-changing-token"}})
        cases = [{"name": name, "url": f"{self.api.url}/{name}"} for name in CASES]
        self.write("canaries/c.yaml", {"schedule": schedule, "alert": self.policy, "cases": cases})

    @property
    def site(self):
        return client_of(self.runner.deployment, self.runner.store)

    def command(self, *words):
        ran = self.run(*words, env={"DEJARUN_TRACES": self.folder.location})
        assert ran.status == 0, ran.text
        return ran

    def do(self, verb, n):
        by = f"person{n}"

        def act(path, words, **body):
            if n % 2:
                answer = self.site.post(f"/api/{path}", json=body | {"by": by})
                assert answer.status_code == 200, answer.text
            else:
                self.command(*words, "--by", by)

        listed = self.site.get("/api/alerts").json()
        alerts = listed["alerts"] if verb != "run" else []
        alert = alerts[n % len(alerts)] if alerts else None
        if verb == "run":
            self.api.answers = dict(zip(CASES, n, strict=True))
            self.runner.run("c")
        elif verb == "report":
            self.runner.report()
        elif verb == "edit":
            self.configure(n)
            self.runner.reconfigure(self.load())
        elif verb == "ack" and alert:
            act(f"alerts/{alert['id']}/ack", ["alerts", "ack", alert["id"]])
        elif verb == "silence" and alert:
            words = ["alerts", "silence", alert["id"], "--for", "1d"]
            act(f"alerts/{alert['id']}/silence", words, **{"for": "1d"})
        elif verb == "accept" and alert and alert["accept"]:
            act(f"alerts/{alert['id']}/accept", shlex.split(alert["accept"])[1:])
            self.accepted.append((alert["case"], by))
        elif verb == "undo" and self.accepted:
            last = next(one["id"] for one in listed["accepted"] if not one["undone"])
            act(f"accepted/{last}/undo", ["alerts", "undo", last])
            self.accepted.pop()
        elif verb == "mark":
            reason = f"reason {len(self.site.get('/api/traces/aa11').content)}"
            act("traces/aa11/marks", ["traces", "mark", "aa11", "--reason", reason], reason=reason)
            self.marks += [(reason, by)] * all(reason != each for each, _ in self.marks)
        elif verb == "unmark" and self.marks:
            last = self.site.get("/api/traces/aa11").json()["marks"][-1]["id"]
            act(f"traces/aa11/marks/{last}/undo", ["traces", "unmark", "aa11"])
            self.marks = self.marks[:-1] if n % 2 else []


PHASES = [Phase.explicit, Phase.generate]  # shrinking would take minutes
LOSS = ("run", ("no eta", "no price"))


@settings(max_examples=12, deadline=None, derandomize=True, database=None, phases=PHASES)
@given(st.integers(1, 2), st.integers(1, 2), st.lists(STEP, min_size=3, max_size=10))
@example(1, 1, [("accept", 0), LOSS, ("undo", 1), ("accept", 1), ("edit", 3), ("mark", 1)])
@example(1, 2, [("accept", 1), ("accept", 2), ("run", ("whole", "gone")), ("undo", 0)])
@example(1, 1, [("accept", 0), ("report", 0), LOSS, ("undo", 0), ("mark", 0), ("unmark", 1)])
def test_pages_reports_the_api_and_the_commands_agree(api, after, resolve_after, steps):
    with (
        tempfile.TemporaryDirectory() as root,
        time_machine.travel(datetime(2026, 3, 10, tzinfo=UTC)) as clock,
        closing(
            (shift := Shift(root, api, {"after": after, "resolve_after": resolve_after})).runner
        ),
    ):
        for step in [LOSS, *steps]:
            clock.shift(timedelta(hours=2))
            shift.do(*step)
        written, site = shift.runner.report(), shift.site
        report = json.loads(written.json.read_text())
        listed = shift.command("alerts", "list", "--json").json()
        assert listed == site.get("/api/alerts").json()
        assert listed["alerts"] == report["alerts"]
        assert not [gap for gap in report["gaps"] if gap["reason"] in ("overdue", "missed")]
        agree_on_alerts(shift, written, report, listed["alerts"])
        agree_on_accepts(shift, report, listed["accepted"])
        agree_on_marks(shift)


def agree_on_alerts(shift, written, report, listed):
    site, truth = shift.site, shift.runner.store.open_incidents()
    assert [alert["id"] for alert in listed] == [one.id for one in truth]
    assert not (truth and written.quiet)
    page = site.get("/alerts").text
    for shown in (
        rows(site.get("/").text, "#alerts + .panel tr + tr"),
        [rows(page, f"#alert-{one.id}")[0] for one in truth],
        rows(written.html.read_text(), "#alerts + .panel tr + tr"),
        [line for line in written.markdown.read_text().splitlines() if "| `c / " in line],
    ):
        for text, one in zip(shown, truth, strict=True):
            assert one.case in text and moment(one.since, shift.runner.deployment.zone) in text
            assert ("cknowledged" in text) == bool(one.acked) and (one.acked_by or "") in text
    still_open = {
        one["case"]: one for one in report["problems"] if one["state"] in ("new", "ongoing")
    }
    for alert in (each for each in listed if each["status"] == "fail"):
        problem = still_open[alert["case"]]
        assert (problem["since"], problem["acked_by"]) == (alert["since"], alert["acked_by"])


def agree_on_accepts(shift, report, listed):
    standing = [one for one in reversed(listed) if not one["undone"]]
    assert [(one["case"], one["by"]) for one in standing] == shift.accepted
    told = [one["accepted"] for one in report["problems"] if one["state"] == "accepted"]
    assert all(one in standing for one in told)
    since = datetime.fromisoformat(report["since"])
    assert all(one in told for one in standing if datetime.fromisoformat(one["at"]) > since)
    status, page = shift.site.get("/").text, shift.site.get("/alerts").text
    for one in listed:
        (text,) = rows(page, f"#accepted-{one['id']}")
        assert f"Accepted by {one['by']}" in text and ("undone by" in text) == bool(one["undone"])
        assert (f"#accepted-{one['id']}" in status) == (not one["undone"])


def agree_on_marks(shift):
    site = shift.site
    marks = shift.command("traces", "show", "aa11", "--json").json()["marks"]
    assert marks == site.get("/api/traces/aa11").json()["marks"]
    assert [(one["reason"], one["by"]) for one in marks] == shift.marks
    shown = rows(site.get("/traces/aa11").text, "#marks article")
    for text, (reason, by) in zip(shown, shift.marks, strict=True):
        assert f"{reason} by {by}" in text
    groups = shift.command("traces", "failures", "--json").json()["failures"]
    assert len(rows(site.get("/failures").text, "article")) == len(groups) == bool(marks)


def test_cases_that_lose_different_fields_are_not_told_as_one(tmp_path):
    with closing(OnCall(tmp_path, None)) as desk:
        desk.start()
        desk.record(broken("a", message="$.eta is gone"), broken("b", message="$.price is gone"))
        problems = desk.runner.report().markdown.read_text().split("## ")[1].split("- **New**")
    assert [("$.eta" in text, "$.price" in text) for text in problems[1:]] == [
        (True, False),
        (False, True),
    ]

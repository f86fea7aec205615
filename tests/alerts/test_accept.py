"""Accepting a canary's change and undoing that, through the commands."""

import io
import json
import re
import shlex
import shutil

import pytest

from dejarun.jobs import open_history
from tests.report.browsing import client_of
from tests.support.cli import Project
from tests.support.http import Response, serve


class Carrier(Project):
    """A canary on one parcel, whose answer and robots.txt the test edits."""

    answer = None
    robots = "User-agent: *\nDisallow: /admin\n"

    def respond(self, request):
        return Response(self.robots) if request.path == "/robots.txt" else self.answer

    def lose(self, field):
        self.answer = {key: value for key, value in self.answer.items() if key != field}

    def findings(self):
        return self.run("run", "c", "--json").json()["jobs"][0]["cases"][0]["findings"]

    def gone(self):
        return sorted(f["path"] for f in self.findings() if f["severity"] == "breaking")

    def alerts(self):
        return self.run("alerts", "list", "--json").json()["alerts"]

    def obey(self, command, *more):
        ran = self.run(*shlex.split(command)[1:], *more)
        assert ran.status == 0, ran.text
        return ran.out

    def told(self):
        self.run("report")
        newest = max(self.root.glob(".dejarun/reports/*.md"), key=lambda f: f.stat().st_mtime_ns)
        return newest.read_text(), json.loads(newest.with_suffix(".json").read_text())

    @property
    def baseline(self):
        (file,) = (self.root / "canaries").rglob("*.json")
        return file


@pytest.fixture
def carrier(tmp_path):
    made = Carrier(tmp_path / "one", {"config.yaml": {"database": f"sqlite:///{tmp_path}/h.db"}})
    made.answer = {"id": 1, "advert": "Ship more", "eta": "Friday"}
    with serve(made.respond) as api:
        made.write("canaries/c.yaml", {"cases": [{"name": "parcel", "url": f"{api.url}/1"}]})
        assert made.run("canary", "record").status == 0
        yield made


@pytest.mark.parametrize("runs_between", [False, True])
def test_only_the_change_that_was_shown_is_accepted(carrier, runs_between):
    carrier.lose("advert")
    carrier.gone()
    (shown,) = carrier.alerts()
    carrier.lose("eta")
    if runs_between:
        carrier.gone()
    said = carrier.obey(shown["accept"])
    assert "$.advert" in said and "$.eta" not in said
    left = [finding["path"] for alert in carrier.alerts() for finding in alert["findings"]]
    assert left == ["$.eta"] * runs_between
    assert carrier.gone() == ["$.eta"]
    carrier.obey("dejarun alerts accept c")
    assert carrier.gone() == []


def test_a_notice_is_accepted_alone(carrier):
    carrier.robots += "Disallow: /private\n"
    carrier.lose("eta")
    (notice,) = (each for each in carrier.findings() if each["code"] == "robots_changed")
    carrier.obey(notice["accept"], "--by", "noor")
    report = carrier.told()[1]
    assert [one["accepted"]["by"] for one in report["notices"]] == ["noor"]
    assert [one["state"] for one in report["problems"]] == ["new"]
    assert len(carrier.alerts()) == 1
    assert [each["code"] for each in carrier.findings()] == ["field_removed"]


def test_an_error_is_not_offered_for_accepting(carrier):
    carrier.answer = Response({"error": "oops"}, 500)
    carrier.findings()
    (alert,) = carrier.alerts()
    assert alert["accept"] is None
    assert {carrier.run("alerts", "accept", each).status for each in (alert["id"], "c")} == {2}


def test_an_accept_is_told_as_one_and_can_be_undone(carrier):
    before = carrier.baseline.read_text()
    carrier.lose("eta")
    carrier.gone()
    said = carrier.obey("dejarun alerts accept c/parcel --by noor")
    assert f"Commit {carrier.baseline.relative_to(carrier.root)}" in said
    assert "accepted already" in carrier.obey("dejarun alerts accept c/parcel")
    assert carrier.gone() == []
    text, report = carrier.told()
    assert report["headline"].startswith("A change in the world was accepted.")
    assert "accepted by noor on" in text and not re.search("recovered|Came and went", text)

    undo = said.partition("To undo: ")[2].strip()
    assert carrier.obey(undo, "--by", "mia") == carrier.obey(undo)
    assert carrier.baseline.read_text() == before
    assert len(carrier.alerts()) == 1
    assert [one["state"] for one in carrier.told()[1]["problems"]] == ["new"]
    assert re.search(r"noor .* by mia", carrier.run("alerts", "list", "--all").out)
    carrier.obey(carrier.alerts()[0]["accept"])
    assert carrier.gone() == []


def test_accepts_are_undone_from_the_last(carrier):
    undos = []
    for field in ("advert", "eta"):
        carrier.lose(field)
        carrier.gone()
        undos.append(carrier.obey("dejarun alerts accept c").partition("To undo: ")[2].strip())
    refused = carrier.run(*undos[0].split()[1:])
    assert (refused.status, undos[1] in refused.err) == (2, True)
    carrier.obey("dejarun alerts undo c")
    assert carrier.gone() == ["$.eta"]


@pytest.mark.parametrize(("reply", "gone"), [("n\n", ["$.eta"]), ("y\n", [])])
def test_a_terminal_is_asked_first(carrier, monkeypatch, reply, gone):
    carrier.lose("eta")
    carrier.gone()
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})(reply)
    monkeypatch.setattr("sys.stdin", terminal)
    shown = carrier.run("alerts", "accept", "c").out
    assert shown.index('- "$.eta"') < shown.index("Accept?")
    assert carrier.gone() == gone


def test_another_host_has_what_was_accepted_and_undone(carrier, tmp_path):
    other = Carrier(shutil.copytree(carrier.root, tmp_path / "two"))
    before = other.baseline.read_text()
    carrier.lose("eta")
    other.gone()
    carrier.obey("dejarun alerts accept c")
    assert other.gone() == []
    accepted = other.baseline.read_text()
    other.baseline.write_text(before)  # as by git revert, which the record must not overrule
    assert other.gone() == ["$.eta"]
    other.baseline.write_text(accepted)
    other.obey("dejarun alerts undo c")
    assert carrier.gone() == ["$.eta"]


def test_an_old_run_shows_the_url_that_it_fetched(carrier):
    carrier.gone()
    job = carrier.root / "canaries/c.yaml"
    job.write_text(job.read_text().replace("/1\n", "/2\n"))
    with open_history(deployment := carrier.load()) as store:
        page = client_of(deployment, store).get("/runs/1").text
    assert re.findall(r"127\.0\.0\.1:\d+(/\d)", page) == ["/1"]


def test_a_job_is_accepted_again_after_a_passing_run_and_an_undo(carrier):
    carrier.lose("eta")
    carrier.gone()
    for _ in range(2):
        carrier.obey("dejarun alerts accept c")
        assert (carrier.alerts(), carrier.gone()) == ([], [])
        carrier.obey("dejarun alerts undo c")
        assert len(carrier.alerts()) == 1

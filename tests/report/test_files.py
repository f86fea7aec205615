import errno
import json
import os
import shutil

import pytest
from selectolax.lexbor import LexborHTMLParser

from dejarun.errors import ConfigError
from dejarun.report import prune_reports, read_report
from dejarun.report.html import render_report
from dejarun.report.model import DriftReport
from tests.report.history import DAY, HOSTILE, HOUR, MORNING, History, breaking, case, notice
from tests.support import REPO
from tests.support.cli import Project
from tests.support.http import Response, serve

SAMPLES = REPO / "tests/fixtures/report"


def test_three_private_files_and_nothing_else(tmp_path):
    written = History(tmp_path).write(label="simulated calendar")
    folder = tmp_path / ".dejarun/reports"
    names = [f"20260310T060000Z.{suffix}" for suffix in ("html", "json", "md")]
    assert sorted(os.listdir(folder)) == names
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700
    assert all("simulated calendar" in file.read_text() for file in folder.iterdir())
    assert "simulated calendar" in written.summary


def test_a_second_report_in_one_second_replaces_nothing(tmp_path):
    history = History(tmp_path)
    assert history.write().html != history.write().html


def test_a_failed_write_leaves_no_draft_and_loses_no_news(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    history = History(tmp_path, api="canary")
    history.write(MORNING - DAY)
    history.run("api", MORNING - 2 * HOUR, case("a", "fail"))
    history.run("api", MORNING - HOUR, case())
    with monkeypatch.context() as patched, pytest.raises(OSError):
        patched.setattr(os, "fsync", full)
        history.write()
    assert len(os.listdir(tmp_path / ".dejarun/reports")) == 3
    assert history.report(MORNING + DAY)["problems"][0]["state"] == "transient"


def test_retention_keeps_the_newest_report_and_other_files(tmp_path):
    history = History(tmp_path)
    *_, newest = [history.write(MORNING - days * DAY) for days in (200, 150, 100)]
    (newest.html.parent / "2020-notes.md").touch()
    assert prune_reports(history.deployment, MORNING) == 2
    assert {file.stem for file in newest.html.parent.iterdir()} == {newest.html.stem, "2020-notes"}


@pytest.mark.parametrize(("version", "words"), [(1, "$.eta is gone"), (2, "accepted by noor")])
def test_each_format_is_still_drawn(version, words):
    report = read_report(SAMPLES / f"format-{version}.json", DriftReport)
    assert words in render_report(report, None)


def test_a_newer_format_is_refused_by_name(tmp_path):
    file = tmp_path / "report.json"
    file.write_text('{"format": 3}')
    with pytest.raises(ConfigError, match=r"report\.json has format 3"):
        read_report(file, DriftReport)


@pytest.fixture
def hostile(tmp_path):
    history = History(tmp_path, api="canary", nightly="eval", support="replay")
    fields = dict.fromkeys(("message", "path", "detail", "remedy"), HOSTILE)
    findings = [breaking(HOSTILE, **fields), notice("robots_changed", **fields)]
    history.run("api", MORNING - HOUR, case(HOSTILE, "fail", *findings, old_evidence=[HOSTILE]))
    history.run("support", MORNING - HOUR, case(HOSTILE, "error", *findings))
    history.eval("nightly", MORNING - DAY, versions={"served_model": "m"})
    cases = [case(HOSTILE, "fail", notice("recurrence", **fields))]
    history.eval("nightly", MORNING - HOUR, cases=cases, versions={"served_model": HOSTILE})
    return history.write(label=HOSTILE)


def test_others_text_stays_text_in_html(hostile):
    page = LexborHTMLParser(hostile.html.read_text())
    assert not page.css("script, img, [onerror], [src], a[href^=http]")
    assert "<script>alert(1)</script>" in page.body.text()
    assert "\x1b" not in page.html


def test_others_text_stays_text_in_markdown(hostile):
    markdown_it = pytest.importorskip("markdown_it")
    text = hostile.markdown.read_text()
    page = LexborHTMLParser(markdown_it.MarkdownIt().enable("table").render(text))
    assert not page.css("script, img, a")
    assert len(page.css("h1")) == 1
    assert len(page.css_first("table").css("td")) == 9
    assert "<script" not in text and "alert(1)" in text


def test_json_keeps_others_text_exactly(hostile):
    assert read_report(hostile.json, DriftReport).problems[0].case == HOSTILE
    assert "\x1b" not in hostile.summary and "\n# heading" not in hostile.summary


def test_links_lead_to_the_live_pages_without_their_password(tmp_path):
    history = History(tmp_path, {"web": {"url": "https://me:pw@ops.example/d"}}, api="canary")
    history.run("api", MORNING - HOUR, case("a", "fail"))
    written = history.write()
    assert written.summary.endswith("\nhttps://ops.example/d/reports/20260310T060000Z")
    assert 'href="https://ops.example/d/runs/1"' in written.html.read_text()


def test_the_command_reports_on_a_real_canary_and_sends_the_summary(tmp_path):
    answer = {"eta": "Friday", "id": 1}
    with (
        serve(lambda r: answer if r.path == "/a" else Response("", status=404)) as api,
        serve(lambda request: "ok") as chat,
    ):
        files = {
            "config.yaml": {"alerts": [{"type": "slack", "url": chat.url, "report": True}]},
            "canaries/api.yaml": {"cases": [{"name": "a", "url": f"{api.url}/a"}]},
        }
        project = Project(tmp_path, files)
        assert project.run("canary", "record").status == 0
        del answer["eta"]
        assert project.run("run").status == 1
        ran = project.run("report")
        assert "The world changed." in json.dumps(chat.requests[-1].json)
        report = project.run("report", "--json").json()
    assert ran.status == 0
    assert ran.out.startswith("The world changed.") and ".dejarun/reports/" in ran.out
    assert report["problems"][0]["findings"][0]["path"] == "$.eta"


def test_an_undelivered_summary_exits_3_and_is_in_the_next_report(tmp_path):
    with serve(lambda request: Response("", status=503)) as chat:
        receiver = {"type": "slack", "url": chat.url, "report": True}
        project = Project(tmp_path, {"config.yaml": {"alerts": [receiver]}})
        assert project.run("report").status == 3
        assert "to slack still undelivered" in project.run("report", "--json").json()["warnings"][0]


def test_the_command_says_where_it_cannot_write(tmp_path):
    project = Project(tmp_path)
    project.run("report")
    shutil.rmtree(tmp_path / ".dejarun/reports")
    project.write(".dejarun/reports", "in the way")
    ran = project.run("report")
    assert ran.status == 3 and ".dejarun/reports: the report cannot be written" in ran.err

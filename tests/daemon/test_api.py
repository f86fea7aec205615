"""The API and the forms, on a real daemon."""

import json
import os
import pty
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from selectolax.lexbor import LexborHTMLParser

from dejarun.trace import storage
from tests.report.browsing import chromium
from tests.report.history import conversation
from tests.support.cli import Project
from tests.support.daemon import SETTINGS, Carrier, Daemon, watching
from tests.support.http import serve

READ, ADMIN = "a-reading-token", "a-changing-token"
CASE = {"url": "http://127.0.0.1:9/"}
WEB = {"listen": "127.0.0.1:0", "url": "https://ops.example/dj"}


@pytest.fixture
def site(tmp_path):
    with serve(carrier := Carrier()) as api, serve(lambda request: "ok") as inbox:
        alerts = [{"type": "webhook", "url": inbox.url, "activity": True}]
        web = WEB | {"token": READ, "admin_token": ADMIN}
        project = watching(tmp_path, api.url, ["a", "b"], "@yearly", alerts=alerts, web=web)
        for name, question in (("aa11", "Where is my Kettle?"), ("bb22", "Cancel the lamp")):
            text = conversation(name, wrong=name == "bb22", question=question)
            storage.open(tmp_path / "traces").save(text.replace('"2026-03-09', '"2099-03-09'))
        with Daemon(project) as daemon:
            url, headers = daemon.sees("started")["url"], {"authorization": f"Bearer {ADMIN}"}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                client.project, client.daemon, client.carrier = project, daemon, carrier
                client.heard = lambda: [request.json for request in inbox.requests]
                yield client


def break_a(site):
    site.carrier.broken = {"/a"}
    return site.post("/api/jobs/a/runs?wait=60").json()


def test_an_alert_is_worked_from_its_run_to_its_acceptance(site):
    run = break_a(site)
    assert (run["status"], run["cases"][0]["findings"][0]["code"]) == ("fail", "field_removed")
    assert site.get(f"/api/runs/{run['id']}").json() == run
    assert [job["status"] for job in site.get("/api/jobs").json()["jobs"]] == ["fail", None]
    site.daemon.until(site.heard)
    assert site.heard()[0]["link"] == f"https://ops.example/dj/runs/{run['id']}"

    path = "/api/alerts/" + site.get("/api/alerts").json()["alerts"][0]["id"]
    assert (
        site.post(f"{path}/ack", json={"by": "mia@shop.com"}).json()["acked_by"] == "mia@shop.com"
    )
    silenced = site.post(f"{path}/silence", json={"for": "2h"}, auth=("noor", ADMIN)).json()
    assert silenced["silenced_by"] == "noor"
    site.daemon.until(lambda: not site.get("/api/alerts").json()["undelivered"])
    assert site.get("/api/alerts").json() == site.project.run("alerts", "list", "--json").json()
    assert site.post(f"{path}/accept").status_code == 200
    assert site.get("/api/alerts").json()["alerts"] == []
    assert site.post("/api/jobs/a/runs?wait=60").json()["status"] == "pass"
    site.daemon.until(lambda: len(site.heard()) == 4)
    told = [(each["state"], each.get("by") or each["reason"]) for each in site.heard()[1:]]
    assert told == [
        ("acknowledged", "mia@shop.com"),
        ("silenced", "noor"),
        ("resolved", "accepted"),
    ]
    site.daemon.sees("changed", action="ack", by="mia@shop.com")
    site.daemon.sees("changed", action="accept", by="admin")


def test_a_double_click_does_the_thing_once_and_reports_success(site):
    def twice(path, **form):
        with ThreadPoolExecutor(2) as threads:
            answers = list(threads.map(lambda _: site.post(path, data=form), range(2)))
        assert [answer.status_code for answer in answers] == [303, 303], answers[-1].text
        return site.get("/api/alerts").json()

    site.carrier.broken = {"/a"}
    twice("/jobs/a/runs", after=0)
    site.daemon.sees("run_finished")
    assert len(site.daemon.events("run_started")) == 1
    alert = site.get("/api/alerts").json()["alerts"][0]["id"]
    twice(f"/alerts/{alert}/ack")
    (silence,) = twice(f"/alerts/{alert}/silence", **{"for": "2h"})["silences"]
    assert twice(f"/silences/{silence['id']}/end")["silences"] == []
    change = site.get(f"/api/alerts/{alert}/accept").json()["change"]
    (accepted,) = twice(f"/alerts/{alert}/accept", change=change)["accepted"]
    assert len(twice(f"/accepted/{accepted['id']}/undo")["alerts"]) == 1
    twice("/traces/bb22/marks", reason="wrote to mia@shop.com")
    (mark,) = site.get("/api/traces/bb22").json()["marks"]
    twice(f"/traces/bb22/marks/{mark['id']}/undo")
    site.daemon.until(lambda: len(site.heard()) >= 6)
    assert [each["state"] for each in site.heard()] == [
        *("firing", "acknowledged", "silenced", "unsilenced", "resolved", "firing")
    ]


def test_traces_are_searched_paged_and_marked_as_the_commands_do_it(site):
    def ids(query):
        return [trace["id"] for trace in site.get(f"/api/traces?{query}").json()["traces"]]

    assert ids("q=kettle+WHERE&agent=answer&status=ok&tag=") == ["aa11"]
    assert (ids("until=2099-03-09"), ids("since=2099-03-10")) == (["bb22", "aa11"], [])
    first = site.get("/api/traces?limit=1")
    assert (first.json()["next"], ids(first.links["next"]["url"][1:])) == ("bb22", ["aa11"])
    mark = {"call": 2, "reason": "no refund was asked for", "expect": {"calls": "search"}}
    marked = site.post("/api/traces/bb22/marks", json=mark).json()
    shown = site.project.run("traces", "show", "bb22", "--json").json()
    assert marked["status"] == "failed" and marked["marks"] == shown["marks"]
    assert site.get("/api/traces/bb22").json()["steps"] == shown["steps"]
    assert "no refund was asked for" in site.get("/failures").text


def test_bad_requests_are_refused_with_a_reason(site):
    for path, body, status, said in [
        ("/api/jobs/c/runs", {}, 404, "no job named"),
        ("/api/jobs/a/runs?wait=soon", {}, 400, "wait: give a number"),
        ("/api/alerts/abcdef/ack", {}, 404, "No single open alert"),
        ("/api/traces/aa11/marks", {"call": 99}, 400, "99"),
        ("/api/traces/aa11/marks", {"reson": "x"}, 400, "reson"),
        ("/api/traces/aa11/marks", {"expect": {"check": "os:system"}}, 400, "check"),
        ("/api/traces/aa11/marks", {"reason": "x" * 70_000}, 413, "64 KiB"),
        ("/api/traces?status=bad", None, 400, "use one of"),
        ("/api/traces?since=then", None, 400, "since: write a day"),
        ("/api/traces?search=x", None, 400, "This takes q"),
        ("/api/runs/9", None, 404, "no such run"),
    ]:
        answer = site.request("GET" if body is None else "POST", path, json=body)
        assert (answer.status_code, said in answer.json()["error"]) == (status, True), answer.text
    assert site.get("/api/traces/aa11").json()["status"] == "ok"


def test_changes_need_the_admin_token_and_our_own_form(site):
    def post(path="/api/jobs/a/runs?wait=60", token=ADMIN, **headers):
        return site.post(path, headers={"authorization": f"Bearer {token}", **headers}).status_code

    assert (post(token="x"), post(token=READ), post("/jobs/a/runs", READ)) == (401, 403, 401)
    for foreign in ({"origin": "http://other.example"}, {"origin": "null"}):
        assert post(**foreign) == post("/jobs/a/runs", **foreign) == 403
    assert post(**{"sec-fetch-site": "same-site"}) == 403
    assert not site.daemon.events("run_started")
    assert post(origin="https://ops.example") == 200
    site.project.write("config.yaml", {"web": WEB})
    site.daemon.sees("reloaded")
    own = (site.project.root / ".dejarun/web-token").read_text().strip()
    assert (post(), post(token=own)) == (401, 403)
    page = site.daemon.get("/jobs/a").raise_for_status()
    assert not LexborHTMLParser(page.text).css("form")
    link = site.project.run("serve", "--link").text.strip()
    assert link == f"https://ops.example/dj/?token={own}"
    assert "serve --link" in site.daemon.sees("sign_in")["message"] and own not in site.daemon.log


def test_the_document_describes_every_route(site):
    document = site.get("/api/openapi.json").json()
    assert len(document["paths"]) == 15
    assert '"items": false' not in json.dumps(document)  # which client generators refuse
    for path, operations in document["paths"].items():
        if "get" in operations and "{" not in path:
            schema = operations["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            keys = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["required"]
            assert set(site.get(path).json()) == set(keys)


def test_the_days_work_is_done_in_a_browser_on_a_phone(site):
    site.carrier.broken = {"/a"}
    options = {"viewport": {"width": 360, "height": 740}, "java_script_enabled": False}
    options["http_credentials"] = {"username": "noor", "password": ADMIN}
    with chromium() as browser, browser.new_page(**options) as page:

        def press(role, name):
            target = page.get_by_role(role, name=name).first
            assert target.bounding_box()["height"] >= 40, name
            target.click()

        page.goto(str(site.base_url.join("/jobs/a")))
        press("button", "Run it now")
        site.daemon.sees("run_finished")
        press("link", "Alerts")
        press("button", "Acknowledge")
        page.get_by_label("Reason").fill("they know")
        press("button", "Silence")
        assert "Acknowledged by noor, silenced by noor" in page.inner_text("main")
        press("button", "Accept")
        assert "$.eta" in page.inner_text("main") and site.get("/api/alerts").json()["alerts"]
        press("button", "Accept")
        assert "No alert is open." in page.inner_text("main")
        assert re.search(
            r"Accepted by noor on .*Commit canaries/\S+json", page.inner_text("main"), re.S
        )
        press("button", "End this silence")
        press("button", "Undo")
        assert "1 open" in page.inner_text("h1") and "Silences" not in page.inner_text("main")

        press("link", "Traces")
        page.get_by_label("Words").fill("lamp")
        press("button", "Search")
        press("link", "9 Mar")
        page.get_by_label("The wrong call").select_option("2")
        page.get_by_label("Reason").fill("refunded a customer id")
        page.get_by_label("What is right").fill("refnd")
        press("button", "Mark")
        assert 'Did you mean "refund"?' in page.get_by_role("alert").inner_text()
        page.get_by_label("What is right").fill("ask which order they mean")
        press("button", "Mark")
        assert "Marked as failed: refunded a customer id" in page.inner_text("main")
        for words in ("by noor", "call 2 is not made again", "ask which order", "No eval takes"):
            assert words in page.inner_text("#marks")
        press("link", "Failures")
        page.get_by_label("Agent").select_option("answer")
        press("button", "Show")
        press("link", "1 run")
        page.locator(".data a").click()
        press("button", "Undo")
        assert "Marked" not in page.inner_text("main")

        site.project.run("report")
        press("link", "Reports")
        page.locator(".data a").click()
        with page.expect_download() as saved:
            press("link", "Markdown")
        assert saved.value.suggested_filename.endswith("Z.md")


def test_a_terminal_is_shown_a_link_and_the_demos_allows_changes(tmp_path):
    project = Project(tmp_path, {"config.yaml": SETTINGS, "canaries/a.yaml": {"cases": [CASE]}})
    code = "from dejarun import daemon; daemon.serve(make_admin=True)"
    ours, theirs = pty.openpty()
    daemon = subprocess.Popen([sys.executable, "-c", code], cwd=project.root, stderr=theirs)
    os.close(theirs)
    try:
        with open(ours) as terminal, httpx.Client(trust_env=False, timeout=60) as browser:
            link = terminal.readline().removeprefix("To sign in, open ").strip()
            page = browser.get(link.replace("/?", "/jobs/a?"), follow_redirects=True)
            assert "Run it now" in page.text
    finally:
        daemon.kill()
        daemon.wait()


def test_a_reason_that_ends_in_half_an_emoji_is_taken(site):
    marked = site.post("/api/traces/aa11/marks", content=rb'{"reason": "rude \ud83d"}')
    assert [mark["reason"] for mark in marked.json()["marks"]] == ["rude ?"]

from contextlib import closing
from pathlib import Path

import httpx
import pytest
from selectolax.lexbor import LexborHTMLParser
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from dejarun.alerts.incidents import advance
from dejarun.common.results import TrialResult
from dejarun.config.specs.fields import AlertPolicy
from dejarun.daemon.web import create_app
from dejarun.report.wording import case_id
from tests.report.browsing import client_of, serving, token_of
from tests.report.history import (
    HOSTILE,
    HOUR,
    MORNING,
    History,
    add_trial,
    breaking,
    case,
    conversation,
)
from tests.support.oncall import OnCall, broken

TOKEN = "a-long-enough-token"
TRIAL = f"/cases/{case_id('where-is-my-order')}/trials/1"


@pytest.fixture
def history(tmp_path):
    made = History(tmp_path, {"timezone": "Asia/Tokyo"}, api=("canary", "@daily"), nightly="eval")
    with made.store:
        yield made


@pytest.fixture
def troubles():
    return []


@pytest.fixture
def site(history, troubles):
    def route(path):
        return [Route(path, lambda request: PlainTextResponse("fine"))]

    extra = {"routes": route("/metrics"), "public": route("/healthz")}
    with (
        serving(history, problems=lambda: troubles, **extra) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        client.headers["authorization"] = f"Bearer {token_of(history.deployment)}"
        yield client


@pytest.fixture
def oncall_desk(tmp_path):
    with closing(OnCall(tmp_path, None)) as desk:
        desk.start()
        desk.project.write("config.yaml", {"web": {"admin_token": TOKEN}})
        desk.runner.reconfigure(desk.project.load())
        yield desk


def configure(history, **web):
    history.project.write("config.yaml", {"web": web})
    history.reload()


def text(response):
    return " ".join(LexborHTMLParser(response.text).body.text(separator=" ").split())


def test_status_has_next_run_times_and_the_daemons_troubles(site, troubles):
    troubles.append("The disk is full.")
    page = text(site.get("/"))
    assert "11 Mar 00:00 in 9h" in page and "on request" in page and "The disk is full." in page


def test_looking_does_not_count_as_a_report(history, site):
    history.run("api", MORNING - HOUR, case("a", "fail"))
    site.get("/")
    assert history.report()["first"]


def test_every_link_works_and_others_text_stays_text(history, site):
    history.add_job("a b#?%é<i>", "canary")
    history.reload()
    history.run("api", MORNING - HOUR, case(HOSTILE, "fail", breaking(message=HOSTILE)))
    add_trial(history, "nightly", MORNING - HOUR, HOSTILE, question=HOSTILE.replace("\udc80", ""))
    history.write()
    waiting, seen = [site.base_url.join("/")], set()
    while waiting:
        if (url := waiting.pop()) not in seen:
            seen.add(url)
            response = site.get(url)
            assert response.status_code == 200, url
            assert "default-src 'none'" in response.headers["content-security-policy"]
            if "html" in response.headers["content-type"]:
                page = LexborHTMLParser(response.text)
                assert not page.css("script, img, [onerror]"), url
                waiting += [url.join(link.attributes["href"]) for link in page.css("a")]
    paths = " ".join(url.path for url in seen)
    for wanted in ("/trials/1", "/traces/aa11", "Z.json", "/jobs/a b#?%é<i>"):
        assert wanted in paths


def test_a_long_history_comes_in_pages(history, site):
    for hours in range(60, 0, -1):
        history.run("api", MORNING - hours * HOUR, case())
    first = LexborHTMLParser(site.get("/jobs/api").text)
    second = LexborHTMLParser(site.get("/jobs/api" + first.css("a")[-1].attributes["href"]).text)
    links = [a.attributes["href"] for page in (first, second) for a in page.css(".data a")]
    assert links == [f"./../runs/{n}" for n in range(60, 0, -1)]


def test_a_trial_stands_beside_its_original_while_that_is_kept(history, site):
    run = add_trial(history, "nightly", MORNING - HOUR)
    page = text(site.get(f"/runs/{run}{TRIAL}"))
    assert "asks for search" in page and "asks for refund" in page and "6 steps differ" in page
    Path(history.store.run(run).result.cases[0].trace).unlink()
    assert "its original is no longer there" in text(site.get(f"/runs/{run}{TRIAL}"))
    Path(history.store.trials(run)[0].trace).unlink()
    assert "Its trace is not kept" in text(site.get(f"/runs/{run}{TRIAL}"))
    assert "/cases/" not in site.get(f"/runs/{run}").text


def test_a_failing_trial_marks_the_wrong_call(history, site):
    run = add_trial(history, "nightly", MORNING - HOUR)
    trial_side = LexborHTMLParser(site.get(f"/runs/{run}{TRIAL}").text).css(
        ".pair > :nth-child(2) .wrong"
    )
    assert [step.css_first("b").text() for step in trial_side] == ["refund"]


def test_a_reference_trial_shows_its_action_and_the_unusual_one_stands_out(history, site):
    actions = ["call search", "text", "call search"]
    trials = [TrialResult("r", n, "pass", [], action=each) for n, each in enumerate(actions, 1)]
    watched = case("r", reference=True, actions={"call search": 2, "text": 1})
    run = history.eval("nightly", MORNING - HOUR, cases=[watched], trials=trials)
    page = site.get(f"/runs/{run}")
    assert "1 asked for search" in text(page)
    unusual = LexborHTMLParser(page.text).css(".unusual")
    assert [tag.text() for tag in unusual] == ["2 answered in text, unusual"]


def test_a_direct_eval_is_said_to_test_the_model_alone(history, site):
    run = history.eval(
        "nightly", MORNING - HOUR, findings=[breaking("drift_confirmed")], direct=True
    )
    result = history.store.run(run).result
    (alert,) = advance([], result, AlertPolicy(), MORNING, lambda: "a1")
    shown = [site.get(path).text for path in ("/", "/jobs/nightly", f"/runs/{run}")]
    for each in (*shown, history.write().markdown.read_text(), alert.findings[0].detail):
        assert "tests the model and not your code" in each


def test_old_evidence_leads_to_its_cases(history, site):
    history.add_job("support", "replay")
    history.project.write("suites/a.jsonl", conversation("aa11"))
    history.reload()
    history.run("api", MORNING - HOUR, case("eta", "fail", old_evidence=["support/a.jsonl"]))
    (link,) = LexborHTMLParser(site.get("/").text).css("#old-evidence + div .names a")
    assert "Trace aa11" in text(site.get(link.attributes["href"][1:]))


def test_alerts_with_one_cause_are_worked_together(oncall_desk):
    desk = oncall_desk
    desk.record(broken("a"), broken("b"), broken("c", message="$.price is gone"))
    site = client_of(desk.runner.deployment, desk.store, clock=lambda: desk.now)
    alike, _ = LexborHTMLParser(site.get("/alerts").text).css("article")
    for form in alike.css("article > .actions form"):
        fields = {
            each.attributes["name"]: each.attributes.get("value") or ""
            for each in form.css("input")
        }
        assert site.post(form.attributes["action"][1:], data=fields).status_code == 200
    alerts = site.get("/api/alerts").json()["alerts"]
    assert [(bool(x["acked"]), bool(x["silence"])) for x in alerts] == [(True, True)] * 2 + [
        (False, False)
    ]


def test_a_killed_run_shows_its_finished_trials(history, site):
    run = history.store.start_run("nightly", "eval", MORNING - HOUR)
    history.store.add_trials(run, TrialResult("lost-parcel", 1, "pass", []))
    history.store.abandon_run(run)
    page = text(site.get(f"/runs/{run}"))
    assert "interrupted" in page and "lost-parcel Trials 1 pass" in page


def test_a_call_of_any_length_is_shown(history, site):
    history.record(conversation("aa11").replace('"ms":61.0', '"ms":1e300'))
    assert "11574d" in text(site.get("/traces/aa11"))


def test_only_ids_reach_files(history, site):
    run = add_trial(history, "nightly", MORNING - HOUR)
    history.write()
    file = Path(history.store.run(run).result.cases[0].trace)
    for path in [
        f"/traces/{file.name}",
        f"/traces/{str(file).replace('/', '%2F')}",
        f"/runs/{run}/cases/{file.name}",
        "/reports/..%2Fdejarun.db",
        "/reports/20260310T060000Z.db",
        "/traces/%00",
        "/jobs/%00",
        "/runs/99",
        "/runs/²",
        "/runs/" + "9" * 5000,
        "/jobs/api?before=x",
    ]:
        assert site.get(path).status_code == 404, path


def test_a_damaged_report_spoils_no_list(history, site):
    history.write().json.write_text("{")
    assert "cannot be read" in text(site.get("/reports"))
    assert site.get("/reports/20260310T060000Z.html").status_code == 200


def test_nothing_can_be_changed(site):
    assert {site.request(verb, "/").status_code for verb in ("POST", "PUT", "DELETE")} == {405}


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8470", 200),
        ("LOCALHOST", 200),
        ("[::1]:1", 200),
        ("ops.example", 200),
        ("other.example", 400),
        ("localhost.other.example", 400),
        ("127.0.0.1.other.example", 400),
        ("other.example@localhost", 400),
        ("", 400),
    ],
)
def test_the_host_header_is_checked(history, site, host, status):
    configure(history, url="https://ops.example")
    assert site.get("/metrics", headers={"host": host}).status_code == status


def test_with_no_token_set_the_daemons_own_only_reads(history, site):
    token = site.headers.pop("authorization").split()[1]
    file = history.deployment.settings.state / "web-token"
    assert (file.read_text().strip(), file.stat().st_mode & 0o777) == (token, 0o600)
    for path in ("/", "/traces", "/api/traces", "/reports", "/api", "/?token=", "/?token=x"):
        refusal = site.get(path)
        assert (refusal.status_code, "serve --link" in refusal.text) == (401, True), path
    assert site.get("/healthz").status_code == site.get("/metrics").status_code == 200

    landed = site.get(f"/traces?token={token}&status=ok", follow_redirects=True)
    assert landed.url.raw_path == b"/traces?status=ok" and "Signed in as a reader" in text(landed)
    assert token not in landed.text + str(dict(site.cookies))
    assert token not in site.get("/", auth=(token, token)).text
    assert site.post("/api/jobs/api/runs").status_code == 403
    configure(history, admin_token=TOKEN)
    assert site.post("/api/jobs/api/runs").status_code == 403
    assert "<button" not in site.get("/jobs/api").text and site.get("/sign-in").status_code == 401
    admin = site.get("/jobs/api", auth=("noor", TOKEN))
    assert "Run it now" in text(admin) and "Signed in as noor" in text(admin)
    configure(history, token="another-long-token")
    assert site.get("/").status_code == site.get("/metrics").status_code == 401


def test_a_token_that_others_could_read_is_replaced(history):
    first = token_of(history.deployment)
    assert token_of(history.deployment) == first
    (history.deployment.settings.state / "web-token").chmod(0o644)
    assert token_of(history.deployment) != first


def test_another_address_takes_the_token(history, site):
    configure(history, listen="0.0.0.0:8470", token=TOKEN)  # only loopback is bound
    for path in ("/", "/metrics", "/traces", "/nowhere", f"/?token={TOKEN}"):
        assert site.get(path).status_code == 401
    for wrong in ("Bearer", "Bearer x", "Basic !", "Basic Og==", TOKEN, b"Basic \xe9"):
        assert site.get("/", headers={"authorization": wrong}).status_code == 401
    assert site.get("/", auth=("anyone", TOKEN)).status_code == 200
    bearer = {"authorization": f"Bearer {TOKEN}", "host": "dejarun:8470"}
    assert site.get("/metrics", headers=bearer).status_code == 200
    assert site.get("/healthz").status_code == 200


def test_a_reload_cannot_unlock_an_address_that_is_still_bound(history):
    app = create_app(lambda: history.deployment, history.store)
    in_process = TestClient(app)  # its server address is not loopback
    assert in_process.get("/", headers={"host": "localhost"}).status_code == 401
    assert in_process.get("/metrics", headers={"host": "localhost"}).status_code == 401


def test_the_daemons_troubles_hold_no_secret(history, site, troubles, monkeypatch):
    monkeypatch.setenv("WEB_TOKEN", TOKEN)
    configure(history, token="${WEB_TOKEN}")
    troubles.append(f"cannot use {TOKEN}")
    shown = site.get("/", auth=("", TOKEN)).text
    assert "cannot use " in shown and TOKEN not in shown


def test_a_jobs_silence_is_ended_from_a_group_of_its_alerts_also_twice(oncall_desk):
    desk = oncall_desk
    desk.record(broken("a"), broken("b"))
    assert desk.project.run("alerts", "silence", "carrier", "--for", "100y").status == 0
    site = client_of(desk.runner.deployment, desk.store, clock=lambda: desk.now)
    first, second = (one["id"] for one in site.get("/api/alerts").json()["alerts"])
    for _ in range(2):
        ended = site.post(f"/alerts/{first}/silence", data={"end": "true", "also": second})
        assert (ended.status_code, site.get("/api/alerts").json()["silences"]) == (200, [])

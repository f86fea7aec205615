"""Whether a change in an answer breaks the agent, as its own recordings show."""

import pytest

from tests.support.http import Response, serve
from tests.support.runs import python

PARCEL = {"status": "late", "eta": "Friday", "price": 12, "depot": {"id": 7}, "note": "x"}
LOG = "__pycache__/bodies.pyc"  # every kind of run writes bytecode for real
AGENT = """
import os, time, dejarun, httpx

def fetch(parcel):
    return httpx.get(f"{os.environ['CARRIER']}/parcels/{parcel}").json()

@dejarun.tool(effect="read")
def track(parcel):
    open(os.environ["LOG"], "a").write("track ")
    found = fetch(parcel)
    return {"eta": found["eta"], "status": found.get("status"), "price": float(found["price"])}

@dejarun.tool(effect="write")
def reroute(parcel):
    open(os.environ["LOG"], "a").write("reroute ")
    return fetch(parcel)["eta"]

@dejarun.agent
def by_tool(parcel):
    time.sleep(float(os.environ.get("SLOW", 0)))
    return f"{track(parcel)}"

@dejarun.agent
def bare(parcel):
    found = fetch(parcel)
    return f"{found['eta'].upper()} {found.get('status')}"

@dejarun.agent
def by_write(parcel):
    return reroute(parcel)
"""


@pytest.fixture
def carrier(site, watch, monkeypatch):
    api = site({"/parcels/1": PARCEL, "/parcels/2": PARCEL})
    monkeypatch.setenv("CARRIER", api.url)
    monkeypatch.setenv("LOG", str(watch.root / LOG))
    watch.write(LOG, b"")
    watch.write("shop.py", AGENT)

    def rest_on(agent, case=None):
        source = f"import dejarun, shop\nwith dejarun.record('suites/t.jsonl'): shop.{agent}('2')"
        assert python(source, cwd=watch.root).returncode == 0
        suite = {"kind": "replay", "agent": f"shop:{agent}", "dry_run": True}
        watch.write("suites/s.yaml", suite | {"cases": [{"name": "t", "trace": "t.jsonl"}]})
        watch.start_with(case or {"url": f"{api.url}/parcels/1"})
        (watch.root / LOG).write_text("")

    def change(*gone, **fields):
        api.pages["/parcels/1"] = {k: v for k, v in (PARCEL | fields).items() if k not in gone}
        api.requests.clear()
        (case,) = watch.cases()
        assert case["status"] == "fail" and "/parcels/2" not in api.paths
        return case["impact"], case.get("impact_detail")

    api.rest_on, api.change = rest_on, change
    return api


def test_a_read_tool_is_run_against_each_kind_of_change(carrier):
    carrier.rest_on("by_tool")
    assert carrier.change("eta") == ("breaks", "track raises KeyError: 'eta' (shop.py:10), in s/t")
    impact, detail = carrier.change(status=None)
    assert impact == "changes" and 'result.status: recorded "late", now null' in detail
    assert carrier.change("depot", note=3) == ("none", "nothing differs in 1 replay case")
    assert carrier.change(price="99.5")[0] == "none"  # only its form changed, which float() takes
    assert carrier.change(price="99 EUR")[0] == "breaks"


def test_without_a_tool_the_agent_is_run(carrier):
    carrier.rest_on("bare")
    impact, detail = carrier.change(eta=None)
    assert impact == "breaks" and "the agent raises AttributeError" in detail
    assert "shop.py:25" in detail
    impact, detail = carrier.change("status")
    assert impact == "changes" and "FRIDAY None" in detail
    assert carrier.change("note")[0] == "none"


def test_a_tool_case_has_an_impact_and_reports_a_change_once(carrier, watch):
    carrier.rest_on("by_tool", {"tool": "shop:track", "args": {"parcel": "1"}})
    assert carrier.change(status=None)[0] == "changes"
    assert watch.verdict() == ("fail", ["now_null"])
    assert watch.findings[0]["message"].startswith("GET /parcels/{id}: $.status")


def test_without_evidence_it_is_unknown(carrier, watch):
    carrier.rest_on("by_tool")
    watch.write("shop.py", AGENT.replace('found["eta"]', '"soon"'))
    impact, detail = carrier.change("eta")
    assert impact == "unknown" and "the unedited recording does not replay" in detail
    (watch.root / "suites/s.yaml").unlink()
    assert carrier.change("eta") == ("unknown", "no replay case rests on it")
    carrier.pages["/parcels/1"] = Response(status=500)
    assert watch.cases()[0]["impact"] == "unknown"


def test_the_body_of_a_write_never_runs(carrier, watch):
    carrier.rest_on("by_write")
    assert carrier.change("eta")[0] == "unknown"
    assert (watch.root / LOG).read_text() == ""


def test_a_change_is_tried_once_and_routed_by_its_impact(carrier, watch):
    carrier.rest_on("by_tool")
    with serve(lambda request: "ok") as inbox:
        alerts = [
            {"type": "webhook", "url": f"{inbox.url}/pager", "match": {"impact": "breaks"}},
            {"type": "slack", "url": f"{inbox.url}/chat", "match": {"impact": ["none"]}},
        ]
        watch.write("config.yaml", {"alerts": alerts})
        assert carrier.change("note") == carrier.change("note")
        assert (watch.root / LOG).read_text() == "track track "  # the control, and the edit
        carrier.change("note", "eta")
    chat, pager = inbox.requests
    assert chat.json["text"].startswith("No effect on the recorded cases: api/one is failing")
    assert (pager.path, pager.json["impact"]) == ("/pager", "breaks")
    assert "**Breaks the agent:** `track raises KeyError" in report_of(watch)


def report_of(watch):
    watch.write("config.yaml", "")
    watch.run("report")
    return next((watch.root / ".dejarun/reports").glob("*.md")).read_text()


def test_a_slow_agent_holds_no_alert_back_and_is_tried_again(carrier, monkeypatch):
    carrier.rest_on("by_tool")
    monkeypatch.setattr("dejarun.canary.impact.SECONDS", 0.5)
    monkeypatch.setenv("SLOW", "3600")
    impact, detail = carrier.change("eta")
    assert impact == "unknown" and "the next run gives it longer" in detail
    monkeypatch.setenv("SLOW", "0.6")
    assert carrier.change("eta")[0] == "breaks"

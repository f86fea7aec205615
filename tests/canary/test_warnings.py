"""What must not pass quietly: deadlines, failures under status 200, XML and OpenAPI."""

import json
import socket
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from dejarun.jobs import Runner
from tests.support.http import Response, serve

DAY, NOW = timedelta(days=1), datetime(2027, 3, 1, tzinfo=UTC)
ITEM = "<item><title><![CDATA[{}]]></title><link>http://x/1</link><pubDate>Mon</pubDate></item>"


def feed(*items, encoding="utf-8"):
    body = f'<?xml version="1.0" encoding="{encoding}"?><rss><channel><title>News</title>'
    body += "".join(items) + "</channel></rss>"
    return Response(body.encode(encoding), headers={"content-type": "application/rss+xml"})


@pytest.fixture
def api(site, watch):
    made = site()

    def start(first, **case):
        made.pages["/a"] = first
        watch.start_with({"url": f"{made.url}/a", **case})

    def then(answer):
        made.pages["/a"] = answer
        return watch.verdict()

    made.start, made.then = start, then
    return made


def test_a_sunset_is_told_when_first_seen_and_a_week_before(api, watch):
    api.start({"id": 1})
    sunset = {"sunset": format_datetime(NOW + 60 * DAY, usegmt=True)}
    api.pages["/a"], now, told, quiet = Response({"id": 1}, headers=sunset), NOW, [], []
    with serve(lambda request: "ok") as inbox:
        watch.write("config.yaml", {"alerts": [{"type": "webhook", "url": inbox.url}]})
        watch.define({"url": f"{api.url}/a"}, alert={"remind": "1h", "after": 3})
        with Runner(watch.load(), lambda: now) as runner:
            for day in (0, 1, 31, 52, 54, 55):
                now = NOW + day * DAY
                assert day == 54 or runner.run("api").status == "pass"  # 54: though it does not run
                runner.deliver()
                told.append(len(inbox.requests))
                quiet.append(runner.report().quiet)
            api.pages["/a"] = {"id": 1}
            runner.run("api")
            runner.deliver()
    assert (told, quiet) == ([1, 1, 1, 1, 2, 2], [True, True, False, False, False, False])
    assert [request.json["reason"] for request in inbox.requests] == [
        "opened",
        "changed",
        "recovered",
    ]


def test_alert_notices_chooses_the_codes(api, watch):
    api.start({"id": 1})
    watch.define({"url": f"{api.url}/a"}, alert={"notices": "field_added"})
    api.then(Response({"id": 1, "more": 2}, headers={"deprecation": "true"}))
    (alert,) = watch.run("alerts", "list", "--json").json()["alerts"]
    assert [finding["code"] for finding in alert["findings"]] == ["field_added"]
    watch.define(alert={"notices": ["sunsett"]})
    assert 'Did you mean "sunset"?' in watch.run("check").text


@pytest.mark.parametrize(
    "failure",
    [{"errors": [{"message": "upstream down"}]}, {"error": "x"}, {"ok": False}, {"success": False}],
)
def test_a_failure_under_status_200_fails(api, watch, failure):
    good = {"data": {"parcels": [1]}, "ok": True, "success": True, "error": None}
    api.start(good)
    assert api.then(good | {"errors": []}) == ("pass", ["field_added"])
    assert api.then(good | failure) == ("fail", ["reported_failure"])
    watch.record("--force", "--samples", "1")
    assert watch.verdict() == ("pass", [])


def test_absent_pins_other_paths(api, watch):
    api.start({"items": [{"id": 1}]}, absent=["$.items[*].warning"])
    assert api.then({"items": [{"id": 1, "warning": None}]})[0] == "pass"
    assert api.then({"items": [{"id": 1}, {"id": 2, "warning": "x"}]}) == (
        "fail",
        ["field_present"],
    )
    assert "is there in" in watch.run("canary", "record").text


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"error": {"message": "The model gpt-4 has been deprecated"}}, 404, "model is retired"),
        ({"error": {"type": "not_found_error", "message": "model: claude-2"}}, 404, "retired"),
        ({"detail": "Ask mia@shop.com"}, 403, 'It said: "Ask user1@redacted.example"'),
        ("<?xml version='1.0'?><Error><Message>Slow down</Message></Error>", 503, '"Slow down"'),
        ("upstream\ntimed out", 504, '"upstream timed out"'),
    ],
)
def test_an_error_status_quotes_the_service(api, watch, body, status, said):
    api.start(feed())
    assert api.then(Response(body, status))[0] == "fail"
    assert said in watch.findings[0]["message"]


def test_xml_has_a_shape_in_which_the_number_of_items_does_not_count(api, watch):
    api.start(feed(ITEM.format("One")), same=["$.rss.channel.title"])
    for items in ([], [ITEM.format("Two")] * 3):
        assert api.then(feed(*items)) == ("pass", [])
    assert api.then(feed(ITEM.replace("pubDate", "date"))) == (
        "fail",
        ["field_removed", "field_added"],
    )
    assert watch.findings[0]["path"] == "$.rss.channel.item.pubDate"
    assert api.then(feed(ITEM.replace("item>", "entry>")))[0] == "fail"
    bomb = b'<?xml version="1.0"?><!DOCTYPE r [<!ENTITY a "b">]><rss>&a;</rss>'
    assert api.then(Response(bomb, headers=feed().headers)) == ("fail", ["body_unparseable"])


def test_a_selector_sees_what_html_parsing_drops(api, watch):
    api.start(feed(ITEM.format("値上げ")), compare="text", selector="item > title, link")
    assert json.loads(watch.baseline.read_bytes())["answer"]["sample"] == ["値上げ", "http://x/1"]
    assert api.then(feed(ITEM.format("値上げ"), encoding="shift_jis")) == ("pass", [])
    assert api.then(feed(ITEM.format("値下げ"))) == ("fail", ["text_changed"])


def test_a_baseline_from_before_xml_was_parsed_still_passes_and_says_so(api, watch):
    api.start(feed(ITEM))
    answer = {"status": 200, "media_types": ["application/rss+xml"], "body": "text"}
    old = {"format": 1, "request": {"target": "GET /a"}, "robots": [], "answer": answer}
    watch.baseline.write_text(json.dumps(old))
    assert watch.verdict() == ("pass", ["little_to_compare"])
    watch.record()
    assert watch.verdict() == ("pass", [])


def test_a_new_baseline_is_never_said_to_be_from_before_xml_was_parsed(api, watch):
    api.start(Response(b"", headers=feed().headers))
    assert watch.verdict() == ("pass", [])
    api.start({"id": 1})
    assert api.then(Response("<Error/>", 503, feed().headers)) == ("fail", ["status_changed"])


def test_add_watches_an_openapi_document_exactly(api, watch):
    def document(required):
        parameters = [{"name": "id", "required": required}]
        return {"openapi": "3.1.0", "paths": {"/a": {"get": {"parameters": parameters}}}}

    api.pages["/a"] = document(False)
    assert "shape misses most" in watch.run("canary", "add", f"{api.url}/a", "--job", "api").out
    assert api.then(document(True)) == ("fail", ["value_changed"])


def test_trouble_with_our_proxy_is_no_change_of_theirs(api, watch):
    api.start({"id": 1})
    denied = Response(status=403, headers={"x-squid-error": "ERR_ACCESS_DENIED 0"})
    for answer in (Response(status=407), denied):
        with serve(lambda request, answer=answer: answer) as proxy:
            assert watch.verdict({"HTTP_PROXY": proxy.url}) == ("error", ["bad_request"])
    assert watch.verdict({"HTTP_PROXY": proxy.url}) == ("error", ["bad_request"])  # it is gone
    watch.define({"url": f"{api.url}/a".replace("http", "https")})
    with serve(lambda request: {}) as proxy:  # it does not take CONNECT
        status, codes = watch.verdict({"HTTPS_PROXY": proxy.url})
    assert (status, codes[-1]) == ("error", "bad_request")


def test_a_lack_of_file_descriptors_is_no_change_of_theirs(api, watch, monkeypatch):
    api.start({"id": 1})

    def exhausted(*args, **kwargs):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(socket, "create_connection", exhausted)
    assert watch.verdict() == ("error", ["local_trouble"])


def test_robots_changed_shows_the_url_and_the_diff(api, watch):
    api.pages["/robots.txt"] = "User-agent: *\nDisallow: /old\n"
    api.start({"id": 1})
    api.pages["/robots.txt"] = "User-agent: *\nDisallow: /new\n"
    assert watch.verdict() == ("pass", ["robots_changed"])
    assert watch.findings[0]["message"].startswith(f"{api.url}/robots.txt changed")
    assert watch.findings[0]["detail"] == "- Disallow: /old\n+ Disallow: /new"


def test_the_timeout_covers_redaction_and_comparison(api, watch):
    api.start({"text": "a"}, compare="exact", timeout="1s", robots=False)
    long = {"text": " ".join(f"m{n}@shop.com" for n in range(400_000))}
    assert api.then(long)[1] == ["timeout"]

import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Event

import pytest

from dejarun.common.results import Finding, JobResult
from dejarun.daemon.health import Health
from dejarun.daemon.tasks import DeliveryThreads
from dejarun.jobs import Runner
from tests.support.http import Response, serve
from tests.support.oncall import broken, passing


def answering(status, **headers):
    return lambda request: Response("no", status, headers)


def test_a_receiver_that_is_down_loses_nothing_and_hears_all_in_order(oncall, inbox):
    oncall.start(inbox.entry(name="hook"))
    inbox.handler = answering(503)
    oncall.run(broken())
    (left,) = oncall.run(passing())
    assert str(left) == "2 messages not delivered to hook, and kept for the next try: HTTP 503 no."
    inbox.handler = answering(200)
    oncall.start(inbox.entry(name="hook"))
    assert oncall.runner.deliver() == []
    first, second, third, last = inbox.bodies()
    assert first == second == third
    assert last["state"] == "resolved"


def test_attempts_back_off_up_to_five_minutes(oncall, inbox):
    oncall.start(inbox.entry(name="hook"))
    inbox.handler = answering(500)
    oncall.record(broken())
    waits = []
    for _ in range(11):
        oncall.runner.deliver("hook", force=False)
        oncall.runner.deliver("hook", force=False)
        due = oncall.runner.due()["hook"]
        waits.append((due - oncall.now).seconds)
        oncall.now = due
    assert waits == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert len(inbox.requests) == 11
    oncall.wait(days=-1)
    assert oncall.runner.due() == {"hook": oncall.now}


@pytest.mark.parametrize(("header", "seconds"), [("120", 120), ("99999999", 3600), ("soon", 1)])
def test_retry_after_is_honoured(oncall, inbox, header, seconds):
    oncall.start(inbox.entry(name="hook"))
    inbox.handler = answering(429, **{"retry-after": header})
    oncall.run(broken())
    assert oncall.runner.due() == {"hook": oncall.now + timedelta(seconds=seconds)}


def test_a_hanging_receiver_holds_up_no_other(oncall, inbox):
    other_was_served = Event()
    inbox.handler = lambda request: other_was_served.set() or "ok"
    with serve(lambda request: Response("", 200 if other_was_served.wait(8) else 500)) as slow:
        oncall.start({"type": "webhook", "url": slow.url}, inbox.entry())
        assert oncall.run(broken()) == []


def test_a_dripping_answer_does_not_outlast_the_timeout(oncall, inbox):
    def drip():
        while True:
            yield "."
            time.sleep(0.02)

    inbox.handler = lambda request: Response(drip(), 500)
    oncall.start(inbox.entry(timeout="300ms"))
    assert oncall.run(broken())[0].error == "no answer in 0.3s"


def test_a_rejected_message_is_set_aside_openly_and_blocks_no_other(oncall, inbox):
    inbox.handler = lambda request: Response("too big", 413 if request.json["case"] == "a" else 200)
    oncall.start(inbox.entry(name="hook"))
    (left,) = oncall.run(broken("a"), broken("b"))
    assert str(left) == "hook rejected 1 message: HTTP 413 too big. See: dejarun alerts list"
    assert [case for case, _ in inbox.news()] == ["a", "a", "a", "b", "a"]
    assert oncall.runner.deliver() == []
    assert "HTTP 413 too big" in oncall.project.run("alerts", "list", "--all").out


@pytest.mark.parametrize(
    ("later", "delivered", "rejected"),
    [
        ([broken("a"), broken("b")], [("b", "opened"), ("a", "opened")], 0),
        ([passing("a")], [("a", "recovered")], 1),
    ],
)
def test_a_passed_over_message_is_sent_late_unless_it_would_undo_newer_news(
    oncall, inbox, later, delivered, rejected
):
    inbox.handler = lambda request: Response("", 403 if len(inbox.requests) <= 3 else 200)
    oncall.start(inbox.entry())
    oncall.run(broken("a"))
    oncall.run(*later)
    oncall.runner.deliver()
    assert inbox.news()[3:] == delivered
    assert len(oncall.store.undeliverable_messages()) == rejected


def test_newer_news_of_one_case_does_not_bury_the_others_in_its_message(oncall, inbox):
    inbox.handler = lambda request: Response("", 403 if len(inbox.requests) <= 3 else 200)
    oncall.start(inbox.entry("slack"))
    oncall.run(broken("a"), broken("b"))
    oncall.run(passing("a"), broken("b"))
    assert oncall.runner.deliver() == []
    assert [body["text"] for body in inbox.bodies()[3:]] == [
        "Resolved: carrier/a recovered",
        "carrier/b is failing: $.eta is gone",
    ]


def test_a_person_never_reads_resolved_last_while_the_case_fails(oncall, inbox):
    inbox.handler = lambda request: Response("", 403 if len(inbox.requests) <= 4 else 200)
    oncall.start(inbox.entry("slack"))
    for case in (broken(), passing(), broken()):
        oncall.run(case)
    assert inbox.bodies()[-1]["text"] == "carrier/tracking is failing: $.eta is gone"


def open_pages(events):
    pages = {}
    for event in events:
        if event["event_action"] == "trigger":
            pages[event["dedup_key"]] = event["payload"]["summary"]
        else:
            pages.pop(event["dedup_key"], None)
    return list(pages.values())


@pytest.mark.parametrize(
    ("heard", "queued", "expected"),
    [
        # The new page is refused, and the old one is closed.
        (
            [broken()],
            [[broken(code="type_changed", message="$.eta is a number")]],
            ["carrier/tracking is failing in a new way: $.eta is a number"],
        ),
        # A page for two cases is refused, and closed by the second to recover.
        (
            [passing()],
            [[broken("a"), broken("b")], [passing("a"), broken("b")], [passing("b")]],
            [],
        ),
    ],
)
def test_a_pager_that_refused_for_a_moment_ends_with_the_right_pages(
    oncall, inbox, heard, queued, expected
):
    oncall.start(inbox.entry("pagerduty", routing_key="k"))
    oncall.run(*heard)
    before = len(inbox.requests)
    inbox.handler = lambda request: Response("", 500 if len(inbox.requests) <= before + 3 else 200)
    for cases in queued:
        oncall.record(*cases)
    for _ in range(3):
        oncall.runner.deliver()
    events = inbox.bodies()
    assert open_pages(events[:before] + events[before + 3 :]) == expected


def test_correcting_a_pager_s_url_opens_each_page_once_and_closes_it(oncall, inbox):
    oncall.start(inbox.entry("pagerduty", "/typo", routing_key="k"))
    oncall.record(broken("a"))
    oncall.record(broken("a"), broken("b"))
    oncall.start(inbox.entry("pagerduty", "/right", routing_key="k"))
    oncall.runner.deliver()
    assert open_pages(inbox.bodies()) == [f"carrier/{x} is failing: $.eta is gone" for x in "ab"]
    oncall.run(passing("a"), passing("b"))
    assert open_pages(inbox.bodies()) == []


def test_the_end_of_a_job_s_error_is_not_told_as_its_recovery(oncall, inbox, monkeypatch):
    monkeypatch.setattr("dejarun.receivers.slack.SlackSpec.pace", 0)
    oncall.start(inbox.entry("slack"))
    oncall.run(broken("a"), broken("b"))
    oncall.record_result(JobResult.not_run("carrier", "canary", Finding("job_error", "notice", "")))
    oncall.run(passing("a"), broken("b"))
    assert [body["text"] for body in inbox.bodies()[2:]] == [
        "Resolved: carrier is no longer unable to run",
        "Resolved: carrier/a recovered",
    ]


def test_a_failing_case_s_notice_does_not_say_that_it_passes(oncall, inbox):
    oncall.start(inbox.entry("pagerduty", routing_key="k"))
    case = broken()
    case.findings.append(Finding("sunset", "notice", "it ends in May"))
    oncall.run(case)
    assert open_pages(inbox.bodies()) == [
        "carrier/tracking is failing: $.eta is gone",
        "carrier/tracking has a notice: it ends in May",
    ]


@pytest.mark.parametrize("kind", ["apprise", "webhook"])
def test_what_may_be_an_outage_holds_up_no_other_message_and_is_kept_for_a_day(oncall, inbox, kind):
    inbox.handler = lambda request: Response("", 500 if b"poison" in request.body else 200)
    url = inbox.url.replace("http", "json") if kind == "apprise" else inbox.url
    oncall.start({"type": kind, "url": url})
    oncall.run(broken("poison"), broken("wholesome", "type_changed"))
    left = [oncall.runner.deliver() for _ in range(4)][-1]
    assert [(each.count, each.given_up) for each in left] == [(1, False)]
    assert sum(b"wholesome" in request.body for request in inbox.requests) == 1
    oncall.wait(days=1)
    oncall.run(broken("poison"), passing("wholesome"))
    assert len(oncall.store.undeliverable_messages()) == 1


def test_no_proxy_may_hold_an_ipv6_range(oncall, inbox, monkeypatch):
    with serve(answering(403)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "::1/128,127.0.0.0/8")
        oncall.start(inbox.entry())
        assert (oncall.run(broken()), proxy.requests) == ([], [])


def test_an_alert_is_cut_to_what_its_apprise_service_takes(oncall, inbox, monkeypatch):
    monkeypatch.setattr("apprise.plugins.custom_json.NotifyJSON.body_maxlen", 400)
    oncall.start({"type": "apprise", "url": inbox.url.replace("http", "json")})
    assert oncall.run(*(broken(f"case-{n}-" + "x" * 60) for n in range(20))) == []
    (sent,) = inbox.bodies()
    assert len(sent["message"]) <= 400 and "…\n…" in sent["message"]


def test_a_message_queued_during_a_delivery_is_no_failure(oncall, inbox):
    def take(request):
        if len(inbox.requests) == 1:
            oncall.record(passing())
        return "ok"

    inbox.handler = take
    oncall.start(inbox.entry())
    assert oncall.run(broken()) == []
    assert inbox.news() == [("tracking", "opened"), ("tracking", "recovered")]


def test_the_daemon_does_not_blame_a_receiver_that_another_process_is_serving(oncall, inbox):
    oncall.start(inbox.entry(name="hook"))
    oncall.record(broken())
    health = Health(str)
    with oncall.store.lock("receiver hook"):
        DeliveryThreads(oncall.runner, health, lambda: oncall.now).finish()
    assert (health.problems(), inbox.requests) == ([], [])


def test_a_receiver_that_refuses_everything_for_a_while_loses_nothing(oncall, inbox):
    inbox.handler = answering(401)
    oncall.start(inbox.entry())
    for case in (broken(), passing()) * 3:
        oncall.run(case)
        oncall.wait(days=1)
    inbox.requests.clear()
    inbox.handler = answering(204)
    assert oncall.runner.deliver() == []
    assert [body["state"] for body in inbox.bodies()] == ["firing", "resolved"] * 3


def test_messages_wait_for_an_unset_variable(oncall, inbox, monkeypatch):
    entry = {"type": "webhook", "url": "${HOOK_URL}"}
    monkeypatch.delenv("HOOK_URL", raising=False)
    oncall.start(entry)
    oncall.run(broken())
    (left,) = oncall.run(passing())
    assert (left.count, "HOOK_URL" in left.error, oncall.runner.due()) == (2, True, {})
    monkeypatch.setenv("HOOK_URL", inbox.url)
    oncall.start(entry)
    assert oncall.runner.deliver(left.receiver) == []
    assert inbox.news() == [("tracking", "opened"), ("tracking", "recovered")]


def test_correcting_a_url_sends_the_backlog_there_once(oncall, inbox):
    oncall.start(inbox.entry(path="/typo"))
    oncall.record(broken("a"), broken("b"))
    oncall.record(passing("a"), broken("b"))
    oncall.start(inbox.entry(path="/right"))
    assert oncall.runner.deliver() == []
    assert inbox.news("/right") == [("a", "opened"), ("b", "opened"), ("a", "recovered")]


def test_messages_are_kept_for_a_receiver_that_leaves_and_returns(oncall, inbox, caplog):
    oncall.start(inbox.entry())
    oncall.record(broken())
    oncall.start()
    assert oncall.runner.deliver() == []
    assert "no longer in the configuration" in caplog.text
    assert [message.state for message in oncall.store.undeliverable_messages()] == ["orphaned"]
    oncall.start(inbox.entry())
    oncall.runner.deliver()
    assert inbox.news() == [("tracking", "opened")]


def test_a_returning_pager_is_not_left_with_the_pages_of_what_ended_meanwhile(oncall, inbox):
    pager = inbox.entry("pagerduty", routing_key="k")
    oncall.start(pager)
    oncall.record(broken("a"), broken("b"), broken("c", "type_changed"))
    oncall.start()
    oncall.run(passing("a"), broken("b"), passing("c"))
    oncall.start(pager)
    oncall.runner.deliver()
    assert open_pages(inbox.bodies()) == ["2 cases of carrier are failing: $.eta is gone"]


def test_no_receiver_secret_is_stored_printed_or_logged(oncall, inbox, caplog):
    caplog.set_level(logging.DEBUG)
    inbox.handler = lambda request: Response(f"Cannot POST {request.path} {request.headers}", 404)
    oncall.start(inbox.entry(path="/T0/zebrazebra?k=yakyakyak", headers={"X-Pin": "gnugnugnu"}))
    (left,) = oncall.run(broken())
    assert "Cannot POST" in left.error
    seen = f"{left} {caplog.text} {oncall.store.waiting_messages()} {oncall.store.open_incidents()}"
    assert not [word for word in ("zebra", "yak", "gnu") if word in seen]


def test_rival_couriers_and_a_flaky_receiver_keep_order_and_send_each_message_once(oncall, inbox):
    accepted, chance = [], random.Random(6)

    def flaky(request):
        if chance.random() < 0.3:
            raise ConnectionError
        accepted.append(request.json["id"])
        return "ok"

    def deliver_all(_):
        with Runner(deployment) as runner:
            while runner.deliver():
                pass

    inbox.handler = flaky
    oncall.start(inbox.entry())
    deployment = oncall.runner.deployment
    for case in (broken(), passing()) * 10:
        oncall.record(case)
    queued = [message.id for message in oncall.store.waiting_messages()]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(deliver_all, range(3)))
    assert accepted == queued

from datetime import UTC, datetime

import pytest

from tests.support.http import Response
from tests.support.oncall import broken, passing


@pytest.fixture
def alerts(oncall, inbox):
    oncall.now = datetime.now(UTC)
    oncall.start(inbox.entry(name="hook"))
    return lambda *arguments: oncall.project.run("alerts", *arguments)


def test_list_shows_what_is_open_and_what_waits(oncall, alerts):
    assert alerts("list").out == "No alert is open.\n"
    oncall.run(broken("old"), broken(message="\x1b[2Jgone"))
    oncall.record(passing("old"), broken(message="\x1b[2Jgone"))
    shown = alerts("list").out
    assert "firing  carrier/tracking" in shown and "\\x1b[2Jgone" in shown
    assert "1 message not delivered" in shown
    listed = alerts("list", "--all", "--json").json()
    assert [(one["case"], one["state"]) for one in listed["alerts"]] == [
        ("tracking", "firing"),
        ("old", "resolved"),
    ]
    assert listed["undelivered"][0]["title"] == "Resolved: carrier/old recovered"


def test_list_does_not_pass_a_removed_case_off_as_resolved(oncall, alerts):
    oncall.run(broken("old"), passing())
    oncall.run(passing())
    assert "removed  carrier/old" in alerts("list", "--all").out


def test_ack_takes_an_id_a_case_or_a_job(oncall, alerts):
    oncall.run(broken("a"), broken("dir/b.jsonl"), broken("c"))
    first = oncall.store.open_incidents()[0]
    for count, target in enumerate([first.id[:8], "carrier/dir/b.jsonl", "carrier"], 1):
        assert alerts("ack", target).status == 0
        assert alerts("list").out.count("acked") == count


def test_a_silence_is_listed_and_can_be_ended(oncall, alerts, inbox):
    assert alerts("silence", "carrier", "--for", "2h", "--reason", "migration").status == 0
    oncall.run(broken())
    shown = alerts("list").out
    assert ("silenced" in shown, "migration" in shown, inbox.requests) == (True, True, [])
    assert alerts("silence", "carrier", "--end").out == "Ended the silence on carrier.\n"
    oncall.runner.deliver()
    assert inbox.news() == [("tracking", "opened")]


@pytest.mark.parametrize("silenced", ["GET /parcels/*", None])
def test_a_silence_by_id_covers_that_alert_alone_and_outlives_it(oncall, alerts, inbox, silenced):
    if silenced:
        oncall.run(broken(silenced))
    else:
        oncall.run()  # the job as a whole
    alert = oncall.store.open_incidents()[0].id[:8]
    assert {alerts("silence", alert, "--for", "2h").status for _ in range(2)} == {0}
    oncall.run(passing("GET /parcels/*"), broken("GET /parcels/*/events"))
    assert ("GET /parcels/*/events", "opened") in inbox.news()
    oncall.run(broken("GET /parcels/*"), broken("GET /parcels/*/events"))  # a new alert
    assert not any(one["silence"] for one in alerts("list", "--json").json()["alerts"])
    (silence,) = alerts("list", "--json").json()["silences"]
    assert {alerts("silence", each, "--end").status for each in (alert, silence["id"])} == {0}
    assert alerts("list", "--json").json()["silences"] == []


@pytest.mark.parametrize(("case", "warned"), [("track*", False), ("traking", True)])
def test_a_silence_that_covers_no_case_says_so(oncall, alerts, case, warned):
    oncall.run(passing())
    assert (case in alerts("silence", f"carrier/{case}", "--for", "2h").err) == warned


@pytest.mark.parametrize(("job", "warned"), [("carr*", False), ("carier", True)])
def test_a_match_that_fits_no_job_is_warned_of(oncall, inbox, job, warned):
    oncall.start(inbox.entry(match={"job": job}))
    warning = f'no job fits "{job}", so no alert is sent for it. Did you mean "carrier"?'
    assert (warning in oncall.project.run("check").err) == warned


def test_the_test_fires_resolves_and_stores_nothing(oncall, alerts, inbox):
    assert alerts("test").out == "hook: delivered\n"
    assert [body["state"] for body in inbox.bodies()] == ["firing", "resolved"]
    assert [finding["code"] for finding in inbox.bodies()[0]["findings"]] == ["test"]
    inbox.handler = lambda request: Response("no_service", 404)
    failed = alerts("test", "webhook")
    assert (failed.status, failed.out) == (3, "hook: not delivered: HTTP 404 no_service\n")
    assert oncall.store.waiting_messages() == oncall.store.open_incidents() == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("ack carrier", 'No open alert fits "carrier"'),
        ("silence carier --for 1h", 'Did you mean "carrier"'),
        ("silence carrier", "--for 2h"),
        ("silence carrier --for 30", "is not a duration"),
        ("silence carrier --end", "There is no silence"),
        ("test hok", 'Did you mean "hook"'),
    ],
)
def test_bad_usage(alerts, arguments, complaint):
    ran = alerts(*arguments.split())
    assert (ran.status, complaint in ran.err) == (2, True), ran.text

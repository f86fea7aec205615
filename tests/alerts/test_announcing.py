"""Who is told what, and when."""

from datetime import timedelta

import pytest

from dejarun.alerts.oncall import acknowledge, silence
from dejarun.common.results import CaseResult, Finding
from tests.support.oncall import broken, passing


def hush(oncall, target, **length):
    silence(oncall.store, oncall.runner.deployment, target, oncall.now, timedelta(**length), None)


def test_a_restart_repeats_nothing_and_still_resolves(oncall, inbox):
    for case in (broken(), broken(), passing(), passing()):
        oncall.start(inbox.entry())
        assert oncall.run(case) == []
    firing, resolved = inbox.bodies()
    assert (firing["state"], resolved["state"]) == ("firing", "resolved")
    assert firing["incident"] == resolved["incident"]
    assert firing["id"] != resolved["id"]


def test_reminders_go_on_until_acknowledged_and_a_new_fault_ends_the_ack(oncall, inbox):
    oncall.add_job("carrier", remind="4h")
    oncall.start(inbox.entry())

    def after(hours):
        oncall.wait(hours=hours)
        oncall.runner.deliver()
        return len(inbox.requests)

    oncall.run(broken())
    assert [after(3), after(1), after(3), after(1)] == [1, 2, 2, 3]
    acknowledge(oncall.store, oncall.runner.deployment, "carrier/tracking", oncall.now)
    assert after(99) == 3
    oncall.run(broken(code="type_changed"))
    assert after(4) == 5
    oncall.wait(hours=5)
    oncall.run(passing())
    reasons = [reason for _, reason in inbox.news()]
    assert reasons == ["opened", "reminder", "reminder", "changed", "reminder", "recovered"]
    assert len({body["id"] for body in inbox.bodies()}) == 6


def test_reminders_do_not_pile_up_behind_a_receiver_that_is_down(oncall, inbox):
    oncall.add_job("carrier", remind="1h")
    oncall.start(inbox.entry())
    for _ in range(3):
        oncall.record(broken())
        oncall.wait(hours=2)
    assert len(oncall.store.waiting_messages()) == 1


def test_what_still_fires_is_told_when_its_silence_ends(oncall, inbox):
    oncall.start(inbox.entry())
    oncall.run(broken("before"))
    hush(oncall, "carrier/b*", hours=2)
    oncall.run(passing("before"), broken("brief"), broken("bad"), broken("loud"))
    oncall.run(passing("brief"), broken("bad"), broken("loud"))
    assert inbox.news() == [("before", "opened"), ("loud", "opened"), ("before", "recovered")]
    oncall.wait(hours=2)
    assert list(oncall.runner.due().values()) == [oncall.now]
    oncall.runner.deliver()
    assert inbox.news()[3:] == [("bad", "opened")]


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ({"kind": "eval"}, []),
        ({"kind": ["eval", "canary"], "job": "carr*"}, ["a[1]", "b"]),
        ({"case": "a[1]"}, ["a[1]"]),
        ({"code": "robots_*"}, ["b"]),
        ({"case": "a*", "code": "robots_*"}, []),
    ],
)
def test_routing(oncall, inbox, match, expected):
    oncall.start(inbox.entry(match=match))
    oncall.run(broken("a[1]"), broken("b", code="robots_disallowed"))
    oncall.run(passing("a[1]"), passing("b"))
    assert [case for case, _ in inbox.news()] == expected * 2


def test_two_entries_for_one_address_send_once(oncall, inbox):
    oncall.start(inbox.entry(match={"case": ["a", "b"]}), inbox.entry(match={"case": ["b", "c"]}))
    oncall.run(*map(broken, "abcd"))
    assert [case for case, _ in inbox.news()] == ["a", "b", "c"]


def test_many_cases_with_one_cause_make_one_message_to_a_person(oncall, inbox):
    oncall.start(inbox.entry(path="/hook"), inbox.entry("pagerduty", "/pager", routing_key="k"))
    down = [broken(f"case-{n}", "unreachable", "connection refused") for n in range(40)]
    unsure = CaseResult("terms", "error", [Finding("no_baseline", "notice", "it has no baseline")])
    oncall.run(*down, unsure)
    assert len(inbox.bodies("/hook")) == 41
    assert [event["payload"]["summary"] for event in inbox.bodies("/pager")] == [
        "40 cases of carrier are failing: connection refused",
        "carrier/terms is unable to run: it has no baseline",
    ]


def test_a_new_receiver_hears_of_what_is_open_and_reordering_tells_no_one_twice(oncall, inbox):
    first, second = inbox.entry(path="/first"), inbox.entry(path="/second")
    oncall.start(first)
    oncall.run(broken())
    for receivers in ([second, first], [{**first, "match": {"kind": "canary"}}, second]):
        oncall.start(*receivers)
        oncall.runner.deliver()
    assert [request.path for request in inbox.requests] == ["/first", "/second"]


def test_removing_a_job_resolves_its_alerts(oncall, inbox):
    oncall.start(inbox.entry())
    oncall.run(broken())
    (oncall.project.root / "canaries/carrier.yaml").unlink()
    oncall.start(inbox.entry())
    oncall.runner.deliver()
    assert inbox.news() == [("tracking", "opened"), ("tracking", "removed")]


def test_a_job_newer_than_this_process_is_not_taken_for_removed(oncall, inbox):
    oncall.start(inbox.entry())
    oncall.add_job("newer")
    oncall.run(broken(), job="newer")
    assert inbox.news() == [("tracking", "opened")]


def test_the_report_says_once_that_an_alert_is_silenced(oncall):
    oncall.start()
    oncall.run(broken())
    hush(oncall, "carrier", hours=2)
    assert "| silenced until 5 Jan 11:30 |" in oncall.runner.report().markdown.read_text()

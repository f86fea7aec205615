"""Accepting the change that a run showed, and no other."""

import pytest

from dejarun.canary import accepting
from dejarun.errors import ConfigError
from tests.support.http import Response

PARCEL = {"advert": "Ship more", "eta": "Friday", "unit": "kg", "legs": [{"km": 1}]}
XML, HTML = {"content-type": "application/xml"}, {"content-type": "text/html"}


def less(*keys):
    return {key: PARCEL[key] for key in PARCEL if key not in keys}


@pytest.fixture
def api(site, watch):
    made = site({"/p": PARCEL, "/robots.txt": "User-agent: *\nDisallow: /x"})
    made.case = {"url": f"{made.url}/p"}
    watch.start_with(made.case)
    return made


@pytest.mark.parametrize("runs_again", [False, True])
def test_a_newer_change_still_fails(api, watch, runs_again):
    api.pages["/p"] = less("advert")
    watch.verdict()
    (shown,) = watch.findings
    api.pages["/p"] = less("advert", "eta")
    if runs_again:
        watch.verdict()
    api.requests.clear()
    assert watch.accept(shown).diff == '- "$.advert": "string",'
    assert api.requests == []
    assert watch.verdict() == ("fail", ["field_removed"])
    assert watch.findings[0]["path"] == "$.eta"


@pytest.mark.parametrize("answer", [less("eta"), Response({}, 500)])
def test_a_notice_is_accepted_alone(api, watch, answer):
    api.pages |= {"/p": answer, "/robots.txt": "User-agent: *\nDisallow: /y"}
    _, (broken, notice) = watch.verdict()
    assert notice == "robots_changed"
    watch.accept(watch.findings[-1])
    assert watch.verdict() == ("fail", [broken])


@pytest.mark.parametrize(
    "answer",
    [
        Response(PARCEL, 500),
        Response({}, 404),
        {"error": "over quota"},
        PARCEL | {"errors": [{"message": "no legs"}], "legs": None},
        Response("<title>Service Unavailable</title>", 200, HTML),
        Response("<input type=password>", 200, HTML),
    ],
)
def test_an_error_cannot_be_accepted(api, watch, answer):
    api.pages["/p"] = answer
    assert watch.verdict()[0] == "fail"
    assert not any("accept" in finding for finding in watch.findings)
    with pytest.raises(ConfigError, match="no change that can be accepted"):
        watch.plan()


@pytest.mark.parametrize(
    ("case", "before", "after"),
    [
        ({}, PARCEL, PARCEL | {"eta": {"day": 5}}),
        ({}, PARCEL, PARCEL | {"legs": [{"km": None}, {}], "new": [{"a": 1}]}),
        ({}, PARCEL, [PARCEL]),
        ({}, PARCEL, Response("<a><b>1</b></a>", 200, XML)),
        ({}, *(Response(x, 200, XML) for x in ("<a><b/><c/></a>", "<a><b/><d e='1'/></a>"))),
        ({"same": ["unit"]}, PARCEL, PARCEL | {"unit": "lb"}),
        ({"compare": "exact"}, PARCEL, less("eta") | {"unit": None, "phone": "+44 20 7946 0321"}),
        ({"compare": "text"}, "Robots are welcome.", "Robots are banned."),
    ],
)
def test_each_kind_of_change_is_accepted_and_undone(site, watch, case, before, after):
    api = site({"/p": before})
    watch.start_with({"url": f"{api.url}/p"} | case)
    api.pages["/p"], recorded = after, watch.baseline.read_bytes()
    assert watch.verdict()[1]
    assert watch.plan().diff and watch.baseline.read_bytes() == recorded
    plan = watch.accept()
    assert watch.verdict() == ("pass", [])
    assert not accepting.apply(watch.load(), plan)
    assert accepting.undo(watch.load(), plan)
    assert watch.baseline.read_bytes() == recorded


def test_a_baseline_that_changed_meanwhile_is_not_overwritten(api, watch):
    api.pages["/p"] = PARCEL | {"eta": 5}
    watch.verdict()
    plan = watch.plan()
    api.pages["/p"] = PARCEL | {"eta": True}
    watch.record()
    with pytest.raises(ConfigError, match="has changed since that run"):
        watch.plan()
    for step in (accepting.apply, accepting.undo):
        with pytest.raises(ConfigError, match="has changed since"):
            step(watch.load(), plan)


def test_the_loss_of_a_pinned_field_asks_for_the_case_to_be_edited(api, watch):
    watch.start_with(api.case | {"same": ["unit"]})
    api.pages["/p"] = less("unit")
    watch.verdict()
    with pytest.raises(ConfigError, match="Edit the case first"):
        watch.plan()
    watch.define(api.case)
    watch.accept()
    assert watch.verdict() == ("pass", [])

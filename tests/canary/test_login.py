"""A job's login, and cookies."""

from itertools import count
from urllib.parse import parse_qs

import pytest

from tests.support.http import Response

PASSWORD = {"PASSWORD": "correct horse&1"}


@pytest.fixture
def api(site):
    issued = (f"plain/words+{n}" for n in count())

    def token(request):
        if parse_qs(request.body.decode())["word"] != [PASSWORD["PASSWORD"]]:
            return Response({"error_description": f"no such {request.body.decode()}"}, 401)
        made.token = next(issued)
        return {"a": {"b": made.token}, "home": made.url}

    def me(request):
        if request.headers.get("x-who") != made.token:
            return Response({}, 401)
        return {"seen": made.token}

    made = site({"/token": token, "/me": me})
    capture = {"token": "$.a.b", "home": "home"}
    made.login = [{"url": f"{made.url}/token", "form": {"word": "${PASSWORD}"}, "capture": capture}]
    made.case = {"url": "{{home}}/me?t={{token}}", "headers": {"X-Who": "{{ token }}"}}
    return made


def test_a_captured_value_is_sent_kept_secret_and_no_part_of_the_baseline(api, watch):
    posts = {"name": "two", "method": "POST", "effect": "read", "body": {"t": ["{{token}}"]}}
    cases = api.case | {"compare": "exact"}, api.case | posts
    watch.start_with(*cases, login=api.login, env=PASSWORD)
    api.requests.clear()
    assert [case["status"] for case in watch.cases(PASSWORD)] == ["pass", "pass"]
    assert sorted(api.paths) == [*["/me?t=plain%2Fwords%2B1"] * 2, "/robots.txt", "/token"]
    assert b'{"t": ["plain/words+1"]}' in [request.body for request in api.requests]
    api.pages["/me"] = lambda request: Response({"message": f"{api.token} has expired"}, 403)
    assert watch.verdict(PASSWORD) == ("fail", ["access_denied"])
    assert "has expired" in watch.findings[0]["message"]
    assert b"words" not in watch.everything_written()


def test_a_failed_login_is_one_finding_for_the_job(api, watch):
    watch.start_with(api.case, api.case | {"name": "two"}, login=api.login, env=PASSWORD)
    wrong = {"PASSWORD": "wrong horse&2"}
    ran = watch.run("run", "--json", env=wrong)
    (job,) = ran.json()["jobs"]
    assert (ran.status, job["cases"], [f["code"] for f in job["findings"]]) == (
        1,
        [],
        ["login_failed"],
    )
    assert "api.yaml:2" in job["findings"][0]["message"] and "horse" not in ran.text
    assert len(watch.run("alerts", "list", "--json").json()["alerts"]) == 1
    refused = watch.run("canary", "record", env=wrong)
    assert (refused.status, refused.text.count("login_failed")) == (1, 1)
    api.pages["/token"] = {"a": {}}
    assert 'no text or number at $.a.b, for "token"' in watch.run("run", env=PASSWORD).out


def test_a_name_that_nothing_captures_is_an_error_only_with_a_login(api, watch):
    api.pages["/me"] = {"id": 1}
    case = {"url": f"{api.url}/me", "headers": {"X-Who": "{{tokn}}"}}
    watch.start_with(case)
    assert api.requests[-1].headers["x-who"] == "{{tokn}}"
    watch.define(case, login=api.login)
    for command in (["check"], ["run"], ["canary", "record"]):
        ran = watch.run(*command, env=PASSWORD)
        assert ran.status == 2 and 'captures {{tokn}}. Did you mean "token"?' in ran.text


def test_cookies_last_one_run_and_stay_with_their_site(site, watch):
    other = site({"/page": {"id": 1}})
    moved = {"set-cookie": "sid=ordinary-looking-value; Path=/", "location": "/in"}
    home = site(
        {
            "/login": Response(status=302, headers=moved),
            "/in": lambda request: {"cookie was": request.headers["cookie"].partition("=")[2]},
            "/away": Response(status=302, headers={"location": f"{other.url}/page"}),
        }
    )
    cases = {"url": f"{home.url}/in"}, {"name": "two", "url": f"{home.url}/away"}
    watch.start_with(*cases, login={"url": f"{home.url}/login"})
    assert [case["status"] for case in watch.cases()] == ["pass", "pass"]
    assert not any("cookie" in r.headers for r in home.requests if r.path == "/login")
    assert not any("cookie" in request.headers for request in other.requests)
    assert b"ordinary-looking" not in watch.everything_written()

"""A job's login, and cookies."""

from itertools import count
from urllib.parse import parse_qs

import pytest

from dejarun.jobs import Runner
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


def test_a_scheduled_run_sends_nothing_while_a_name_is_not_captured(api, watch):
    login = {"url": f"{api.url}/token", "capture": {"home": "home"}}
    watch.define({"url": "{{hom}}/me"}, login=login)
    with Runner(watch.load()) as runner:
        result = runner.run("api")
    assert (result.status, api.requests) == ("error", [])
    assert 'Did you mean "home"?' in result.findings[0].message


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


HTML = {"content-type": "text/html"}
FORM = (
    "<h1>Welcome</h1><form method=post><input type=hidden name=csrf value=one-time-value>"
    "<input name=user><input type=password name=word></form>"
)


@pytest.fixture
def shop(site):
    def enter(request):
        sent = parse_qs(request.body.decode())
        if sent == {"csrf": ["one-time-value"], "word": [PASSWORD["PASSWORD"]]}:
            return Response("", 303, {"location": "/account", "set-cookie": "sid=a81f30c2d9"})
        return Response(FORM, 200, HTML)

    def account(request):
        if "sid=" in request.headers.get("cookie", ""):
            return Response("<h1>Your plan</h1><p>Gold</p>", 200, HTML)
        return Response("", 302, {"location": "/enter"})

    return site({"/enter": enter, "/account": account})


@pytest.mark.parametrize("place", ["csrf", "input[name=csrf]", "form > input@value"])
def test_a_form_login_takes_its_hidden_field_and_a_refused_one_fails(shop, watch, place):
    form = {"csrf": "{{csrf}}", "word": "${PASSWORD}"}
    login = [
        {"url": f"{shop.url}/enter", "capture": {"csrf": place}},
        {"url": f"{shop.url}/enter", "form": form},
    ]
    case = {"url": f"{shop.url}/account", "compare": "text"}
    watch.start_with(case, login=login, env=PASSWORD)
    assert "Gold" in watch.baseline.read_text()
    ran = watch.run("run", env={"PASSWORD": "wrong horse"})
    assert ran.status == 1 and "the sign-in page again" in ran.out
    watch.define(case | {"compare": "text"})
    assert watch.verdict() == ("fail", ["access_denied"])


@pytest.mark.parametrize(
    ("path", "page", "is_content"),
    [
        ("/enter", FORM, False),
        ("/users/sign_in", "<div id=app>Loading</div>", False),
        ("/start", "<title>Sign in to Shop</title><p>Your address<input name=mail>", False),
        ("/terms", FORM + "<p>The carrier is liable.</p>" * 40, True),
        ("/me", "<p>New password<input type=password><input type=password>", True),
    ],
)
def test_a_sign_in_page_is_not_recorded_as_content(site, watch, path, page, is_content):
    moved = Response("", 302, {"location": path})
    url = site({"/account": moved, path: Response(page, 200, HTML)}).url + "/account"
    ran = watch.run("canary", "add", url, "--job", "api", "--samples", "1")
    assert (ran.status, "sign-in page" in ran.text) == ((0, False) if is_content else (1, True))
    assert watch.run("canary", "add", url, "--job", "api", "--force").status == 0
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize("scope", ["", "; Domain=localhost", "; domain=.localhost; Path=/"])
def test_a_host_without_a_dot_keeps_its_cookie(site, watch, scope):
    given = Response({}, 200, {"set-cookie": f"sid=1{scope}"})
    api = site({"/login": given, "/a": {"id": 1}})
    url = api.url.replace("127.0.0.1", "localhost")
    watch.start_with({"url": f"{url}/a"}, login={"url": f"{url}/login"})
    assert api.requests[-1].headers["cookie"] == "sid=1"

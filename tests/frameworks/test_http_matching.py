"""Which differences between two HTTP requests count."""

import httpx
import pytest

import dejarun
from tests.support.http import serve
from tests.support.runs import diverges, recorded

CLIENT = httpx.Client(verify=False)


@pytest.fixture(scope="module")
def url():
    with serve(lambda request: request.headers) as server:
        yield server.url


@dejarun.agent(ignore_request=["nonce", "meta.sent"], ignore=["url", "options"])
def post(url, options):
    CLIENT.post(url, **options)


def files(*names, content=b"\xff\x00"):
    return {"files": [(name, (f"{name}.bin", content)) for name in names]}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"data": {"a": 1, "b": "mia@customer.org"}}, {"data": {"b": "mia@customer.org", "a": 1}}),
        (files("a", "b"), files("b", "a")),
        ({"data": {"a": 1, "nonce": 1}}, {"data": {"a": 1, "nonce": 2}}),
        ({"data": {"nonce": 1}} | files("a"), {"data": {"nonce": 2}} | files("a")),
        ({"params": {"a": 1, "nonce": 1}}, {"params": {"a": 1}}),
        ({"params": {"meta.sent": 1}}, {"params": {"meta.sent": 2}}),
        ({"params": {"oauth_nonce": 1}}, {"params": {"oauth_nonce": 2}}),
        ({"params": {"X-Amz-Date": 1}}, {"params": {"X-Amz-Date": 2}}),
        ({"headers": {"x-trace": "1"}}, {"headers": {"x-trace": "2"}}),
    ],
)
def test_these_differences_do_not_count(path, url, before, after):
    recorded(path, post, url, before)
    with dejarun.replay(path, dry_run=True):
        post(url, after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"data": {"a": [1, 2]}}, {"data": {"a": [2, 1]}}),
        ({"data": {"a": 1, "nonce": 1}}, {"data": {"a": 2, "nonce": 1}}),
        ({"content": "a=1&b=2"}, {"content": "b=2&a=1"}),
        (files("a"), files("a", content=b"\xff\x01")),
        ({"json": {"nonce": 1}}, {"json": {"nonce": 2}}),
        ({"params": {"nonce2": 1}}, {"params": {"nonce2": 2}}),
        ({"headers": {"Range": "bytes=0-3"}}, {"headers": {"Range": "bytes=0-4"}}),
        ({"headers": {"X-Amz-Target": "D.GetItem"}}, {"headers": {"X-Amz-Target": "D.DeleteItem"}}),
    ],
)
def test_these_differences_count(path, url, before, after):
    recorded(path, post, url, before)
    with diverges(path, "unrecorded_call", dry_run=True):
        post(url, after)


@pytest.mark.parametrize("name", ["range", "accept-language", "x-tenant"])
def test_headers_decide_between_calls_that_are_otherwise_equal(path, url, name):
    def agent(*values):
        asked = [{name: value, "x-key": f"{values}{at}"} for at, value in enumerate(values)]
        return [CLIENT.get(url, headers=headers).json()[name] for headers in asked]

    recorded(path, agent, "a", "b", "a")
    with dejarun.replay(path):
        assert agent("b", "a", "a") == ["b", "a", "a"]
    with diverges(path, "extra_call"):
        agent("b", "b", "a")


def test_equal_calls_keep_their_order_whatever_time_they_state(path, url):
    def agent(*times):
        return [CLIENT.get(url, headers={"x-amz-date": t}).json()["x-amz-date"] for t in times]

    recorded(path, agent, "1", "2")
    with dejarun.replay(path):
        assert agent("2", "3") == ["1", "2"]


def visit(*urls):
    for url in urls:
        CLIENT.get(url)


@pytest.mark.parametrize("base", ["http://127.0.0.1:1", "http://localhost:1"])
def test_another_port_replays(path, url, base):
    recorded(path, visit, f"{url}/a", f"{url}/b")
    with dejarun.replay(path):
        visit(f"{base}/a", f"{base}/b")


def test_another_host_replays_only_if_the_environment_names_it(path, url, monkeypatch):
    recorded(path, visit, f"{url}/a")
    with diverges(path, "unrecorded_call"):
        visit("https://localhost:1/a")
    monkeypatch.setenv("SHOP_URL", "https://localhost:1/")
    with dejarun.replay(path) as run:
        visit("https://localhost:1/a")
    assert [notice.code for notice in run.notices] == ["base_url_changed"]
    with diverges(path, "unrecorded_call"):
        visit("https://localhost:1/b")


def test_a_server_that_the_environment_still_names_has_not_moved(path, url, monkeypatch):
    recorded(path, visit, url)
    monkeypatch.setenv("SHOP_URL", url)
    with diverges(path, "unrecorded_call"):
        visit("http://127.0.0.1:1")


def test_two_servers_stay_two_and_one_stays_one(path, url):
    with serve(lambda request: "") as other:
        recorded(path, visit, f"{url}/a", f"{other.url}/b", f"{url}/c")
    one, two, three = (f"http://127.0.0.1:{port}" for port in (1, 2, 3))
    with dejarun.replay(path):
        visit(f"{one}/a", f"{two}/b", f"{one}/c")
    for bases in [(one, one, one), (one, two, three), (other.url, url, other.url)]:
        with diverges(path, "unrecorded_call"):
            visit(*(f"{base}/{name}" for base, name in zip(bases, "abc", strict=True)))

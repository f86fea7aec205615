"""The decision only: nothing here opens a socket."""

from ipaddress import ip_address

import httpx
import pytest

from dejarun.canary.fetch import HttpRequest, follow
from dejarun.canary.findings import CaseAborted

NAMES = {
    "api.example": ["93.184.216.34"],
    "cdn.example": ["93.184.216.35"],
    "inside.example": ["10.0.0.5"],
    "both.example": ["93.184.216.36", "192.168.0.1"],
}
HEADERS = {"accept": "*/*", "x-custom": "key"}


def resolve(host):
    try:
        return [str(ip_address(host))]
    except ValueError:
        return NAMES.get(host, [])


def redirect(source, location, status=302, method="GET", body=b""):
    return follow(HttpRequest(method, httpx.URL(source), HEADERS, body), status, location, resolve)


@pytest.mark.parametrize("source", ["https://api.example/", "https://known-to-the-proxy.example/"])
@pytest.mark.parametrize(
    "location",
    [
        "http://127.0.0.1/",
        "http://localhost:8470/",
        "http://10.1.2.3/",
        "http://169.254.1.1/",
        "http://100.64.0.1/",
        "http://0.0.0.0/",
        "http://[::1]/",
        "http://[fd00::1]/",
        "http://[::ffff:10.0.0.1]/",
        "http://[64:ff9b::a00:1]/",
        "//inside.example/",
        "https://both.example/",
        "file:///notes.txt",
        "http://[broken/",
        "http://cdn.example:99999/",
    ],
)
def test_a_public_host_cannot_point_at_a_private_one_or_at_nonsense(source, location):
    with pytest.raises(CaseAborted, match="redirect_refused"):
        redirect(source, location)


@pytest.mark.parametrize(
    ("source", "location", "keeps_credentials"),
    [
        ("https://api.example/a", "/b", True),
        ("https://api.example/a", "https://API.example:443/b", True),
        ("http://api.example/a", "https://api.example/a", True),
        ("https://api.example/a", "http://api.example/a", False),
        ("https://api.example/a", "https://api.example:8443/a", False),
        ("https://api.example/a", "https://cdn.example/a", False),
        ("http://inside.example/a", "http://10.0.0.6/a", False),
    ],
)
def test_credentials_stay_with_their_origin(source, location, keeps_credentials):
    expected = HEADERS if keeps_credentials else {"accept": "*/*"}
    assert redirect(source, location).headers == expected


def test_a_body_is_sent_on_only_within_its_origin():
    source = "https://api.example/"
    assert redirect(source, "/b", 307, "POST", b"q").body == b"q"
    assert redirect(source, "//cdn.example/", 303, "POST", b"q")[::3] == ("GET", b"")
    with pytest.raises(CaseAborted, match="redirect_refused"):
        redirect(source, "//cdn.example/", 307, "POST", b"q")

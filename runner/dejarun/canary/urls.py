"""The parts of a URL by which a canary tells servers apart."""

import re
from base64 import b64encode

import httpx

_HOST = re.compile(rb"[\w.:-]+")


def host_of(url: httpx.URL) -> str:
    """With its port, unless that is the scheme's own."""
    return url.netloc.decode()


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def basic_credentials(url: httpx.URL) -> str:
    return b64encode(f"{url.username}:{url.password}".encode()).decode()


def is_http(url: httpx.URL) -> bool:
    named = url.scheme in ("http", "https") and _HOST.fullmatch(url.raw_host)
    return bool(named and url.host and 0 <= (url.port or 0) < 65536)

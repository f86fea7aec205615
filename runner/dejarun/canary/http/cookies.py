"""The cookies of one run of a job."""

import threading
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

# A cookie without a Domain stays with its very host, and none may claim a suffix such as co.uk.
_POLICY = DefaultCookiePolicy(
    strict_domain=True, strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain
)


class Cookies:
    """A jar for each port, since a canary takes another port for another site."""

    def __init__(self) -> None:
        self._jars: dict[int | None, httpx.Cookies] = {}
        self._lock = threading.Lock()
        self.seen: list[str] = []  # as name=value, for redaction

    def added_to(self, headers: dict[str, str], url: httpx.URL) -> dict[str, str]:
        if url.port not in self._jars:
            return headers
        bare = httpx.Request("GET", url)
        with self._lock:
            self._jars[url.port].set_cookie_header(bare)
        both = "; ".join(filter(None, [headers.get("cookie"), bare.headers.get("cookie")]))
        return headers | {"cookie": both} if both else headers

    def keep(self, response: httpx.Response, request: httpx.Request) -> None:
        if not (given := response.headers.get_list("set-cookie")):
            return
        response.request = request
        with self._lock:
            jar = self._jars.setdefault(request.url.port, httpx.Cookies(CookieJar(_POLICY)))
            jar.extract_cookies(response)
            self.seen += (each.partition(";")[0] for each in given)

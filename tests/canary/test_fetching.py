import gzip
import itertools
import json
import logging
import select
import socket
import socketserver
import ssl
import threading
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import trustme

from dejarun.canary.findings import MAX_BYTES
from dejarun.jobs import Runner
from dejarun.net.client import proxy_for
from tests.support.http import Response, serve

OK = {"id": 1}


def robots(*lines):
    return "\n".join(["User-agent: *", *lines])


def test_a_disallowed_url_is_never_fetched_and_the_rule_is_quoted(site, watch):
    api = site({"/a": OK, "/b": OK})
    cases = {"url": f"{api.url}/a"}, {"name": "two", "url": f"{api.url}/b"}
    watch.start_with(*cases, user_agent="ShopAgent/1.0")
    api.pages["/robots.txt"] = "# no\nUser-agent: shopagent\nDisallow: /a"
    api.requests.clear()
    assert watch.verdict() == ("fail", ["robots_disallowed"])
    assert 'line 3 ("Disallow: /a")' in watch.findings[0]["message"]
    assert api.paths == ["/robots.txt", "/b"]
    assert {request.headers["user-agent"] for request in api.requests} == {"ShopAgent/1.0"}


def test_an_exempt_case_does_not_ask_for_robots(site, watch):
    api = site({"/a": OK, "/robots.txt": robots("Disallow: /")})
    watch.start_with({"url": f"{api.url}/a", "robots": False})
    assert watch.verdict() == ("pass", [])
    assert set(api.paths) == {"/a"}


def test_a_change_to_robots_that_still_allows_us_is_a_notice_until_accepted(site, watch):
    api = site({"/a": OK, "/robots.txt": robots("Disallow: /x")})
    watch.start_with({"url": f"{api.url}/a"})
    api.pages["/robots.txt"] = robots("", "disallow:/x # tidied")
    assert watch.verdict() == ("pass", [])
    api.pages["/robots.txt"] = robots("Content-Signal: ai-input=no", "Disallow: /x")
    assert watch.verdict() == watch.verdict() == ("pass", ["robots_changed", "usage_signal"])
    watch.record()
    assert watch.verdict() == ("pass", [])


@pytest.mark.parametrize("status", [429, 503])
def test_a_kept_copy_of_robots_stands_in_for_24_hours(site, watch, status):
    api = site({"/a": OK, "/b": OK})
    watch.start_with({"url": f"{api.url}/a"}, {"name": "two", "url": f"{api.url}/b"})

    def statuses(hours):
        moment = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(hours=hours)
        api.requests.clear()
        with Runner(watch.load(), clock=lambda: moment) as runner:
            statuses.cases = runner.run("api").cases
        return [case.status for case in statuses.cases]

    api.pages["/robots.txt"] = robots("Disallow: /b")
    assert statuses(0) == ["pass", "fail"]
    api.pages["/robots.txt"] = Response("", status)
    assert statuses(23) == ["pass", "fail"]
    assert statuses(25) == ["inconclusive", "inconclusive"]
    assert [case.findings[0].code for case in statuses.cases] == ["robots_unavailable"] * 2
    assert api.paths == ["/robots.txt"]


def test_a_redirected_robots_rules_the_first_host(site, watch):
    api, other = site({"/a": OK}), site({"/rules": robots("Disallow: /a")})
    watch.start_with({"url": f"{api.url}/a"})
    api.pages["/robots.txt"] = Response("", 301, {"location": f"{other.url}/rules"})
    assert watch.verdict() == ("fail", ["robots_disallowed"])


def test_crawl_delay_is_waited_out_and_is_no_part_of_the_timeout(site, watch):
    class Patient(threading.Event):
        def wait(self, seconds=None):
            waits.append(seconds)
            return False

    api, waits = site({"/a": OK}), []
    watch.start_with(*({"name": name, "url": f"{api.url}/a"} for name in "abc"), per_host=1)
    api.pages["/robots.txt"] = robots("Crawl-delay: 100")
    with Runner(watch.load()) as runner:
        assert runner.run("api", stopping=Patient()).status == "pass"
        assert waits == [pytest.approx(100, abs=20), pytest.approx(200, abs=20)]
        api.pages["/robots.txt"] = robots("Crawl-delay: 86400")
        cases = runner.run("api", stopping=Patient()).cases
    assert [case.status for case in cases] == ["pass", "inconclusive", "inconclusive"]
    assert [finding.code for finding in cases[1].findings] == ["crawl_delay"]


def test_a_stopped_job_is_never_a_pass(site, watch):
    api, stopping = site({"/a": OK}), threading.Event()
    watch.start_with(*({"name": name, "url": f"{api.url}/a"} for name in "ab"), per_host=1)
    with Runner(watch.load()) as runner:
        result = runner.run("api", progress=lambda *_: stopping.set(), stopping=stopping)
    assert [case.status for case in result.cases] == ["pass", "inconclusive"]


def test_a_redirect_to_another_host_fails_and_carries_no_credentials(site, watch):
    api, other = site({"/a": OK, "/b": OK}), site({"/b": OK})
    watch.start_with({"url": f"{api.url}/a", "headers": {"X-Pass": "open-sesame"}})
    api.pages["/a"] = Response("", 302, {"location": "/b"})
    assert watch.verdict() == ("pass", [])
    assert api.requests[-1].headers["x-pass"] == "open-sesame"
    api.pages["/a"] = Response("", 302, {"location": f"{other.url}/b"})
    assert watch.verdict() == ("fail", ["redirected"])
    assert other.paths == ["/robots.txt", "/b"]
    assert "open-sesame" not in str(other.requests)
    watch.record()
    assert watch.verdict() == ("pass", [])
    other.pages["/robots.txt"] = robots("Disallow: /b")
    assert watch.verdict() == ("fail", ["robots_disallowed"])
    assert other.paths[-1] == "/robots.txt"


@pytest.mark.parametrize(("drops", "verdict"), [(1, ("pass", [])), (2, ("fail", ["unreachable"]))])
def test_one_dropped_connection_is_retried(site, watch, drops, verdict):
    def flaky(request):
        if next(tries) < drops:
            raise ConnectionError
        return OK

    api, tries = site({"/a": OK}), itertools.count()
    watch.start_with({"url": f"{api.url}/a"})
    api.pages["/a"] = flaky
    assert watch.verdict() == verdict


@pytest.fixture
def listener(site, watch):
    """A bare socket, and a recorded case that now points at it."""
    case = {"url": "${ORIGIN}/a"}
    watch.start_with(case, env={"ORIGIN": site({"/a": OK}).url})
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound, case, {"ORIGIN": f"http://127.0.0.1:{bound.getsockname()[1]}"}


def test_a_host_that_refuses_connections_fails(watch, listener):
    assert watch.verdict(listener[2]) == ("fail", ["unreachable"])


@pytest.mark.parametrize("robots", [True, False])
@pytest.mark.parametrize("start", [b"X-Slow: ", b"Content-Length: 9999\r\n\r\n"])
def test_a_dripping_reply_cannot_outlast_the_deadline(watch, listener, start, robots):
    def drip():
        with bound.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\n" + start)
            try:
                for _ in range(1500):
                    connection.sendall(b"x")
                    threading.Event().wait(0.02)
            except OSError:
                hung_up.set()

    (bound, case, env), hung_up = listener, threading.Event()
    bound.listen()
    threading.Thread(target=drip, daemon=True).start()
    watch.define(case | {"timeout": "500ms", "robots": robots})
    assert watch.verdict(env) == ("fail", ["timeout"])
    assert hung_up.wait(20)


@pytest.mark.parametrize("kind", ["bomb", "endless"])
def test_a_body_past_the_limit_is_refused(site, watch, kind):
    api = site({"/a": OK})
    watch.start_with({"url": f"{api.url}/a"})
    bomb = Response(gzip.compress(bytes(2 * MAX_BYTES), 1), 200, {"content-encoding": "gzip"})
    api.pages["/a"] = bomb if kind == "bomb" else Response(itertools.repeat(bytes(65536)))
    assert watch.verdict() == ("fail", ["response_too_large"])


def test_requests_to_a_host_overlap_up_to_the_limit(site, watch):
    def crowded(request):
        inside.append(request)
        most.append(len(inside))
        together.wait(30)
        inside.pop()
        return OK

    api, inside, most, together = site({"/a": OK}), [], [], threading.Barrier(3)
    watch.start_with(*({"name": name, "url": f"{api.url}/a"} for name in "abcdefghi"), per_host=3)
    api.pages["/a"] = crowded
    assert {case["status"] for case in watch.cases()} == {"pass"}
    assert max(most) == 3


def test_a_slow_answer_is_a_notice(site, watch):
    api = site({"/a": OK})
    watch.start_with({"url": f"{api.url}/a"})
    watch.baseline.write_text(
        json.dumps(json.loads(watch.baseline.read_text()) | {"latency_ms": 9})
    )
    api.pages["/a"] = lambda request: threading.Event().wait(1.05) or OK
    assert watch.verdict()[0] == "pass"
    assert [finding["code"] for finding in watch.findings] == ["slow"]


@pytest.fixture
def secure(site, watch):
    authority = trustme.CA()
    watch.write("ca.pem", authority.cert_pem.bytes())

    def start(pages, days):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ends = datetime.now(UTC) + timedelta(days=days)
        authority.issue_cert("127.0.0.1", not_after=ends).configure_cert(context)
        return site(pages, context)

    return start


def test_tls_is_verified_against_a_custom_ca(secure, watch):
    case = {"url": f"{secure({'/a': OK}, 300).url}/a"}
    watch.start_with(case, ca_file="../ca.pem")
    assert watch.verdict() == ("pass", [])
    watch.define(case)
    assert watch.verdict() == ("fail", ["tls_failure"])
    assert watch.verdict({"SSL_CERT_FILE": str(watch.root / "ca.pem")}) == ("pass", [])
    watch.define(case, ca_file="missing.pem")
    assert watch.verdict() == ("error", ["bad_request"])


def test_the_certificate_near_expiry_is_named_by_its_own_host(secure, watch):
    last = secure({"/a": OK}, 300)
    first = secure({"/a": Response("", 302, {"location": f"{last.url}/a"})}, 3)
    watch.start_with({"url": f"{first.url}/a"}, ca_file="../ca.pem")
    assert watch.verdict() == ("pass", ["certificate_expiring"])
    assert first.url.removeprefix("https://") in watch.findings[-1]["message"]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_client_certificate_is_sent_and_a_server_that_wants_one_says_so(site, watch, version):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version
    ours = authority.issue_cert("canary")
    watch.write("ca.pem", authority.cert_pem.bytes())
    watch.write("cert.pem", ours.cert_chain_pems[0].bytes())
    watch.write("key.pem", ours.private_key_pem.bytes())
    watch.write("other.pem", trustme.CA().issue_cert("x").private_key_and_cert_chain_pem.bytes())
    case = {"url": f"{site({'/a': OK}, context).url}/a"}
    watch.start_with(case, ca_file="../ca.pem", cert_file="../cert.pem", key_file="../key.pem")
    for files, verdict, words in [
        ({}, ("fail", ["tls_failure"]), "wants a client certificate"),
        ({"cert_file": "../other.pem"}, ("fail", ["tls_failure"]), "refused the client"),
        ({"cert_file": "../cert.pem"}, ("error", ["bad_request"]), "cert.pem with the key in it"),
    ]:
        watch.define(case | {"robots": False}, ca_file="../ca.pem", **files)
        assert watch.verdict() == verdict
        assert words in watch.findings[0]["message"]


def test_a_host_header_names_the_tls_server_for_robots_and_redirects_too(site, watch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    watch.write("ca.pem", authority.cert_pem.bytes())
    api = site({"/b": OK}, context)
    name = api.url.replace("https://127.0.0.1", "localhost")
    api.pages["/a"] = Response("", 302, {"location": f"https://{name}/b"})
    named = {"url": f"{api.url}/a", "headers": {"Host": name}}
    watch.start_with(named, ca_file="../ca.pem")
    assert [request.headers["host"] for request in api.requests] == [name] * 3
    assert "redirects_to" not in watch.baseline.read_text()
    watch.define({"url": named["url"]}, ca_file="../ca.pem")
    assert watch.verdict() == ("fail", ["tls_failure"])


@pytest.mark.parametrize("password", ["Ab3/k9+Zq==", "/Ab3k9", "1#Ab3k9", "Ab3?k9"])
def test_a_password_that_needs_escaping_is_told_so(site, watch, password):
    watch.define({"url": site().url.replace("//", "//localhost:${WORD}@")})
    ran = watch.run("check", env={"WORD": password})
    assert ran.status == 2 and "percent-encoding" in ran.text and "Ab3" not in ran.text


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_exempt"),
    [
        ("localhost,::1/128", "http://[::1]:80/", True),
        ("localhost, [::1]", "http://[::1]/", True),
        ("[::1]:8080", "http://[::1]:8081/", False),
        ("fd00::/8 10.0.0.0/8", "http://10.2.3.4/", True),
        ("fd00::/8,10.0.0.0/8", "http://11.2.3.4/", False),
        (".Shop.example", "https://shop.example./", True),
        ("*.shop.example", "https://api.shop.example/", True),
        ("shop.example", "https://workshop.example/", False),
        ("shop.example:443", "https://api.shop.example/", True),
        ("a/b/c,,.", "https://shop.example/", False),
        ("*", "https://shop.example/", True),
    ],
)
def test_no_proxy_is_read_as_curl_reads_it(monkeypatch, no_proxy, url, is_exempt):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(httpx.URL(url)) == (None if is_exempt else "http://127.0.0.1:3128")


@pytest.mark.parametrize("selector", ["meta[itemprop=price]", "meta@content", "a::attr(href)"])
def test_a_selector_can_watch_an_attribute(site, watch, selector):
    def page(price):
        text = f'<meta itemprop=price content={price}><a href="/buy/{price}">Buy</a>'
        return Response(text, 200, {"content-type": "text/html"})

    api = site({"/a": page(10)})
    watch.start_with({"url": f"{api.url}/a", "compare": "text", "selector": selector})
    api.pages["/a"] = page(12)
    assert watch.verdict() == ("fail", ["text_changed"])
    assert watch.findings[0]["detail"].replace("/buy/", "") == "- 10\n+ 12"


def test_proxy_variables_are_followed(site, watch):
    api = site({"/a": OK})
    watch.start_with({"url": f"{api.url}/a"})
    with serve(lambda request: {"id": "by proxy"}) as proxy:
        assert watch.verdict({"HTTP_PROXY": proxy.url}) == ("fail", ["type_changed"])
        assert proxy.requests[-1].path == f"{api.url}/a"
        assert watch.verdict({"HTTP_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"}) == ("pass", [])


def test_tls_goes_through_a_proxy_under_the_name_in_host(site, watch):
    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            asked.append(self.request.recv(4096).decode())
            with socket.create_connection(("127.0.0.1", int(api.url.rpartition(":")[2]))) as far:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    authority, context, asked = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("shop.test").configure_cert(context)
    watch.write("ca.pem", authority.cert_pem.bytes())
    api = site({"/a": OK}, context)
    case = {"url": f"{api.url}/a", "headers": {"Host": "shop.test"}, "robots": False}
    with socketserver.TCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        env = {"HTTPS_PROXY": f"me:a%2Fb@127.0.0.1:{proxy.server_address[1]}"}
        watch.start_with(case, ca_file="../ca.pem", env=env)
    assert asked[0].startswith(f"CONNECT {api.url.removeprefix('https://')} ")
    assert "Basic bWU6YS9i" in asked[0]


def test_a_post_is_sent_only_once_declared_a_read(site, watch):
    api = site({"/q": OK})
    case = {"url": f"{api.url}/q", "method": "post", "body": {"query": "{id}"}}
    watch.define(case)
    ran = watch.run("canary", "record")
    assert (ran.status, api.requests) == (2, [])
    assert "effect: read" in ran.err
    watch.start_with(case | {"effect": "read"})
    assert (api.requests[-1].method, api.requests[-1].json) == ("POST", {"query": "{id}"})


@pytest.mark.parametrize("compare", ["shape", "exact", "text"])
def test_no_secret_reaches_a_baseline_finding_or_log(site, watch, caplog, compare):
    def echo(extra):
        def reply(request):
            said = f"{request.headers['x-who']} {request.path}"
            return {"said": said + extra, said + extra: 1, "password": "hunter22", "to": "a@b.com"}

        return reply

    caplog.set_level(logging.DEBUG)
    env = {"WHO": "plum/Tree+77 x", "Q": "quince/99=pie"}
    api = site({"/a": echo("")})
    case = {"url": api.url + "/a?v=${Q}", "headers": {"X-Who": "${WHO}"}, "compare": compare}
    said = watch.start_with(case, env=env).text
    assert watch.verdict(env) == ("pass", [])
    api.pages["/a"] = echo(" more")
    said += watch.run("run", env=env).text + watch.record(env=env).text
    written = watch.everything_written() + (said + caplog.text).encode()
    assert [x for x in (b"plum", b"quince", b"hunter22", b"a@b.com") if x in written] == []

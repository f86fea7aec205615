"""What an agent sees of a response is the same in a replay, with every hooked client."""

import gzip
import http.client
import io
import json
import socket
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urljoin

import httpx
import httpx2
import pytest
import requests
import urllib3

import dejarun
from dejarun.boundary.activate import activate
from dejarun.boundary.core.call import Decision
from dejarun.boundary.core.run import Mode
from dejarun.boundary.modes.trial import TrialMode
from dejarun.trace.reader import read_trace
from tests.support import needs_shared
from tests.support.http import Response, serve
from tests.support.runs import python, recorded
from tests.support.traffic import exchanges


@contextmanager
def with_requests(method, url, body=None, timeout=30):
    with requests.request(method, url, data=body, stream=True, timeout=timeout) as response:
        response.raise_for_status()
        yield response.headers, response.iter_content(512), response.url


@contextmanager
def with_urllib(method, url, body=None, timeout=30):
    request = urllib.request.Request(url, body, method=method)
    with urllib.request.urlopen(request, timeout=timeout) as response:
        yield response.headers, iter(response.read1, b""), response.url


@contextmanager
def with_urllib3(method, url, body=None, timeout=30):
    retries = urllib3.Retry(connect=0, read=False, other=0, respect_retry_after_header=False)
    pool = urllib3.PoolManager(retries=retries, timeout=timeout)
    with pool, pool.request(method, url, body=body, preload_content=False) as response:
        if response.status >= 400:
            raise Refused(response)
        yield (
            response.headers,
            response.stream(512, decode_content=True),
            urljoin(url, response.url),
        )


class Refused(Exception):
    def __init__(self, response):
        super().__init__(f"{response.status} {response.reason}")
        self.code, self.body = response.status, response.read()


def with_library(library):
    @contextmanager
    def fetch(method, url, body=None, timeout=30):
        with (
            library.Client(follow_redirects=True, timeout=timeout, verify=False) as client,
            client.stream(method, url, content=body) as response,
        ):
            response.raise_for_status()
            yield response.headers, response.iter_bytes(), str(response.url)

    return fetch


CLIENTS = {
    "requests": with_requests,
    "urllib": with_urllib,
    "urllib3": with_urllib3,
    "httpx": with_library(httpx),
    "httpx2": with_library(httpx2),
}


@pytest.fixture(params=CLIENTS)
def fetch(request):
    return CLIENTS[request.param]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def read(fetch, *request, **options):
    with fetch(*request, **options) as (_, chunks, _):
        return b"".join(chunks)


def caught(action):
    with pytest.raises(Exception) as raised:
        action()
    assert not isinstance(raised.value, dejarun.DejarunError)
    return type(raised.value), str(raised.value), type(getattr(raised.value, "reason", None))


@pytest.fixture
def same_again(path):
    """Runs `agent(url)` live, then in a replay without the server, and gives what both saw."""

    def run(handler, agent):
        with serve(handler) as server, dejarun.record(path):
            live = agent(server.url)
        with dejarun.replay(path, dry_run=True):
            assert agent(server.url) == live
        return live

    return run


@pytest.mark.parametrize("body", [b"", "naïve\r\n".encode() * 9000, bytes(range(256))], ids=len)
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_and_its_framing_replay(fetch, same_again, path, body, chunked):
    def agent(url):
        with fetch("GET", url) as (headers, chunks, _):
            return b"".join(chunks), headers.get("content-length"), headers["X-Depot"]

    def handler(request):
        sent = filter(None, [body[:100], body[100:]]) if chunked else body
        return Response(sent, headers={"x-depot": "Leeds"})

    assert same_again(handler, agent) == (body, None if chunked else str(len(body)), "Leeds")
    assert read_trace(path).calls[0].stream is None


def test_a_head_keeps_its_length(fetch, same_again):
    def agent(url):
        with fetch("HEAD", url) as (headers, chunks, _):
            return headers["content-length"], b"".join(chunks)

    assert same_again(lambda request: "hello", agent) == ("5", b"")


def test_redirects_replay_hop_by_hop(fetch, same_again, path):
    def handler(request):
        return "here" if request.path == "/new" else Response("go", 302, {"location": "/new"})

    def agent(url):
        with fetch("GET", f"{url}/old") as (_, chunks, final):
            return b"".join(chunks), final.removeprefix(url)

    assert same_again(handler, agent) == (b"here", "/new")
    assert [call.result["status"] for call in read_trace(path).calls] == [302, 200]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_compressed_body_is_redacted_and_replays(fetch, path, chunked):
    packed = gzip.compress(b"x" * 100_000 + b" mia@customer.org")

    def agent(url):
        body = read(fetch, "GET", url)
        return gzip.decompress(body) if fetch is with_urllib else body

    def handler(request):
        return Response(iter([packed]) if chunked else packed, headers={"content-encoding": "gzip"})

    with serve(handler) as server, dejarun.record(path):
        assert agent(server.url).endswith(b"x mia@customer.org")
    with dejarun.replay(path):
        assert agent(server.url) == b"x" * 100_000 + b" user1@redacted.example"


def test_an_endless_stream_is_not_buffered_and_may_not_be_read_further(fetch, same_again, path):
    has_read, urls = threading.Event(), []

    def events():
        yield "data: 1\n\n"
        assert has_read.wait(30)
        while True:
            yield "data: 2\n\n"

    def agent(url):
        urls.append(url)
        with fetch("GET", url) as (_, chunks, _):
            first = next(chunks)
        has_read.set()
        return first

    assert same_again(lambda request: Response(events()), agent) == b"data: 1\n\n"
    with pytest.raises(dejarun.Divergence, match="read further"), dejarun.replay(path):
        read(fetch, "GET", urls[0])


def _drop(request):
    raise ConnectionError


def _cut(request):
    def chunks():
        yield "half"
        raise ConnectionError

    return Response(chunks())


@pytest.mark.parametrize("handler", [_drop, _cut, lambda request: Response("no", 404)])
def test_an_error_replays_as_its_class(fetch, same_again, handler):
    same_again(handler, lambda url: caught(lambda: read(fetch, "GET", url)))


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "timeout"])
def test_a_server_that_never_answers_replays(fetch, path, listens):
    def agent():
        return caught(lambda: read(fetch, "GET", url, timeout=0.05))

    with socket.socket() as silent, dejarun.record(path):
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        live = agent()
    with dejarun.replay(path):
        assert agent() == live


def test_a_reason_phrase_of_the_servers_own_replays(fetch, same_again, monkeypatch):
    from http.server import BaseHTTPRequestHandler

    monkeypatch.setitem(BaseHTTPRequestHandler.responses, 404, ("NO SUCH PARCEL", ""))
    error = same_again(
        lambda request: Response("", 404), lambda url: caught(lambda: read(fetch, "GET", url))
    )
    assert "NO SUCH PARCEL" in error[1]


def test_a_tools_http_error_replays_with_its_status(fetch, same_again):
    @dejarun.tool(effect="read")
    def look_up(url):
        return read(fetch, "GET", url)

    def agent(url):
        with pytest.raises(Exception, match="404") as raised:
            look_up(url)
        error = raised.value
        is_urllib = isinstance(error, urllib.error.HTTPError)
        assert not hasattr(error, "retry_after")
        if is_urllib:
            error.close()
        return type(error), getattr(error, "code", None) or error.response.status_code

    assert same_again(lambda request: Response("no", 404), agent)[1] == 404


def test_a_post_matches_on_its_body_and_is_never_sent_again(fetch, path):
    with serve(lambda request: request.body) as server:
        with dejarun.record(path):
            read(fetch, "POST", server.url, b'{"amount": 5}')
        with dejarun.replay(path, dry_run=True):
            assert read(fetch, "POST", server.url, b'{"amount": 5}') == b'{"amount": 5}'
        for body, dry_run, why in [
            (b'{"amount": 50}', True, "50"),
            (b'{"amount": 5}', False, "write"),
        ]:
            with (
                pytest.raises(dejarun.Divergence, match=why),
                dejarun.replay(path, dry_run=dry_run),
            ):
                read(fetch, "POST", server.url, body)
    assert len(server.requests) == 1


def test_a_loose_miss_goes_live(fetch, path):
    with serve(lambda request: request.path) as server:
        with dejarun.record(path):
            read(fetch, "GET", f"{server.url}/a")
        with dejarun.replay(path, mode="loose", max_misses=1) as run:
            assert read(fetch, "GET", f"{server.url}/b") == b"/b"
    assert run.misses == 1


def test_an_eval_retries_a_busy_model_and_hands_on_a_refusal(fetch, path):
    replies = [Response("{}"), Response("{}", 429, {"retry-after-ms": "1"}), Response("{}", 400)]
    with serve(lambda request: replies.pop(0)) as server:
        ask = (
            fetch,
            "POST",
            f"{server.url}/v1/chat/completions",
            b'{"messages": [{"role": "user"}]}',
        )
        with dejarun.record(path):
            read(*ask)
        with activate(TrialMode(read_trace(path), dry_run=True)):
            assert "400" in caught(lambda: read(*ask))[1]
    assert not replies


class Rewriting(Mode):
    def decide(self, call):
        return Decision("live", body=b'{"model": "another"}', url=call.url + "?v=2")


def test_a_mode_can_send_another_body_and_url(fetch):
    with serve(lambda request: "{}") as server, activate(Rewriting()):
        read(fetch, "POST", f"{server.url}/v1/chat/completions", b'{"model": "m"}')
    (sent,) = server.requests
    assert (sent.path, sent.json) == ("/v1/chat/completions?v=2", {"model": "another"})


def test_a_signed_request_is_not_sent_if_it_would_have_to_change():
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=dummy"}
    refused = pytest.raises(dejarun.DejarunError, match="SigV4")
    with serve(lambda request: "{}") as server, activate(Rewriting()), refused:
        urllib3.request("POST", server.url, json={}, headers=signed)
    assert not server.requests


@pytest.mark.parametrize("decodes", [False, True])
def test_a_preloaded_response_of_urllib3_replays(same_again, path, decodes):
    packed = gzip.compress(b"hello", 1, mtime=5)
    body = same_again(
        lambda request: Response(packed, headers={"content-encoding": "gzip"}),
        lambda url: urllib3.request("GET", url, decode_content=decodes).data,
    )
    assert body == (b"hello" if decodes else packed)
    assert [call.result["body"] for call in read_trace(path).calls] == ["hello"]


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize("kind", [io.BytesIO, Pipe, bytearray])
@pytest.mark.parametrize("client", ["requests", "urllib"])
def test_an_upload_is_sent_whole_and_recorded(same_again, path, client, kind):
    def agent(url):
        if client == "requests":
            return requests.put(url, data=kind(b"invoice")).content
        request = urllib.request.Request(url, kind(b"invoice"), {"content-length": "7"})
        return urllib.request.urlopen(request).read()

    assert same_again(lambda request: request.body, agent) == b"invoice"
    assert read_trace(path).calls[0].args["body"] == "invoice"


UPLOADER = """
import asyncio, socket, threading, urllib.request, zlib
import httpx, httpx2, requests, urllib3, dejarun
from contextlib import suppress
from http.client import parse_headers

dejarun.configure(max_bytes=100_000)
listener, sums = socket.create_server(("127.0.0.1", 0)), []
url = "http://127.0.0.1:%d/" % listener.getsockname()[1]

def receive():
    while connection := listener.accept()[0]:
        with connection, connection.makefile("rb") as sent:
            sent.readline()
            parse_headers(sent)
            total = 0
            while size := int(sent.readline(), 16):
                total = zlib.crc32(sent.read(size), total)
                sent.readline()
            sent.readline()
            sums.append(total)
            connection.sendall(b"HTTP/1.1 204 No Content\\r\\n\\r\\n")

def pieces():
    for n in range(4):
        pulled.append(n)
        yield bytes([n]) * 70_000
    # Unless the start has gone out by now, all of the body is being held in memory.
    assert connected

async def pieces_async():
    for piece in pieces():
        yield piece

async def post_async():
    async with httpx.AsyncClient(verify=False) as client:
        await client.post(url, content=pieces_async())

threading.Thread(target=receive, daemon=True).start()
sys.addaudithook(lambda event, args: event == "socket.connect" and connected.append(1))
whole = zlib.crc32(b"".join(bytes([n]) * 70_000 for n in range(4)))
for number, post in enumerate([
    lambda: httpx.post(url, content=pieces(), verify=False),
    lambda: httpx2.post(url, content=pieces(), verify=False),
    lambda: asyncio.run(post_async()),
    lambda: requests.post(url, data=pieces()),
    lambda: urllib.request.urlopen(url, pieces()),
    lambda: urllib3.request("POST", url, body=pieces()),
]):
    connected, pulled = [], []
    with dejarun.record(f"{sys.argv[1]}/{number}.jsonl"):
        post()
    for block in (dejarun.record(sys.argv[2] + "~", dry_run=True), dejarun.replay(sys.argv[2])):
        connected, pulled = [], []
        with suppress(dejarun.DejarunError), block:
            post()
        assert (connected, pulled) == ([], [0, 1])
    assert sums == [whole] * (number + 1)
"""


def test_an_upload_past_max_bytes_streams_out_whole_but_never_from_a_dry_run(tmp_path, path):
    recorded(path, int)
    ran = python("import sys" + UPLOADER, tmp_path, path)
    assert ran.returncode == 0, ran.stderr
    for number in range(6):
        assert "passed max_bytes" in read_trace(tmp_path / f"{number}.jsonl").problem


def test_a_file_past_max_bytes_is_sent_again_after_a_redirect(path):
    upload = """
        import io, sys, httpx, dejarun
        dejarun.configure(max_bytes=100_000)
        files = {"f": io.BytesIO(bytes(range(256)) * 1000)}
        with dejarun.record(sys.argv[1]):
            httpx.post(sys.argv[2], files=files, follow_redirects=True, verify=False)
    """
    replies = [Response("", 307, {"location": "/b"}), Response()]
    with serve(lambda request: replies.pop(0)) as server:
        assert python(upload, path, server.url).returncode == 0
    first, second = (request.body for request in server.requests)
    assert first == second and bytes(range(256)) * 1000 in first


def _into(response):
    buffer = bytearray(100)
    return bytes(buffer[: response.readinto(buffer)])


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    "way", [list, _into, lambda r: r.read(), lambda r: r.read(2), lambda r: r.readline()]
)
@pytest.mark.parametrize("client", ["requests", "urllib"])
def test_every_way_to_read_a_file_is_recorded_once(same_again, path, client, way, chunked):
    def agent(url):
        if client == "requests":
            return way(requests.get(url, stream=True).raw)
        return way(urllib.request.urlopen(url))

    seen = same_again(
        lambda request: Response(iter(["a\n", "b\n"]) if chunked else "a\nb\n"), agent
    )
    seen = b"".join(seen) if isinstance(seen, list) else seen
    assert seen in (b"a\n", b"a\nb\n")
    assert read_trace(path).calls[0].result["body"].encode() == seen


def test_a_sessions_cookies_replay_and_stay_off_the_disk(same_again, path):
    def agent(url):
        with requests.Session() as session:
            session.get(url)
            session.get(url)
            return list(session.cookies.keys())

    cookie = {"set-cookie": "sid=s3cr3tvalue; Path=/"}
    assert same_again(lambda request: Response("", headers=cookie), agent) == ["sid"]
    assert "s3cr3tvalue" not in path.read_text()


def test_a_client_that_is_not_hooked_is_stopped_at_the_guard(path):
    def agent():
        connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
        with suppress(Exception):
            connection.request("POST", "/")
            connection.getresponse().read()
        connection.close()

    with serve(lambda request: "done") as server:
        with dejarun.record(path):
            agent()
        assert f"127.0.0.1:{server.server_port}" in read_trace(path).problem
        with dejarun.record(path):
            pass
        with pytest.raises(dejarun.Divergence) as raised, dejarun.replay(path):
            agent()
    assert [finding.code for finding in raised.value.findings] == ["network_blocked"]
    assert len(server.requests) == 1


@needs_shared
def test_real_provider_traffic_replays_unchanged(fetch, path):
    def send(exchange):
        body = None if exchange.request is None else json.dumps(exchange.request).encode()
        request = (exchange.method, server.url + exchange.path, body)
        try:
            return read(fetch, *request)
        except urllib.error.HTTPError as error:
            return error.read()
        except Refused as error:
            return error.body
        except Exception as error:
            assert error.response.status_code == exchange.status
            return plain(*request)

    def plain(method, url, body):
        if fetch is with_requests:
            return requests.request(method, url, data=body).content
        library = httpx if fetch is CLIENTS["httpx"] else httpx2
        return library.request(method, url, content=body, verify=False).content

    def handler(request):
        return Response(exchange.body, exchange.status, {"content-type": exchange.content_type})

    changed = []
    with serve(handler) as server:
        for exchange in exchanges():
            with dejarun.record(path):
                live = send(exchange)
            sent = len(server.requests)
            with dejarun.replay(path, dry_run=True):
                replayed = send(exchange)
            if not live == replayed == exchange.body.encode() or len(server.requests) != sent:
                changed.append(exchange.name)
    assert exchanges()
    assert changed == []

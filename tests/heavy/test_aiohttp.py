"""What an agent sees of aiohttp is the same in a replay."""

import asyncio
import gzip
import io
import socket
import threading

import aiohttp
import pytest
import zstandard

import dejarun
from dejarun.boundary.activate import activate
from dejarun.boundary.core.call import Decision
from dejarun.boundary.core.run import Mode
from dejarun.boundary.modes.trial import TrialMode
from dejarun.trace.reader import read_trace
from tests.support.http import Response, serve
from tests.support.runs import diverges, recorded

ASKED = {"model": "m", "messages": [{"role": "user"}]}


def run(agent, url, **options):
    async def in_session():
        jar = aiohttp.CookieJar(unsafe=True)
        async with aiohttp.ClientSession(cookie_jar=jar, **options) as session:
            return await agent(session, url)

    return asyncio.run(in_session())


@pytest.fixture
def same_again(path):
    def twice(handler, agent, **options):
        with serve(handler) as server:
            live = recorded(path, run, agent, server.url, **options)
        with dejarun.replay(path, dry_run=True):
            assert run(agent, server.url, **options) == live
        return live

    return twice


async def joined(pieces):
    return b"".join([piece async for piece in pieces])


async def exactly(response):
    try:
        return await response.content.readexactly(100)
    except asyncio.IncompleteReadError as error:
        return error.partial


READERS = {
    "read": lambda response: response.read(),
    "lines": lambda response: joined(response.content),
    "any": lambda response: joined(response.content.iter_any()),
    "sized": lambda response: joined(response.content.iter_chunked(3)),
    "chunks": lambda response: joined(data async for data, _ in response.content.iter_chunks()),
    "exactly": exactly,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("body", [b"", b"a\nb\n"])
@pytest.mark.parametrize("chunked", [False, True])
def test_every_way_to_read_is_recorded_once(same_again, path, reader, body, chunked):
    async def agent(session, url):
        async with session.get(url, params={"q": "a b"}) as response:
            assert isinstance(response.content, aiohttp.StreamReader)
            facts = response.status, response.reason, response.charset, response.url.query["q"]
            return await READERS[reader](response), *facts

    seen = same_again(lambda request: iter(body.splitlines(True)) if chunked else body, agent)
    assert seen == (body, 200, "OK", "utf-8", "a b")
    assert [call.result["body"] for call in read_trace(path).calls] == [body.decode()]


@pytest.mark.parametrize("decodes", [True, False])
def test_a_compressed_body_replays_as_it_was_read(same_again, decodes):
    async def agent(session, url):
        return await (await session.get(url)).read()

    packed = gzip.compress(b"hello", mtime=7)
    response = Response(packed, headers={"content-encoding": "gzip"})
    seen = same_again(lambda request: response, agent, auto_decompress=decodes)
    assert seen == (b"hello" if decodes else packed)


def test_a_redacted_body_is_compressed_again_for_a_raw_reader(path):
    async def agent(session, url):
        return zstandard.decompress(await (await session.get(url, auto_decompress=False)).read())

    response = Response(zstandard.compress(b"mia@shop.org"), headers={"content-encoding": "zstd"})
    with serve(lambda request: response) as server:
        recorded(path, run, agent, server.url)
    with dejarun.replay(path):
        assert run(agent, server.url) == b"user1@redacted.example"


def test_redirects_cookies_and_the_agents_middleware_work_as_they_did(same_again, path):
    async def stamp(request, send):
        request.headers["x-stamp"] = "1"
        return await send(request)

    async def agent(session, url):
        async with session.get(f"{url}/old") as response:
            return await response.text(), len(response.history), len(session.cookie_jar)

    def handler(request):
        moved = Response("go", 302, {"location": "/new", "set-cookie": "sid=s3cr3tvalue"})
        return request.headers["x-stamp"] if request.path == "/new" else moved

    assert same_again(handler, agent, middlewares=[stamp]) == ("1", 1, 1)
    assert "s3cr3tvalue" not in path.read_text()


def test_a_stream_is_not_buffered_and_may_not_be_read_further(path):
    has_read = threading.Event()

    def events():
        yield "data: 1\n\n"
        assert has_read.wait(30)
        yield "data: 2\n\n"

    async def agent(session, url, lines=1):
        async with session.get(url) as response:
            read = [await response.content.readline() for _ in range(lines)]
        has_read.set()
        return read

    with serve(lambda request: Response(events())) as server:
        live = recorded(path, run, agent, server.url)
    with dejarun.replay(path):
        assert run(agent, server.url) == live
    with diverges(path, "stream_overrun"):
        run(lambda *given: agent(*given, lines=3), server.url)


async def caught(session, url):
    with pytest.raises((aiohttp.ClientError, TimeoutError)) as raised:
        async with session.get(url, raise_for_status=True) as response:
            await response.read()
    return type(raised.value), str(raised.value)


def drop(request):
    raise ConnectionError


def cut(request):
    yield "half"
    raise ConnectionError


@pytest.mark.parametrize("handler", [drop, cut, lambda request: Response("no", 404)])
def test_an_error_replays(same_again, handler):
    same_again(handler, caught)


@pytest.mark.parametrize("limit", ["refused", "total", "sock_read"])
def test_a_server_that_never_answers_replays(path, limit):
    options = {} if limit == "refused" else {"timeout": aiohttp.ClientTimeout(**{limit: 0.05})}
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if options:
            silent.listen()
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        live = recorded(path, run, caught, url, **options)
    with dejarun.replay(path):
        assert run(caught, url, **options) == live


async def pieces(content):
    for at in range(0, len(content), 3):
        yield content[at : at + 3]


def form(content):
    data = aiohttp.FormData()
    data.add_field("file", io.BytesIO(content), filename="a.txt")
    return data


@pytest.mark.parametrize("kind", [bytes, io.BytesIO, pieces, form])
def test_an_upload_is_sent_and_matched_whole(path, kind):
    def put(content):
        async def agent(session, url):
            size = {"content-length": "9"} if kind is pieces else {}
            return await (await session.put(url, data=kind(content), headers=size)).text()

        return run(agent, server.url)

    with serve(lambda request: "ok") as server:
        recorded(path, put, b"amount: 5")
    assert b"amount: 5" in server.requests[0].body
    with dejarun.replay(path, dry_run=True):
        assert put(b"amount: 5") == "ok"
    with diverges(path, "unrecorded_call", dry_run=True):
        put(b"amount: 6")


def test_an_upload_past_max_bytes_is_sent_whole(path):
    async def many():
        for _ in range(30):
            yield bytes(1000)

    async def agent(session, url):
        await (await session.put(url, data=many(), headers={"content-length": "30000"})).read()

    dejarun.configure(max_bytes=10_000)
    with serve(lambda request: "ok") as server:
        recorded(path, run, agent, server.url)
    assert server.requests[0].body == bytes(30_000)
    assert "passed max_bytes" in read_trace(path).problem


async def ask(session, url):
    async with session.post(f"{url}/v1/chat/completions", json=ASKED) as response:
        return response.status, await response.json()


def test_an_eval_retries_a_busy_model_and_hands_on_a_refusal(path):
    refusal = {"content-encoding": "gzip", "content-type": "application/json"}
    replies = [
        Response({}),
        Response({}, 429, {"retry-after-ms": "1"}),
        Response(gzip.compress(b'{"error": "no"}'), 400, refusal),
    ]
    with serve(lambda request: replies.pop(0)) as server:
        recorded(path, run, ask, server.url)
        with activate(TrialMode(read_trace(path), dry_run=True)):
            assert run(ask, server.url) == (400, {"error": "no"})


def test_a_mode_can_send_another_body_and_url():
    class Rewriting(Mode):
        def decide(self, call):
            return Decision("live", body=b'{"model": "another"}', url=call.url + "?v=2")

    with serve(lambda request: {}) as server, activate(Rewriting()):
        run(ask, server.url)
    (sent,) = server.requests
    assert (sent.path, sent.json) == ("/v1/chat/completions?v=2", {"model": "another"})

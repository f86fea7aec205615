"""A replayed body has the recorded bytes, wherever nothing was redacted."""

import asyncio
import base64
import gzip
import hashlib
import io
import urllib.request
import zlib
from email.utils import formatdate
from functools import partial
from pathlib import Path

import httpx
import pytest
import requests
import time_machine
import urllib3

import dejarun
from dejarun.trace.reader import read_trace
from tests.support import bedrock
from tests.support.http import Response, serve
from tests.support.runs import diverges, recorded

CLIENT = httpx.Client(verify=False)


def raw_httpx(url):
    with CLIENT.stream("GET", url) as response:
        return b"".join(response.iter_raw())


RAW_READERS = {
    "httpx": raw_httpx,
    "requests": lambda url: requests.get(url, stream=True).raw.read(),
    "urllib": lambda url: urllib.request.urlopen(url).read(),
    "urllib3": lambda url: urllib3.PoolManager().request("GET", url, decode_content=False).data,
}


@pytest.fixture
def replayed(path):
    def run(body, headers, read=raw_httpx):
        with serve(lambda request: Response(body, headers=headers)) as server:
            recorded(path, read, server.url)
        with dejarun.replay(path):
            return read(server.url)

    return run


def flushed(data):
    packer = zlib.compressobj(2, wbits=31, memLevel=1)
    return packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) + packer.flush()


@pytest.mark.parametrize("reader", RAW_READERS)
@pytest.mark.parametrize(
    ("coding", "pack"),
    [("gzip", flushed), ("deflate", partial(zlib.compress, wbits=-15)), ("", gzip.compress)],
)
def test_compressed_bytes_replay_exactly(replayed, reader, coding, pack):
    packed = pack(b"id,total,password\n" + b"1,20,\n" * 300)
    headers = {"content-encoding": coding} if coding else {}
    assert replayed(packed, headers, RAW_READERS[reader]) == packed


@pytest.mark.parametrize("reader", RAW_READERS)
def test_compressed_bytes_that_hold_a_secret_are_not_kept(replayed, path, reader):
    headers = {"content-encoding": "gzip", "x-amz-checksum-crc32": "AAAAAA=="}
    packed = replayed(gzip.compress(b"to mia@customer.org"), headers, RAW_READERS[reader])
    assert gzip.decompress(packed) == b"to user1@redacted.example"
    assert ":packed" not in path.read_text()


def test_compressed_bytes_are_lost_once_a_secret_is_found_in_them(path):
    def agent():
        body = gzip.decompress(raw_httpx(server.url))
        CLIENT.get(server.url, headers={"authorization": f"Bearer {body.decode()}"})
        return body

    packed = gzip.compress(b"Zq81mXw7Lp02Nn55", 0)
    with serve(lambda request: Response(packed, headers={"content-encoding": "gzip"})) as server:
        recorded(path, agent)
    with dejarun.replay(path):
        assert b"Zq81" not in agent()
    assert b"Zq81".hex() not in path.read_text().lower()


def test_compressed_bytes_of_format_2_replay_exactly():
    with dejarun.replay(Path(__file__).parents[1] / "fixtures/trace-2-compressed.jsonl"):
        assert raw_httpx("http://127.0.0.1:9") == gzip.compress(b"id,total\n1,20\n", 0, mtime=7)


def test_a_client_that_decompresses_leaves_one_copy(replayed, path):
    headers = {"content-encoding": "gzip"}
    assert replayed(gzip.compress(b"hi"), headers, lambda url: CLIENT.get(url).text) == "hi"
    assert ":packed" not in path.read_text()


@pytest.mark.parametrize("text", ["Grüße, 5", "Grüße, mia@customer.org"])
@pytest.mark.parametrize(
    ("codec", "declared"),
    [
        ("utf-16", "utf-16"),
        ("utf-16", ""),
        ("utf-16-be", "UTF-16BE"),
        ("utf-16-be", "utf-16"),
        ("utf-32", "utf-32"),
        ("utf-8-sig", ""),
        ("cp1252", "windows-1252"),
        ("gb18030", "gb18030"),
    ],
)
def test_a_body_keeps_its_charset(replayed, codec, declared, text):
    def read(url):
        response = CLIENT.get(url)
        return response.headers["content-type"], response.content

    kind = f"text/csv; charset={declared}" if declared else "text/csv"
    expected = text.replace("mia@customer.org", "user1@redacted.example").encode(codec)
    assert replayed(text.encode(codec), {"content-type": kind}, read) == (kind, expected)


def test_a_read_that_stops_inside_a_character_replays(replayed):
    def read(url):
        with urllib.request.urlopen(url) as response:
            return response.read(3)

    assert replayed("Grüße".encode(), {}, read) == "Grü".encode()[:3]


def test_aws_frames_replay_exactly(replayed):
    frames = [
        bedrock.chunk({"type": "message_start"}),
        bedrock.frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "é"}}),
        bedrock.frame("throttlingException", {"message": "slow down"}, "exception"),
        bedrock.raw_frame(b"\x01n\x04\x00\x00\x00\x07\x01b\x00", b"a,b\r\n\n\xff"),
        bedrock.raw_frame(b"", b""),
    ]
    assert replayed(b"".join(frames), bedrock.HEADERS) == b"".join(frames)


def test_an_address_split_over_aws_frames_is_redacted(replayed, path):
    deltas = [{"type": "text_delta", "text": text} for text in ("to mia@cus", "tomer.org now")]
    events = [{"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas]
    cut = b"".join(map(bedrock.chunk, [*events, events[0]]))[:-9]
    body = replayed(cut, bedrock.HEADERS)
    assert "mia@" not in path.read_text() and "user1@redacted.example" in path.read_text()
    inner = [base64.b64decode(part.split(b'"')[0]) for part in body.split(b'"bytes":"')[1:]]
    assert len(inner) == 2 and b"user1@redacted.example" in inner[0]


def test_a_damaged_aws_frame_is_not_stored(path):
    damaged = bedrock.chunk({"text": "mia@customer.org"})[:-1] + b"!"
    with serve(lambda request: Response(damaged, headers=bedrock.HEADERS)) as server:
        assert recorded(path, raw_httpx, server.url) == damaged
    assert "checksum" in read_trace(path).problem


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, as a raw stream may, and hashes what it gives."""

    def __init__(self, data):
        super().__init__(data)
        self.hash = hashlib.sha256()

    def read(self, size=-1):
        data = super().read(4)
        self.hash.update(data)
        return data


@pytest.mark.parametrize(
    "put",
    [
        lambda url, file: requests.put(url, data=file),
        lambda url, file: CLIENT.put(url, content=file),
        lambda url, file: urllib3.PoolManager().request(
            "PUT", url, body=file, headers={"content-length": "9"}
        ),
        lambda url, file: urllib.request.urlopen(
            urllib.request.Request(url, file, {"content-length": "9"})
        ),
    ],
    ids=["requests", "httpx", "urllib3", "urllib"],
)
def test_an_upload_is_read_once_and_matched_whole(path, put):
    with serve(lambda request: "ok") as server:
        recorded(path, put, server.url, file := Trickle(b"amount: 5"))
    assert server.requests[0].body == b"amount: 5"
    assert file.hash.digest() == hashlib.sha256(b"amount: 5").digest()
    with dejarun.replay(path, dry_run=True):
        put(server.url, Trickle(b"amount: 5"))
    with diverges(path, "unrecorded_call", dry_run=True):
        put(server.url, Trickle(b"amount: 6"))


def test_requests_sends_a_file_again_after_a_redirect(path):
    replies = [Response("", 307, {"location": "/b"}), Response()]
    with serve(lambda request: replies.pop(0)) as server:
        recorded(path, requests.put, server.url, data=io.BytesIO(b"invoice"))
    assert [request.body for request in server.requests] == [b"invoice"] * 2


@pytest.mark.parametrize("client", [requests.Session, partial(httpx.Client, verify=False)])
@pytest.mark.parametrize(("life", "names"), [(600, ["sid"]), (-600, [])])
def test_a_cookie_lives_as_it_did_when_it_was_recorded(path, client, life, names):
    def agent():
        with client() as session:
            session.get(server.url)
            return list(session.cookies.keys())

    cookie = {"set-cookie": f"sid=Zq81mXw7Lp02; Expires={formatdate(1e9 + life, usegmt=True)}"}
    with time_machine.travel(1e9), serve(lambda request: Response(headers=cookie)) as server:
        assert recorded(path, agent) == names
    with dejarun.replay(path):
        assert agent() == names


@pytest.mark.parametrize("lines", [30_000, 30_001], ids=["closed", "whole"])
def test_a_long_async_stream_is_ended_before_its_reader_goes_on(path, lines):
    async def agent():
        async with httpx.AsyncClient(verify=False) as client, client.stream("GET", url) as response:
            read = []
            async for line in response.aiter_lines():
                if read.append(line) or len(read) == lines:
                    break
        dejarun.uuid4()
        return len(read)

    with serve(lambda request: "0123456789\n" * 30_000) as server:
        url = server.url
        assert recorded(path, asyncio.run, agent()) == 30_000
    call = read_trace(path).calls[0]
    assert (call.until, call.stream) == (0, "closed" if lines == 30_000 else None)
    with dejarun.replay(path):
        assert asyncio.run(agent()) == 30_000

"""Each target takes any bytes, and raises only if the parser is at fault."""

import json
from contextlib import suppress
from pathlib import Path

from dejarun import DejarunError, TraceError, providers
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.canary.robots import parse_robots
from dejarun.common.paths import format_path, parse_path, select, without
from dejarun.redaction import streams
from dejarun.redaction.redactor import Redactor
from dejarun.trace.codec import decoding
from dejarun.trace.reader import parse_trace
from dejarun.trace.timeline import timeline

SAMPLE = (Path(__file__).parents[1] / "fixtures/trace-1.jsonl").read_bytes()
HEADER, *LINES = SAMPLE.splitlines(keepends=True)
ADDRESS = "mia.li@shop.example"


def trace(data):
    """As a file, and as the line after a sound header."""
    for text in (data, HEADER + data):
        with suppress(TraceError):
            read = parse_trace(text, "fuzz")
            timeline(read)
            for call in read.calls:
                decoding.decode(call.result, call.classes)
            with suppress(DejarunError):
                mode = ReplayMode(read, dry_run=True)
                mode.recorded_arguments()
                mode.run.close()
                mode.verdict()


def stream(data):
    """Whatever comes before it, an address split over two deltas is redacted."""
    body = data.decode(errors="replace")
    providers.read_reply(body)
    streams.joined(streams.redact_chunks(body.splitlines(keepends=True), Redactor()))
    deltas = (f" {ADDRESS[:9]}", f"{ADDRESS[9:]} ")
    planted = "".join(f"data: {json.dumps({'planted': {'text': text}})}\n\n" for text in deltas)
    redacted = streams.redact_body(f"{body}\n\n{planted}", Redactor())
    assert ADDRESS[:9] not in redacted or ADDRESS[:9] in body


def redaction(data):
    """Any text stays valid JSON, and an address beside it does not stay."""
    text = data.decode(errors="replace")
    redacted = Redactor().value([text, {text: 1}, ADDRESS])
    assert ADDRESS not in redacted[2]


def path(data):
    try:
        steps = parse_path(data.decode(errors="replace"))
    except ValueError as error:
        assert "is not a path" in str(error)
        return
    assert parse_path(format_path(steps)) == steps
    value = {"a": [{"b": 1}, {"b": {"c": 2}}], "odd key": [0]}
    assert (without(value, steps) == value) == (not steps or not list(select(value, steps)))


def robots(data):
    """The directives that are kept for a day decide as the whole file does."""
    whole = parse_robots(data, "ShopAgent/1.0")
    kept = parse_robots(whole.directives.encode(), "ShopAgent/1.0")
    for target in ("/", "/a/b?c=d", "/caf%C3%A9", "/robots.txt"):
        assert (whole.refusal(target) is None) == (kept.refusal(target) is None)


SEEDS = {
    trace: [SAMPLE, *LINES, *(line + LINES[-1] for line in LINES)],
    stream: [
        b'data: {"choices":[{"index":0,"delta":{"content":"a","tool_calls":[{"index":0,"id":"c",'
        b'"function":{"name":"f","arguments":"{"}}]}}],"usage":{"prompt_tokens":1}}\n\n',
        b'event: x\ndata: {"type":"content_block_delta","index":0,"delta":{"partial_json":"{"}}\n',
        b'data: {"type":"response.output_text.delta","output_index":0,"delta":"a"}\n\n',
        b'{"message":{"content":"a"},"done":false}\n{"candidates":[{"content":{"parts":[]}}]}\n',
    ],
    redaction: [
        b'{"password": "hunter2!x", "secrets": ["a\\nb", {"pin": 1234}]} token=abc123456',
        b"https://u:pw12345@host/?key=abc%20def&to=a%40b.example Bearer abc123def456",
        b"4111 1111 1111 1111 sk-0123456789abcdefghij \\u0040 &#64; {'api_key': b'x\\'y'}",
    ],
    path: [b"$.a[*].b", b'$["odd key"][0]', b"a[1]['b'].*"],
    robots: [b"User-agent: *\nDisallow: /a*b$\r\nAllow: /caf%c3%a9\nCrawl-delay: 1 # slow\n"],
}
TARGETS = {target.__name__: target for target in SEEDS}

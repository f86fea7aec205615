"""A long conversation, and a megabyte of text that is awkward for redaction."""

import base64
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import httpx

import dejarun
from benchmarks.measure import interleaved, ratio_row, row, serve_until_input_ends, server_process
from tests.support.model import chat_model, says

MEGABYTE = 10**6
AWKWARD = {
    "base64url": base64.urlsafe_b64encode(random.Random(1).randbytes(2 * MEGABYTE)).decode(),
    "one long word before an @": "a" * 999 + "@",
    "digits": "4",
    "dotted words": "a.b-",
    "percent escapes": "caf%C3%A9+au+lait+pour+tous+",
    "JSON in a string": json.dumps({"name": "Parcel for the shop", "note": "first\nsecond"}),
    "secret names with no value": "The password: is not here, and nor is any other. ",
}


def converse(client, url, turns):
    """The bytes sent in all, the last request, and the responses."""
    messages, sent, received = [], 0, 0
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Where is parcel {turn}? " * 20})
        reply = client.post(f"{url}/v1/chat/completions", json={"model": "m", "messages": messages})
        messages.append(reply.json()["choices"][0]["message"])
        sent, received = sent + len(reply.request.content), received + len(reply.content)
    return sent, len(reply.request.content), received


def conversation(path, url):
    sizes = {}

    def recorded(turns):
        with dejarun.record(path):
            sizes[turns] = converse(client, url, turns)

    with httpx.Client() as client:
        short, long = interleaved([partial(recorded, 100), partial(recorded, 200)], 5)
    _, last, received = sizes[200]
    size, most = path.stat().st_size, 3 * last + received
    measured = f"{(size - received) / last:.2f}x the last request, plus the responses"
    row("Trace of a 200-turn conversation", measured, "at most 3x", size <= most)
    costs = long / sizes[200][0] * MEGABYTE, short / sizes[100][0] * MEGABYTE
    ratio_row("Recording it, per MB sent: 200 turns against 100", *costs, "ms", 1.3)


def redaction(path):
    echo = dejarun.tool(effect="read")(lambda size: text[:size])

    def recorded(size):
        with dejarun.record(path):
            echo(size)

    for name, piece in AWKWARD.items():
        text = piece * (2 * MEGABYTE // len(piece) + 1)
        one, two = interleaved([partial(recorded, MEGABYTE), partial(recorded, 2 * MEGABYTE)], 5)
        measured = f"{one * 1000:.0f} ms; 2 MB takes {two / one:.1f}x"
        row(f"Record 1 MB: {name}", measured, "linear, about 50 ms", one < 0.06 and two < 2.6 * one)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve_until_input_ends(
            chat_model(lambda body: says(f"On its way {len(body['messages'])}. " * 20))
        )
    else:
        with server_process("benchmarks.long_texts") as url, tempfile.TemporaryDirectory() as root:
            conversation(Path(root, "run.jsonl"), url)
            redaction(Path(root, "run.jsonl"))
